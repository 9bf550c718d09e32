"""Refuses the uses of a split model and its optimizer that would see only one rank's part."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NoReturn
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from rungway.trainers.parallel.layout import Layout


def _refuse_call(*_: object) -> NoReturn:
    raise RuntimeError(
        "the model is split over the ranks, so only the trainer can run it. Use "
        "trainer.predict(batch), or load trainer.state_dict()['model'] into a new model"
    )


def _check_layer(split: WeakSet[nn.Module], module: nn.Module, _: object) -> None:
    if module in split:
        _refuse_call()


def _refuse_state(*_: object) -> NoReturn:
    raise RuntimeError(
        "the model and its optimizer are split over the ranks, and this rank has only a part. "
        "Use trainer.state_dict() and trainer.load_state_dict(state), on every rank"
    )


class SplitGuard:
    """Its hooks exist only between the trainer's calls, so tracing and training never meet them."""

    def __init__(self) -> None:
        self._model: nn.Module | None = None
        self._optimizer: torch.optim.Optimizer | None = None
        self._layers: WeakSet[nn.Module] = WeakSet()
        self._hooks: list[RemovableHandle] = []
        self._depth = 0

    def watch(self, model: nn.Module, optimizer: torch.optim.Optimizer, layout: Layout) -> None:
        """Guard what the layout has split, from the end of the present call on."""
        if layout.ranks > 1:
            self._optimizer = optimizer
        if len(layout.stages) > 1 or layout.tensor > 1 or layout.shard_weights:
            self._model = model
            # A loss or an activation that the model holds is whole, and the user's to call.
            self._layers = WeakSet(m for m in model.modules() if any(True for _ in m.parameters()))

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self._remove()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._install()

    def close(self) -> None:
        self._remove()
        self._model = self._optimizer = None

    def _remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _install(self) -> None:
        if self._optimizer:
            self._hooks += [
                self._optimizer.register_state_dict_pre_hook(_refuse_state),
                self._optimizer.register_load_state_dict_pre_hook(_refuse_state),
            ]
        if self._model is not None:
            # A copy of the model keeps its own hooks, and the global one covers its layers.
            self._hooks += [
                self._model.register_forward_pre_hook(_refuse_call),
                self._model.register_state_dict_pre_hook(_refuse_state),  # type: ignore[no-untyped-call]
                self._model.register_load_state_dict_pre_hook(_refuse_state),  # type: ignore[no-untyped-call]
                register_module_forward_pre_hook(functools.partial(_check_layer, self._layers)),
            ]
