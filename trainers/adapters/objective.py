"""Runs an Optuna objective. It gets Optuna's own `Trial`, in a study that holds only that trial.

Stored experiments have pickled `Objective`, so its name and its fields must stay.
"""

import contextlib
import math
import os
import socket
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from rungway.common import size_limits
from rungway.common.adapted import NOT_FINITE, OPTUNA_NOTE, OPTUNA_STEP, VIOLATION, violation
from rungway.common.distributions import as_json, suggestions_of
from rungway.common.protocol import Ending, LateNotes
from rungway.trainers.adapters.shared_files import SharedFiles
from rungway.trainers.channel.job_channel import JobChannel
from rungway.trainers.common.messages import Messages
from rungway.trainers.kinds.function import RunningTrial, Unwind

_RETURNS_WHEN_PRUNED = (
    "the objective returns a value after should_prune() was true. Such a trial counts as pruned, "
    "and that value is not kept"
)
_SHARED_FILE = (
    "several trials save {path}, so one may load another's model. Put trial.number in its name, "
    "or set n_jobs=1"
)
_SPARSE_STEPS = (
    "the pruner's steps are counted in calls of report(), and this objective's `step` grows faster "
    "than that, so pruning begins later than under Optuna"
)


@dataclass
class Objective:
    """An objective, with what `Study.optimize` was given for it."""

    __wrapped__: Callable[[optuna.Trial], Any]
    study_name: str = "study"
    study_attributes: Mapping[str, Any] = field(default_factory=dict)
    trial_attributes: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    catch: tuple[type[Exception], ...] = ()
    pruner: optuna.pruners.BasePruner | None = None
    """One that needs only the trial's own values."""
    constraints: Callable[[FrozenTrial], Sequence[float]] | None = None
    origin: tuple[str, str] | None = None
    """The host and the working folder of the script."""

    def __call__(self, trial: optuna.Trial) -> Any:
        return self.__wrapped__(trial)


class _ProposalSampler(optuna.samplers.RandomSampler):
    """Answers from the job's parameters, and at random where they have nothing that fits."""

    def __init__(self, running: RunningTrial) -> None:
        super().__init__(seed=running.seed % 2**32)
        self._proposed, self._is_given = running.params, running.is_given

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        # It is drawn in any case, so that a retry gets the same later values.
        drawn = super().sample_independent(study, trial, param_name, param_distribution)
        if param_name not in self._proposed:
            return drawn
        value, within = self._proposed[param_name], param_distribution
        if isinstance(within, CategoricalDistribution):
            equal = [each for each in within.choices if as_json(each) == value]
            if self._is_given and not equal:
                raise ValueError(f"{value!r} was given for {param_name}, and is not a choice")
            equal.sort(key=lambda each: isinstance(each, bool) != isinstance(value, bool))
            return next(iter(equal), drawn)
        if self._is_given:
            return value
        bounds: Any = within
        if isinstance(value, bool) or not isinstance(value, int | float):
            return drawn
        if bounds.step:
            value = bounds.low + round((value - bounds.low) / bounds.step) * bounds.step
            value = bounds.high if math.isclose(value, bounds.high) else value
        return value if bounds.low <= value <= bounds.high else drawn


class _LoneStudy(optuna.Study):
    """Refuses what would need the other trials, which are not on this worker."""

    on_stop: Callable[[], None]

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "under Rungway an objective cannot read or add the study's other trials; use a callback"
        )

    get_trials = _get_best_trial = add_trial = enqueue_trial = set_user_attr = _refuse

    def stop(self) -> None:
        self.on_stop()


class _Storage(optuna.storages.InMemoryStorage):
    """Tells of the system attributes that Optuna's add-ons set, such as those of artifacts."""

    on_attributes: Callable[[dict[str, Any]], None]

    def set_trial_system_attr(self, trial_id: int, key: str, value: Any) -> None:
        super().set_trial_system_attr(trial_id, key, value)
        self.on_attributes(self.get_trial_system_attrs(trial_id))


