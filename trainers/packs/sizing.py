"""How many trials a pack holds."""

import math
import os

import psutil
import torch

from rungway.common import size_limits
from rungway.trainers.common.memory import room_for_a_rank
from rungway.trainers.common.spec import ResourcesView, WorkerSpec
from rungway.trainers.packs.speed import Speed

WORTHWHILE_GAIN = 1.2
_POINTLESS_GAIN = 1.1
_REVIEW_SECONDS = 1.0
_LONGEST_ROUND_SECONDS = 20
_SHARE_OF_TIME_LIMIT = 1 / 4
_TIME_MARGIN = 1.3  # as the search's own


def free_memory(resources: ResourcesView) -> float:
    """Return this worker's share of the free memory, less a margin."""
    if resources.gpus:
        room = room_for_a_rank(torch.device("cuda"), resources.gpus)
        return 0.7 * max(room - torch.cuda.memory_allocated(), 0)
    share = min(resources.cpus / (os.cpu_count() or 1), 1)
    return 0.5 * psutil.virtual_memory().available * share


def longest_round(spec: WorkerSpec, most: float = _LONGEST_ROUND_SECONDS) -> float:
    """Return the most seconds that a round may take.

    No member's step ends before the round does, and under a time limit some trials must finish.
    """
    limit = (spec.limits.time or math.inf) * _SHARE_OF_TIME_LIMIT / spec.max_steps
    return float(min(most, limit))


class RoundTimes:
    """How long a round takes at each size, so that a pack can narrow as its time runs out."""

    def __init__(self, alone: float, max_steps: int) -> None:
        """`alone` is an estimate of the seconds that a step takes one trial by itself."""
        self.alone = self._estimate = alone
        self._max_steps = max_steps
        self._for_another = 0.0

    def note(self, members: int, seconds: float) -> None:
        self.alone = min(max(self._estimate, seconds / members), seconds)
        if members > 1:
            self._for_another = (seconds - self.alone) / (members - 1)
        else:
            self.alone = self._estimate = seconds

    def size_within(self, seconds_left: float) -> float:
        """Return the most members among which a new one would still be trained to the end."""
        spare = seconds_left / _TIME_MARGIN / self._max_steps - self.alone
        if spare <= 0:
            return 1
        return 1 + spare // self._for_another if self._for_another else math.inf


class PackSizer:
    """Resizes a pack, by whether real rounds gain what the first measurement promised."""

    def __init__(self, speed: Speed, round_seconds: float) -> None:
        self._speed = speed
        self._round_seconds = round_seconds
        self._spent = self._worth = 0.0

    def may_gain(self, members: int) -> bool:
        return self._speed.gain(members) > 1

    def note(self, seconds: float, gain: float, members: int) -> None:
        """Record one work unit of a pack with this many `members`.

        A pack that is too small to be expected to gain is ignored.
        """
        if self._speed.gain(members) >= WORTHWHILE_GAIN:
            self._spent += seconds
            self._worth += seconds * gain

    def next_size(self, size: int, members: int, groups: int, seconds: float, is_over: bool) -> int:
        """Return the pack's next size, or 0 if packing does not pay.

        `seconds` is the time so far in a round, in which the stacks go first.
        """
        by_time = int(members * self._round_seconds / max(seconds, 1e-6))
        is_pointless = self._worth < _POINTLESS_GAIN * self._spent
        if is_over and by_time < min(size, members) / 2:
            return max(by_time, 1)
        if self._spent < _REVIEW_SECONDS or not (is_over or is_pointless):
            return size
        self._spent = self._worth = 0
        # Each group of alike trials may fill a stack of its own.
        larger = min(self._speed.best_size() * groups, by_time, size_limits.PACK)
        if is_over and groups < members and members > size / 2 and larger > 1.5 * size:
            return larger
        return 0 if is_pointless else size
