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
        stale: defaultdict[int, dict[int, Metrics]] = defaultdict(dict)
        for (number, at), metrics in derived.items():
            if metrics != self._stored.get((number, at)):
                stale[number][at] = metrics
        latest = {number: metrics for (number, _), metrics in derived.items()}
        writer, id = self._writer, trial.experiment
        held = {row.number: row for row in writer.trials_among(id, stale)}
        held |= {**running, trial.number: trial}
        stored, revised = writer.results_at(id, stale), []
        for number, steps in stale.items():
            for at in (at for at in steps if at > held[number].start_step):
                known = stored.get((number, at))
                if (merged := (known or {}) | steps[at]) != known:
                    revised.append((number, at, merged, self._score(merged)))
        writer.replace_results(id, revised)
        bests = writer.best_results(id, stale)
        for number in stale:
            self._revise(held[number], bests.get(number, (None, None)), latest[number])
        self._stored = derived
        return trial.metrics

    def _revise(
        self, trial: TrialRow, best: tuple[int | None, float | None], latest: Metrics
    ) -> None:
        before = trial.best_step, trial.best_score, trial.metrics, trial.score
        trial.best_step, trial.best_score = best
        if trial.state not in ("failed", "diverged"):
            trial.metrics = trial.metrics | latest
            trial.score = self._score(trial.metrics)
        if before != (trial.best_step, trial.best_score, trial.metrics, trial.score):
            self._writer.save(trial)

    def _score(self, metrics: Metrics) -> float | None:
        goals = self._spec.goals
        return goals.score(self._spec.metric, metrics) if goals.is_eligible(metrics) else None
