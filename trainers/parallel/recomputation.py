"""Activation recomputation: a block keeps only its inputs, and runs again in the backward pass.

torch's own checkpoint cannot take tiles, and would count each BatchNorm's samples twice.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from rungway.trainers.common import randomness
from rungway.trainers.parallel.tiles import Tile

Function = Callable[..., Any]


def local_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in a nested value, including the local part of each tile."""
    leaves = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor | Tile))
    return [leaf.patch.local if isinstance(leaf, Tile) else leaf for leaf in leaves]


def refiller(value: Any) -> Callable[[Sequence[Tensor]], Any]:
    """Return a function that rebuilds a nested value around others than its `local_tensors`."""
    leaves, structure = tree_flatten(value)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor | Tile)]
    for at in places:
        leaves[at] = leaves[at].patch._replace(local=None) if isinstance(leaves[at], Tile) else None

    def refill(tensors: Sequence[Tensor]) -> Any:
        filled = list(leaves)
        for at, tensor in zip(places, tensors, strict=True):
            filled[at] = tensor if leaves[at] is None else Tile(leaves[at]._replace(local=tensor))
        return tree_unflatten(filled, structure)

    return refill


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Function, again: Function, _: Tensor, *inputs: Tensor) -> Any:
        ctx.again = again
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in first(inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = zip(ctx.saved_tensors, ctx.needs_input_grad[3:], strict=True)
        inputs = [tensor.detach().requires_grad_(is_needed) for tensor, is_needed in needs]
        with torch.enable_grad():
            ctx.again(inputs, gradients)
        return None, None, None, *(tensor.grad for tensor in inputs)


def recomputed(
    block: nn.Module,
    forward: Function,
    arguments: tuple[Any, Any],
    context: Callable[[], contextlib.AbstractContextManager[Any]],
) -> Any:
    """Return `forward` of the positional and keyword `arguments`, and drop its activations.

    `context` gives the second run what surrounded the first.
    """
    refill, generators = refiller(arguments), randomness.capture()
    refills = []

    def run(inputs: Sequence[Tensor]) -> Any:
        args, kwargs = refill(inputs)
        return forward(*args, **kwargs)

    def first(inputs: Sequence[Tensor]) -> list[Tensor]:
        refills.append(refiller(result := run(inputs)))
        return local_tensors(result)

    def again(inputs: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        buffers = [(buffer, buffer.clone()) for buffer in block.buffers()]
        randomness.restore(generators)
        with context():
            outputs = local_tensors(run(inputs))
        pairs = [
            (output, gradient)
            for output, gradient in zip(outputs, gradients, strict=True)
            if output.requires_grad and gradient is not None
        ]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))  # type: ignore[arg-type]
        for buffer, before in buffers:  # Running statistics count each micro-batch once.
            buffer.data.copy_(before)

    # The block's weights are no inputs, so this makes the outputs need gradients.
    anchor = torch.empty(0, requires_grad=True)
    outputs = _Recompute.apply(first, again, anchor, *local_tensors(arguments))  # type: ignore[no-untyped-call]
    return refills[0](outputs)
