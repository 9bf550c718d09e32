"""An example sampler and scheduler. `pip install ./examples/plugin` registers them."""

import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rungway.plugins import (
    Event,
    Move,
    Opened,
    Promoted,
    Result,
    Sampler,
    Scheduler,
    Setup,
    Stopped,
    TrialEvent,
)


class Climber(Sampler):
    """Draw some of the leader's parameters afresh, and keep the rest."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.params: dict[int, dict[str, Any]] = {}
        self.leader: tuple[int, float, int] | None = None

    def observe(self, event: Event) -> None:
        if isinstance(event, Opened):
            self.params[event.trial] = event.params
        elif isinstance(event, Result) and event.is_valid:
            standing = (-event.step, self.setup.ordering.key(event.metrics), event.trial)
            self.leader = min(self.leader or standing, standing)

    def propose(self, number: int) -> Iterator[dict[str, Any]]:
        generator = random.Random(f"{self.setup.seed}/{number}")
        while self.leader:
            best = self.params[self.leader[2]]
            kept = {name: value for name, value in best.items() if generator.random() < 0.5}
            yield self.setup.space.draw(generator, kept)


class MedianRule(Scheduler):
    """At regular steps, stop a trial that is worse than the median of the earlier trials."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.every: int = setup.options.get("every", 1)
        self.keys: dict[int, list[float]] = defaultdict(list)

    def next_stop(self, trial: int, step: int) -> int:
        return min(step + self.every, self.setup.max_steps)

    def observe(self, event: TrialEvent) -> None:
        if isinstance(event, Result) and event.outcome == "reached":
            self.keys[event.step].append(self.setup.ordering.key(event.metrics))

    def verdict(self, result: Result) -> Move:
        if self.setup.ordering.key(result.metrics) > statistics.median(self.keys[result.step]):
            return Stopped(result.trial, f"worse than the median at step {result.step}")
        return Promoted(result.trial, self.next_stop(result.trial, result.step))
