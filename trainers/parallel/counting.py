"""Finds out what a loss is the mean of, so that the losses of a batch's parts can be added up."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path

from rungway.trainers.parallel.batches import Batch, count_samples, first_samples, tensors_of
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.probing import Probed, probe

__all__ = ["IGNORED", "Count", "LossCounter", "Probed", "probe"]

IGNORED = -100  # cross_entropy's mark for padding
_RULES: dict[str, Callable[[Tensor, float], Tensor]] = {
    **{name: getattr(torch, name) for name in ("ne", "eq", "gt", "ge", "lt", "le")},
    "isfinite": lambda labels, _: labels.isfinite(),
}


class Count(NamedTuple):
    """A way to count the terms of a mean: the samples, or the labels in one of the tensors."""

    tensor: int | None = None  # among the batch's tensors
    skipped: int = 0  # at the start of each sample; 1 for a causal model
    ignored: float = IGNORED
    class_weights: tuple[float, ...] | None = None
    rule: str = "ne"
    """The comparison with `ignored` that a label must pass, or `sum` for weights or lengths."""

    def by_sample(self, batch: Batch, class_weights: Tensor | None = None) -> Tensor:
        """Return each sample's count. Pass `class_weights` on the device, to avoid a copy."""
        if self.tensor is None:
            return torch.ones(count_samples(batch), dtype=torch.float64)
        labels = tensors_of(batch)[self.tensor]
        labels = labels.reshape(len(labels), -1)[:, self.skipped :]
        counts: Tensor = labels if self.rule == "sum" else _RULES[self.rule](labels, self.ignored)
        if self.class_weights is None:
            return counts.sum(1, dtype=torch.float64)
        if class_weights is None:
            class_weights = torch.tensor(self.class_weights, dtype=torch.float64)
        chosen = class_weights[labels.long().clamp(0, len(class_weights) - 1)]
        return (chosen * counts).sum(1)


def _candidates(batch: Batch, first: Probed) -> Iterator[Count]:
    yield Count()
    named = [pair for pair in tree_leaves_with_path(batch) if isinstance(pair[1], Tensor)]
    for at, (path, tensor) in enumerate(named):
        if tensor.shape[:1] != (count_samples(batch),) or tensor.is_complex():
            continue
        for skipped in range(1 + (tensor.ndim == 2 and tensor.shape[1] > 1)):
            if tensor.dtype == torch.bool or "mask" in keystr(path):
                yield Count(at, skipped, 0)
            elif not tensor.is_floating_point():
                ignored = IGNORED if first.ignored is None else first.ignored
                yield Count(at, skipped, ignored, first.class_weights)
            if first.counts_by_hand:
                yield Count(at, skipped, 0, rule="eq")  # a mask of the padding
                yield Count(at, skipped, rule="sum")
                yield from (Count(at, skipped, value, rule=rule) for rule, value in first.tests)


def _proportions(count: Count, batch: Batch) -> Tensor:
    counts = count.by_sample(batch)
    return (counts / counts.sum()).nan_to_num(0, 0, 0)


class LossCounter:
    """Narrows down the ways to count, by trying the loss whenever they disagree on a batch."""

    def __init__(self, run: Callable[[Batch], Probed], is_strict: bool) -> None:
        """With `is_strict`, a loss that is no mean is refused. Otherwise it counts as one."""
        self._run, self._is_strict = run, is_strict
        self.candidates: list[Count] = []
        """The ways that are still possible, the likeliest first. None is, for a (sum, count)."""
        self._samples_seen = 0

    def observe(self, batch: Batch) -> None:
        """Narrow the candidates down until they agree on the proportions of a batch's samples."""
        # One sample tells no mean from another, so a batch of several begins again.
        if self._samples_seen < (samples := min(count_samples(batch), 2)):
            self._begin(batch)
            self._samples_seen = samples
        while len(self.candidates) > 1:
            proportions = torch.stack([_proportions(each, batch) for each in self.candidates])
            surplus = proportions - proportions[0]
            distances = surplus.abs().amax(1)
            if float(distances.max()) < 1e-12 or samples == 1:
                break
            before, rival = self.candidates, int(distances.argmax())
            self._try(batch, int(surplus[rival].argmax()), int(surplus[rival].argmin()))
            if len(self.candidates) == len(before):  # The loss could not tell the two apart.
                del self.candidates[rival]

    def assume_samples(self) -> None:
        """Take the loss for a mean over the samples, as a batch that cannot be split must be."""
        self._samples_seen, self.candidates = 2, [Count()]

    def _begin(self, batch: Batch) -> None:
        pair = first_samples(batch, 0, 1)
        if not (first := self._run(pair)).terms:
            return

        def unlikeliness(count: Count) -> tuple[bool, bool, bool]:
            # The loss's own divisor is exact, and tells the samples from equally long labels.
            total = float(count.by_sample(pair).sum())
            is_seen = any(math.isclose(total, n, rel_tol=1e-6) for n in first.divisors)
            return not is_seen, (count.tensor is None) == bool(first.divisors), count.rule != "ne"

        self.candidates = sorted(dict.fromkeys(_candidates(batch, first)), key=unlikeliness)
        labels = [t for t in tensors_of(batch)[1:] if t.shape[:1] == (count_samples(batch),)]
        unlike = [int((t != t[:1]).reshape(len(t), -1).sum(1).argmax()) for t in labels]
        self._try(batch, 0, next(filter(None, reversed(unlike)), 1))

    def _try(self, batch: Batch, one: int, other: int) -> None:
        """Keep the candidates that turn two samples' own losses into their loss together."""
        # With the first sample twice, a loss that pairs its samples cannot pass for a mean.
        both = first_samples(batch, one, other, one)
        together = self._run(both)
        apart = [self._run(first_samples(batch, number)).terms for number in (one, other)]
        rows = [together.terms, *apart, apart[0]]
        if len(set(map(len, rows))) > 1 or together.is_random:
            rows = [(sum(row),) for row in rows]
        table = torch.tensor(rows, dtype=torch.float64)
        expected, losses = table[0], table[1:]
        if not (together.terms and bool(expected.isfinite().all())):
            return
        # Each term is judged by its own size, or a small one that is no mean would pass.
        sizes = losses.nan_to_num(0, 0, 0).abs().amax(0)
        noise = max(1e-9, 4 * together.precision)
        tolerance = 0.75 if together.is_random else max(1e-5, 2 * noise)
        scales = (sizes + sizes.sum() * min(together.precision / tolerance, 1)).clamp(min=1e-300)

        def error(count: Count) -> float:
            counts = count.by_sample(both)[:, None]
            mean = torch.where(counts != 0, losses * counts, 0).sum(0) / counts.sum()
            return float(((mean - expected).abs() / scales).nan_to_num(math.inf).max())

        errors = list(map(error, self.candidates))
        if min(errors) <= tolerance:
            limit = max(4 * min(errors), tolerance if together.is_random else noise)
            pairs = zip(self.candidates, errors, strict=True)
            self.candidates = [count for count, each in pairs if each <= limit]
        elif self._is_strict:
            where = f" Its terms are added at {together.line}." * (len(expected) > 1)
            raise LayoutError(
                "the loss of a batch is not the mean of its samples' losses, nor a mean over its "
                f"labels, so the batch cannot be split.{where} If it is a sum, or a mean over "
                "something else, return it as (sum, count)"
            )
        else:
            del self.candidates[1:]
