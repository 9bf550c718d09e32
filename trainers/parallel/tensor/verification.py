"""Tests a pairing in one process: each rank's outputs and gradients must be the whole module's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.seeding import seed_at
from rungway.trainers.parallel.tensor.group import TensorGroup
from rungway.trainers.parallel.tensor.pairing import PairedLayers, Pairing, drops
from rungway.trainers.parallel.tracing.interception import Function, name_of
from rungway.trainers.parallel.tracing.skeleton import Skeleton, is_absent

_ROUNDS = 3  # One finds the sums of the forward pass, one those of the backward pass.


class _Replay(Communicator):
    """Stands in for a group whose ranks run in turn. It gives the sums of the round before."""

    def __init__(self, sums: list[Tensor]) -> None:
        self.sums, self.parts = sums, list[Tensor]()

    def all_reduce(self, tensor: Tensor) -> None:
        self.parts.append(tensor.detach().clone())
        if self.sums:
            tensor.copy_(self.sums[len(self.parts) - 1])


class _NoDropout(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if not drops(name, args, kwargs):
            return func(*args, **kwargs)
        if "dropout" in name:
            return args[0]
        if len(args) > 4:
            return func(*args[:4], 0.0, *args[5:], **kwargs)
        return func(*args, **kwargs | {"dropout_p": 0.0})


def _widened(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.clone()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _with_random_weights(scope: nn.Module, device: torch.device) -> nn.Module:
    """Copy a module. Its own weights could hide a fault, as LoRA's zeros would."""
    copy, generator = Skeleton(scope, device, {}).model, torch.Generator(device).manual_seed(0)
    for weight in copy.parameters():
        weight.data = values = _widened(weight.data).contiguous()
        if weight.is_floating_point():
            values.uniform_(-1, 1, generator=generator)
            values.mul_(max(weight.shape) ** -0.5 if weight.ndim > 1 else 1)
            weight.requires_grad_()
    return copy


def _passes(scope: nn.Module, pairing: Pairing, arguments: Any, used: list[int] | None) -> Any:
    """Return the outputs, of which those at `used` count, and the gradients of the arguments."""
    leaves: list[Tensor] = []

    @functools.cache
    def fresh(tensor: Tensor) -> Tensor:
        leaves.append(_widened(tensor).requires_grad_(tensor.is_floating_point()))
        return leaves[-1].clone()

    device = next(scope.parameters()).device
    scope.zero_grad()
    seed_at(device, 0)
    # The ranks' own streams advance the shared one, which must not count as a difference.
    last = scope.get_submodule(pairing.rows[-1])
    with last.register_forward_hook(lambda *_: seed_at(device, 1)):
        args, kwargs = tree_map_only(Tensor, fresh, arguments)
        with _NoDropout():
            outputs = [v for v in tree_leaves(scope(*args, **kwargs)) if isinstance(v, Tensor)]
        if used is None:
            return outputs
        outputs = [outputs[at] for at in used]
        seed_at(device, 2)
        roots = [output for output in outputs if output.requires_grad]
        if torch.is_grad_enabled():
            torch.autograd.backward(roots, [r.new_empty(r.shape).normal_() for r in roots])
    return [output.detach() for output in outputs], [leaf.grad for leaf in leaves]


def _agree(ours: Sequence[Tensor | None], theirs: Sequence[Tensor | None]) -> bool:
    """Whether two lists are equal but for rounding. NaN is equal to nothing."""
    sizes = [0 if t is None or not t.numel() else float(t.double().abs().max()) for t in theirs]
    # Some gradients, like that of the keys' bias, are nothing but rounding.
    floor = 0.01 * max((size for size in sizes if size < 1e30), default=0)
    for one, other, size in zip(ours, theirs, sizes, strict=True):
        if one is None or other is None:
            if one is not other:
                return False
        else:
            share = 2e-5 if one.dtype == torch.float64 else 1e-3
            if one.shape != other.shape or not torch.allclose(
                one.double(), other.double(), rtol=0, atol=share * min(max(size, floor), 1e30)
            ):
                return False
    return True


def _compare(
    scope: nn.Module, pairing: Pairing, ranks: int, calls: list[Any], device: torch.device
) -> bool:
    whole, parts = _with_random_weights(scope, device), []
    for rank in range(ranks):
        part, replay = _with_random_weights(scope, device), _Replay([])
        shards = PairedLayers(part, pairing, TensorGroup(rank, ranks, replay)).shards
        parts.append((part, replay, shards))

    def holds(trains: bool, arguments: Any) -> bool:
        for copy in (whole, *(part for part, _, _ in parts)):
            for module, original in zip(copy.modules(), scope.modules(), strict=True):
                module.training = trains and original.training
        parts[0][1].sums = sums = list[Tensor]()
        first = _passes(parts[0][0], pairing, arguments, None)
        used = [at for at, output in enumerate(first) if not _is_hidden(output)]
        outputs, gradients = _passes(whole, pairing, arguments, used)
        for _ in range(_ROUNDS if trains else _ROUNDS - 1):
            results = []
            for part, replay, _ in parts:
                replay.sums, replay.parts = sums, []
                results.append(_passes(part, pairing, arguments, used))
            every = zip(*(replay.parts for _, replay, _ in parts), strict=True)
            sums = [torch.stack(each).sum(0) for each in every]
        for (part, _, shards), (own_outputs, own_gradients) in zip(parts, results, strict=True):
            expected = list(gradients)
            for own, weight in zip(part.parameters(), whole.parameters(), strict=True):
                gradient = weight.grad
                if gradient is not None and (shard := shards.get(own)):
                    gradient = gradient.index_select(shard.dim, shard.indices.to(device))
                own_gradients.append(own.grad)
                expected.append(gradient)
            buffers = list(part.buffers()), list(whole.buffers())
            if not all(
                _agree(*p) for p in ((own_outputs, outputs), (own_gradients, expected), buffers)
            ):
                return False
        return True

    for trains, arguments in calls:
        with torch.set_grad_enabled(trains):
            if not holds(trains, arguments):
                return False
    return True


def _is_hidden(output: Tensor) -> bool:
    return is_absent(output) and output.is_floating_point() and bool(output.isnan().all())


def is_exact(
    scope: nn.Module, pairing: Pairing, ranks: int, calls: list[Any], device: torch.device
) -> bool:
    """Whether the pairing is exact for these `calls`: a training mode and arguments for each."""
    try:
        return _compare(scope, pairing, ranks, calls, device)
    except Exception as error:  # The model's code may object to a wrong guess in any way.
        if is_out_of_memory(error):
            raise
        return False
