"""How many trials a pack holds."""

import os
from collections.abc import Mapping
from typing import Any

import psutil
import torch

from rungway.common import size_limits
from rungway.trainers.packs.speed import Speed

WORTHWHILE_GAIN = 1.2
_POINTLESS_GAIN = 1.1
_REVIEW_SECONDS = 1.0
_LONGEST_ROUND_SECONDS = 20
_SHARE_OF_TIME_LIMIT = 1 / 4


def free_memory(resources: Mapping[str, Any]) -> float:
    """This worker's part of it, less a margin."""
    if resources["gpus"]:
        free, total = torch.cuda.mem_get_info()
        return 0.7 * min(free, total * float(resources["gpus"]))
    share = min(float(resources["cpus"]) / (os.cpu_count() or 1), 1)
    return 0.5 * psutil.virtual_memory().available * share


def longest_round(spec: Mapping[str, Any]) -> float:
    """No member's step ends before the round does. Under a time limit, some must reach the end."""
    limit = spec["limits"].get("time", float("inf")) * _SHARE_OF_TIME_LIMIT / spec["max_steps"]
    return float(min(_LONGEST_ROUND_SECONDS, limit))


class Review:
    """Watches whether real rounds gain what the first measurement promised."""

    def __init__(self, speed: Speed, round_seconds: float) -> None:
        self._speed = speed
        self._round_seconds = round_seconds
        self._spent = self._worth = 0.0

    def may_gain(self, members: int) -> bool:
        return self._speed.gain(members) > 1

    def note(self, seconds: float, gain: float, members: int) -> None:
        """Of one unit, in a pack of so many `members`. A small pack is not expected to gain."""
        if self._speed.gain(members) >= WORTHWHILE_GAIN:
            self._spent += seconds
            self._worth += seconds * gain

    def next_size(self, size: int, members: int, kinds: int, seconds: float, is_over: bool) -> int:
        """After `seconds` of a round, in which stacks go first. 0 if packing is pointless."""
        by_time = int(members * self._round_seconds / max(seconds, 1e-6))
        is_pointless = self._worth < _POINTLESS_GAIN * self._spent
        if is_over and by_time < min(size, members) / 2:
            return max(by_time, 1)
        if self._spent < _REVIEW_SECONDS or not (is_over or is_pointless):
            return size
        self._spent = self._worth = 0
        # Where kinds recur, each may fill a stack of its own.
        wider = min(self._speed.best_size() * kinds, by_time, size_limits.PACK)
        if is_over and kinds < members and members > size / 2 and wider > 1.5 * size:
            return wider
        return 0 if is_pointless else size
