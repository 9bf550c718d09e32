"""The tensor that a model's code sees in place of a tiled one, and the rule for each operation.

A `Tile` has the whole batch's shape but no storage, so an operation either has a rule here or is
refused. No operation can silently treat a tile as the whole image.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from rungway.trainers.parallel import rearranging, reductions, resampling, windows
from rungway.trainers.parallel.halos import Patch, gather, refusal
from rungway.trainers.parallel.lines import current_line
from rungway.trainers.parallel.pixelwise import (
    Function,
    axes_without,
    broadcasting,
    from_the_end,
    map_patches,
    on_whole_images,
    patches_in,
    with_weights,
)
from rungway.trainers.parallel.seeding import rank_local_rng


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_OF_THE_WHOLE = _words(
    """
    shape size dim ndim ndimension numel nelement __len__ dtype device layout element_size itemsize
    nbytes is_floating_point is_complex is_cuda is_cpu is_meta is_mps is_xpu is_sparse is_nested
    is_quantized is_mkldnn is_contiguous stride get_device __hash__ result_type names
    has_names is_inference
    """
)
_OF_THE_PART = _words(
    """
    requires_grad grad_fn is_leaf untyped_storage new new_empty new_zeros new_ones new_full
    new_tensor
    """
)
_BY_PIXEL = _words(
    """
    add sub mul div truediv pow rsub rdiv rtruediv rpow subtract multiply divide true_divide
    floordiv floor_divide remainder neg negative abs square sqrt rsqrt reciprocal exp expm1 log log2
    log10 log1p sin cos atan atan2 erf sign floor ceil round clamp clip clamp_min clamp_max maximum
    minimum where lerp addcmul addcdiv masked_fill nan_to_num isnan isinf isfinite gt ge lt le eq ne
    and or xor invert logical_and logical_or logical_not relu relu6 leaky_relu elu selu celu gelu
    silu mish sigmoid log_sigmoid tanh softplus softsign hardtanh hardswish hardsigmoid hardshrink
    softshrink tanhshrink threshold _threshold clone detach zeros_like ones_like empty_like
    full_like expand_as
    """
)
_CASTS = _words("to type type_as float double bfloat16 half long int bool")
_RANDOM = _words("dropout alpha_dropout rand_like randn_like")
_BY_CHANNEL = _words("batch_norm prelu local_response_norm dropout2d channel_shuffle")
_RESHAPES = _words("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
_PERMUTATIONS = _words("permute transpose swapaxes swapdims movedim moveaxis")
# Where torch may give either a view or a copy, a view is assumed, since that can only refuse more.
_VIEWS = _words("getitem narrow chunk split unbind detach expand expand_as contiguous")
_VIEWS |= _RESHAPES | _PERMUTATIONS
_GATHERS = _words(
    """
    adaptive_max_pool2d cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div
    nll_loss mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss
    soft_margin_loss
    """
)
# Each operation maps to the position of its `dim` argument, and to that argument's default.
_ALONG_A_DIM: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("cat", "concat", "concatenate", "stack", "unbind"), (1, 0)),
    **dict.fromkeys(("softmax", "log_softmax", "cumsum"), (1, None)),
    **dict.fromkeys(("chunk", "split"), (2, 0)),
    "glu": (1, -1),
    "normalize": (2, 1),
}
_OF_IMAGES: dict[str, Function] = {
    rule.__name__: rule
    for rule in (
        *(windows.conv2d, windows.conv_transpose2d, windows.max_pool2d, windows.avg_pool2d),
        *(windows.pixel_shuffle, windows.pixel_unshuffle, resampling.interpolate),
        *(reductions.group_norm, reductions.instance_norm, reductions.adaptive_avg_pool2d),
    )
}
_OF_ANY_TILE: dict[str, Function] = {
    "getitem": rearranging.index,
    "layer_norm": reductions.layer_norm,
    **{name: getattr(rearranging, name) for name in ("narrow", "expand", "repeat", "pad")},
}
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}


@dataclass
class _Storage:
    """What a tile shares with its views. In one process, a write to one would change them all."""

    writes: int = 0
    has_views: bool = False
    line: str = ""  # of the last write
    gathered: list[tuple[weakref.ref[Tensor], Tensor]] = field(default_factory=list)
    """The views that are whole tensors, each with an empty tensor that counts its writes."""


def _is_in_a_custom_function() -> bool:
    is_recording = torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()
    return not (is_recording or torch.is_inference_mode_enabled())


class Tile(Tensor):
    """One rank's tile of a batch of images, which reports the shape of the whole batch."""

    def __new__(cls, patch: Patch) -> "Tile":
        local = patch.local
        return Tensor._make_wrapper_subclass(
            cls, patch.shape, dtype=local.dtype, device=local.device
        )

    def __init__(self, patch: Patch) -> None:
        self._patch, self._storage, self._writes = patch, _Storage(), 0
        self._is_from_a_custom_function = _is_in_a_custom_function()

    @property
    def patch(self) -> Patch:
        storage = self._storage
        if self._writes != storage.writes or any(t._version for _, t in storage.gathered):
            where = f" at {storage.line}" if storage.line else ""
            raise refusal(f"an image that is used after a write in place on a slice or view{where}")
        return self._patch

    def map_features(self, function: Callable[[Tensor], Tensor]) -> "Tile":
        """Apply a function of the last dimension, such as a linear layer, to this rank's pixels."""
        if -1 in (patch := self.patch).axes:
            raise refusal("a linear layer along the rows or columns")
        return Tile(with_weights(function, patch))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Tile(shape={self._patch.shape}, dtype={self._patch.local.dtype})"

    @classmethod
    def __torch_function__(
        cls,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, options = func.__name__, dict(kwargs or {})
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name in _OF_THE_WHOLE:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **options)
        if name in _OF_THE_PART:
            return func(args[0]._patch.local, *args[1:], **options)
        if name == "_version":
            return args[0]._storage.writes
        if name == "__format__":
            return repr(args[0])
        if name == "data":
            name, func = "detach", Tensor.detach
        if not args:
            args = [options.pop(key) for key in ("input", "tensors") if key in options]
        options = {_SYNONYMS.get(key, key): value for key, value in options.items()}
        if options.get("out") is not None:
            raise refusal(f"`{name}` with `out`")
        return _apply(name, func, args, options)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise refusal(f"`{func}` in compiled code")


