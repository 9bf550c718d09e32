"""Warns when a search's results show that it cannot find anything."""

from rungway.common.adapted import ITERATION
from rungway.search.events import Opened, Result, StoredEvent, Suggested
from rungway.service.store.rows import ExperimentRow, TrialRow
from rungway.spec.experiment import Spec
from rungway.wire import Params, Value

_ENOUGH = 3  # configurations with one value
_NO_EFFECT = "the parameters seem to change nothing: "
_UNTRAINED = (
    ", and that its first value is not from before training. If it is, add a `step` pattern to "
    "trial.metrics, and `step_numbers: printed`"
)


class Diagnosis:
    """Looks at the first result of each configuration, until two of them differ."""

    row: ExperimentRow
    """Where its warnings go. It is set once the stored events have been observed."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._waiting: dict[int, Params] = {}  # the trials that have no result yet
        self._alike: list[Params] = []
        self._first: tuple[int, Value] | None = None
        # A league's first ratings are all the same, and so is what stands in for Tune's metric.
        self._varies = bool(spec.derived) or spec.metric == ITERATION
        self._has_value = False

    def observe(self, event: StoredEvent) -> None:
        if isinstance(event, Result):
            self._has_value |= event.is_valid
        if self._varies:
            return
        if (isinstance(event, Opened) and event.parent is None) or (
            isinstance(event, Suggested) and event.trial in self._waiting
        ):
            self._waiting[event.trial] = event.params
        elif isinstance(event, Result) and event.trial in self._waiting:
            params, value = self._waiting.pop(event.trial), event.metrics.get(self._spec.metric)
            if event.is_valid and value is not None:
                self._first = self._first or (event.step + event.overrun, value)
                self._varies = value != self._first[1]
                if len(self._alike) < _ENOUGH and params not in self._alike:
                    self._alike.append(params)

    def review(self) -> None:
        """Add the warning, or take it back, after the events so far."""
        if self._varies and self._alike:
            self.row.warnings = [w for w in self.row.warnings if not w.startswith(_NO_EFFECT)]
            self._alike = []
        elif self._first and len(self._alike) == _ENOUGH:
            step, value = self._first
            trial = self._spec.trial
            may_be_untrained = trial.metrics and not trial.step_numbers
            self.row.warn(
                f"{_NO_EFFECT}every configuration so far gave {self._spec.metric} {value} at step "
                f"{step}. Check that the code uses them{_UNTRAINED if may_be_untrained else ''}"
            )

    def watch(self, trial: TrialRow, stop_step: int) -> None:
        """Warn if a trial is far past its rung, and none has had a value to be judged by."""
        spec = self._spec
        is_late = stop_step < trial.step and 2 * trial.step > spec.max_steps
        if is_late and not (self._has_value or spec.derived or spec.metric in trial.metrics):
            self.row.warn(
                f"half of max_steps passed with no {spec.metric}, so trials cannot be stopped "
                f"early; they report {', '.join(trial.metrics)[:200] or 'nothing'}"
            )
