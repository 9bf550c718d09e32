"""Operations that slide a window over tiles. Most take the arguments of torch's own function."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rungway.trainers.parallel.boxes import Box, whole, within
from rungway.trainers.parallel.halos import Patch, Window, apply_to, gather, slide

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


def _spread(
    patch: Patch, windows: tuple[Window, ...], operation: Callable[[Tensor], Tensor]
) -> Patch:
    """Apply an `operation` that writes a window for each input, and crops nothing."""

    def sources(window: Window, outputs: range) -> range:
        """Return the inputs that reach these outputs, and more where the windows leave gaps."""
        first, last = outputs[0] + window.before, outputs[-1] + window.before
        earliest = [-((window.span - 1 - at) // window.stride) for at in (first, last)]
        return range(
            min(earliest[0], first // window.stride), max(earliest[1], last // window.stride) + 1
        )

    size, at = tuple(window.outputs for window in windows), patch.grid.index
    outputs = patch.grid.owned(size)
    inputs = [tuple(map(sources, windows, box)) for box in outputs]
    written: Box = tuple(map(Window.reach, windows, inputs[at]))
    local = apply_to(patch, inputs, operation)[within(outputs[at], written)]
    return Patch(local, size, outputs, patch.grid)


def conv_transpose2d(
    input: Patch,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Patch:
    windows = []
    for axis, length in enumerate(input.size):
        span = _pair(dilation)[axis] * (weight.shape[2 + axis] - 1) + 1
        step, cropped = _pair(stride)[axis], _pair(padding)[axis]
        outputs = (length - 1) * step + span - 2 * cropped + _pair(output_padding)[axis]
        windows.append(Window(span, step, cropped, outputs))
    return _spread(
        input,
        tuple(windows),
        lambda x: torch.conv_transpose2d(x, weight, bias, stride, 0, 0, groups, dilation),
    )


def pixel_shuffle(input: Patch, upscale_factor: int) -> Patch:
    factor = upscale_factor
    windows = tuple(Window(factor, factor, 0, length * factor) for length in input.size)
    return _spread(input, windows, lambda x: torch.pixel_shuffle(x, factor))


def pixel_unshuffle(input: Patch, downscale_factor: int) -> Patch:
    windows = _windows(input, downscale_factor, downscale_factor, 0, 1, ceil=False)
    return slide(input, windows, 0, lambda x: torch.pixel_unshuffle(x, downscale_factor))


def pad_with(input: Patch, margins: Sequence[tuple[int, int]], value: float) -> Patch:
    """Add rows and columns before and after the image. A negative margin crops it."""
    windows = tuple(
        Window(1, 1, before, before + length + after)
        for length, (before, after) in zip(input.size, margins, strict=True)
    )
    return slide(input, windows, value, lambda x: x)


def crop(input: Patch, rows: range, columns: range) -> Patch:
    windows = tuple(Window(1, kept.step, -kept.start, len(kept)) for kept in (rows, columns))
    return slide(input, windows, 0, lambda x: x[..., :: rows.step, :: columns.step])
