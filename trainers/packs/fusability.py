"""Deciding which trials can share a stack, and verifying a stack against the plain model."""

import contextlib
import copy
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from rungway.trainers.common import randomness
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.packs.dropout import limits_and_scales
from rungway.trainers.packs.signatures import (
    CallRecorder,
    Unfusable,
    refuse_hooks,
    signature_of,
    tensors_of,
)
from rungway.trainers.packs.stack import DropoutMasks, Stack
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.task import Task
from rungway.trainers.recipes.supervised.training import TrainingSetup

_SAMPLES = 8
# A member's own model, its row, the moments of both, and gradients before and after stacking.
_COPIES_OF_WEIGHTS = 8
_COPIES_UNFUSED = 4  # weights, gradients and two moments


class Fusability(NamedTuple):
    """Whether a trial can be fused, and with which others."""

    stack_key: Hashable
    """Equal for trials that can share a stack."""
    dropout_rates: list[float]
    bytes: int
    """An estimate of the memory that it takes in a pack."""
    refusal: str | None = None


def unsupported_setting(setup: TrainingSetup, has_own_metrics: bool) -> str | None:
    """Name a setting of the recipe that a pack could not honour."""
    task = setup.task
    settings = {
        "dict batches or `collate`": setup.training.is_loaded_whole,
        "`metrics`, which needs each trial's outputs": has_own_metrics,
        "`precision: float16`, which scales each trial's loss": task.scales_loss,
        "`compile`": task.compile,
        "`channels_last`": task.channels_last,
    }
    return next((name for name, is_set in settings.items() if is_set), None)


def fusability_of(setup: TrainingSetup, *, on_a_copy: bool = False) -> Fusability:
    """Find out whether a trial can be fused, and with which others.

    The model is tried on its device, where it may compute otherwise than on the host. If it is
    refused, that may have changed it, unless it was done `on_a_copy`.
    """
    model, task, training, validation, _ = setup
    tensors = tensors_of(model).values()
    weights = sum(each.nbytes for each in tensors if not nn.parameter.is_lazy(each))

    def refused(reason: str) -> Fusability:
        return Fusability(object(), [], _COPIES_UNFUSED * weights, reason)

    try:
        if not (training.source.is_lasting and validation.source.is_lasting):
            raise Unfusable("its data is not cached, so each trial reads its own")
        if any(map(nn.parameter.is_lazy, tensors)):
            raise Unfusable("it has lazy layers")
        refuse_hooks(model)
        tried = (copy.deepcopy(model) if on_a_copy else model).to(task.device)
        shape = signature_of(tried, training.sample(2)[0].to(task.device))
    except Unfusable as refusal:
        return refused(str(refusal))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return refused(f"it cannot be tried on two samples ({error!r:.200})")
    size = _COPIES_OF_WEIGHTS * weights + 2 * shape.sample_bytes * training.size
    key = (shape.digest, setup.optimizer, bool(task.clip_norm), training.source, training.size)
    return Fusability((*key, task.loss.class_dim), shape.dropout_rates, size)


def verified_stack(setup: TrainingSetup, fusability: Fusability) -> Stack:
    """Return an empty stack, after checking it against the plain model.

    The check uses two rows with different weights and samples, and raises `Unfusable` if it fails.
    """
    model, task, training, *_ = setup
    inputs, targets = (
        torch.stack([part[::2], part[1::2]]).to(task.device)
        for part in training.sample(2 * _SAMPLES)
    )
    models = [copy.deepcopy(model).to(task.device) for _ in range(2)]
    for weight in models[1].parameters():
        weight.detach().mul_(0.9)
    generators = randomness.positions()
    own = [_plain(copy.deepcopy(models[row]), task, inputs, targets, row) for row in range(2)]
    if randomness.positions() != generators:  # A graph would replay one draw for ever.
        raise Unfusable("its loss draws random numbers")

    def verify(transposes: bool) -> Stack:
        stack = Stack(model, task, list(own[0].grads), transposes)
        stack.set_members([SingleProcessLearner(each, task) for each in models])
        stack.begin(training=True)
        limits, scales = limits_and_scales([fusability.dropout_rates] * 2)
        masks = DropoutMasks(
            (False,) * len(fusability.dropout_rates), torch.zeros(2), limits, scales
        )
        _, grads = stack.gradients(inputs, targets, masks)
        stack.begin(training=False)
        stack.test(inputs[0], targets[0])
        for plain, fused, sums in zip(own, grads, stack.sums(), strict=True):
            _compare(fused, torch.cat([grad.reshape(-1) for grad in plain.grads.values()]), task)
            _compare(plain.tested.new_tensor(sums[1] / _SAMPLES), plain.tested, task)
        stack.release()
        return stack

    with contextlib.suppress(Exception):  # A model may rely on the layout, as `view` does.
        return verify(transposes=True)
    try:
        return verify(transposes=False)
    except Exception as error:
        if isinstance(error, Unfusable) or is_out_of_memory(error):
            raise
        cause = (str(error) or repr(error)).splitlines()[0].partition(". ")[0][:200]
        raise Unfusable(f"torch's vmap cannot run it ({cause})") from None


class _Plain(NamedTuple):
    grads: dict[str, Tensor]
    tested: Tensor


def _plain(model: nn.Module, task: Task, inputs: Tensor, targets: Tensor, row: int) -> _Plain:
    own_inputs = inputs[row]
    model.train().zero_grad()
    with task.precision(task.device), CallRecorder([own_inputs, *tensors_of(model).values()]):
        outputs = model(own_inputs)
    loss = task.loss(outputs, targets[row])
    if _has_own_backward(loss):
        raise Unfusable("it has a backward pass of its own, in an autograd.Function")
    torch.autograd.backward(loss)
    with torch.no_grad(), task.precision(task.device):
        outputs = model.eval()(inputs[0])
    grads = {name: own.grad for name, own in model.named_parameters() if own.grad is not None}
    return _Plain(grads, task.loss(outputs, targets[0]))


def _has_own_backward(loss: Tensor) -> bool:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any(isinstance(node, BackwardCFunction) for node in seen)


def _compare(fused: Tensor, plain: Tensor, task: Task) -> None:
    is_coarse = task.is_mixed or (task.allows_tf32 and task.device.type == "cuda")
    tolerance = 0.2 if is_coarse else 1e-8 if plain.dtype == torch.float64 else 2e-2
    if torch.dist(fused, plain) > tolerance * torch.linalg.vector_norm(plain):
        raise Unfusable("its numbers differ under torch's vmap")