class _Trial(optuna.Trial):
    """Passes what the objective does on to the running trial."""

    def __init__(self, objective: Objective, running: RunningTrial) -> None:
        storage, modes = _Storage(), running.spec.goals.objectives.values()
        directions = [optuna.study.StudyDirection[f"{mode}imize".upper()] for mode in modes]
        with _quiet():
            id = storage.create_new_study(directions, objective.study_name)
        for key, value in objective.study_attributes.items():
            storage.set_study_user_attr(id, key, value)
        pruner = objective.pruner or optuna.pruners.NopPruner()
        study = _LoneStudy(objective.study_name, storage, _ProposalSampler(running), pruner)
        study.on_stop = lambda: self.note_own(stop=True)
        storage.on_attributes = lambda attributes: self.note_own(system=attributes)
        self._running, self._steps = running, running.steps()
        self._has_own_pruner = objective.pruner is not None
        self._own: dict[str, Any] = {}
        self._reports, self._is_open = 0, False  # whether the open step has a report
        self._last = 0.0  # the latest reported value
        self.late: Messages | None = None  # once the scheduler has pruned it
        super().__init__(study, storage.create_new_trial(id))
        self._cached_frozen_trial.number = running.number
        next(self._steps)
        self._send_params()
        for key, value in objective.trial_attributes.get(running.number, {}).items():
            self.set_user_attr(key, value)

    def _send_params(self) -> None:
        frozen = self._cached_frozen_trial
        self._running.hooks.messages.suggested = suggestions_of(frozen.params, frozen.distributions)

    def _suggest(self, name: str, distribution: BaseDistribution) -> Any:
        if not (isinstance(name, str) and 0 < len(name) <= 128 and name.isprintable()):
            raise ValueError(f"a parameter's name is 1 to 128 printable characters, not {name!r}")
        if len(getattr(distribution, "choices", ())) > size_limits.CHOICES:
            raise ValueError(f"{name} has over {size_limits.CHOICES} choices; suggest an index")
        if len(self._cached_frozen_trial.params.keys() | {name}) > size_limits.PARAMETERS:
            raise ValueError(f"a trial can have up to {size_limits.PARAMETERS} parameters")
        value = super()._suggest(name, distribution)
        self._send_params()
        return value

    def set_user_attr(self, key: str, value: Any) -> None:
        super().set_user_attr(key, value)
        (self.late or self._running.hooks.messages).note({key: value})

    def set_constraint(self, key: str, value: float) -> None:
        if VIOLATION not in self._running.spec.goals.names:
            fix = f"give the spec `constraints: {{{VIOLATION}: {{max: 0}}}}`"
            raise NotImplementedError(f"this search does not expect set_constraint; {fix}")
        super().set_constraint(key, value)

    def note_own(self, **facts: object) -> None:
        self._own |= facts
        (self.late or self._running.hooks.messages).note({OPTUNA_NOTE: self._own})

    def report(self, value: float, step: int) -> None:
        is_repeat = step in self._cached_frozen_trial.intermediate_values
        super().report(value, step)
        if not is_repeat:
            self._reports += 1
            if step > 2 * self._reports + 1 and self._running.spec.scheduler.first_rung > 1:
                self._running.hooks.messages.warn(_SPARSE_STEPS)
            self._last = float(value)
            name = self._running.spec.metric if math.isfinite(self._last) else NOT_FINITE
            self.add_step({name: self._last, OPTUNA_STEP: int(step)})

    def add_step(self, metrics: Mapping[str, float]) -> None:
        if self._is_open:
            self._close_step(is_judged=False)
        self._running.report(metrics)
        self._is_open = True

    def _close_step(self, is_judged: bool) -> None:
        self._is_open, self._running.is_judged = False, is_judged
        if next(self._steps, None) is None:
            raise ValueError(
                "the objective has more reports than max_steps, less one for its value"
            )

    def should_prune(self) -> bool:
        if super().should_prune() or self.late:
            return True
        if not math.isfinite(self._last):  # An infinite loss may be only a starting value.
            return math.isnan(self._last) and not self._has_own_pruner
        try:
            if self._is_open:
                self._close_step(is_judged=True)
        except Unwind:
            if self._running.outcome != "reached":
                raise
            self.late = Messages()
        return self.late is not None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    yield
    optuna.logging.set_verbosity(level)


def run_objective(function: Callable[[optuna.Trial], Any], running: RunningTrial) -> None:
    objective = function if isinstance(function, Objective) else Objective(function)
    host, folder = objective.origin or ("", "")
    shared = None
    if host == socket.gethostname() and os.path.isdir(folder):
        os.chdir(folder)  # Under Optuna, relative paths start there.
        shared = SharedFiles() if running.spec.limits.concurrent != 1 else None
    warnings.filterwarnings("ignore", "Choices for a categorical distribution should be")
    trial, warning = _Trial(objective, running), ""
    try:
        returned = objective(trial)
        if shared and (path := shared.saved_again()):
            running.hooks.messages.warn(_SHARED_FILE.format(path=path))
        if trial.late is None:
            trial.add_step(_final_metrics(objective, trial, returned, running))
        warning = _RETURNS_WHEN_PRUNED
    except optuna.TrialPruned as pruned:
        if trial.late is None:
            trial.note_own(has_ended=True)
            running.stop(str(pruned) or "it pruned itself")
    except _NoValue:
        raise
    except Exception as error:
        if not isinstance(error, objective.catch):
            kind = type(error)
            trial.note_own(error=[kind.__module__, kind.__qualname__, str(error)[:2000]])
        raise
    finally:
        if trial.late and isinstance(running.channel, JobChannel):
            trial.note_own(has_ended=True)
            trial.late.attach_to(said := Ending(outcome="reached"))
            late = LateNotes(trial=running.number, notes=said["notes"])
            running.channel.add_to_ended(late, warning)


class _NoValue(TypeError):
    """The trial fails, but the study goes on, as it does under Optuna."""


def _final_metrics(
    objective: Objective, trial: _Trial, returned: Any, running: RunningTrial
) -> dict[str, float]:
    names = list(running.spec.goals.objectives)
    try:
        values = returned if isinstance(returned, Sequence) else [returned]
        metrics = dict(zip(names, map(float, values), strict=True))
    except (TypeError, ValueError):
        wanted = f"{len(names)} numbers" if len(names) > 1 else "a number"
        raise _NoValue(f"the objective returned {returned!r:.80}, and not {wanted}") from None
    found = list(trial.constraints.values())
    if objective.constraints:
        computed = list(map(float, objective.constraints(trial._cached_frozen_trial)))
        trial.note_own(constraints=computed)
        found += computed
    if VIOLATION in running.spec.goals.names:
        metrics[VIOLATION] = violation(found)
    return metrics
