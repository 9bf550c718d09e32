"""The metrics of a function's open step, and which of its reports may be ranked."""

from collections.abc import Mapping
from typing import Any

from rungway.trainers.common.metrics import MetricChecker
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.frameworks.hooks import Hooks
from rungway.wire import Metrics


class OpenStepMetrics:
    def __init__(self, spec: WorkerSpec, hooks: Hooks) -> None:
        self.values: Metrics = {}
        self.has_diverged = False
        self.reports_before_the_loop = 0  # of the objective
        self._objective = spec.metric
        self._is_supplied = self._objective in spec.supplied_metrics
        self._checker = MetricChecker(self._objective, spec.derived_metrics)
        self._hooks = hooks
        self._validated: Metrics | None = None  # this step's record among the validations
        self._last_value: tuple[int, object] | None = None  # in the loop, with its step
        self._afterwards: Metrics = {}

    def add_before_the_loop(self, reported: Mapping[str, Any], is_repeat: bool) -> None:
        """Add a report from the set-up.

        With `is_repeat` it is only checked, since the first job has already stored it with step 1.
        """
        cleaned = self._checker.clean(reported)
        self.reports_before_the_loop += self._objective in cleaned
        if not is_repeat:
            self._merge(cleaned)

    def begin_loop(self) -> None:
        """Drop the objective's value from before the loop: an untrained model is never ranked."""
        self.values.pop(self._objective, None)

    def add(self, reported: Mapping[str, Any], step: int) -> None:
        self._merge(cleaned := self._checker.clean(reported))
        if self._objective in cleaned:
            self._last_value = step, cleaned[self._objective]
        validations = self._hooks.validations
        if self._hooks.records_validations or not validations.models:
            return
        if self._objective in cleaned:
            self._validated = dict(self.values)
            validations.record(validations.weights(), self._validated)
        elif self._validated is not None:
            self._validated |= cleaned

    def add_after_the_loop(self, reported: Mapping[str, Any]) -> None:
        self._merge(cleaned := self._checker.clean(reported))
        self._afterwards |= cleaned

    def _merge(self, cleaned: Metrics) -> None:
        if not self.has_diverged:
            self.values |= cleaned
            self.has_diverged = self._checker.diverges(cleaned)

    def next_step(self) -> None:
        self.values, self._validated = {}, None

    @property
    def can_be_judged(self) -> bool:
        """Whether this step has the objective, or no later one will bring it."""
        return self._is_supplied or self._objective in self.values or self._checker.is_misspelt

    def settle(self, last_step: int) -> None:
        """Make the last value that of the final weights, once the function has returned."""
        if self._is_supplied or self.has_diverged:
            return
        name = self._objective
        validations = self._hooks.validations
        warn = self._hooks.messages.warn
        known = (
            validations.history.get(validations.weights() or b"") if validations.history else None
        )
        step, value = self._last_value or (None, None)
        if name in self._afterwards:
            is_replaced = step is not None or validations.history
            if is_replaced and self._afterwards[name] != (known or {}).get(name, value):
                warn(
                    f"a report after the loop replaces the last {name}, and is ranked in its "
                    "place. If it is a test score, give it a name of its own"
                )
        elif known is not None:
            if known is not validations.history.get(validations.latest or b"") or step != last_step:
                self.values |= known | self._afterwards
        elif validations.history or (step is not None and step < last_step):
            warn(
                f"training goes on after the last report of {name}, so that value is not the final "
                "model's. Validate in the last step, after the last change to the weights"
            )
