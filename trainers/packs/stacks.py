"""A worker's stacks, one for each kind of trial, and whether to use them."""

import time
from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass

import torch

from rungway.common import size_limits
from rungway.trainers.packs.graphs import Lane
from rungway.trainers.packs.kinds import Fit, proven_stack
from rungway.trainers.packs.shapes import Unfusable
from rungway.trainers.packs.speed import Speed, is_busy, measure_alone, measure_stack
from rungway.trainers.packs.stack import Stack
from rungway.trainers.recipes.supervised.training import Materials

_SECONDS_TO_MEASURE = 0.5
_SHARE_TO_MEASURE = 0.02  # of a worker's time, after the first measurements
_IDLE_STACKS = 4
_KNOWN_KINDS = size_limits.PACK + 1


@dataclass
class Kind:
    lane: Lane
    stack: Stack | None = None
    speed: Speed | None = None
    refusal: str | None = None


class Stacks:
    def __init__(self, device: torch.device, memory: float, measures: bool) -> None:
        self.device = device
        self.memory = memory
        self._measures = measures
        self._kinds: OrderedDict[Hashable, Kind] = OrderedDict()
        self._made_at = time.monotonic()
        self._measured_seconds = 0.0

    def known(self, fit: Fit) -> Kind | None:
        return self._kinds.get(fit.kind)

    def study_if_affordable(self, materials: Materials, fit: Fit) -> Kind | None:
        allowed = _SHARE_TO_MEASURE * (time.monotonic() - self._made_at) + 2 * _SECONDS_TO_MEASURE
        is_affordable = not self._measures or self._measured_seconds < allowed
        return self.study(materials, fit) if is_affordable else None

    def study(self, materials: Materials, fit: Fit) -> Kind:
        """The model is not touched."""
        kind = self._kinds[fit.kind] = Kind(Lane(self.device))
        if len(self._kinds) > _KNOWN_KINDS:
            self._kinds.popitem(last=False)
        began = time.monotonic()
        try:
            kind.speed = measure_alone(materials) if self._measures else None
            if not (kind.speed and is_busy(kind.speed, self.device)):
                kind.stack = proven_stack(materials, fit)
            if kind.speed and kind.stack:
                most = int(min(self.memory / fit.bytes, size_limits.PACK))
                seconds = _SECONDS_TO_MEASURE * (10 if self.device.type == "cuda" else 1)
                measure_stack(kind.speed, kind.stack, materials, fit, most, seconds)
                kind.stack.release()
        except Unfusable as refusal:
            kind.refusal = str(refusal)
        except Exception as error:
            kind.refusal = f"it fails on a few batches ({error!r:.200})"
        self._measured_seconds += time.monotonic() - began
        return kind

    def free_all_but(self, used: Collection[Hashable]) -> None:
        """A few idle stacks keep their memory and their graphs, for the next wave of trials."""
        for key in used:
            if key in self._kinds:
                self._kinds.move_to_end(key)
        idle = [kind.stack for key, kind in self._kinds.items() if kind.stack and key not in used]
        for age, stack in enumerate(reversed(idle)):
            stack.seat([])
            if age >= _IDLE_STACKS:
                stack.release()
