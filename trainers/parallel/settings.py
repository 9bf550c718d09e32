"""Checks the arguments of `parallelize`, and turns them into a task."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rungway.trainers.parallel.task import BatchLoss, Task

_PRECISIONS = ("float32", "tf32", "bfloat16", "float16")


def task_of(
    device: torch.device,
    optimizer: Callable[[Any], Any],
    loss: Callable[[Any, Any], Any],
    *,
    clip_norm: float | None = None,
    precision: str = "float32",
    channels_last: bool = False,
    fused_optimizer: bool = False,
    compile: bool = False,
    cudnn_benchmark: bool | None = None,
) -> Task:
    if not callable(optimizer):
        raise TypeError(
            "`optimizer` must be a function that builds one, such as "
            "lambda weights: torch.optim.AdamW(weights, 1e-3)"
        )
    if not callable(loss) or type(loss).__module__ == "torch.nn.modules.loss":
        raise TypeError(
            "`loss` must be a function of the outputs and the whole batch, such as "
            "lambda outputs, batch: cross_entropy(outputs, batch[1])"
        )
    if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm >= 0):
        raise ValueError(f"clip_norm must be a number above 0, or 0 for none; got {clip_norm!r}")
    if precision not in _PRECISIONS:
        raise ValueError(
            f"precision must be one of {', '.join(_PRECISIONS)}; got {precision!r}. For float64, "
            "pass model.double()"
        )
    is_mixed = precision in ("bfloat16", "float16")
    dtype = torch.float16 if precision == "float16" else torch.bfloat16
    autocast = functools.partial(torch.autocast, device.type, dtype)
    return Task(
        BatchLoss(loss, autocast) if is_mixed else BatchLoss(loss),
        optimizer,
        device,
        clip_norm,
        is_mixed=is_mixed,
        mixed_dtype=dtype,
        allows_tf32=precision == "tf32",
        channels_last=channels_last,
        fused_optimizer=fused_optimizer,
        compile=compile,
        cudnn_benchmark=cudnn_benchmark,
    )
