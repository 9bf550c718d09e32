"""Sums, moments and norms over an image's pixels. Tiles exchange only their partial results.

Each rank's gradient of a whole tensor is a share, and the shares add up to the true gradient.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rungway.trainers.parallel.boxes import extent
from rungway.trainers.parallel.distributed import Group, all_reduce
from rungway.trainers.parallel.halos import Patch, refusal
from rungway.trainers.parallel.pixelwise import (
    Function,
    axes_without,
    broadcasting,
    from_the_end,
    on_whole_images,
    with_weights,
)

# The names of the positional arguments after the input.
_MOMENT, _ONE_DIM = ("dim", "unbiased", "keepdim"), ("dim", "keepdim")
REDUCTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("sum", "mean", "prod", "logsumexp", "any", "all"), _ONE_DIM),
    **dict.fromkeys(("max", "min", "amax", "amin", "argmax", "argmin"), _ONE_DIM),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _MOMENT),
    "norm": ("p", *_ONE_DIM),
    "linalg_vector_norm": ("ord", *_ONE_DIM),
}


class _AllReduce(torch.autograd.Function):
    """All-reduces a value in the forward pass, and its gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return all_reduce(part.clone(memory_format=torch.contiguous_format), group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return all_reduce(
            gradients[0].clone(memory_format=torch.contiguous_format), ctx.group
        ), None


def _summed(part: Tensor, patch: Patch) -> Tensor:
    total: Tensor = _AllReduce.apply(part, patch.grid.group)  # type: ignore[no-untyped-call]
    return total


def _stacked(part: Tensor, patch: Patch) -> Tensor:
    """Return every tile's part, along a new first dimension."""
    parts = [torch.zeros_like(part)] * len(patch.regions)
    parts[patch.grid.index] = part
    return _summed(torch.stack(parts), patch)


def _wide(tensor: Tensor) -> Tensor:
    """Sums over an image overflow float16, even where their mean does not."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sum(patch: Patch, dims: list[int], dtype: torch.dtype | None) -> Tensor:
    own = patch.own()
    part, margins = own.shown.sum(dims, keepdim=True, dtype=dtype), [0, 0] * patch.local.ndim
    for axis, span, length in zip(own.axes, own.regions[own.grid.index], own.size, strict=True):
        if axis not in dims:
            margins[-2 * axis - 2 : -2 * axis] = span.start, length - span.stop
    return _summed(functional.pad(part, margins), patch)


def _moments(patch: Patch, dims: list[int]) -> tuple[Tensor, Tensor]:
    """Return the biased variance and the mean over `dims`, which include the rows and columns."""
    own = torch.var_mean(_wide(patch.own().shown), dims, correction=0, keepdim=True)
    variances, means = _stacked(torch.stack(own), patch).unbind(1)
    shares = [
        math.prod(extent(box)) / math.prod(patch.size) for box in patch.grid.owned(patch.size)
    ]

    def average(parts: Tensor) -> Tensor:
        return torch.stack([part * share for part, share in zip(parts, shares, strict=True)]).sum(0)

    mean = average(means)
    return average(variances + (means - mean).square()), mean


def reduce(function: Function, input: Patch, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of the `REDUCTIONS`. Over rows or columns, it gives every rank the whole result."""
    name, dtype = function.__name__, input.local.dtype
    options = dict(zip(REDUCTIONS[name], args, strict=False)) | kwargs
    if isinstance(options.get("dim"), bool):
        options["unbiased"] = options.pop("dim")
    dims, keeps = from_the_end(options.get("dim"), input.local.ndim), options.get("keepdim")
    tiled = set(dims) & set(input.axes)
    if not tiled:
        axes = None if keeps else axes_without(input, dims)
        return broadcasting(function, (input, *args), kwargs, axes)
    count, order = math.prod(input.shape[d] for d in dims), options.get("p", options.get("ord"))
    results: tuple[Tensor, ...]
    if name == "sum":
        results = (_sum(input, dims, options.get("dtype")),)
    elif name == "mean":
        dtype = options.get("dtype") or dtype
        results = (
            (_sum(input, dims, torch.promote_types(dtype, torch.float32)) / count).to(dtype),
        )
    elif len(tiled) == 2 and REDUCTIONS[name] == _MOMENT:
        variance, mean = _moments(input, dims)
        if (correction := options.get("correction")) is None:
            correction = options.get("unbiased", True)
        variance = variance * (count / (count - correction))
        spread = (variance if name.startswith("var") else variance.sqrt()).to(dtype)
        results = (spread, mean.to(dtype)) if name.endswith("mean") else (spread,)
    elif len(tiled) == 2 and name.endswith("norm") and order in (None, "fro", 2):
        part = torch.linalg.vector_norm(
            input.own().shown, 2, dims, True, dtype=options.get("dtype")
        )
        results = (torch.linalg.vector_norm(_stacked(part, input), 2, 0),)
    else:
        return on_whole_images(function, input, *args, **kwargs)
    results = results if keeps else tuple(result.squeeze(dims) for result in results)
    return results if len(results) > 1 else results[0]


def adaptive_avg_pool2d(input: Patch, output_size: Any) -> Patch | Tensor:
    wanted = output_size if isinstance(output_size, Sequence) else (output_size,) * 2
    size = tuple(n or length for n, length in zip(wanted, input.size, strict=True))
    if size == input.size:
        return input._replace(local=input.local.clone())
    if size == (1, 1):
        return torch.as_tensor(reduce(torch.mean, input, (2, 3), True))
    own = input.own()
    part = _wide(own.local)
    for span, length, bins in zip(own.regions[own.grid.index], own.size, size, strict=True):
        places = torch.arange(span.start, span.stop, device=part.device)[:, None]
        edges = torch.arange(bins + 1, device=part.device) * length
        starts, stops = edges[:-1] // bins, (edges[1:] + bins - 1) // bins
        weights = ((starts <= places) & (places < stops)).to(part.dtype) / (stops - starts)
        part = part.mT @ weights
    return _summed(part, input).to(own.local.dtype)


def _normalized(
    patch: Patch, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Patch, Tensor, Tensor]:
    """Normalize each sample's groups of channels. Also return each channel's variance and mean."""
    wide = _wide(patch.local)
    grouped = patch._replace(local=torch.unflatten(wide, 1, (groups, -1)))
    variance, mean = (
        moment.expand(*grouped.local.shape[:3], 1, 1).flatten(1, 2)
        for moment in _moments(grouped, [-3, -2, -1])
    )
    # With one scale and one shift, autograd saves no more than the input.
    scale = torch.rsqrt(variance + eps) * (1 if weight is None else weight[:, None, None])
    shift = (0 if bias is None else bias[:, None, None]) - mean * scale
    local = torch.addcmul(shift, wide, scale).to(patch.local.dtype)
    return patch._replace(local=local), variance, mean


def group_norm(
    input: Patch,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Patch:
    return _normalized(input, num_groups, weight, bias, eps)[0]


def instance_norm(
    input: Patch,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Patch:
    if not use_input_stats:
        fixed = (running_mean, running_var, weight, bias)
        return with_weights(functional.batch_norm, input, *fixed, eps=eps)
    output, variance, mean = _normalized(input, input.shape[1], weight, bias, eps)
    if running_mean is not None and running_var is not None:
        count = math.prod(input.size)
        for running, found in ((running_mean, mean), (running_var, variance * count / (count - 1))):
            running.data.lerp_(found.detach().mean(0).flatten().to(running.dtype), momentum)
    return output


def layer_norm(
    input: Patch,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Patch | Tensor:
    dims, options = list(range(-len(normalized_shape), 0)), (normalized_shape, weight, bias, eps)
    if not (tiled := set(dims) & set(input.axes)):
        return with_weights(functional.layer_norm, input, *options)
    if len(tiled) == 1:
        raise refusal("`layer_norm` along the rows or the columns alone")
    variance, mean = _moments(input, dims)

    def normalize(x: Tensor, gain: Tensor | float, shift: Tensor | float) -> Tensor:
        return ((x - mean) * torch.rsqrt(variance + eps) * gain + shift).to(x.dtype)

    affine = (1 if weight is None else weight, 0 if bias is None else bias)
    normalized: Patch = broadcasting(normalize, (input, *affine), {})
    return normalized
