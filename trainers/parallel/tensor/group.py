"""A tensor-parallel group, and the two all-reduces with which its ranks share a layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rungway.trainers.parallel.boxes import shares
from rungway.trainers.parallel.distributed import Group, all_reduce


class TensorGroup(NamedTuple):
    """A tensor-parallel group, and this rank's index in it."""

    rank: int
    size: int
    group: Group

    def share(self, count: int) -> range:
        return shares(count, self.size)[self.rank]

    def __deepcopy__(self, memo: object) -> "TensorGroup":
        return self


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


def copy_to_group(input: Tensor, tensor_group: TensorGroup) -> Tensor:
    entered: Tensor = _CopyToGroup.apply(input, tensor_group.group)  # type: ignore[no-untyped-call]
    return entered


def reduce_from_group(part: Tensor, tensor_group: TensorGroup) -> Tensor:
    total: Tensor = _ReduceFromGroup.apply(part, tensor_group.group)  # type: ignore[no-untyped-call]
    return total
