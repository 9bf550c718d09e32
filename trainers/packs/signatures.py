"""Finding models that compute the same thing, so that one can stand for all in a stack.

Equal shapes of weights do not show that: an activation, a constant or a branch may differ. So a
model is run on two samples, and every call to torch is recorded.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rungway.trainers.common import randomness
from rungway.trainers.data import side_effects
from rungway.trainers.packs.dropout import as_dropout

_HOOKS = "it has backward hooks"


class Unfusable(Exception):
    """Its message completes the sentence "The model cannot be fused, as ..."."""


class ModelSignature(NamedTuple):
    digest: bytes
    dropout_rates: list[float]
    """The rate of each dropout call, in order. Members of a stack may differ in these."""
    sample_bytes: int
    """The size of all the tensors that a forward pass computes for one sample."""


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


class CallRecorder(TorchFunctionMode):
    """Records every call to torch. It notes the dropout calls, but does not apply them."""

    def __init__(self, known: Sequence[Tensor] = ()) -> None:
        self.calls: list[object] = []
        self.dropout_rates: list[float] = []
        self.bytes = 0
        self._seen = {id(tensor): (at, tensor) for at, tensor in enumerate(known)}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if dropout := as_dropout(func, args, kwargs or {}):
            if dropout.is_on and not 0 <= dropout.rate <= 1:
                raise Unfusable(f"a dropout rate is {dropout.rate}")
            self.dropout_rates += [dropout.rate] * dropout.is_on
            self.calls.append((self.describe(dropout.values), dropout[2:]))
            return dropout.values
        if func is Tensor.register_hook:
            raise Unfusable(_HOOKS)
        name = getattr(func, "__self__", func)  # For a property, the method is new each time.
        self.calls.append((repr(name), func.__name__, self.describe(args), self.describe(kwargs)))
        result = func(*args, **(kwargs or {}))
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Tensor) and id(part) not in self._seen:
                self._seen[id(part)] = len(self._seen), part
                self.calls.append(part.requires_grad)
                self.bytes += part.numel() * part.element_size()
        return result

    def describe(self, argument: Any) -> object:
        if isinstance(argument, tuple | list):
            return type(argument).__name__, [self.describe(part) for part in argument]
        if isinstance(argument, dict):
            return [(key, self.describe(part)) for key, part in argument.items()]
        if isinstance(argument, Tensor):
            if id(argument) in self._seen:
                return "#", self._seen[id(argument)][0]
            if argument.requires_grad:
                raise Unfusable("it learns a tensor that is no parameter, or has its own backward")
            argument = argument.cpu().double().numpy()
        if isinstance(argument, np.ndarray):  # A constant, which must be the same in all members.
            return argument.shape, hashlib.sha256(argument.tobytes()).digest()
        return argument


def refuse_hooks(model: nn.Module) -> None:
    hooks: list[Any] = [
        [part._backward_hooks, part._backward_pre_hooks] for part in model.modules()
    ]
    hooks += [
        [each._backward_hooks, each._post_accumulate_grad_hooks] for each in model.parameters()
    ]
    if any(map(any, hooks)):
        raise Unfusable(_HOOKS)


def signature_of(model: nn.Module, inputs: Tensor) -> ModelSignature:
    """Record what a model computes. The model is left as it was, unless this raises."""
    tensors = tensors_of(model)
    saved = [(tensor.detach(), tensor.detach().clone()) for tensor in tensors.values()]
    registered = set(map(id, tensors.values()))
    modules = list(model.modules())
    marks = [side_effects.fingerprints_of(vars(m), registered) for m in modules]
    generators = randomness.positions()
    modes = [module.training for module in modules]
    training, testing = (CallRecorder([inputs, *tensors.values()]) for _ in range(2))
    for recorder in (training, testing):
        model.train(recorder is training)
        with torch.set_grad_enabled(recorder is training), recorder:
            outputs = model(inputs)
        if not isinstance(outputs, Tensor):
            raise Unfusable(f"it returns a {type(outputs).__name__}, not one tensor")
        recorder.calls.append(recorder.describe(outputs))
    for module, mode, before in zip(modules, modes, marks, strict=True):
        module.training = mode
        if changed := side_effects.changed(
            before, side_effects.fingerprints_of(vars(module), registered)
        ):
            raise Unfusable(f"its forward pass sets {type(module).__name__}.{changed[0]}")
    if randomness.positions() != generators or any(testing.dropout_rates):
        raise Unfusable("it draws random numbers other than by plain dropout in training")
    for tensor, value in saved:
        tensor.copy_(value)
    layout = [(name, t.shape, t.dtype, t.requires_grad) for name, t in tensors.items()]
    digest = hashlib.sha256(repr((layout, training.calls, testing.calls)).encode()).digest()
    return ModelSignature(digest, training.dropout_rates, training.bytes // len(inputs))
