"""A worker's stacks, one for each group of alike trials, and whether they are worth using."""

import time
from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass

import torch

from rungway.common import size_limits
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.packs.fusability import Fusability, verified_stack
from rungway.trainers.packs.graphs import CudaStream
from rungway.trainers.packs.signatures import Unfusable
from rungway.trainers.packs.speed import Speed, is_busy, measure_alone, measure_stack
from rungway.trainers.packs.stack import Stack
from rungway.trainers.recipes.supervised.training import TrainingSetup

_SECONDS_TO_MEASURE = 0.5
_SHARE_TO_MEASURE = 0.02  # of a worker's time, after the first measurements
_IDLE_STACKS = 4
_MOST_ENTRIES = size_limits.PACK + 1


@dataclass
class StackEntry:
    """The stack for one group of alike trials, or the reason that they have none."""

    stream: CudaStream
    stack: Stack | None = None
    speed: Speed | None = None
    refusal: str | None = None


class StackPool:
    def __init__(self, device: torch.device, memory: float, measures: bool) -> None:
        self.device = device
        self.memory = memory
        self._measures = measures
        self._entries: OrderedDict[Hashable, StackEntry] = OrderedDict()
        self._made_at = time.monotonic()
        self._measured_seconds = 0.0

    def known(self, fusability: Fusability) -> StackEntry | None:
        return self._entries.get(fusability.stack_key)

    def examine_if_affordable(
        self, setup: TrainingSetup, fusability: Fusability
    ) -> StackEntry | None:
        allowed = _SHARE_TO_MEASURE * (time.monotonic() - self._made_at) + 2 * _SECONDS_TO_MEASURE
        is_affordable = not self._measures or self._measured_seconds < allowed
        return self.examine(setup, fusability) if is_affordable else None

    def examine(self, setup: TrainingSetup, fusability: Fusability) -> StackEntry:
        """Verify and time a stack for trials like this one. The model is not changed.

        Running out of memory says nothing about the model, and is raised.
        """
        entry = self._entries[fusability.stack_key] = StackEntry(CudaStream(self.device))
        if len(self._entries) > _MOST_ENTRIES:
            self._entries.popitem(last=False)
        began = time.monotonic()
        try:
            entry.speed = measure_alone(setup) if self._measures else None
            if not (entry.speed and is_busy(entry.speed, self.device)):
                entry.stack = verified_stack(setup, fusability)
            if entry.speed and entry.stack:
                most = int(min(self.memory / fusability.bytes, size_limits.PACK))
                seconds = _SECONDS_TO_MEASURE * (10 if self.device.type == "cuda" else 1)
                measure_stack(entry.speed, entry.stack, setup, fusability, most, seconds)
                entry.stack.release()
        except Unfusable as refusal:
            entry.refusal = str(refusal)
        except Exception as error:
            if is_out_of_memory(error):
                del self._entries[fusability.stack_key]
                raise
            entry.refusal = f"it fails on a few batches ({error!r:.200})"
        self._measured_seconds += time.monotonic() - began
        return entry

    def free_all_but(self, used: Collection[Hashable], spared: int = _IDLE_STACKS) -> None:
        """Free the unused stacks. The latest `spared` keep their memory and graphs for reuse."""
        for key in used:
            if key in self._entries:
                self._entries.move_to_end(key)
        idle = [
            entry.stack for key, entry in self._entries.items() if entry.stack and key not in used
        ]
        for age, stack in enumerate(reversed(idle)):
            stack.set_members([])
            if age >= spared:
                stack.release()
