"""Finds out how a user's model lays out its logits for a sequence, by running it."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.common import randomness
from rungway.trainers.parallel.batches import Batch, arguments, map_tensors
from rungway.trainers.parallel.task import LOSSES, Loss, are_labels, class_dims, logits_of
from rungway.trainers.recipes.supervised.keywords import KeywordLoss, rejoined

_SAMPLES_OF_DICTS = 8  # so that some labels count, even if few are masked
_TIE = (
    "The logits have as many classes as positions, and the model takes no shorter input to tell "
    "them apart. They are read as (batch, classes, time). If that is wrong, set `class_dim: -1`."
)


def fitted_to(model: nn.Module, loss: Loss, first: Batch, peek: Callable[[int], Batch]) -> Loss:
    """Return the loss with its `class_dim`, and for dicts its `shift`, as far as they show.

    `first` is any batch, and `peek` loads one of some size.
    """
    are_dicts = isinstance(loss, KeywordLoss)
    if not are_labels(labels := _labels(loss, first)) or labels.ndim != 2:
        return loss
    labels = _labels(loss, batch := peek(_SAMPLES_OF_DICTS if are_dicts else 1))
    outputs = _tried(model, batch)
    if (logits := logits_of(outputs)) is not None and loss.class_dim is None:
        if len(dims := class_dims(logits.shape, labels.shape)) == 2:
            dims = list(_class_dims_when_shorter(model, batch, logits.shape))[:1]
            if not (dims or loss.refuses_ties):
                print(_TIE)
        loss = dataclasses.replace(loss, class_dim=dims[0] if dims else None)
    if not isinstance(loss, KeywordLoss):
        return loss
    return dataclasses.replace(loss, shift=_shift(loss, outputs, batch))


def _labels(loss: Loss, batch: Batch) -> Any:
    return rejoined(batch).get("labels") if isinstance(loss, KeywordLoss) else batch[1]


def _tried(model: nn.Module, batch: Batch) -> Any:
    """Return the outputs of a copy that shares the model's weights, or None if it fails."""
    shared = {id(w): w for w in model.parameters() if not nn.parameter.is_lazy(w)}
    args, kwargs = arguments(map_tensors(torch.clone, batch))
    # Training reports a real fault. A model may also just need its GPU, or a longer input.
    with contextlib.suppress(Exception), randomness.seeded(0), torch.no_grad():
        return copy.deepcopy(getattr(model, "_orig_mod", model), shared).eval()(*args, **kwargs)
    return None


def _class_dims_when_shorter(model: nn.Module, batch: Batch, shape: torch.Size) -> Iterator[int]:
    """Take a position off the inputs. The dimension that keeps its size holds the classes."""
    time = shape[1]
    for dim in (1, 2):

        def shorter(tensor: Tensor, dim: int = dim) -> Tensor:
            has_time = tensor.shape[dim : dim + 1] == (time,)
            return tensor.narrow(dim, 0, time - 1) if has_time else tensor

        logits = logits_of(_tried(model, map_tensors(shorter, batch)))
        if logits is not None and sorted(logits.shape[1:]) == [time - 1, time]:
            yield 1 if logits.shape[1] == time else -1


def _shift(loss: KeywordLoss, outputs: Any, batch: Batch) -> int | None:
    """Return the one shift of the labels under which their cross entropy is the loss."""
    logits, labels = logits_of(outputs), rejoined(batch)["labels"]
    if logits is None or loss.class_dim is None:
        return None
    if loss.function in LOSSES.values() and loss.models_own(outputs) is None:
        return 0
    errors = [math.inf, math.inf]
    with contextlib.suppress(Exception), randomness.seeded(0), torch.no_grad():
        value = loss.of_batch(outputs, batch)
        value = float(value[0] / value[1] if isinstance(value, tuple | list) else value)
        plain = Loss(nn.functional.cross_entropy, class_dim=loss.class_dim)
        for shift in (0, 1):
            pair = dataclasses.replace(loss, shift=shift).aligned(logits, labels)
            errors[shift] = abs(float(plain(*pair)) / value - 1)
    # An untrained model's two losses may be close, so the better must be far better.
    return next((n for n in (0, 1) if errors[n] < min(1e-5, errors[1 - n] / 4)), None)
