"""Stores the metrics that a search itself works out. A new result may change those of all."""

from collections import defaultdict
from collections.abc import Mapping

from rungway.search.search import Point, Search
from rungway.service.store.rows import TrialRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec
from rungway.wire import Metrics


class DerivedMetrics:
    def __init__(self, ledger: StoreWriter, spec: Spec, search: Search) -> None:
        self._ledger, self._spec, self._search = ledger, spec, search
        self._stored: Mapping[Point, Metrics] = {}

    def settle(self, trial: TrialRow, step: int, running: Mapping[int, TrialRow]) -> Metrics:
        """Returns the metrics of `trial`'s result. The rows of `running` trials are in memory."""
        appraised = self._search.appraise(trial.number, step)
        changed: defaultdict[int, dict[int, Metrics]] = defaultdict(dict)
        for (number, at), metrics in appraised.items():
            if metrics != self._stored.get((number, at)):
                changed[number][at] = metrics
        latest = {number: metrics for (number, _), metrics in appraised.items()}
        held = {**running, trial.number: trial}
        for number, steps in changed.items():
            row = held.get(number) or self._ledger.trial(trial.experiment, number)
            self._revise(row, steps, latest[number])
        self._stored = appraised
        return trial.metrics

    def _revise(self, trial: TrialRow, steps: Mapping[int, Metrics], latest: Metrics) -> None:
        ledger = self._ledger
        for step, metrics in steps.items():
            if step > trial.start_step:
                merged = ledger.take_result(trial, step) | metrics
                ledger.add_results(trial, [(step, merged, self._score(merged))])
        trial.best_step, trial.best_score = ledger.best_result(trial)
        if trial.state not in ("failed", "diverged"):
            trial.metrics = trial.metrics | latest
            trial.score = self._score(trial.metrics)
        ledger.save(trial)

    def _score(self, metrics: Metrics) -> float | None:
        goals = self._spec.goals
        return goals.score(self._spec.metric, metrics) if goals.admits(metrics) else None