def across_a_cut(value: Tensor) -> Tensor:
    """Return what a stage can send of an activation. Only tiles of plain images stay apart."""
    return gather(value.patch) if isinstance(value, Tile) and not value.patch.is_image else value


def _patch_of(tile: Tile) -> Patch:
    if _is_in_a_custom_function() and not tile._is_from_a_custom_function:
        raise refusal("an autograd.Function or a reentrant checkpoint")
    return tile.patch


def _apply(name: str, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first, is_in_place = args[0] if args else None, kwargs.pop("inplace", False)
    if name in ("__bool__", "__int__", "__float__"):
        raise refusal(f"`{name[2:-2]}`")
    if name.startswith("__"):
        name = name[2:-2]
        if name.startswith("i") and name[1:] in _BY_PIXEL:
            name, func, is_in_place = name[1:], getattr(Tensor, f"__{name[1:]}__"), True
    elif name.endswith("_") and name[:-1] in _BY_PIXEL:
        name, is_in_place = name[:-1], True
        func = getattr(functional, name, None) or getattr(Tensor, name)
    if name == "to" and "memory_format" in kwargs and isinstance(first, Tile):
        first = first.contiguous()
        args = [first, *args[1:]]
    if name in _CASTS:  # Another tile among the arguments only gives its type.
        args = [first, *tree_map_only(Tile, lambda tile: tile._patch.local, args[1:])]
        if not isinstance(first, Tile):
            return func(*args, **kwargs)
    given, options = tree_map_only(Tile, _patch_of, (tuple(args), kwargs))
    result = _dispatch(name, func, given, options)
    if is_in_place:
        return _write(name, first, result)
    if not isinstance(first, Tile):
        return map_patches(Tile, result)
    if result is given[0]:
        return first
    return _views(first, result) if name in _VIEWS else map_patches(Tile, result)


def _views(base: Tile, result: Any) -> Any:
    storage = base._storage
    storage.has_views = True

    def view(patch: Patch) -> Tile:
        tile = Tile(patch)
        tile._storage, tile._writes = storage, storage.writes
        return tile

    if isinstance(result, Tensor) and not torch.is_inference_mode_enabled():
        result = result.clone()  # It starts with no writes, and all its views keep it alive.
        counter = result.detach()
        counter.data = result.new_empty(0)
        storage.gathered.append((weakref.ref(result), counter))
    return map_patches(view, result)


def _write(name: str, tile: Any, result: Any) -> Tile:
    """Give a tile new values. Its memory stays as it is, as autograd may have saved it."""
    if not (isinstance(tile, Tile) and isinstance(result, Patch)):
        raise refusal(f"`{name}` in place on a whole tensor")
    old, storage = tile.patch.local, tile._storage
    if old.grad_fn and not torch.is_grad_enabled() and name != "detach":
        raise refusal(f"`{name}` in place under no_grad")
    if any(view() is not None for view, _ in storage.gathered):
        raise refusal(f"`{name}` in place on an image that has a flattened view")
    tile._patch = result._replace(local=result.local.to(old.dtype))
    tile._writes = storage.writes = storage.writes + 1
    if storage.has_views:
        storage.line = current_line()
    return tile


def _dispatch(name: str, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the rule of an operation, with patches in place of the tiles."""
    has_two_tensors = any(isinstance(v, Patch | Tensor) for v in (*args[1:], *kwargs.values()))
    if name == "where" and len(args) + len(kwargs) == 1:
        raise refusal("`where` without values")
    if name in _BY_PIXEL or (name in ("max", "min") and has_two_tensors):
        return broadcasting(func, args, kwargs)
    if name in _ALONG_A_DIM:
        return _along_a_dim(name, func, args, kwargs)
    if name in _GATHERS:
        return on_whole_images(func, *args, **kwargs)
    if name in _RESHAPES:
        return rearranging.reshape(func, *args, **kwargs)
    if name == "getitem" and patches_in(args[1:]):
        raise refusal("`indexing` by a tensor or a list")
    if not args or not isinstance(patch := args[0], Patch) or patches_in((args[1:], kwargs)):
        raise refusal(f"`{name}`")
    if name in _OF_IMAGES or name in _BY_CHANNEL:
        return _of_an_image(name, func, patch, args[1:], kwargs)
    if name in _OF_ANY_TILE:
        return _OF_ANY_TILE[name](*args, **kwargs)
    if name in _PERMUTATIONS:
        return rearranging.permute(func, *args, **kwargs)
    if name in reductions.REDUCTIONS:
        return reductions.reduce(func, *args, **kwargs)
    return _of_one_tile(name, func, patch, args[1:], kwargs)


def _along_a_dim(name: str, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    patch, (at, default) = patches_in(args)[0], _ALONG_A_DIM[name]
    if (given := args[at] if len(args) > at else kwargs.get("dim", default)) is None:
        raise refusal(f"`{name}` without a `dim`")
    dims = from_the_end(given, patch.local.ndim + (name == "stack"))
    if name == "stack":
        return broadcasting(func, args, kwargs, [a - (dims[0] >= a) for a in patch.axes])
    if set(dims) & set(patch.axes):
        raise refusal(f"along the rows or columns, `{name}`")
    return broadcasting(func, args, kwargs, axes_without(patch, dims) if name == "unbind" else None)


def _of_an_image(
    name: str, func: Function, patch: Patch, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if not patch.is_image:
        raise refusal(f"`{name}` of a reshaped image")
    if func in (torch.batch_norm, torch.instance_norm):
        raise refusal(f"unlike that of torch.nn.functional, `torch.{name}`")
    if name == "batch_norm" and kwargs.get("training") and patch.grid.ranks:
        raise refusal("a `batch_norm` that did not run when the model was traced")
    rule = _OF_IMAGES.get(name) or functools.partial(with_weights, func)
    return rule(patch, *args, **kwargs)


def _of_one_tile(
    name: str, func: Function, patch: Patch, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if name == "contiguous":
        return patch._replace()
    if name in _CASTS:
        cast = func(shown := patch.shown, *args, **kwargs)
        return patch if cast is shown else patch.showing(cast) if torch.is_tensor(cast) else cast
    if name in _RANDOM:
        if not kwargs.get("training", True) or kwargs.get("p") == 0:
            return patch
        # Each pixel must get one draw, so the copies in a fused halo are dropped.
        with rank_local_rng(patch.local.device, patch.grid.index):
            return with_weights(func, patch.own(), *args, **kwargs)
    is_of_features = name == "linear" or (name == "matmul" and args and args[0].ndim == 2)
    if name == "rms_norm":
        is_of_features = len(args[0] if args else kwargs["normalized_shape"]) == 1
    if is_of_features and -1 not in patch.axes:
        return with_weights(func, patch, *args, **kwargs)
    raise refusal(f"`{name}`")
