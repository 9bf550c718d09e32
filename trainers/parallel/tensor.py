"""Tensor parallelism: Megatron's column and row layers, put in place of a model's own."""

from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rungway.trainers.parallel.boxes import shares
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.network import Group, summed
from rungway.trainers.parallel.seeding import own_randomness

_BY_ELEMENT = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh),
    *(nn.Sigmoid, nn.Softplus, nn.Hardswish, nn.Identity, nn.Dropout),
)


class Lanes(NamedTuple):
    own: int
    total: int
    group: Group


class Shard(NamedTuple):
    """The `indices` along `dim` that one lane holds of a parameter of `shape`."""

    dim: int
    indices: Tensor
    shape: torch.Size


class _Enter(torch.autograd.Function):
    """Each lane reads all of the input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return summed(gradients[0].clone(memory_format=torch.contiguous_format), ctx.group), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        return summed(part.clone(memory_format=torch.contiguous_format), group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _enter(input: Tensor, lanes: Lanes) -> Tensor:
    entered: Tensor = _Enter.apply(input, lanes.group)  # type: ignore[no-untyped-call]
    return entered


def _leave(part: Tensor, lanes: Lanes) -> Tensor:
    total: Tensor = _Leave.apply(part, lanes.group)  # type: ignore[no-untyped-call]
    return total


class _Split(nn.Module):
    def __init__(self, layer: nn.Linear, lanes: Lanes) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.matrix, self.offset, self.lanes = layer.weight, layer.bias, lanes

    @property
    def weight(self) -> Tensor:
        raise LayoutError(
            f"the model reads the weight of a Linear({self.in_features}, {self.out_features}), of "
            "which `tensor` leaves each rank a part; keep that weight in a plain nn.Parameter"
        )


class _Columns(_Split):
    """Gives this lane's share of the outputs."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(_enter(input, self.lanes), self.matrix, self.offset)


class _JoinedColumns(_Columns):
    """For a layer with no row layer after it."""

    def forward(self, input: Tensor) -> Tensor:
        own = shares(self.out_features, self.lanes.total)[self.lanes.own]
        margins = (own.start, self.out_features - own.stop)
        return _leave(functional.pad(super().forward(input), margins), self.lanes)


class _Rows(_Split):
    """Takes this lane's share of the inputs."""

    def forward(self, input: Tensor) -> Tensor:
        total = _leave(functional.linear(input, self.matrix), self.lanes)
        return total if self.offset is None else total + self.offset.to(total.dtype)


class _OwnDropout(nn.Dropout):
    def __init__(self, dropout: nn.Dropout, lanes: Lanes) -> None:
        super().__init__(dropout.p)
        self._lane = lanes.own

    def forward(self, input: Tensor) -> Tensor:
        if not (self.p and self.training):
            return input
        with own_randomness(input.device, self._lane):
            return super().forward(input)


class _Attention(nn.Module):
    """`nn.MultiheadAttention` over this lane's heads. It gives no attention weights."""

    def __init__(self, whole: nn.MultiheadAttention, lanes: Lanes) -> None:
        super().__init__()
        self.batch_first, self.dropout = whole.batch_first, whole.dropout
        self.embed_dim, self.num_heads = whole.embed_dim, whole.num_heads
        self.matrix, self.offset = whole.in_proj_weight, whole.in_proj_bias
        self.output = _Rows(whole.out_proj, lanes)
        self._lanes = lanes
        self._heads = shares(whole.num_heads, lanes.total)[lanes.own]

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
        entered: dict[int, Tensor] = {}  # Self-attention then sums its gradients once, not thrice.
        offsets = [None] * 3 if self.offset is None else self.offset.chunk(3)
        projected = []
        for input, matrix, offset in zip(
            (query, key, value), self.matrix.chunk(3), offsets, strict=True
        ):
            if id(input) not in entered:
                entered[id(input)] = _enter(input, self._lanes)
            heads = functional.linear(entered[id(input)], matrix, offset)
            heads = torch.unflatten(heads, -1, (len(self._heads), -1))
            projected.append(
                heads.transpose(1, 2) if self.batch_first else heads.permute(1, 2, 0, 3)
            )
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if is_causal else self._mask(attn_mask, key_padding_mask, projected[0].dtype)
        with own_randomness(query.device, self._lanes.own):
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
            pairs = _enter(pairs, self._lanes) if pairs.requires_grad else pairs
            masks.append(
                torch.unflatten(pairs, 0, (-1, self.num_heads))[
                    :, self._heads.start : self._heads.stop
                ]
            )
        elif pairs is not None:
            masks.append(_enter(pairs, self._lanes) if pairs.requires_grad else pairs)
        total = None
        for mask in masks:
            if mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
            total = mask.to(dtype) if total is None else total + mask.to(dtype)
        return total


