"""Dropout in a stack, where each member has its own rates and its own seed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rungway.trainers.parallel.devices import upload

# For those that drop whole channels, the number of dimensions that their input must have.
_KINDS: dict[object, int | None] = {
    functional.dropout: None,
    functional.dropout1d: 3,
    functional.dropout2d: 4,
    functional.dropout3d: 5,
}


class DropoutCall(NamedTuple):
    values: Tensor
    rate: float
    is_on: bool
    in_place: bool
    mask_shape: tuple[int, ...]


def as_dropout(
    function: object, arguments: Sequence[Any], options: Mapping[str, Any]
) -> DropoutCall | None:
    if function not in _KINDS or _KINDS[function] not in (None, arguments[0].ndim):
        return None
    shape = tuple(arguments[0].shape)
    if _KINDS[function]:
        shape = shape[:2] + (1,) * (len(shape) - 2)
    return DropoutCall(arguments[0], options["p"], options["training"], options["inplace"], shape)


def limits_and_scales(rates: Sequence[Sequence[float]]) -> tuple[Tensor, Tensor]:
    """Return the lowest draw that keeps a value, and the kept values' scale, by member and call."""
    table = torch.tensor(rates, dtype=torch.float64)
    limits = (table * 2**32 - 2**31).clamp(max=2**31 - 1).int()
    return limits, torch.where(table < 1, 1 / (1 - table), 0)


class DropoutNoise:
    """Turns one random key into a draw for every value, as `key * a + b` in 32 bits.

    Unlike a generator's, a member's draws do not depend on the other members, and a CUDA graph can
    replay them.
    """

    def __init__(self) -> None:
        self._tables: dict[tuple[int, tuple[int, ...]], Tensor] = {}

    def draw(self, key: Tensor, place: int, shape: tuple[int, ...]) -> Tensor:
        if (place, shape) not in self._tables:
            table = np.random.default_rng(place).integers(-(2**31), 2**31, (2, *shape), np.int32)
            table[0] |= 1  # With an odd factor, all results are equally likely.
            self._tables[place, shape] = upload(torch.from_numpy(table), key.device)
        factors, offsets = torch.unbind(self._tables[place, shape])
        return key * factors + offsets


class MemberDropout:
    """Applies one member's dropout in one forward pass, inside `vmap`.

    `is_used` says for each dropout call whether any member has a rate above 0.
    """

    def __init__(
        self,
        noise: DropoutNoise,
        is_used: Sequence[bool],
        key: Tensor,
        limits: Tensor,
        scales: Tensor,
    ) -> None:
        self._noise, self._is_used = noise, is_used
        self._key, self._limits, self._scales = key, limits, scales
        self._place = -1

    def apply(self, call: DropoutCall) -> Tensor:
        self._place += call.is_on
        if not (call.is_on and self._is_used[self._place]):
            return call.values
        is_kept = (
            self._noise.draw(self._key, self._place, call.mask_shape) >= self._limits[self._place]
        )
        mask = is_kept * self._scales[self._place].to(call.values.dtype)
        return call.values.mul_(mask) if call.in_place else call.values * mask
