"""Convolution, pooling and padding on tiles. Each takes the arguments of torch's own function."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rungway.trainers.parallel.boxes import whole, within
from rungway.trainers.parallel.halos import Patch, Window, gather, slide
from rungway.trainers.parallel.layout import LayoutError

Pair = int | tuple[int, ...] | list[int]


def _pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _windows(
    patch: Patch, kernel: Pair, stride: Pair, padding: Pair | str, dilation: Pair, ceil: bool
) -> tuple[Window, ...]:
    windows = []
    for axis, length in enumerate(patch.size):
        span, step = _pair(dilation)[axis] * (_pair(kernel)[axis] - 1) + 1, _pair(stride)[axis]
        if isinstance(padding, str):
            padded = span - 1 if padding == "same" else 0
        else:
            padded = 2 * _pair(padding)[axis]
        outputs = (length + padded - span + ceil * (step - 1)) // step + 1
        if ceil and (outputs - 1) * step >= length + padded // 2:
            outputs -= 1  # torch starts no window in the padding.
        windows.append(Window(span, step, padded // 2, outputs))
    return tuple(windows)


def _collapses(windows: tuple[Window, ...]) -> bool:
    """Return whether the window is as large as the image, which leaves nothing to tile."""
    return all(window.outputs == 1 for window in windows)


def conv2d(
    input: Patch,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Patch | Tensor:
    def convolve(images: Tensor, own_padding: Any = 0) -> Tensor:
        return torch.conv2d(images, weight, bias, stride, own_padding, dilation, groups)

    windows = _windows(input, weight.shape[2:], stride, padding, dilation, ceil=False)
    if _collapses(windows):
        return convolve(gather(input), padding)
    return slide(input, windows, 0, convolve)


def max_pool2d(
    input: Patch,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Patch | Tensor:
    steps = stride or kernel_size
    windows = _windows(input, kernel_size, steps, padding, dilation, ceil_mode)
    if _collapses(windows):
        return torch.max_pool2d(gather(input), kernel_size, steps, padding, dilation, ceil_mode)
    return slide(
        input, windows, -math.inf, lambda x: torch.max_pool2d(x, kernel_size, steps, 0, dilation)
    )


def avg_pool2d(
    input: Patch,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Patch | Tensor:
    steps = stride or kernel_size

    def pool(images: Tensor, divisor: int | None = divisor_override) -> Tensor:
        return functional.avg_pool2d(
            images, kernel_size, steps, padding, ceil_mode, count_include_pad, divisor
        )

    windows = _windows(input, kernel_size, steps, padding, 1, ceil_mode)
    if _collapses(windows):
        return pool(gather(input))
    sums = slide(
        input,
        windows,
        0,
        lambda x: functional.avg_pool2d(x, kernel_size, steps, divisor_override=1),
    )
    # At the borders the divisor depends on the options, so ask torch which one it would use.
    ones = sums.local.new_ones((1, 1, *input.size))
    scale = (pool(ones) / pool(ones, 1))[within(sums.regions[sums.grid.index], whole(sums.size))]
    return sums._replace(local=sums.local * scale)


def pad(
    input: Patch, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Patch:
    if mode != "constant":
        raise LayoutError(f"{mode} padding cannot be split into tiles; pad with zeros")
    left, right, top, bottom = (*pad, 0, 0)[:4]
    rows, columns = input.size
    windows = (Window(1, 1, top, rows + top + bottom), Window(1, 1, left, columns + left + right))
    others = (0, 0, 0, 0, *pad[4:])
    return slide(input, windows, value or 0, lambda x: functional.pad(x, others, value=value))


def subsample(input: Patch, steps: tuple[int, int]) -> Patch:
    windows = _windows(input, 1, steps, 0, 1, ceil=False)
    return slide(input, windows, 0, lambda x: x[..., :: steps[0], :: steps[1]])