class Splitter:
    """Splits what it knows to be safe. All else stays whole, and each lane computes it alike."""

    def __init__(self, model: nn.Module, lanes: Lanes, looped: Container[nn.Module] = ()) -> None:
        """`looped` are Sequentials whose layers the model calls one by one."""
        self._looped = looped
        self.shards: dict[nn.Parameter, Shard] = {}
        self._lanes = lanes
        uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
        self._tied = {weight for weight, count in uses.items() if count > 1}

    def can_split(self, layer: nn.Module) -> bool:
        has_hooks = layer._forward_hooks or layer._forward_pre_hooks
        if has_hooks or not self._tied.isdisjoint(layer.parameters()):
            return False
        if type(layer) is nn.MultiheadAttention:
            is_plain = layer.in_proj_weight is not None and layer.bias_k is None
            return is_plain and not layer.add_zero_attn and layer.num_heads >= self._lanes.total
        return type(layer) is nn.Linear and layer.out_features >= self._lanes.total

    def split(self, parent: nn.Module) -> None:
        """Replace the layers below `parent`."""
        # The fast path would read the weights, and bypass the layers that stand in for them.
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
                setattr(parent, name, _JoinedColumns(self._cut(layer, dim=0), self._lanes))

    def _pair_up(self, parent: nn.Module, names: list[str]) -> None:
        """Two linear layers with only elementwise ones between need one sum for both."""
        start: int | None = None
        for at, name in enumerate(names):
            layer = getattr(parent, name)
            if not (isinstance(layer, nn.Linear) and self.can_split(layer)):
                start = start if type(layer) in _BY_ELEMENT else None
            elif start is None:
                start = at
            else:
                first = self._cut(getattr(parent, names[start]), dim=0)
                setattr(parent, names[start], _Columns(first, self._lanes))
                setattr(parent, name, _Rows(self._cut(layer, dim=1), self._lanes))
                for between in names[start + 1 : at]:
                    if isinstance(dropout := getattr(parent, between), nn.Dropout):
                        setattr(parent, between, _OwnDropout(dropout, self._lanes))
                start = None

    def _cut(self, layer: nn.Linear, dim: int) -> nn.Linear:
        own = shares(layer.weight.shape[dim], self._lanes.total)[self._lanes.own]
        for weight in (layer.weight, layer.bias if dim == 0 else None):
            self._keep(weight, dim, torch.arange(own.start, own.stop))
        return layer

    def _attention(self, layer: nn.MultiheadAttention) -> _Attention:
        heads = shares(layer.num_heads, self._lanes.total)[self._lanes.own]
        own = torch.arange(heads.start * layer.head_dim, heads.stop * layer.head_dim)
        for weight in (layer.in_proj_weight, layer.in_proj_bias):
            self._keep(weight, 0, torch.cat([own + part * layer.embed_dim for part in range(3)]))
        self._keep(layer.out_proj.weight, 1, own)
        return _Attention(layer, self._lanes)

    def _keep(self, weight: Any, dim: int, indices: Tensor) -> None:
        if weight is not None:
            self.shards[weight] = Shard(dim, indices, weight.shape)
            weight.data = weight.data.index_select(dim, indices)
