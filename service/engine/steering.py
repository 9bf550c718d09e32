"""Carries out what users ask of single trials: to retry, stop, add or clone them."""

from collections.abc import Collection, Mapping
from typing import Any

from rungway.search.budget.repeats import configuration_of, trials_of
from rungway.search.events import MANUAL, Opened, Retried, Stopped
from rungway.search.search import OpenTrial
from rungway.search.seeds import derive_generator
from rungway.service.engine.amending import exhausted_limit
from rungway.service.engine.experiment import ExperimentController
from rungway.service.errors import Conflict, NotFound
from rungway.service.store.rows import TrialRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.configurations import try_first_faults
from rungway.spec.errors import Fault, SpecError
from rungway.spec.space import same
from rungway.wire import ENDED, Params


class Steering:
    """Acts on one experiment inside a transaction. Repeating a call changes nothing more."""

    def __init__(self, writer: StoreWriter, experiment: ExperimentController) -> None:
        self._writer = writer
        self._experiment = experiment
        self._row = experiment.row

    def _trial(self, number: int) -> TrialRow:
        if not 0 <= number < self._experiment.search.opened:
            raise NotFound(f"experiment {self._row.id} has no trial {number}")
        running = self._experiment.queue.running.get(number)
        return running.trial if running else self._experiment.queue.trial(number)

    def _repeats_of(self, number: int) -> range:
        repeats = self._experiment.spec.repeats
        return trials_of(configuration_of(number, repeats), repeats)

    def _require_work(self) -> None:
        """Refuse if no job could start."""
        self._experiment.require_state("given work", "running", "paused", "finished", "failed")
        if limit := exhausted_limit(self._row, self._experiment.spec):
            raise Conflict(f"{limit} is used up; raise it first, with `rungway extend`")

    def retry(self, numbers: Collection[int] | None) -> list[int]:
        """Queue failed trials again, all by default, and return their numbers."""
        experiment = self._experiment
        failed = self._writer.trials(self._row.id, state="failed")
        if numbers is not None:
            for trial in map(self._trial, numbers):
                if trial.state != "failed" and trial.number not in experiment.runner.retried:
                    raise Conflict(f"trial {trial.number} has not failed: it is {trial.state}")
            failed = [trial for trial in failed if trial.number in numbers]
        if not failed:
            return []
        self._require_work()
        for trial in failed:
            self._reset(trial)
        experiment.runner.store_revision(*(Retried(t.number, t.saved_step) for t in failed))
        experiment.rebuild()
        return [trial.number for trial in failed]

    def _reset(self, trial: TrialRow) -> None:
        spec = self._experiment.spec
        self._writer.add_output(trial, f"[it is run again, after: {trial.reason}]\n")
        trial.state, trial.reason, trial.error = "pending", None, None
        if spec.goals.is_eligible(trial.metrics):
            trial.score = spec.goals.score(spec.metric, trial.metrics)
        elif trial.saved_step == spec.max_steps:  # No step is left in which to report its goals.
            trial.is_resumable = False
        self._writer.save(trial)
        for number in set(self._repeats_of(trial.number)) - {trial.number}:
            if number < self._experiment.search.opened:
                other = self._trial(number)
                if other.state == "stopped" and (other.reason or "").startswith("its repeat"):
                    other.state, other.reason = "paused", None
                    self._writer.save(other)

    def stop(self, number: int, reason: str) -> None:
        """Stop a trial for good, together with its repeats."""
        experiment, trial = self._experiment, self._trial(number)
        if trial.state in ("completed", "failed", "diverged"):
            raise Conflict(f"trial {number} has already ended: it is {trial.state}")
        if self._row.state == "cancelled":
            return
        self._queue_owed_repeats()
        members, queue = self._repeats_of(number), experiment.queue
        for each in members:
            if each in experiment.search.underway:
                worker = queue.running[each].row.worker if each in queue.running else None
                experiment.results.terminate(self._trial(each), reason)
                # The trial may hang, and would hold the worker for as long.
                if worker and not queue.held_by(worker):
                    experiment.remove_worker(worker, "was ended with its trial", blame=False)
        for each in sorted(dict(experiment.search.standings()).keys() & members):
            queue.carry_out(Stopped(each, reason))

    def _queue_owed_repeats(self) -> None:
        """Have all repeats follow the moves of their first, so that no group is half moved."""
        queue = self._experiment.queue
        while decision := self._experiment.search.owed_decision():
            if isinstance(decision, OpenTrial):
                queue.enqueue_new(decision)
            else:
                queue.carry_out(decision)
        if self._row.state in ENDED:
            self._writer.stop_unfinished_trials(self._row.id, "the experiment had ended")

    def add(self, given: Params, parent_number: int | None) -> int:
        """Add a trial, or a clone of one with changed parameters, and return its number."""
        experiment, spec = self._experiment, self._experiment.spec
        parent = None if parent_number is None else self._trial(parent_number)
        if earlier := self._added_before(given, parent):
            return earlier.number
        self._require_work()
        params = self._complete(given, parent)
        step = self._step_to_clone(parent, params) if parent else 0
        if spec.limits.trials:
            trials = max(spec.limits.trials, experiment.search.opened) + spec.repeats
            experiment.amend({"limits": {"trials": trials}})
        else:
            experiment.rebuild()
        self._queue_owed_repeats()
        search = experiment.search
        opened = Opened(search.opened, params, search.first_stop(step), MANUAL, parent_number, step)
        trial = experiment.queue.record_opened(opened, parent.checkpoint if parent else None)
        self._writer.add(trial)
        experiment.queue.pending.appendleft(trial.number)
        experiment.assigner.on_amended()
        return trial.number

    def _added_before(self, given: Params, parent: TrialRow | None) -> TrialRow | None:
        """Find the trial that the same request has made, if it is a repeat."""
        for trial in self._writer.trials(self._row.id, origin=MANUAL):
            is_alike = trial.parent == (parent and parent.number) and _holds(trial.params, given)
            is_alike |= same(self._experiment.runner.proposed.get(trial.number), given)
            is_current = trial.state in ("pending", "running")
            if is_alike and (not parent or is_current or parent.saved_step == trial.start_step):
                return trial
        return None

    def _complete(self, given: Params, parent: TrialRow | None) -> Params:
        """Fill in what is not given: from the parent, from the defaults, or else at random."""
        spec = self._experiment.spec
        space = spec.configurations
        if spec.trial.objective:  # It draws the rest itself, and may have more than is known.
            return given
        for field, message in try_first_faults(space, [given]):
            raise SpecError(Fault(field.replace("try_first.0", "params"), message))
        generator = derive_generator(spec.seed, "add", self._experiment.search.opened)
        drawn = next(space.completions(given, generator))
        known = space.defaults | (parent.params if parent else {})
        chosen = {name: drawn[name] for name in given}
        for base in (
            drawn | known,
            drawn | {n: v for n, v in known.items() if not space.decides(n)},
        ):
            params = space.draw(generator, base | chosen)
            if chosen.keys() <= params.keys() and space.allows(params):
                return params
        if parent:
            raise SpecError(Fault("params", "with the parent's other values, this is forbidden"))
        return drawn

    def _step_to_clone(self, parent: TrialRow, params: Params) -> int:
        spec, step = self._experiment.spec, parent.saved_step
        if spec.repeats > 1:
            raise Conflict("under `repeats` a configuration has several models, so none is cloned")
        if not (parent.checkpoint and parent.is_resumable and spec.trial.can_pause):
            raise Conflict(f"trial {parent.number} has no checkpoint that training can go on from")
        if step >= spec.max_steps:
            fix = "raise max_steps first, with `rungway extend --max-steps`"
            raise Conflict(f"trial {parent.number} is fully trained, so no step is left; {fix}")
        for name in sorted(spec.trial.recipe.shaping if spec.trial.recipe else ()):
            if params.get(name) != parent.params.get(name):
                raise SpecError(Fault(f"params.{name}", "would not fit the parent's checkpoint"))
        return step

    def free_spare_checkpoints(self) -> None:
        """Delete the checkpoints of all but the leaders, if the experiment has ended."""
        retention = self._experiment.retention
        for trial in retention.spare_holders() if self._row.state in ENDED else ():
            retention.strip(trial)


def _holds(params: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    return all(name in params and same(params[name], value) for name, value in given.items())
