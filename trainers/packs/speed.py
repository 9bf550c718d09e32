"""Measuring how much faster trials train in a stack than alone."""

import copy
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from rungway.trainers.common import randomness
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.packs.epochs import EpochPlan, fused_updates
from rungway.trainers.packs.fusability import Fusability
from rungway.trainers.packs.stack import Stack
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.recipes.supervised.training import TrainingSetup

# A CPU that takes so long over a batch is computing, and has no overhead left for fusing to save.
_BUSY_SECONDS = 0.05
_TIMED_BATCHES = 3
_NOISE = 1.05


@dataclass
class Speed:
    batch_seconds: float
    """The time of one batch, for one trial alone."""
    batches: int
    gains: dict[int, float] = field(default_factory=dict)

    @property
    def epoch_seconds(self) -> float:
        return self.batch_seconds * self.batches

    def gain(self, members: int) -> float:
        """Return the speed-up that was measured for this size, or for the nearest smaller one."""
        return self.gains.get(max((n for n in self.gains if n <= members), default=0), 1)

    def best_size(self, most: float = math.inf) -> int:
        """Return the smallest size that is about as fast as any."""
        gains = {1: 1.0} | {size: gain for size, gain in self.gains.items() if size <= most}
        return min(size for size, gain in gains.items() if gain * _NOISE >= max(gains.values()))


def _quickest(updates: Iterator[object], device: torch.device) -> float:
    """Return the time of the quickest batch.

    Extra batches are run for the warm-up, up to the first that a stack replays.
    """
    # Other workers may be starting. The thread's own clock leaves out their time on its core.
    times, clock = [], time.thread_time if device.type == "cpu" else time.perf_counter
    for _ in range(_TIMED_BATCHES + (4 if device.type == "cuda" else 3)):
        began = clock()
        next(updates)
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(max(clock() - began, 1e-6))
        if device.type == "cpu" and len(times) > 1 and min(times) > _BUSY_SECONDS:
            break
    return min(times)


def _full_batches(epochs: Iterator[Iterator[object]], setup: TrainingSetup) -> Iterator[object]:
    """Yield only the full batches, since a short last one would look faster than it is."""
    full = max(len(setup.training.source) // setup.training.size, 1)
    return itertools.chain.from_iterable(itertools.islice(epoch, full) for epoch in epochs)


def measure_alone(setup: TrainingSetup) -> Speed:
    model, task, training, *_ = setup
    learner, epoch = SingleProcessLearner(copy.deepcopy(model), task), training.shuffled(0, 0)
    with randomness.seeded(0):
        epochs = (learner.updates(epoch) for _ in itertools.count())
        seconds = _quickest(_full_batches(epochs, setup), task.device)
    training.take_wait()
    return Speed(seconds, len(epoch.batches))


def is_busy(speed: Speed, device: torch.device) -> bool:
    return device.type == "cpu" and speed.batch_seconds > _BUSY_SECONDS


def measure_stack(
    speed: Speed,
    stack: Stack,
    setup: TrainingSetup,
    fusability: Fusability,
    most: int,
    seconds: float,
) -> None:
    """Time an empty stack at doubling sizes, until that gains nothing or `seconds` pass."""
    deadline, size, stalls = time.perf_counter() + seconds, 2, 0
    learner = SingleProcessLearner(copy.deepcopy(setup.model), setup.task)
    params = {"clip_norm": setup.task.clip_norm}
    while size <= most and stalls < 2 and (size == 2 or time.perf_counter() < deadline):
        plans = [EpochPlan(seed, 1, 1, params, 0, fusability.dropout_rates) for seed in range(size)]
        try:
            stack.set_members(
                [*stack.members, *(copy.copy(learner) for _ in plans[len(stack.members) :])]
            )
            epochs = (fused_updates(stack, plans, setup.training) for _ in itertools.count())
            together = _quickest(_full_batches(epochs, setup), stack.device)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            break
        gain = size * speed.batch_seconds / together
        stalls = stalls + 1 if gain < _NOISE * max(speed.gains.values(), default=0) else 0
        speed.gains[size], size = gain, 2 * size
    setup.training.take_wait()
    stack.set_members([])
