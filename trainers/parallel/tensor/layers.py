"""The forward passes of sharded layers. Each takes the place of a module's own `forward`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rungway.trainers.parallel.seeding import rank_local_rng
from rungway.trainers.parallel.tensor.group import (
    Shard,
    TensorGroup,
    copy_to_group,
    reduce_from_group,
)
from rungway.trainers.parallel.tiles import Tile
from rungway.trainers.parallel.tracing.interception import Function
from rungway.trainers.parallel.tracing.skeleton import is_absent


def is_linear(layer: nn.Module) -> bool:
    """Whether it is a plain `nn.Linear`, or one of the two that Hugging Face writes otherwise."""
    is_known = _name_in_transformers(layer) in ("Conv1D", "FalconLinear")
    return is_known or type(layer).forward is nn.Linear.forward


def _name_in_transformers(layer: nn.Module) -> str | None:
    return type(layer).__name__ if type(layer).__module__.startswith("transformers.") else None


def output_dim(layer: nn.Module) -> int:
    """Return the dimension of a linear layer's weight that has its output features."""
    return int(_name_in_transformers(layer) == "Conv1D")


def features(layer: Any) -> tuple[int, int]:
    """Return the input and output features of a linear layer that is still whole."""
    return layer.weight.shape[1 - output_dim(layer)], layer.weight.shape[output_dim(layer)]


def keep(weight: Any, dim: int, indices: Sequence[int]) -> dict[nn.Parameter, Shard]:
    """Cut a weight, if there is one, down to these indices. Return its shard."""
    if weight is None:
        return {}
    shard = Shard(dim, torch.tensor(indices, device="cpu"), weight.shape)
    if is_absent(weight):
        weight.data = weight.data.narrow(dim, 0, len(indices))
    else:
        weight.data = weight.data.index_select(dim, shard.indices.to(weight.device))
    return {weight: shard}


def keep_outputs(layer: nn.Module, indices: Sequence[int]) -> dict[nn.Parameter, Shard]:
    return keep(layer.weight, output_dim(layer), indices) | keep(layer.bias, 0, indices)


def keep_inputs(layer: nn.Module, indices: Sequence[int]) -> dict[nn.Parameter, Shard]:
    return keep(layer.weight, 1 - output_dim(layer), indices)


def matrix(layer: Any) -> Tensor:
    """Return a linear layer's weight as (output features, input features)."""
    weight: Tensor = layer.weight
    return weight.t() if output_dim(layer) else weight


def column(layer: Any, group: TensorGroup, input: Tensor) -> Tensor:
    """Compute this rank's share of the output features."""
    if isinstance(input, Tile):
        return input.map_features(functools.partial(column, layer, group))
    return functional.linear(copy_to_group(input, group), matrix(layer), layer.bias)


def gathered_column(layer: nn.Module, group: TensorGroup, width: int, input: Tensor) -> Tensor:
    """Compute a share of the output features, and gather them all."""
    if isinstance(input, Tile):
        return input.map_features(functools.partial(gathered_column, layer, group, width))
    own = group.share(width)
    padded = functional.pad(column(layer, group, input), (own.start, width - own.stop))
    return reduce_from_group(padded, group)


def row(layer: Any, group: TensorGroup, input: Tensor) -> Tensor:
    """Take this rank's share of the input features, and all-reduce the output."""
    if isinstance(input, Tile):
        return input.map_features(functools.partial(row, layer, group))
    total = reduce_from_group(functional.linear(input, matrix(layer)), group)
    return total if layer.bias is None else total + layer.bias.to(total.dtype)


def sharded_dropout(layer: nn.Dropout, group: TensorGroup, input: Tensor) -> Tensor:
    """Drop sharded features, with a different mask on each rank."""
    if not (layer.p and layer.training):
        return input
    with rank_local_rng(input.device, group.rank):
        return functional.dropout(input, layer.p)


def sharded_embedding(
    layer: nn.Embedding, group: TensorGroup, words: int, /, *args: Any, **kwargs: Any
) -> Any:
    """Run an embedding's own `forward`, which may scale or offset, on a share of its rows."""
    with _VocabularyLookup(layer, group, words):
        return type(layer).forward(layer, *args, **kwargs)


class _VocabularyLookup(TorchFunctionMode):
    def __init__(self, layer: nn.Embedding, group: TensorGroup, words: int) -> None:
        super().__init__()
        self._layer, self._group, self._words = layer, group, words

    def __torch_function__(
        self, func: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not functional.embedding or args[1] is not self._layer.weight:
            return func(*args, **(kwargs or {}))
        ids, own, padding = args[0], self._group.share(self._words), kwargs["padding_idx"]
        # An id outside the vocabulary is no other rank's, so that it still fails.
        is_foreign = (ids >= 0) & (ids < self._words) & ((ids < own.start) | (ids >= own.stop))
        is_own = padding is not None and padding % self._words in own
        rows = functional.embedding(
            (ids - own.start).masked_fill(is_foreign, 0),
            args[1],
            padding % self._words - own.start if is_own else None,
        )
        return reduce_from_group(rows.masked_fill(is_foreign[..., None], 0), self._group)


class ShardedAttention:
    """The `forward` of `nn.MultiheadAttention` over this rank's heads. It returns no weights."""

    def __init__(self, layer: nn.MultiheadAttention, tensor_group: TensorGroup) -> None:
        self._layer, self._tensor_group = layer, tensor_group
        self._heads = tensor_group.share(layer.num_heads)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        layer = self._layer
        # With this, self-attention all-reduces its input's gradient once instead of three times.
        entered: dict[int, Tensor] = {}
        local_biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
        projected = []
        for input, local_weight, local_bias in zip(
            (query, key, value), layer.in_proj_weight.chunk(3), local_biases, strict=True
        ):
            if id(input) not in entered:
                entered[id(input)] = copy_to_group(input, self._tensor_group)
            heads = functional.linear(entered[id(input)], local_weight, local_bias)
            heads = torch.unflatten(heads, -1, (len(self._heads), -1))
            projected.append(
                heads.transpose(1, 2) if layer.batch_first else heads.permute(1, 2, 0, 3)
            )
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if is_causal else self._mask(attn_mask, key_padding_mask, projected[0].dtype)
        with rank_local_rng(query.device, self._tensor_group.rank):
            mixed = functional.scaled_dot_product_attention(
                projected[0],
                projected[1],
                projected[2],
                mask,
                layer.dropout * layer.training,
                is_causal,
            )
        mixed = mixed.transpose(1, 2) if layer.batch_first else mixed.permute(2, 0, 1, 3)
        return row(layer.out_proj, self._tensor_group, mixed.flatten(2)), None

    def _mask(self, pairs: Tensor | None, keys: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        masks = [] if keys is None else [keys[:, None, None, :]]
        if pairs is not None and pairs.ndim == 3:
            pairs = copy_to_group(pairs, self._tensor_group) if pairs.requires_grad else pairs
            masks.append(
                torch.unflatten(pairs, 0, (-1, self._layer.num_heads))[
                    :, self._heads.start : self._heads.stop
                ]
            )
        elif pairs is not None:
            masks.append(copy_to_group(pairs, self._tensor_group) if pairs.requires_grad else pairs)
        total = None
        for mask in masks:
            if mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
            total = mask.to(dtype) if total is None else total + mask.to(dtype)
        return total
