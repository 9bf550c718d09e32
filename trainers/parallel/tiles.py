"""The object that a model's code sees in place of a tiled tensor.

A `Tile` is not a tensor, so an operation either has a rule here or is refused. No operation can
silently treat a tile as the whole image.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils._pytree import tree_leaves, tree_map

from rungway.trainers.parallel import windows
from rungway.trainers.parallel.boxes import overlap
from rungway.trainers.parallel.distributed import Group, all_reduce
from rungway.trainers.parallel.halos import Patch, gather
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.seeding import rank_local_rng

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
_BY_PIXEL = frozenset(
    """
    add sub mul div truediv pow radd rsub rmul rdiv rtruediv rpow neg abs square sqrt rsqrt exp log
    log1p sin cos clamp clip clamp_min clamp_max maximum minimum where gt ge lt le
    relu relu6 leaky_relu prelu elu selu celu gelu silu mish sigmoid tanh softplus softsign hardtanh
    hardswish hardsigmoid threshold _threshold batch_norm local_response_norm dropout2d
    clone contiguous detach to type_as float double bfloat16 half zeros_like ones_like
    """.split()  # noqa: SIM905 (a list of words)
)
# Each operation maps to the position of its `dim` argument.
_ALONG_CHANNELS = {"cat": 1, "concat": 1, "softmax": 1, "log_softmax": 1, "chunk": 2, "split": 2}
_REDUCTIONS = ("mean", "sum", "amax", "amin")
_ENDS_THE_IMAGE = ("flatten", "view", "reshape", "adaptive_avg_pool2d", "adaptive_max_pool2d")
_WINDOWED: dict[str, Callable[..., Patch | Tensor]] = {
    function.__name__: function
    for function in (windows.conv2d, windows.max_pool2d, windows.avg_pool2d, windows.pad)
}


class Tile:
    """One rank's tile of a batch of images, which reports the shape of the whole batch."""

    ndim = 4

    def __init__(self, patch: Patch, is_view: bool = False) -> None:
        self.patch = patch
        self.is_view = is_view

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.patch.local.shape[:2], *self.patch.size))

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "requires_grad", "is_cuda", "new_empty", "new_ones"):
            return getattr(self.patch.local, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(method := getattr(Tensor, name)):
            raise _refusal(name)
        return functools.partial(
            _visibly, lambda *args, **kwargs: _apply(method, args, kwargs), self
        )

    def __getitem__(self, index: Any) -> Any:
        return _visibly(Tile._indexed, self, index)

    def _indexed(self, index: Any) -> "Tile":
        parts = list(index) if isinstance(index, tuple) else [index]
        if ... in parts:
            at = parts.index(...)
            parts[at : at + 1] = [slice(None)] * (5 - len(parts))
        parts += [slice(None)] * (4 - len(parts))
        is_plain = all(isinstance(part, slice) for part in parts) and parts[0] == slice(None)
        if not is_plain or any(part.start or part.stop is not None for part in parts[2:]):
            raise _refusal("indexing")
        narrowed = self.patch._replace(local=self.patch.local[:, parts[1]])
        return Tile(
            windows.subsample(narrowed, (parts[2].step or 1, parts[3].step or 1)), is_view=True
        )

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return _apply(func, args, kwargs or {})


def _visibly(method: Callable[..., Any], tile: Tile, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of a tile so that torch's function modes see one call, as for a tensor."""
    if has_torch_function_unary(tile.patch.local):
        return handle_torch_function(method, (), tile, *args, **kwargs)
    return method(tile, *args, **kwargs)


def _operator(name: str) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        return _apply(getattr(Tensor, name), operands, {}, name)

    return lambda *operands: _visibly(apply, *operands)


for _name in (
    *(f"__{side}{sign}__" for sign in _ARITHMETIC for side in ("", "r", "i")),
    *("__neg__", "__gt__", "__ge__", "__lt__", "__le__"),
):
    setattr(Tile, _name, _operator(_name))


def _refusal(name: str) -> LayoutError:
    return LayoutError(
        f"`{name}` cannot be split into tiles; list `stages` that split the batch from here on"
    )


def _wrapped(result: Patch | Tensor) -> Tile | Tensor:
    return Tile(result) if isinstance(result, Patch) else result


def _apply(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], alias: str = ""
) -> Any:
    name = alias or func.__name__
    if name.startswith("__i"):
        name = name[3:-2] + "_"
        func = getattr(Tensor, f"__{name[:-1]}__")
    elif name.startswith("__"):
        name = name[2:-2]
    elif name.endswith("_"):
        func = getattr(torch.nn.functional, name[:-1], None) or getattr(Tensor, name[:-1], func)
    if not (name.endswith("_") or kwargs.get("inplace")):
        return _dispatch(name, func, args, kwargs)
    # A tile's storage is never changed, because autograd may have saved it with a halo.
    if not isinstance(args[0], Tile):
        raise _refusal(f"{name} on a whole tensor")
    if args[0].is_view:
        raise _refusal(f"{name} in place on a slice")
    options = {key: value for key, value in kwargs.items() if key != "inplace"}
    args[0].patch = _dispatch(name.removesuffix("_"), func, args, options).patch
    return args[0]


def _dispatch(
    name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if name in _BY_PIXEL:
        return _by_pixel(func, args, kwargs)
    at = _ALONG_CHANNELS.get(name, 1)
    dim = args[at] if len(args) > at else kwargs.get("dim")
    if name in ("chunk", "split") and dim in (1, -3):
        return tuple(Tile(part.patch, is_view=True) for part in _by_pixel(func, args, kwargs))
    if name in _ALONG_CHANNELS and dim in (1, -3):
        return _by_pixel(func, args, kwargs)
    if not args or not isinstance(first := args[0], Tile):
        raise _refusal(name)
    patch, rest = first.patch, args[1:]
    if name in _WINDOWED:
        return _wrapped(_WINDOWED[name](patch, *rest, **kwargs))
    if name == "dropout":
        # Each pixel must get one mask, so the copies in a fused halo are dropped.
        with rank_local_rng(patch.local.device, patch.grid.index):
            return _by_pixel(func, (Tile(patch.own()), *rest), kwargs)
    if name in _REDUCTIONS:
        return _reduce(name, first, *rest, **kwargs)
    if name == "adaptive_avg_pool2d" and tree_leaves([rest, kwargs]) in ([1], [1, 1]):
        return _reduce("mean", first, (2, 3), keepdim=True)
    if name in _ENDS_THE_IMAGE:
        return func(gather(patch), *rest, **kwargs)
    raise _refusal(name)


def _by_pixel(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    patches = [leaf.patch for leaf in tree_leaves([args, dict(kwargs)]) if isinstance(leaf, Tile)]
    first = patches[0]
    if any(patch.size != first.size for patch in patches):
        raise _refusal(f"{func.__name__} on images of different sizes")
    regions = tuple(
        functools.reduce(overlap, held) for held in zip(*(p.regions for p in patches), strict=True)
    )

    def local(operand: Any) -> Any:
        if isinstance(operand, Tile):
            return operand.patch.cropped(regions).local
        if isinstance(operand, Tensor) and func.__name__ not in ("batch_norm", "prelu"):
            # A whole tensor that broadcasts against the image is cut to match.
            for dim, span in zip((-2, -1), regions[first.grid.index], strict=True):
                if operand.ndim >= -dim and operand.shape[dim] > 1:
                    operand = operand.narrow(dim, span.start, len(span))
        return operand

    result = func(*tree_map(local, tuple(args)), **tree_map(local, dict(kwargs)))
    return tree_map(lambda part: Tile(first._replace(local=part, regions=regions)), result)


class _AllReduce(torch.autograd.Function):
    """All-reduces a value in the forward pass, and its gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return all_reduce(part.clone(), group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return all_reduce(
            gradients[0].clone(memory_format=torch.contiguous_format), ctx.group
        ), None


def _reduce(
    name: str, tile: Tile, dim: int | Sequence[int] | None = None, keepdim: bool = False
) -> Any:
    dims = {each % 4 for each in ([dim] if isinstance(dim, int) else dim or range(4))}
    reduce, patch = getattr(torch, name), tile.patch
    if dims == {1} and keepdim:
        return _by_pixel(reduce, (tile, 1, True), {})
    if dims != {2, 3} or name not in ("mean", "sum"):
        return reduce(gather(patch), sorted(dims), keepdim)
    own = patch.own().local
    # The sum of an image's pixels can overflow float16 where their mean does not.
    dtype = torch.promote_types(own.dtype, torch.float32) if name == "mean" else None
    total = _AllReduce.apply(own.sum((2, 3), keepdim, dtype=dtype), patch.grid.group)  # type: ignore[no-untyped-call]
    return (total / (patch.size[0] * patch.size[1])).to(own.dtype) if name == "mean" else total
