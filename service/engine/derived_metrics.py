"""Stores the metrics that a search computes, such as ratings. One result may change them all."""

from collections import defaultdict
from collections.abc import Mapping

from rungway.search.search import Search, TrialStep
from rungway.service.store.rows import TrialRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec
from rungway.wire import Metrics


class DerivedMetrics:
    def __init__(self, writer: StoreWriter, spec: Spec, search: Search) -> None:
        self._writer, self._spec, self._search = writer, spec, search
        self._stored: Mapping[TrialStep, Metrics] = {}

    def update(self, trial: TrialRow, step: int, running: Mapping[int, TrialRow]) -> Metrics:
        """Store what a new result changes, and return that result's metrics.

        The rows of the `running` trials are in memory, and are changed there.
        """
        derived = self._search.derive_metrics(trial.number, step)
        changed: defaultdict[int, dict[int, Metrics]] = defaultdict(dict)
        for (number, at), metrics in derived.items():
            if metrics != self._stored.get((number, at)):
                changed[number][at] = metrics
        latest = {number: metrics for (number, _), metrics in derived.items()}
        held = {**running, trial.number: trial}
        for number, steps in changed.items():
            row = held.get(number) or self._writer.trial(trial.experiment, number)
            self._revise(row, steps, latest[number])
        self._stored = derived
        return trial.metrics

    def _revise(self, trial: TrialRow, steps: Mapping[int, Metrics], latest: Metrics) -> None:
        writer = self._writer
        for step, metrics in steps.items():
            if step > trial.start_step:
                merged = writer.take_result(trial, step) | metrics
                writer.add_results(trial, [(step, merged, self._score(merged))])
        trial.best_step, trial.best_score = writer.best_result(trial)
        if trial.state not in ("failed", "diverged"):
            trial.metrics = trial.metrics | latest
            trial.score = self._score(trial.metrics)
        writer.save(trial)

    def _score(self, metrics: Metrics) -> float | None:
        goals = self._spec.goals
        return goals.score(self._spec.metric, metrics) if goals.is_eligible(metrics) else None
