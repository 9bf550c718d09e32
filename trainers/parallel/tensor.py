"""Tensor parallelism: replaces a model's layers with Megatron's column- and row-parallel ones."""

from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rungway.trainers.parallel.boxes import shares
from rungway.trainers.parallel.distributed import Group, all_reduce
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.seeding import rank_local_rng
from rungway.trainers.parallel.tracing.skeleton import is_absent

_BY_ELEMENT = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.Softplus, nn.Hardswish, nn.Identity, nn.Dropout),
)


class TensorGroup(NamedTuple):
    """A tensor-parallel group, and this rank's index in it."""

    rank: int
    size: int
    group: Group


class Shard(NamedTuple):
    """The `indices` along `dim` that one rank holds of a parameter of `shape`."""

    dim: int
    indices: Tensor
    shape: torch.Size


class _CopyToGroup(torch.autograd.Function):
    """Passes the input on unchanged, and all-reduces its gradient, since every rank reads it."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return all_reduce(
            gradients[0].clone(memory_format=torch.contiguous_format), ctx.group
        ), None


class _ReduceFromGroup(torch.autograd.Function):
    """All-reduces the ranks' partial outputs, and passes the gradient back unchanged."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        return all_reduce(part.clone(memory_format=torch.contiguous_format), group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _copy_to_group(input: Tensor, tensor_group: TensorGroup) -> Tensor:
    entered: Tensor = _CopyToGroup.apply(input, tensor_group.group)  # type: ignore[no-untyped-call]
    return entered


def _reduce_from_group(part: Tensor, tensor_group: TensorGroup) -> Tensor:
    total: Tensor = _ReduceFromGroup.apply(part, tensor_group.group)  # type: ignore[no-untyped-call]
    return total


class _ShardedLinear(nn.Module):
    """A sharded `nn.Linear`. Reading `weight` fails, since it would give only a shard."""

    def __init__(self, layer: nn.Linear, tensor_group: TensorGroup) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.local_weight, self.local_bias, self.tensor_group = (
            layer.weight,
            layer.bias,
            tensor_group,
        )

    @property
    def weight(self) -> Tensor:
        raise LayoutError(
            f"the model reads the weight of a Linear({self.in_features}, {self.out_features}), of "
            "which `tensor` leaves each rank a part; keep that weight in a plain nn.Parameter"
        )


class _ColumnParallel(_ShardedLinear):
    """Computes this rank's share of the output features."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(
            _copy_to_group(input, self.tensor_group), self.local_weight, self.local_bias
        )


class _GatheredColumnParallel(_ColumnParallel):
    """A column-parallel layer that gathers its output, because no row-parallel layer follows."""

    def forward(self, input: Tensor) -> Tensor:
        own = shares(self.out_features, self.tensor_group.size)[self.tensor_group.rank]
        margins = (own.start, self.out_features - own.stop)
        return _reduce_from_group(
            functional.pad(super().forward(input), margins), self.tensor_group
        )


class _RowParallel(_ShardedLinear):
    """Takes this rank's share of the input features, and all-reduces the output."""

    def forward(self, input: Tensor) -> Tensor:
        total = _reduce_from_group(functional.linear(input, self.local_weight), self.tensor_group)
        return total if self.local_bias is None else total + self.local_bias.to(total.dtype)


class _ShardedDropout(nn.Dropout):
    """Dropout on sharded features, with a different mask on each rank."""

    def __init__(self, dropout: nn.Dropout, tensor_group: TensorGroup) -> None:
        super().__init__(dropout.p)
        self._tensor_rank = tensor_group.rank

    def forward(self, input: Tensor) -> Tensor:
        if not (self.p and self.training):
            return input
        with rank_local_rng(input.device, self._tensor_rank):
            return super().forward(input)


