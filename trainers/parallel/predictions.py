"""Joins the outputs that ranks and micro-batches gave for the parts of one batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map


class Predictions(NamedTuple):
    parts: list[tuple[Tensor, Any]]
    """The indices of each part's samples, with its outputs, in the order of the batch."""
    sample_dims: list[tuple[int, ...]]
    """For each tensor among the outputs, the dimensions that grow with the samples."""

    def joined(self, counts: Callable[[], Tensor]) -> Any:
        """Return the whole batch's outputs. A single number, such as a loss, is averaged.

        `counts` gives each sample's weight in that average.
        """
        if len(self.parts) == 1:
            return self.parts[0][1]
        dims = iter(self.sample_dims)

        def join(*leaves: Any) -> Any:
            if not isinstance(first := leaves[0], Tensor):
                return first
            if own := next(dims):
                return torch.cat(leaves, own[0])
            if first.ndim or not first.is_floating_point():
                return first
            by_sample = counts()
            weights = torch.stack([by_sample[indices].sum() for indices, _ in self.parts])
            terms = torch.where(weights > 0, torch.stack(leaves) * weights, 0)
            return (terms.sum() / weights.sum()).to(first.dtype)

        return tree_map(join, *(outputs for _, outputs in self.parts))
