"""Switches a model between training and evaluation, and keeps the modes that the user has set."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn


def set_mode(model: nn.Module, others: Sequence[nn.Module], trains: bool) -> None:
    """Call the model's own `train`, which may keep parts frozen, and set any `others` directly."""
    model.train(trains)
    for module in set(others) - set(model.modules()):
        module.training = trains


@contextlib.contextmanager
def evaluating(model: nn.Module, others: Sequence[nn.Module] = ()) -> Iterator[None]:
    before = {module: module.training for module in (*model.modules(), *others)}
    set_mode(model, others, trains=False)
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(before[model])
        for module, mode in before.items():
            module.training = mode
