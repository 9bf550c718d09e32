"""The user's own metrics, on the outputs for the whole validation set."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_map_with_path

from rungway.trainers.common import randomness
from rungway.trainers.parallel.batches import Batch, map_tensors, tensors_of
from rungway.trainers.parallel.counting import IGNORED
from rungway.trainers.parallel.distributed import own_rank, run_on_rank_zero
from rungway.trainers.parallel.task import are_labels, widened
from rungway.trainers.parallel.trainer import ParallelTrainer
from rungway.trainers.recipes.supervised.keywords import rejoined


def own_metrics(
    function: Callable[[Any, Any], Any],
    trainer: ParallelTrainer,
    batches: Iterable[Batch],
    are_dicts: bool,
) -> dict[str, float]:
    """Call `function` once, on rank 0, with the outputs and the targets of all the batches."""
    outputs, targets = [], []
    for batch in batches:
        predicted = trainer.predict(batch)
        if own_rank() == 0:
            outputs.append(map_tensors(lambda tensor: widened(tensor.cpu()), predicted))
            targets.append(rejoined(batch) if are_dicts else batch[1])

    def compute() -> dict[str, float]:
        with randomness.seeded(0):
            found = function(joined(outputs), joined(targets, are_targets=True))
        if not isinstance(found, Mapping) or not all(
            isinstance(value, SupportsFloat) for value in found.values()
        ):
            raise TypeError(f"`metrics` must return a dict of numbers, not {found!r:.80}")
        return {name: float(value) for name, value in found.items()}

    return run_on_rank_zero(compute)


def joined(batches: Sequence[Any], are_targets: bool = False) -> Any:
    """Join batches along their first dimension. Labels are padded with -100, the rest with 0."""

    def join(path: Any, *leaves: Any) -> Any:
        if isinstance(first := leaves[0], list | tuple):
            return [value for leaf in leaves for value in leaf]
        if not isinstance(first, Tensor):
            return first
        is_labels = are_targets and are_labels(first) and keystr(path) in ("", "['labels']")
        fill = IGNORED if is_labels and first.is_signed() else 0
        tensors = [leaf if leaf.ndim else leaf[None] for leaf in leaves]
        sizes = [max(each) for each in zip(*(t.shape[1:] for t in tensors), strict=True)]
        return torch.cat([_padded(tensor, sizes, fill) for tensor in tensors])

    return tree_map_with_path(join, *batches, is_leaf=lambda part: not tensors_of(part))


def _padded(tensor: Tensor, sizes: Sequence[int], fill: int) -> Tensor:
    lacking = [size - own for size, own in zip(sizes, tensor.shape[1:], strict=True)]
    ends = [end for count in reversed(lacking) for end in (0, count)]
    return nn.functional.pad(tensor, ends, value=fill) if any(lacking) else tensor
