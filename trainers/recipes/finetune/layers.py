"""A base model's layers, changed so that each part of a batch goes through its own adapter."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

from rungway.trainers.recipes.finetune.adapter import Adapter, Targets


class Route(NamedTuple):
    """Consecutive examples of a batch that go through one adapter."""

    adapter: Adapter
    examples: int
    tokens: int
    dropout: torch.Generator | None


class _Segment(NamedTuple):
    rows: slice
    scale: float
    kept: Tensor | None
    """Which inputs the adapter's dropout keeps."""


class _AdaptedLinear(torch.autograd.Function):
    """One product with a frozen weight, to whose rows each adapter adds its own in place.

    Autograd would copy the whole output for each adapter, and again for its gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        segments: Sequence[_Segment],
        *matrices: Tensor,
    ) -> Tensor:
        outputs = inputs @ weight.T if bias is None else torch.addmm(bias, inputs, weight.T)
        saved = []
        for (rows, scale, kept), down, up in zip(
            segments, matrices[::2], matrices[1::2], strict=True
        ):
            own = inputs[rows] if kept is None else inputs[rows] * kept
            down, up = down.to(own.dtype), up.to(own.dtype)
            hidden = (own @ down.T).mul_(scale)
            outputs[rows].addmm_(hidden, up.T)
            saved += [own, hidden, down, up]
        ctx.segments = segments
        ctx.save_for_backward(weight, *saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        for_inputs = grads @ weight if ctx.needs_input_grad[0] else None
        for_matrices = []
        for at, (rows, scale, kept) in enumerate(ctx.segments):
            own, hidden, down, up = saved[4 * at : 4 * at + 4]
            for_hidden = (grads[rows] @ up).mul_(scale)
            for_matrices += [for_hidden.T @ own, grads[rows].T @ hidden]
            if for_inputs is not None and kept is None:
                for_inputs[rows].addmm_(for_hidden, down)
            elif for_inputs is not None:
                for_inputs[rows].addcmul_(for_hidden @ down, kept)
        return for_inputs, None, None, None, *for_matrices


class AdaptedLayers:
    """Takes over the linear layers and the heads of a copy of the base."""

    def __init__(self, model: nn.Module, targets: Targets, is_unpadded: Callable[[], bool]) -> None:
        """`is_unpadded` says whether the layer that is running sees tokens, and not examples."""
        self.routes: Sequence[Route] = ()
        self._is_unpadded = is_unpadded
        for path in targets.layers:
            layer: Any = model.get_submodule(path)
            is_plain = type(layer).forward in (nn.Linear.forward, Conv1D.forward)
            forward = self._linear if is_plain else self._subclass
            layer.forward = functools.partial(forward, path, layer)
        for path in targets.heads:
            head = model.get_submodule(path)
            head.forward = functools.partial(self._head, path, copy.deepcopy(head))

    def _slices(self, rows: int) -> list[slice]:
        """Return which rows of a layer's input belong to each route."""
        if len(self.routes) == 1:
            return [slice(0, rows)]
        sizes = [route.tokens if self._is_unpadded() else route.examples for route in self.routes]
        each, rest = divmod(rows, sum(sizes))
        if rest or (each != 1 and self._is_unpadded()):
            raise ValueError("a linear layer gets only some of the tokens")
        ends = [each * end for end in itertools.accumulate(sizes, initial=0)]
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    def _segments(self, path: str, inputs: Tensor) -> tuple[list[_Segment], list[Tensor]]:
        segments: list[_Segment] = []
        matrices: list[Tensor] = []
        if not any(path in route.adapter.pairs for route in self.routes):
            return segments, matrices
        for (adapter, *_, generator), rows in zip(
            self.routes, self._slices(len(inputs)), strict=True
        ):
            if pair := adapter.pairs.get(path):
                scale, kept = adapter.scale, None
                if generator:
                    shape = inputs[rows].shape
                    draws = torch.rand(shape, generator=generator, device=inputs.device)
                    scale, kept = scale / (1 - adapter.dropout), draws >= adapter.dropout
                segments.append(_Segment(rows, scale, kept))
                matrices += pair
        return segments, matrices

    def _linear(self, path: str, layer: Any, inputs: Tensor) -> Tensor:
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        flat = inputs.reshape(-1, inputs.shape[-1])
        segments, matrices = self._segments(path, flat)
        apply: Any = _AdaptedLinear.apply
        outputs: Tensor = apply(flat, weight, layer.bias, segments, *matrices)
        return outputs.view(*inputs.shape[:-1], len(weight))

    def _subclass(self, path: str, layer: Any, inputs: Tensor, *more: Any, **named: Any) -> Any:
        """Add the adapters to a linear layer that has a forward pass of its own."""
        outputs = type(layer).forward(layer, inputs, *more, **named)
        flat = inputs.reshape(-1, inputs.shape[-1])
        segments, matrices = self._segments(path, flat)
        if not segments:
            return outputs
        if not isinstance(outputs, Tensor):
            raise ValueError(f"{path} is no plain linear layer; leave it out of lora_targets")
        added = flat.new_zeros(len(flat), outputs.shape[-1])
        for (rows, scale, kept), down, up in zip(
            segments, matrices[::2], matrices[1::2], strict=True
        ):
            own = flat[rows] if kept is None else flat[rows] * kept
            added[rows] = own.to(down.dtype) @ down.T @ up.T * scale
        return outputs + added.view_as(outputs)

    def _head(self, path: str, head: nn.Module, inputs: Tensor, **named: Any) -> Tensor:
        outputs = []
        for route, rows in zip(self.routes, self._slices(len(inputs)), strict=True):
            weights = {n: each.to(inputs.dtype) for n, each in route.adapter.heads[path].items()}
            outputs.append(functional_call(head, weights, (inputs[rows],), named))
        return torch.cat(outputs)
