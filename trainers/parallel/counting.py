"""Finds out what a loss is the mean of, so that the losses of a batch's parts can be added up."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_leaves_with_path

from rungway.trainers.common import randomness
from rungway.trainers.parallel.batches import Batch, count_samples, first_samples, tensors_of
from rungway.trainers.parallel.layout import LayoutError

IGNORED = -100  # cross_entropy's mark for padding


class Count(NamedTuple):
    """A way to count the terms of a mean: the samples, or the labels in one of the tensors."""

    tensor: int | None = None  # among the batch's tensors
    skipped: int = 0  # at the start of each sample; 1 for a causal model
    ignored: int = IGNORED
    class_weights: tuple[float, ...] | None = None

    def by_sample(self, batch: Batch, class_weights: Tensor | None = None) -> Tensor:
        """Return each sample's count. Pass `class_weights` on the device, to avoid a copy."""
        if self.tensor is None:
            return torch.ones(count_samples(batch), dtype=torch.float64)
        labels = tensors_of(batch)[self.tensor]
        labels = labels.reshape(len(labels), -1)[:, self.skipped :]
        counts = labels != self.ignored
        if self.class_weights is None:
            return counts.sum(1, dtype=torch.float64)
        if class_weights is None:
            class_weights = torch.tensor(self.class_weights, dtype=torch.float64)
        chosen = class_weights[labels.long().clamp(0, len(class_weights) - 1)]
        return (chosen * counts).sum(1)


class Probed(NamedTuple):
    """A loss on a few samples, and how its first cross entropy counted, if it had one."""

    loss: float | None  # None for a sum with its count
    precision: float
    is_random: bool
    terms: float | None
    ignored: int
    class_weights: tuple[float, ...] | None


class _Observer(TorchFunctionMode):
    """Turns dropout off, and notes the first mean of a cross entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: tuple[float | None, int, tuple[float, ...] | None] = (None, IGNORED, None)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout:
            return args[0]
        is_first = func in (functional.cross_entropy, functional.nll_loss) and self.seen[0] is None
        if is_first and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            weights = None if kwargs["weight"] is None else tuple(kwargs["weight"].tolist())
            count = Count(0, 0, kwargs["ignore_index"], weights)
            self.seen = (float(count.by_sample(args[1].cpu()[None]).sum()), *count[2:])
        return func(*args, **kwargs)


def probe(compute: Callable[[], Any]) -> Probed:
    """Call `compute`, which runs a model and its loss with dropout off, and note what it did."""
    with randomness.seeded(0), _Observer() as observer:
        result = compute()
        has_drawn = randomness.positions()
    with randomness.seeded(0):
        is_random = has_drawn != randomness.positions()
    if isinstance(result, tuple | list):
        return Probed(None, 0, is_random, *observer.seen)
    if not isinstance(result, Tensor) or result.numel() != 1:
        got = f"a tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else result
        raise TypeError(f"the loss must be one number in a tensor, or (sum, count); got {got}")
    return Probed(float(result.detach()), torch.finfo(result.dtype).eps, is_random, *observer.seen)


def _candidates(batch: Batch, first: Probed) -> Iterator[Count]:
    yield Count()
    named = [pair for pair in tree_leaves_with_path(batch) if isinstance(pair[1], Tensor)]
    for at, (path, tensor) in enumerate(named):
        is_mask = tensor.dtype == torch.bool or "mask" in keystr(path)
        if tensor.shape[:1] != (count_samples(batch),) or (tensor.is_floating_point() > is_mask):
            continue
        for skipped in range(1 + (tensor.ndim == 2 and tensor.shape[1] > 1)):
            if is_mask:
                yield Count(at, skipped, 0)
            else:
                yield Count(at, skipped, first.ignored, first.class_weights)


class LossCounter:
    """Narrows down the ways to count, by trying the loss whenever they disagree on a batch."""

    def __init__(self, run: Callable[[Batch], Probed], is_strict: bool) -> None:
        """With `is_strict`, a loss that is no mean is refused. Otherwise it counts as one."""
        self._run, self._is_strict = run, is_strict
        self.candidates: list[Count] = []
        """The ways that are still possible, the likeliest first. None is, for a (sum, count)."""
        self._has_begun = False

    def observe(self, batch: Batch) -> None:
        """Narrow the candidates down until they agree on the proportions of a batch's samples."""
        if not self._has_begun:
            self._has_begun = True
            self._begin(batch)
        while len(self.candidates) > 1:
            counts = torch.stack([each.by_sample(batch) for each in self.candidates])
            proportions = counts / counts.sum(1, keepdim=True).clamp(min=1e-300)
            spread = (proportions - proportions[0]).abs().amax(0)
            if float(spread.max()) < 1e-12:
                break
            rival = proportions[(proportions - proportions[0]).abs().amax(1).argmax()]
            surplus = rival - proportions[0]
            before = len(self.candidates)
            self._try(batch, int(surplus.argmax()), int(surplus.argmin()))
            if len(self.candidates) == before:
                del self.candidates[1:]

    def assume_samples(self) -> None:
        """Take the loss for a mean over the samples, as a batch that cannot be split must be."""
        self._has_begun, self.candidates = True, [Count()]

    def _begin(self, batch: Batch) -> None:
        pair = first_samples(batch, 0, 1)
        if (first := self._run(pair)).loss is None:
            return
        # A cross entropy's own count is exact, and also tells the samples from equally long labels.
        self.candidates = sorted(
            _candidates(batch, first),
            key=lambda each: (
                not math.isclose(float(each.by_sample(pair).sum()), first.terms or -1),
                each.tensor is None if first.terms else each.tensor is not None,
            ),
        )
        labels = [t for t in tensors_of(batch)[1:] if t.shape[:1] == (count_samples(batch),)]
        unlike = [int((t != t[:1]).reshape(len(t), -1).sum(1).argmax()) for t in labels]
        self._try(batch, 0, next(filter(None, reversed(unlike)), 1))

    def _try(self, batch: Batch, one: int, other: int) -> None:
        """Keep the candidates that turn two samples' own losses into their loss together."""
        # With the first sample twice, a loss that pairs its samples cannot pass for a mean.
        both = first_samples(batch, one, other, one)
        together = self._run(both)
        apart = [self._run(first_samples(batch, number)).loss for number in (one, other)]
        if (expected := together.loss) is None or not math.isfinite(expected):
            return
        losses = torch.tensor([*apart, apart[0]], dtype=torch.float64)

        def error(count: Count) -> float:
            counts = count.by_sample(both)
            mean = torch.where(counts > 0, losses * counts, 0).sum() / counts.sum()
            return float((mean - expected).abs().nan_to_num(math.inf))

        errors = list(map(error, self.candidates))
        scale = float(losses.nan_to_num(0).abs().max())
        tolerance = 0.75 if together.is_random else max(1e-5, 8 * together.precision)
        if min(errors) <= tolerance * scale:
            noise = tolerance if together.is_random else max(1e-9, 4 * together.precision)
            limit = max(4 * min(errors), noise * scale)
            pairs = zip(self.candidates, errors, strict=True)
            self.candidates = [count for count, each in pairs if each <= limit]
        elif self._is_strict:
            raise LayoutError(
                "the loss of a batch is not the mean of its samples' losses, nor a mean over its "
                "labels, so the batch cannot be split. If it is a sum, or a mean over something "
                "else, return it as (sum, count)"
            )
        else:
            self.candidates = [Count()]