class _Attention(nn.Module):
    """`nn.MultiheadAttention` over this rank's heads. It returns no attention weights."""

    def __init__(self, whole: nn.MultiheadAttention, tensor_group: TensorGroup) -> None:
        super().__init__()
        self.batch_first, self.dropout = whole.batch_first, whole.dropout
        self.embed_dim, self.num_heads = whole.embed_dim, whole.num_heads
        self.local_weight, self.local_bias = whole.in_proj_weight, whole.in_proj_bias
        self.output = _RowParallel(whole.out_proj, tensor_group)
        self._tensor_group = tensor_group
        self._heads = shares(whole.num_heads, tensor_group.size)[tensor_group.rank]

    def forward(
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
        # With this, self-attention all-reduces its input's gradient once instead of three times.
        entered: dict[int, Tensor] = {}
        local_biases = [None] * 3 if self.local_bias is None else self.local_bias.chunk(3)
        projected = []
        for input, local_weight, local_bias in zip(
            (query, key, value), self.local_weight.chunk(3), local_biases, strict=True
        ):
            if id(input) not in entered:
                entered[id(input)] = _copy_to_group(input, self._tensor_group)
            heads = functional.linear(entered[id(input)], local_weight, local_bias)
            heads = torch.unflatten(heads, -1, (len(self._heads), -1))
            projected.append(
                heads.transpose(1, 2) if self.batch_first else heads.permute(1, 2, 0, 3)
            )
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if is_causal else self._mask(attn_mask, key_padding_mask, projected[0].dtype)
        with rank_local_rng(query.device, self._tensor_group.rank):
            mixed = functional.scaled_dot_product_attention(
                projected[0],
                projected[1],
                projected[2],
                mask,
                self.dropout * self.training,
                is_causal,
            )
        mixed = mixed.transpose(1, 2) if self.batch_first else mixed.permute(2, 0, 1, 3)
        return self.output(mixed.flatten(2)), None

    def _mask(self, pairs: Tensor | None, keys: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        masks = [] if keys is None else [keys[:, None, None, :]]
        if pairs is not None and pairs.ndim == 3:
            pairs = _copy_to_group(pairs, self._tensor_group) if pairs.requires_grad else pairs
            masks.append(
                torch.unflatten(pairs, 0, (-1, self.num_heads))[
                    :, self._heads.start : self._heads.stop
                ]
            )
        elif pairs is not None:
            masks.append(
                _copy_to_group(pairs, self._tensor_group) if pairs.requires_grad else pairs
            )
        total = None
        for mask in masks:
            if mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
            total = mask.to(dtype) if total is None else total + mask.to(dtype)
        return total


class TensorSplitter:
    """Shards the layers that are known to be safe. Every rank computes the others in full."""

    def __init__(
        self,
        model: nn.Module,
        tensor_group: TensorGroup,
        looped: Container[nn.Module] = (),
        held: Container[Any] | None = None,
    ) -> None:
        """Prepare to shard the `held` weights. No layers of a `looped` module are paired up."""
        self._held = held
        self._looped = looped
        self.shards: dict[nn.Parameter, Shard] = {}
        self._tensor_group = tensor_group
        uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
        self._tied = {weight for weight, count in uses.items() if count > 1}

    def can_split(self, layer: nn.Module) -> bool:
        has_hooks = layer._forward_hooks or layer._forward_pre_hooks
        if has_hooks or not self._tied.isdisjoint(layer.parameters()):
            return False
        if self._held is not None and not all(w in self._held for w in layer.parameters()):
            return False
        if type(layer) is nn.MultiheadAttention:
            is_plain = layer.in_proj_weight is not None and layer.bias_k is None
            return (
                is_plain and not layer.add_zero_attn and layer.num_heads >= self._tensor_group.size
            )
        return type(layer) is nn.Linear and layer.out_features >= self._tensor_group.size

    def split(self, parent: nn.Module) -> None:
        """Replace the layers below `parent` with their sharded versions."""
        # The fast path would read the weights directly, and bypass the sharded layers.
        torch.backends.mha.set_fastpath_enabled(False)
        if type(parent) is nn.Sequential and parent not in self._looped:
            self._pair_up(parent, list(parent._modules))
        elif type(parent) in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer):
            activation = parent.activation
            if activation in (functional.relu, functional.gelu) or type(activation) in _BY_ELEMENT:
                self._pair_up(parent, ["linear1", "dropout", "linear2"])
        for name, layer in list(parent.named_children()):
            if not self.can_split(layer):
                self.split(layer)
            elif isinstance(layer, nn.MultiheadAttention):
                setattr(parent, name, self._attention(layer))
            elif isinstance(layer, nn.Linear):
                setattr(
                    parent,
                    name,
                    _GatheredColumnParallel(self._cut(layer, dim=0), self._tensor_group),
                )

    def _pair_up(self, parent: nn.Module, names: list[str]) -> None:
        """Pair linear layers that have only elementwise ones between, to share an all-reduce."""
        start: int | None = None
        for at, name in enumerate(names):
            layer = getattr(parent, name)
            if not (isinstance(layer, nn.Linear) and self.can_split(layer)):
                start = start if type(layer) in _BY_ELEMENT else None
            elif start is None:
                start = at
            else:
                first = self._cut(getattr(parent, names[start]), dim=0)
                setattr(parent, names[start], _ColumnParallel(first, self._tensor_group))
                setattr(parent, name, _RowParallel(self._cut(layer, dim=1), self._tensor_group))
                for between in names[start + 1 : at]:
                    if isinstance(dropout := getattr(parent, between), nn.Dropout):
                        setattr(parent, between, _ShardedDropout(dropout, self._tensor_group))
                start = None

    def _cut(self, layer: nn.Linear, dim: int) -> nn.Linear:
        own = shares(layer.weight.shape[dim], self._tensor_group.size)[self._tensor_group.rank]
        for weight in (layer.weight, layer.bias if dim == 0 else None):
            self._keep(weight, dim, torch.arange(own.start, own.stop))
        return layer

    def _attention(self, layer: nn.MultiheadAttention) -> _Attention:
        heads = shares(layer.num_heads, self._tensor_group.size)[self._tensor_group.rank]
        own = torch.arange(heads.start * layer.head_dim, heads.stop * layer.head_dim)
        for weight in (layer.in_proj_weight, layer.in_proj_bias):
            self._keep(weight, 0, torch.cat([own + part * layer.embed_dim for part in range(3)]))
        self._keep(layer.out_proj.weight, 1, own)
        return _Attention(layer, self._tensor_group)

    def _keep(self, weight: Any, dim: int, indices: Tensor) -> None:
        if weight is not None:
            self.shards[weight] = Shard(dim, indices, weight.shape)
            if is_absent(weight):
                weight.data = weight.data.narrow(dim, 0, len(indices))
            else:
                weight.data = weight.data.index_select(dim, indices.to(weight.device))
