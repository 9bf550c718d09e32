"""Summing gradients over the ranks that hold the same weights."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rungway.common import size_limits
from rungway.trainers.parallel.collectives.communicator import Communicator, Wait
from rungway.trainers.parallel.network import Group, Ranks

_FIRST_BUCKET_BYTES = size_limits.MIB  # small, so that sending starts early
BUCKET_BYTES = 4 * size_limits.MIB


class Holding(NamedTuple):
    """Weights that the same ranks hold: data replicas, tiles, a mirror, or tied stages."""

    ranks: Ranks
    group: Group
    weights: list[nn.Parameter]
    piece: int | None
    """Set if one piece's last backward pass completes their gradients, on all these ranks."""


class _Bucket:
    def __init__(self, weights: list[nn.Parameter], group: Communicator) -> None:
        self.weights = weights
        self.missing = len(weights)
        self._group = group
        sizes = [weight.numel() for weight in weights]
        # After the gradients comes a flag for each: whether any rank has one at all.
        self._flat = weights[0].new_zeros(sum(sizes) + len(weights))
        *parts, self._flags = torch.split(self._flat, [*sizes, len(weights)])
        self._views = {w: part.view(w.shape) for w, part in zip(weights, parts, strict=True)}
        self.work: Wait | None = None

    def take(self, weight: nn.Parameter) -> None:
        view = self._views[weight]
        if weight.grad is None:
            view.zero_()
        elif weight.grad is not view:
            view.copy_(weight.grad.to_dense() if weight.grad.is_sparse else weight.grad)
            weight.grad = view

    def send(self) -> None:
        self._flags.fill_(1)
        for index, weight in enumerate(self.weights):
            self.take(weight)
            if weight.grad is None:
                self._flags[index] = 0
        self.work = self._group.start("all_reduce", self._flat)

    def wait(self) -> None:
        assert self.work
        self.work()
        for index, weight in enumerate(self.weights):
            # A weight that no rank used keeps no gradient, and the optimizer leaves it alone.
            if weight.grad is None and self._flags[index]:
                weight.grad = self._views[weight]
        self.work, self.missing = None, len(self.weights)


def _bucketed(weights: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Last to first, which is about the order in which their gradients come."""
    bucket: list[nn.Parameter] = []
    size, limit = 0, _FIRST_BUCKET_BYTES
    for weight in reversed(weights):
        if bucket and (size >= limit or weight.dtype != bucket[0].dtype):
            yield bucket
            bucket, size, limit = [], 0, BUCKET_BYTES
        bucket.append(weight)
        size += weight.numel() * weight.element_size()
    yield bucket


class Reducer:
    """Sends a bucket as soon as a piece's last backward pass has filled it."""

    def __init__(self, holdings: Sequence[Holding]) -> None:
        self.closing: int | None = None
        """The piece whose last backward pass of this batch is running."""
        self._buckets: list[_Bucket] = []
        self._early: dict[int, list[_Bucket]] = {}
        self._hooks: list[Any] = []
        for holding in holdings:
            if holding.group is None:
                continue
            buckets = [_Bucket(weights, holding.group) for weights in _bucketed(holding.weights)]
            self._buckets += buckets
            if holding.piece is not None:
                self._early[holding.piece] = buckets
                for bucket in buckets:
                    self._watch(bucket, holding.piece)

    def _watch(self, bucket: _Bucket, piece: int) -> None:
        def arrived(weight: Tensor) -> None:
            if self.closing != piece:
                return
            bucket.missing -= 1
            # In one order on every rank, whichever gradients each has.
            for each in (each for each in self._early[piece] if each.work is None):
                if each.missing:
                    return
                each.send()

        self._hooks += [w.register_post_accumulate_grad_hook(arrived) for w in bucket.weights]  # type: ignore[no-untyped-call]

    def close(self, piece: int) -> None:
        """The piece's last backward pass has ended."""
        self.closing = None
        for bucket in self._early.get(piece, []):
            if bucket.work is None:
                bucket.send()

    def finish(self) -> None:
        for bucket in self._buckets:
            if bucket.work is None:
                bucket.send()
        for bucket in self._buckets:
            bucket.wait()

    def release(self) -> None:
        """The hooks tie the weights to the buckets in a cycle that the collector cannot see."""
        while self._hooks:
            self._hooks.pop().remove()
