"""A recipe's optimizer and learning-rate schedule, from the trial's parameters."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}
# From the share of the training that has passed since the warm-up, to a factor.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda _: 1,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "linear": lambda passed: 1 - passed,
    "step": lambda passed: 0.1 ** ((passed >= 0.5) + (passed >= 0.75)),
}


def optimizer_name(params: Mapping[str, Any]) -> str:
    return str(params.get("optimizer", "adam")).lower()


def build_optimizer(
    weights: Iterable[nn.Parameter], params: Mapping[str, Any]
) -> torch.optim.Optimizer:
    name = optimizer_name(params)
    read = ["lr", "weight_decay"] + ["momentum"] * (name in ("sgd", "rmsprop"))
    options = {key: params[key] for key in read if key in params}
    # As a group, which may be empty: a stage need not have weights.
    return _OPTIMIZERS[name]([{"params": list(weights)}], **options)


def rate_factor(params: Mapping[str, Any], max_steps: int, start: float, end: float) -> float:
    """Return the learning rate's factor for the update that goes from step `start` to step `end`.

    It needs no state, so a resume, a clone and another layout all agree on it.
    """
    warmup = params.get("warmup_steps") or 0
    if start < warmup:
        return float(min(end / warmup, 1))
    name = str(params.get("lr_schedule") or "constant").lower()
    return _DECAYS[name]((start - warmup) / (max_steps - warmup))


def rate_factors(
    params: Mapping[str, Any], max_steps: int, step: int, batches: int
) -> tuple[float, ...]:
    """Return the factor for each update of one step. It is cached for the members of a pack."""
    return _factors(params.get("lr_schedule"), params.get("warmup_steps"), max_steps, step, batches)


@functools.lru_cache(64)
def _factors(
    schedule: str | None, warmup: float | None, max_steps: int, step: int, batches: int
) -> tuple[float, ...]:
    params = {"lr_schedule": schedule, "warmup_steps": warmup}
    marks = [step - 1 + done / batches for done in range(batches + 1)]
    return tuple(rate_factor(params, max_steps, *span) for span in itertools.pairwise(marks))
