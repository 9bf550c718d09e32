"""Dropout in a stack: each member at its own rates, and from its own seed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# With the dimensions of the batches whose whole channels it drops.
_KINDS: dict[object, int | None] = {
    functional.dropout: None,
    functional.dropout1d: 3,
    functional.dropout2d: 4,
    functional.dropout3d: 5,
}


class Call(NamedTuple):
    values: Tensor
    rate: float
    is_on: bool
    in_place: bool
    mask_shape: tuple[int, ...]


def as_dropout(
    function: object, arguments: Sequence[Any], options: Mapping[str, Any]
) -> Call | None:
    if function not in _KINDS or _KINDS[function] not in (None, arguments[0].ndim):
        return None
    shape = tuple(arguments[0].shape)
    if _KINDS[function]:
        shape = shape[:2] + (1,) * (len(shape) - 2)
    return Call(arguments[0], options["p"], options["training"], options["inplace"], shape)


def limits_and_scales(rates: Sequence[Sequence[float]]) -> tuple[Tensor, Tensor]:
    """By member and place: the lowest draw that keeps a value, and what that is multiplied by."""
    table = torch.tensor(rates, dtype=torch.float64)
    limits = (table * 2**32 - 2**31).clamp(max=2**31 - 1).int()
    return limits, torch.where(table < 1, 1 / (1 - table), 0)


class Noise:
    """Turns one random key into a draw for every value, as `key * a + b` in 32 bits.

    Unlike a generator, this owes nothing to the other members, and a CUDA graph can replay it.
    """

    def __init__(self) -> None:
        self._tables: dict[tuple[int, tuple[int, ...]], Tensor] = {}

    def draw(self, key: Tensor, place: int, shape: tuple[int, ...]) -> Tensor:
        if (place, shape) not in self._tables:
            table = np.random.default_rng(place).integers(-(2**31), 2**31, (2, *shape), np.int32)
            table[0] |= 1  # With an odd factor, all results are equally likely.
            self._tables[place, shape] = torch.from_numpy(table).to(key.device)
        factors, offsets = torch.unbind(self._tables[place, shape])
        return key * factors + offsets


class OwnDropout:
    """For one forward pass, inside `vmap`. `is_used` says at which places any member drops."""

    def __init__(
        self, noise: Noise, is_used: Sequence[bool], key: Tensor, limits: Tensor, scales: Tensor
    ) -> None:
        self._noise, self._is_used = noise, is_used
        self._key, self._limits, self._scales = key, limits, scales
        self._place = -1

    def apply(self, call: Call) -> Tensor:
        self._place += call.is_on
        if not (call.is_on and self._is_used[self._place]):
            return call.values
        is_kept = (
            self._noise.draw(self._key, self._place, call.mask_shape) >= self._limits[self._place]
        )
        mask = is_kept * self._scales[self._place].to(call.values.dtype)
        return call.values.mul_(mask) if call.in_place else call.values * mask
