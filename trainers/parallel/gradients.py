"""All-reduces gradients in buckets over the ranks that hold the same weights."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rungway.common import size_limits
from rungway.trainers.parallel.collectives.communicator import Communicator, Wait
from rungway.trainers.parallel.distributed import GlobalRanks, Group, all_reduce

_FIRST_BUCKET_BYTES = size_limits.MIB  # small, so that sending starts early
BUCKET_BYTES = 4 * size_limits.MIB


class ReplicatedWeights(NamedTuple):
    """Weights that the same ranks hold: data replicas, tiles, mirrored or tied stages."""

    ranks: GlobalRanks
    group: Group
    weights: list[nn.Parameter]
    chunk: int | None
    """The chunk whose last backward pass completes these gradients on all these ranks, if any."""


class _Bucket:
    """A flat buffer in which the gradients of several weights are all-reduced together."""

    def __init__(self, weights: list[nn.Parameter], group: Communicator) -> None:
        self.weights = weights
        self.missing = len(weights)
        self._group = group
        sizes = [weight.numel() for weight in weights]
        # After the gradients comes a flag for each weight, which says whether any rank has one.
        self._flat = weights[0].new_zeros(sum(sizes) + len(weights))
        *parts, self.flags = torch.split(self._flat, [*sizes, len(weights)])
        # Fused optimizers need a gradient to have its weight's strides, as under channels-last.
        self._views = {
            weight: part.as_strided(weight.shape, torch.empty_like(weight).stride())
            for weight, part in zip(weights, parts, strict=True)
        }
        self.work: Wait | None = None

    def take(self, weight: nn.Parameter) -> None:
        view = self._views[weight]
        if weight.grad is None:
            view.zero_()
        elif weight.grad is not view:
            view.copy_(weight.grad.to_dense() if weight.grad.is_sparse else weight.grad)
            weight.grad = view

    def send(self) -> None:
        self.flags.fill_(1)
        for index, weight in enumerate(self.weights):
            self.take(weight)
            if weight.grad is None:
                self.flags[index] = 0
        self.work = self._group.start("all_reduce", self._flat)

    def wait(self) -> None:
        assert self.work
        self.work()
        for index, weight in enumerate(self.weights):
            # A weight that no rank used keeps no gradient, and the optimizer leaves it alone.
            if weight.grad is None and self.flags[index]:
                weight.grad = self._views[weight]
        self.work, self.missing = None, len(self.weights)


def _bucketed(weights: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Group the weights into buckets from last to first, roughly as their gradients arrive."""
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
    """Starts each bucket's all-reduce as soon as a chunk's last backward pass has filled it."""

    def __init__(self, replicated_weights: Sequence[ReplicatedWeights]) -> None:
        self.closing: int | None = None
        """The chunk that is running its last backward pass of this batch."""
        self._buckets: list[_Bucket] = []
        self._early: dict[int, list[_Bucket]] = {}
        self._hooks: list[Any] = []
        self._host_flags: list[tuple[Tensor, Group]] = []
        for replicated in replicated_weights:
            if replicated.group is None:
                continue
            buckets = [
                _Bucket(weights, replicated.group) for weights in _bucketed(replicated.weights)
            ]
            self._buckets += buckets
            if not replicated.weights[0].is_cpu:
                self._keep_flags_on_host(buckets, replicated.group)
            if replicated.chunk is not None:
                self._early[replicated.chunk] = buckets
                for bucket in buckets:
                    self._watch(bucket, replicated.chunk)

    def _keep_flags_on_host(self, buckets: list[_Bucket], group: Group) -> None:
        """Sum the buckets' flags apart from the gradients, so that reading one stalls no GPU."""
        counts = [len(bucket.weights) for bucket in buckets]
        flags = torch.zeros(sum(counts), device="cpu")
        for bucket, part in zip(buckets, torch.split(flags, counts), strict=True):
            bucket.flags = part
        self._host_flags.append((flags, group))

    def _watch(self, bucket: _Bucket, chunk: int) -> None:
        def arrived(weight: Tensor) -> None:
            if self.closing != chunk:
                return
            bucket.missing -= 1
            # Every rank must send the buckets in the same order, whichever gradients it has.
            for each in (each for each in self._early[chunk] if each.work is None):
                if each.missing:
                    return
                each.send()

        self._hooks += [w.register_post_accumulate_grad_hook(arrived) for w in bucket.weights]  # type: ignore[no-untyped-call]

    def close(self, chunk: int) -> None:
        """Send the chunk's remaining buckets, once its last backward pass has ended."""
        self.closing = None
        for bucket in self._early.get(chunk, []):
            if bucket.work is None:
                bucket.send()

    def finish(self) -> None:
        """Send all remaining buckets, and wait for every all-reduce."""
        for bucket in self._buckets:
            if bucket.work is None:
                bucket.send()
        for flags, group in self._host_flags:
            all_reduce(flags, group)
        for bucket in self._buckets:
            bucket.wait()

    def release(self) -> None:
        """Remove the gradient hooks, which form a cycle that the garbage collector cannot see."""
        while self._hooks:
            self._hooks.pop().remove()
