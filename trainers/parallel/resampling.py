"""Interpolation and reflected padding on tiles, as weighted sums of rows and then of columns.

The weights are read off torch's own function, so they follow its rounding in every mode.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rungway.trainers.parallel.halos import Patch, apply_to

_SMALL_OUTPUT = 128  # Up to this many rows plus columns, a CPU kernel rounds indices differently.


class _Taps:
    """The inputs that each output along one axis reads, and their weights."""

    def __init__(self, indices: Tensor, weights: Tensor | None = None) -> None:
        """Both have a row for each tap. Without weights, an output copies its one input."""
        self.outputs = indices.shape[1]
        self._indices, self._weights = indices, weights
        self._lowest, self._highest = indices.amin(0).tolist(), indices.amax(0).tolist()
        self._on_device: dict[tuple[range, torch.device, torch.dtype], list[Tensor]] = {}

    def reach(self, outputs: range) -> range:
        part = slice(outputs.start, outputs.stop)
        return range(min(self._lowest[part]), max(self._highest[part]) + 1)

    def apply(self, inputs: Tensor, dim: int, outputs: range) -> Tensor:
        """Compute some outputs from the inputs that they `reach`."""
        key, part = (outputs, inputs.device, inputs.dtype), slice(outputs.start, outputs.stop)
        if key not in self._on_device:
            with torch.inference_mode(False):
                tables = [self._indices[:, part] - self.reach(outputs).start]
                if self._weights is not None:
                    tables.append(self._weights[:, part].to(inputs.dtype).contiguous())
                if inputs.is_cuda:
                    tables = [table.pin_memory() for table in tables]
                self._on_device[key] = [t.to(inputs.device, non_blocking=True) for t in tables]
        indices, *weights = self._on_device[key]
        total = inputs.index_select(dim, indices[0])
        if weights:
            factors = weights[0][..., None] if dim == -2 else weights[0]
            total = total * factors[0]
            for index, factor in zip(indices[1:], factors[1:], strict=True):
                total = total.addcmul(inputs.index_select(dim, index), factor)
        return total


def _resample(patch: Patch, rows: _Taps, columns: _Taps) -> Patch:
    size = (rows.outputs, columns.outputs)
    outputs = patch.grid.owned(size)
    own = outputs[patch.grid.index]
    local = apply_to(
        patch,
        [(rows.reach(box[0]), columns.reach(box[1])) for box in outputs],
        lambda x: rows.apply(columns.apply(x, -1, own[1]), -2, own[0]),
    )
    return patch._replace(local=local, size=size, regions=outputs)


class _Method(NamedTuple):
    mode: str
    align_corners: bool | None
    antialias: bool
    is_double: bool


@functools.lru_cache(maxsize=256)
def _interpolation(
    length: int, outputs: int, scale: float | None, across: int, method: _Method
) -> _Taps:
    """Find the taps of one axis. `across` is the number of outputs along the other."""

    def resized(lines: Tensor) -> Tensor:
        target: dict[str, Any] = {"size": (outputs, across)}
        if scale is not None:
            target = {"scale_factor": (scale, float(across))}
        target |= {"align_corners": method.align_corners, "antialias": method.antialias}
        images = functional.interpolate(lines[None, ..., None], mode=method.mode, **target)
        return torch.as_tensor(images[0, ..., 0])

    places = torch.arange(length, dtype=torch.float64, device="cpu")
    if method.mode.startswith("nearest"):
        return _Taps(resized(places[None] if method.is_double else places[None].float()).long())
    taps = 4 if method.mode == "bicubic" else 2
    if method.antialias or method.mode == "area":
        taps = taps * math.ceil(length / max(outputs - 1, 1)) + 1
    # An output reads neighbouring inputs, so at most one tooth of each of these combs.
    combs = (places % taps == torch.arange(taps, device="cpu")[:, None]).double()
    weights = resized(combs)
    indices = resized(combs * places) / weights
    heaviest = indices.gather(0, weights.argmax(0, keepdim=True))
    return _Taps(indices.where(weights != 0, heaviest).round().long(), weights)


def interpolate(
    input: Patch,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Patch:
    def pair(value: Any) -> Sequence[Any]:
        return value if isinstance(value, Sequence) else (value, value)

    scales = pair(scale_factor)
    if size is None:
        size = [math.floor(n * scale) for n, scale in zip(input.size, scales, strict=True)]
    rows, columns = map(int, pair(size))
    if recompute_scale_factor:
        scales = (None, None)
    method = _Method(mode, align_corners, antialias, input.local.dtype == torch.float64)
    return _resample(
        input,
        _interpolation(input.size[0], rows, scales[0], min(columns, _SMALL_OUTPUT), method),
        _interpolation(input.size[1], columns, scales[1], min(rows, _SMALL_OUTPUT), method),
    )


@functools.lru_cache(maxsize=256)
def _padding(length: int, margins: tuple[int, int], mode: str) -> _Taps:
    places = torch.arange(length, dtype=torch.float64, device="cpu")
    return _Taps(functional.pad(places[None], margins, mode).long())


def pad_from_inside(input: Patch, margins: Sequence[tuple[int, int]], mode: str) -> Patch:
    """Pad the rows and the columns with the image's own pixels, as torch's `mode` does."""
    rows, columns = (_padding(*axis, mode) for axis in zip(input.size, margins, strict=True))
    return _resample(input, rows, columns)
