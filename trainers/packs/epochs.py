"""Training a stack for one epoch. The functions are generators that yield after every batch."""

import itertools
import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rungway.trainers.packs.dropout import limits_and_scales
from rungway.trainers.packs.stack import DropoutMasks, Stack
from rungway.trainers.parallel.devices import upload
from rungway.trainers.parallel.task import Totals
from rungway.trainers.recipes.supervised.batches import Batches
from rungway.trainers.recipes.supervised.optimization import rate_factors


class EpochPlan(NamedTuple):
    """What one member is to train next."""

    seed: int
    step: int
    max_steps: int
    params: dict[str, Any]
    rate: float
    dropout_rates: list[float]


class EpochResult(NamedTuple):
    trained: Totals
    tested: Totals
    data_seconds: float


def fused_updates(
    stack: Stack, plans: Sequence[EpochPlan], training: Batches
) -> Generator[None, None, None]:
    """Train a stack for one epoch. `plans` are in the order of the stack's rows."""
    device, batches = stack.device, math.ceil(len(training.source) / training.size)
    rows = [*range(len(plans)), *[0] * (stack.rows - len(plans))]
    factors = [rate_factors(own.params, own.max_steps, own.step, batches) for own in plans]
    rates = np.array(factors) * [[own.rate] for own in plans]
    constants = [
        (group["weight_decay"], group.get("momentum", 0), own.params.get("clip_norm") or 0)
        for own, member in zip(plans, stack.members, strict=True)
        for group in member.optimizer.param_groups
    ]
    schedule = stack.optimizer.schedule(torch.from_numpy(rates), stack.updates, constants)
    schedule = upload(schedule[:, :, rows].to(stack.dtype), device)
    dropout = [plans[row].dropout_rates for row in rows]
    is_used = tuple(map(any, zip(*dropout, strict=True)))
    limits, scales = (upload(part, device) for part in limits_and_scales(dropout))
    keys = np.zeros((batches, len(rows)), np.int32)
    for row, own in enumerate(plans if any(is_used) else ()):
        generator = np.random.default_rng((own.seed, own.step))
        keys[:, row] = generator.integers(-(2**31), 2**31, batches, np.int32)
    epochs = [(plans[row].seed, plans[row].step) for row in rows]
    prepared, stack.prepared = stack.prepared.get(tuple(epochs)), {}
    stack.begin(training=True)
    for pair, settings, key in zip(
        prepared or training.side_by_side(epochs, device),
        schedule,
        upload(torch.from_numpy(keys), device),
        strict=True,
    ):
        stack.train(*pair, settings, DropoutMasks(is_used, key, limits, scales))
        yield
    stack.updates = [count + batches for count in stack.updates]
    goes_on = all(own.step < own.max_steps for own in plans)
    if goes_on and training.source.on(device).device.type == "cuda":
        # Shuffling for hundreds of members is slow, and the GPU still has batches queued.
        following = tuple((seed, step + 1) for seed, step in epochs)
        pairs = training.side_by_side(following, device)
        stack.prepared = {following: itertools.chain([next(pairs)], pairs)}


def fused_epoch(
    stack: Stack, plans: Sequence[EpochPlan], training: Batches, validation: Batches
) -> Generator[None, None, list[EpochResult]]:
    yield from fused_updates(stack, plans, training)
    stack.begin(training=False)
    for pair in validation.in_order().on(stack.device):
        stack.test(*pair)
        yield
    waited = (training.take_wait() + validation.take_wait()) / len(plans)
    return [
        EpochResult(
            Totals(trained / len(training.source)),
            Totals(tested / len(validation.source), hits, labels),
            waited,
        )
        for trained, tested, hits, labels in stack.sums()
    ]
