"""How much faster a kind of trial trains in a stack, by a short measurement."""

import copy
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from rungway.trainers.common import randomness
from rungway.trainers.packs.epochs import Lesson, fused_updates
from rungway.trainers.packs.kinds import Fit
from rungway.trainers.packs.stack import Stack
from rungway.trainers.recipes.supervised.solo import Solo
from rungway.trainers.recipes.supervised.training import Materials

# A CPU that takes so long over a batch is computing, and has no overhead left for fusing to save.
_BUSY_SECONDS = 0.05
_TIMED_BATCHES = 3
_NOISE = 1.05


@dataclass
class Speed:
    batch_seconds: float
    """Of one trial alone."""
    batches: int
    gains: dict[int, float] = field(default_factory=dict)

    @property
    def epoch_seconds(self) -> float:
        return self.batch_seconds * self.batches

    def gain(self, members: int) -> float:
        """That of the nearest smaller size that was measured."""
        return self.gains.get(max((n for n in self.gains if n <= members), default=0), 1)

    def best_size(self, most: float = math.inf) -> int:
        """The smallest that is about as good as any."""
        gains = {1: 1.0} | {size: gain for size, gain in self.gains.items() if size <= most}
        return min(size for size, gain in gains.items() if gain * _NOISE >= max(gains.values()))


def _quickest(updates: Iterator[object], device: torch.device) -> float:
    """After the batches that set things up: one, and on a GPU those up to the graph's capture."""
    # Workers measure while others start. The thread's own clock leaves out their turns on its core.
    times, clock = [], time.thread_time if device.type == "cpu" else time.perf_counter
    for _ in range(_TIMED_BATCHES + (4 if device.type == "cuda" else 1)):
        began = clock()
        next(updates)
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(max(clock() - began, 1e-6))
        if device.type == "cpu" and len(times) > 1 and min(times) > _BUSY_SECONDS:
            break
    return min(times)


def _full_batches(epochs: Iterator[Iterator[object]], materials: Materials) -> Iterator[object]:
    """A short last batch would flatter whoever meets it."""
    full = max(len(materials.training.source) // materials.training.size, 1)
    return itertools.chain.from_iterable(itertools.islice(epoch, full) for epoch in epochs)


def measure_alone(materials: Materials) -> Speed:
    model, task, training, *_ = materials
    solo, epoch = Solo(copy.deepcopy(model), task), training.shuffled(0, 0)
    with randomness.seeded(0):
        epochs = (solo.updates(epoch) for _ in itertools.count())
        seconds = _quickest(_full_batches(epochs, materials), task.device)
    training.take_wait()
    return Speed(seconds, len(epoch.batches))


def is_busy(speed: Speed, device: torch.device) -> bool:
    return device.type == "cpu" and speed.batch_seconds > _BUSY_SECONDS


def measure_stack(
    speed: Speed, stack: Stack, materials: Materials, fit: Fit, most: int, seconds: float
) -> None:
    """Doubles the size until that gains nothing, or the `seconds` are spent. `stack` is empty."""
    deadline, size, stalls = time.perf_counter() + seconds, 2, 0
    solo = Solo(copy.deepcopy(materials.model), materials.task)
    params = {"clip_norm": materials.task.clip_norm}
    while size <= most and stalls < 2 and (size == 2 or time.perf_counter() < deadline):
        lessons = [Lesson(seed, 1, 1, params, 0, fit.dropout_rates) for seed in range(size)]
        try:
            stack.seat([*stack.seated, *(copy.copy(solo) for _ in lessons[len(stack.seated) :])])
            epochs = (fused_updates(stack, lessons, materials.training) for _ in itertools.count())
            together = _quickest(_full_batches(epochs, materials), stack.device)
        except torch.OutOfMemoryError:
            break
        gain = size * speed.batch_seconds / together
        stalls = stalls + 1 if gain < _NOISE * max(speed.gains.values(), default=0) else 0
        speed.gains[size], size = gain, 2 * size
    materials.training.take_wait()
    stack.seat([])
