"""The runs of a check, and what they show."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import cast

from rungway.common.protocol import Job, OpponentSnapshot
from rungway.trainers.check.differences import Differences, compare, distance
from rungway.trainers.check.recording import Recording, RunLength
from rungway.trainers.check.session import CheckFailed, CheckSession, CheckTarget, opened
from rungway.trainers.common.metrics import is_misspelt
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.kinds.patterns import DECLARE_STEPS
from rungway.wire import Metrics, Params

_SECONDS = 20  # of one run; a longer training is ended early
_GPU_TOLERANCE = 1e-4  # A GPU adds numbers up in an order of its own choosing.
_GPU_REPEATS = 3  # of the straight run, since a GPU's noise varies from run to run
_STEPS_SHOWN = 6


@dataclasses.dataclass(frozen=True)
class CheckRequest:
    job: Job
    other_params: Params | None = None
    """A second configuration, to see whether the parameters have an effect."""
    ancestors: Sequence[tuple[Params, int]] = ()
    """A clone's: the parameters of each, and the step up to which they trained it."""
    least_steps: int = 0
    stored: dict[int, Metrics] = dataclasses.field(default_factory=dict)
    """What a stored trial reported."""


def check(project: CheckTarget, request: CheckRequest, say: Callable[[str], None]) -> str:
    """Run the check, and return its summary. Raises `CheckFailed` if it finds a problem."""
    with opened(project) as session:
        return _Check(session, request, say).verdict()


