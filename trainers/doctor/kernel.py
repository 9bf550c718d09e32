"""A small Triton kernel. It has a module of its own, since Triton may not be installed."""

import torch
import triton
import triton.language as tl

SIZE = 128
VERSION = triton.__version__


@triton.jit  # type: ignore[untyped-decorator]
def _double(source, target, size: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.arange(0, size)
    tl.store(target + offsets, tl.load(source + offsets) * 2)


def doubled(values: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(values)
    _double[(1,)](values, result, size=SIZE)
    return result
