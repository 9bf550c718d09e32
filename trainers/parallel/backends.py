"""The process-wide switches of cuBLAS and cuDNN, set for the length of one training."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

_Value = TypeVar("_Value")


def _older_switch(read: Callable[[], _Value], default: _Value) -> _Value:
    """Read one of torch's older switches for TF32, which raises if only a newer one was set."""
    try:
        return read()
    except RuntimeError:
        return default


@contextlib.contextmanager
def cuda_flags(allows_tf32: bool, benchmark: bool | None) -> Iterator[None]:
    """Allow or forbid TF32, set `cudnn.benchmark` unless it is None, and then restore both.

    Torch by itself lets convolutions and recurrent layers use TF32, though not matrix products.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    newer = (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn)

    def put(matmul: str, cudnn_tf32: bool, precisions: list[str], times: bool) -> None:
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32, cudnn.benchmark = cudnn_tf32, times
        for owner, precision in zip(newer, precisions, strict=True):
            owner.fp32_precision = precision

    before = (
        _older_switch(torch.get_float32_matmul_precision, "highest"),
        _older_switch(lambda: cudnn.allow_tf32, True),
        [owner.fp32_precision for owner in newer],
        cudnn.benchmark,
    )
    matmul, precision = ("high", "tf32") if allows_tf32 else ("highest", "ieee")
    put(matmul, allows_tf32, [precision] * 4, cudnn.benchmark if benchmark is None else benchmark)
    try:
        yield
    finally:
        put(*before)
