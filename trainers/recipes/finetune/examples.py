"""Tokenized rows, held in a few arrays that a node's workers can share."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rungway.trainers.parallel.counting import IGNORED

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Examples:
    tokens: NDArray[np.int32]
    """All examples, end to end."""
    is_label: NDArray[np.bool_]
    """For each token, whether a language model learns to write it."""
    starts: Indices
    """Where each example begins, and where the last one ends."""
    classes: Indices | None
    padding: int

    def __len__(self) -> int:
        return len(self.starts) - 1

    @functools.cached_property
    def lengths(self) -> Indices:
        return np.diff(self.starts)

    def span(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def count_labels(self, indices: Indices) -> int:
        """Return the number of terms in these examples' mean loss."""
        if self.classes is not None:
            return len(indices)
        return sum(int(self.is_label[self.span(index)].sum()) for index in indices)

    def batch(self, indices: Indices) -> dict[str, Tensor]:
        """Return the examples as a Hugging Face model takes them, padded at the end."""
        lengths = self.lengths[indices, None]
        positions = np.arange(lengths.max())
        is_real = positions < lengths
        places = self.starts[indices, None] + np.minimum(positions, lengths - 1)
        tokens = np.where(is_real, self.tokens[places], self.padding)
        labels = np.where(is_real & self.is_label[places], tokens, IGNORED)
        arrays = {
            "input_ids": tokens,
            "attention_mask": is_real,
            "labels": labels if self.classes is None else self.classes[indices],
        }
        return {name: torch.from_numpy(array).long() for name, array in arrays.items()}

    def made_up(self, *lengths: int) -> "Examples":
        """Return examples of these lengths, cut from the first tokens, to try a model on."""
        tokens = np.resize(self.tokens[: sum(lengths)], sum(lengths))
        starts = np.cumsum([0, *lengths])
        is_label = np.ones(len(tokens), np.bool_)
        is_label[starts[:-1]] = False
        classes = None if self.classes is None else np.zeros(len(lengths), np.int64)
        return Examples(tokens, is_label, starts, classes, self.padding)
