"""The operations that a stack computes differently from plain `vmap`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rungway.trainers.packs.dropout import MemberDropout, as_dropout
from rungway.trainers.parallel.counting import IGNORED
from rungway.trainers.parallel.task import Loss, widened


class FusedOps(TorchFunctionMode):
    """Replaces linear layers, embeddings and dropout in one forward pass, inside `vmap`."""

    def __init__(self, dropout: MemberDropout | None, transposes: bool) -> None:
        """With `transposes`, a linear layer's outputs lie in memory with the samples last.

        Then the weights' gradients need no transposing, and sums over a few features or classes run
        along whole vectors. For a small network that halves the time.
        """
        self._dropout = dropout
        self._transposes = transposes

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is functional.linear and self._transposes and len(args) == 3:
            inputs, weight, bias = args
            if inputs.ndim == weight.ndim == 2:
                outputs = weight @ inputs.mT
                return (outputs if bias is None else outputs.add_(bias[:, None])).mT
        if func is functional.embedding and kwargs and kwargs["padding_idx"] is not None:
            # vmap joins the members' tables, and would spare only the first one's padding.
            vectors = func(*args, **{**kwargs, "padding_idx": None})
            is_padding = args[0] == kwargs["padding_idx"] % len(args[1])
            return torch.where(is_padding[..., None], vectors.detach(), vectors)
        if self._dropout and (call := as_dropout(func, args, kwargs or {})):
            return self._dropout.apply(call)
        return func(*args, **(kwargs or {}))


def losses(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return each member's loss. Both tensors are (member, sample, ...)."""
    if not (loss.has_labels(targets) and outputs.ndim == targets.ndim + 1):
        each: Tensor = vmap(loss)(outputs, targets)
        return each
    scores = _classes_second(loss, widened(outputs), targets)
    each = functional.cross_entropy(scores, targets.long(), reduction="none")
    return each.flatten(1).sum(1) / (targets != IGNORED).flatten(1).sum(1)


def hits(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """Compute `Loss.hits` for each member. `max` is several times as quick as `argmax` here."""
    if targets.is_floating_point() or outputs.ndim != targets.ndim + 1:
        return outputs.new_zeros(len(outputs), 2)
    if (predicted := _classes_second(loss, outputs, targets).max(1).indices).shape != targets.shape:
        return outputs.new_zeros(len(outputs), 2)
    return torch.stack([predicted == targets, targets != IGNORED], 1).flatten(2).sum(2)


def _classes_second(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    is_last = loss.has_classes_last(outputs.shape[1:], targets.shape[1:])
    return outputs.movedim(-1 if is_last else 2, 1)