class _Check:
    def __init__(
        self, session: CheckSession, request: CheckRequest, say: Callable[[str], None]
    ) -> None:
        self._session, self._request, self._say = session, request, say
        self._spec, self._job = session.spec, request.job
        self._recipe, self._metric = self._spec.trial.recipe_kind, self._spec.metric
        self._tolerance = _GPU_TOLERANCE if self._spec.resources.gpus else 0
        self._told: set[str] = set()
        self._length, self._is_cut = RunLength(), False  # of the straight run, once it is over

    def verdict(self) -> str:
        self._prepare_ranks()
        self._train_ancestors()
        spec = self._spec
        rung = self._job["start_step"] + spec.scheduler.first_rung
        straight = self._train_straight(rung)
        self._show(straight)
        if straight.ending["outcome"] == "diverged":
            raise CheckFailed("The trial diverged, so nothing can be compared; try other --params.")
        self._check_goals(straight, rung)
        if straight.ranks_untrained:
            raise CheckFailed(f"The first rung would rank untrained models; {DECLARE_STEPS}.")
        self._check_parameters(straight)
        if self._spec.trial.command and not spec.trial.resumable:
            return "The command runs. It is not `resumable`, so it is stopped rather than paused."
        if straight.step <= rung:
            return "The trial runs. It ends before it could be paused."
        return self._check_pauses(straight, rung)

    def _train(self, job: Job, length: RunLength, in_new_process: bool = False) -> Recording:
        recording = self._session.train(job, length, in_new_process)
        for line in recording.layout:
            self._say(line)
        for warning in recording.warnings:
            if warning not in self._told:
                self._told.add(warning)
                self._say(f"Warning: {warning}")
        if (ending := recording.ending)["outcome"] == "failed":
            cause = ending.get("reason") or ending["error"].strip().splitlines()[-1]
            is_resumed = job["start_step"] > self._job["start_step"]
            if recording.cut_at == recording.step < self._spec.max_steps:
                cause += (
                    f"\nIts loop was ended early, at step {recording.step}; --full avoids that."
                )
            raise CheckFailed(f"The {'resumed ' if is_resumed else ''}trial failed: {cause}")
        return recording

    def _prepare_ranks(self) -> None:
        """Try a recipe's layout on its model, and set this process up as the only rank."""
        ranks = self._spec.resources.ranks
        if (
            self._recipe
            and self._recipe.takes_layouts
            and (ranks > 1 or self._spec.parallel is not None)
        ):
            recipe, first = self._session.split_recipe(self._job, Profiles())
            for line in recipe.describe_layout(first, ranks):
                self._say(line)
        self._session.form_single_rank_gang()
        if ranks > 1:
            self._say(f"The rest of this check trains in one process, not on {ranks} ranks.")

    def _train_ancestors(self) -> None:
        for params, end_step in self._request.ancestors:
            recording = self._train(self._job | {"params": params}, RunLength(pause_step=end_step))
            self._job = _after(self._job, recording) | {"inherited": True}

    def _train_straight(self, rung: int) -> Recording:
        least = max(rung + 1, self._request.least_steps)
        self._length = RunLength(seconds=_SECONDS, least_steps=least, watched_step=rung + 1)
        if self._recipe:  # None of the user's code runs after a recipe's loop.
            self._length = RunLength(last_step=min(least, self._spec.max_steps))
        elif self._spec.trial.command and self._spec.trial.resumable:
            first = self._train(self._job, RunLength(pause_step=min(rung, self._spec.max_steps)))
            if first.ending.get("step_seconds", 0) * self._spec.max_steps > _SECONDS:
                self._length = RunLength(
                    last_step=min(max(least, first.step + 1), self._job["stop_step"])
                )
        elif self._spec.trial.command:
            self._length = dataclasses.replace(self._length, pause_step=1)
        straight = self._train(self._job, dataclasses.replace(self._length, shows_layout=True))
        is_stopped = straight.ending["outcome"] == "reached"
        self._is_cut = is_stopped or straight.cut_at == straight.step < self._spec.max_steps
        last = straight.step if self._is_cut else None
        self._length = RunLength(last_step=last, watched_step=rung + 1)
        return straight

    def _show(self, straight: Recording) -> None:
        steps = list(straight.metrics)
        for step in steps if len(steps) <= _STEPS_SHOWN else [*steps[:3], *steps[-2:]]:
            values = ", ".join(f"{name}={value}" for name, value in straight.metrics[step].items())
            self._say(f"Step {step}: {values}")
        if self._is_cut and not self._recipe:
            self._say(f"To save time, it was ended at step {straight.step}. --full trains it all.")
        for step, stored in self._request.stored.items():
            then, now = stored.get(self._metric), straight.metrics.get(step, {}).get(self._metric)
            is_other = None not in (then, now) and distance(then, now) > self._tolerance
            if is_other and step != self._length.last_step:
                self._say(f"Warning: at step {step}, {self._metric} was {then} in the search.")
                break

    def _check_goals(self, straight: Recording, rung: int) -> None:
        """Check that the goals are reported.

        A rung needs the first objective, and the other goals may come as late as the end.
        """
        spec, metric = self._spec, self._metric
        supplied = spec.supplied_metrics
        seen = {name for metrics in straight.metrics.values() for name in metrics}
        if metric not in supplied:
            first = straight.first_with(metric)
            is_late = spec.is_population and (first or math.inf) > rung
            if is_late or (first is None and (not self._is_cut or is_misspelt(metric, seen))):
                names = ", ".join(sorted(seen - {metric})) or "nothing"
                step = rung if is_late else straight.step
                raise CheckFailed(f"By step {step} the trial reported {names}, but not {metric}.")
        if absent := ", ".join(n for n in spec.goals.names if n not in seen | supplied):
            if not self._is_cut:
                raise CheckFailed(f"The trial ended without reporting {absent}.")
            self._say(f"Warning: it has not yet reported {absent}, and fails if it ends without.")

    def _check_parameters(self, straight: Recording) -> None:
        """Train another configuration under the same seed, until its values differ."""
        params, first = self._request.other_params, straight.first_with(self._metric)
        if params is None or first is None or self._recipe:
            return
        job = self._job | {"params": params}

        def is_alike(length: RunLength) -> bool:
            theirs = self._session.train(job, length).metrics
            values = {step: each.get(self._metric) for step, each in theirs.items()}
            own = {step: straight.metrics.get(step, {}).get(self._metric) for step in values}
            # Other parameters may well differ by as little as the whole tolerance.
            return first in values and distance(values, own) <= self._tolerance / 10

        if not is_alike(RunLength(pause_step=first, last_step=self._length.last_step, seconds=0)):
            return
        trial = self._spec.trial
        if first == straight.step or is_alike(dataclasses.replace(self._length, pause_step=None)):
            self._say(
                f"Warning: the parameters seem to change nothing, as {params} gives the same."
            )
        elif trial.metrics and not trial.step_numbers:
            raise CheckFailed(
                "Other parameters give the same first value, so it seems to be from before "
                f"training, and the first rung would rank untrained models; {DECLARE_STEPS}."
            )
        else:
            self._say(
                f"Warning: other parameters give the same {self._metric} at step {first}, so the "
                "first rung cannot tell them apart. Raise scheduler.min_steps."
            )

    def _check_pauses(self, straight: Recording, rung: int) -> str:
        """Pause at the first rung, and again before the last step, where a best so far is lost."""
        paused = self._train(self._job, dataclasses.replace(self._length, pause_step=rung))
        if paused.has_ended or paused.step >= straight.step:
            return "The trial runs. It ends before it could be paused."
        if paused.checkpoint is None or not paused.checkpoint.get("is_resumable", True):
            if any("cannot be saved" in warning for warning in paused.warnings):
                return "The trial runs. After a pause it trains again from step 1."
            unsaved = sorted(straight.stateful)
            raise CheckFailed(
                "The trial saves nothing, so each promotion would start it again from step 1. "
                + (f"Not saved: {', '.join(unsaved)}. " if unsaved else "")
                + "Use trial.track(...) or trial.checkpoint_dir."
            )
        if self._spec.derived_metrics:
            self._check_matches(paused, rung)
        first_pause, paused = paused.step, self._resume(paused, straight.step)
        if self._recipe and (cause := self._recipe.inexact_resume):
            return f"The trial runs and resumes. {cause}, so the numbers differ."
        return self._compare(straight, paused, first_pause)

    def _resume(self, paused: Recording, last_step: int) -> Recording:
        for pause_step in (last_step - 1, None):
            if paused.step < (pause_step or last_step) and not paused.has_ended:
                later = dataclasses.replace(self._length, pause_step=pause_step)
                paused = _joined(paused, self._train(_after(self._job, paused), later, True))
        return paused

    def _check_matches(self, paused: Recording, rung: int) -> None:
        job = _after(self._job, paused)
        own = {"trial": job["trial"], "step": paused.step, "params": job["params"], "share": 1.0}
        job["opponents"] = [cast(OpponentSnapshot, own | {"checkpoint": job["checkpoint"]})]
        if not self._train(job, RunLength(pause_step=2 * rung)).has_matches:
            raise CheckFailed("Given an opponent, the trial never called trial.report_match.")
        self._say("It plays its own snapshot, and reports the matches.")

    def _compare(self, straight: Recording, paused: Recording, first_pause: int) -> str:
        def against(other: Recording) -> Differences:
            return compare(straight, other, self._session.checkpoints, self._tolerance)

        def unexplained(differences: Differences) -> Differences:
            for noise in noises:
                differences = differences.without(noise, self._metric, self._tolerance)
            return differences

        found = against(paused)
        noises: list[Differences] = []
        # Variables are compared by their digests, which the least noise changes.
        is_exact = not self._tolerance or found.has_same_numbers
        for _ in range(_GPU_REPEATS if self._tolerance else 1):
            if found.has_effect or (found and is_exact):
                # What differs between two straight runs, such as a timing, is no fault of a pause.
                noises.append(against(self._train(self._job, self._length, True)))
                found = unexplained(found)
        if is_noisy := any(self._metric in noise.metrics for noise in noises):
            found.objects = found.files = set()
        if found.has_effect and not is_exact:
            # Noise may tip one prediction in one run. A fault shows in every run.
            again = self._train(
                self._job, dataclasses.replace(self._length, pause_step=first_pause)
            )
            found = found.also_in(unexplained(against(self._resume(again, straight.step))))
        lost = found.variables if found.has_effect else found.variables & straight.stateful
        if found.has_effect or (lost and is_exact):
            raise CheckFailed(self._explain(straight, paused, found, lost, first_pause))
        if found.variables and is_exact:
            self._say(
                f"Warning: a pause resets {', '.join(sorted(found.variables))}. If a report or an "
                "early stop depends on such a value, keep it in a dict, and pass that to "
                "trial.track."
            )
        if is_noisy:
            return "The trial runs, but two straight runs differ, so a resume cannot be compared."
        return "The trial runs, and gives the same numbers after a pause."

    def _explain(
        self, straight: Recording, paused: Recording, found: Differences, lost: set[str], pause: int
    ) -> str:
        is_leak = any(step <= pause for step in found.metrics.values())
        when = "as a worker's second trial" if is_leak else "after a pause"
        lines = [
            f"At step {step}, {name} is {straight.metrics.get(step, {}).get(name)} when trained "
            f"straight, but {paused.metrics.get(step, {}).get(name)} {when}."
            for name, step in sorted(found.metrics.items())
        ]
        if found.objects:
            lines.append(f"The final state of {', '.join(sorted(found.objects))} differs {when}.")
        if found.files:
            lines.append(f"These files differ {when}: {', '.join(sorted(found.files)[:10])}.")
        if is_leak:
            advice = (
                "Keep what a trial changes out of module variables, or set resources.fresh_process."
            )
            return "\n".join([*lines, advice])
        if lost:
            lines.append(f"Not saved: {', '.join(sorted(lost))}.")
        where = "in RUNGWAY_CHECKPOINT_DIR" if self._spec.trial.command else "with trial.track"
        return "\n".join([*lines, f"Save all that training changes {where}."])


def _after(job: Job, paused: Recording) -> Job:
    """Return the job that continues from where this one was paused."""
    if paused.checkpoint and paused.checkpoint.get("is_resumable", True):
        name = paused.checkpoint["name"]
        return job | {"checkpoint": name, "start_step": paused.step, "inherited": False}
    return job


def _joined(earlier: Recording, later: Recording) -> Recording:
    later.metrics = earlier.metrics | later.metrics
    later.variables = earlier.variables | later.variables
    return later
