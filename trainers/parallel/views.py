"""A trainer's model and optimizer as checkpoints see them: whole, before and after the split."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rungway.trainers.parallel.distributed import world_size
from rungway.trainers.parallel.guard import SplitGuard
from rungway.trainers.parallel.state import SplitModel, SplitOptimizer


class ModelView:
    """After the split, `state_dict` is a collective that returns the state only on rank 0."""

    gathers_itself = True

    def __init__(self, model: nn.Module, guard: SplitGuard) -> None:
        self._guard = guard
        self._model: nn.Module | SplitModel = getattr(model, "_orig_mod", model)

    def follow(self, split: SplitModel) -> None:
        self._model = split

    def state_dict(self) -> dict[str, Any]:
        with self._guard.lifted():
            return self._model.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._guard.lifted():
            self._model.load_state_dict(state)


class OptimizerView:
    """Its state is numbered as that of the optimizer of the whole model."""

    def __init__(self, optimizer: torch.optim.Optimizer, guard: SplitGuard) -> None:
        self._guard = guard
        self._optimizer: torch.optim.Optimizer | SplitOptimizer = optimizer
        if world_size() > 1:  # A rank's device may have no room for the whole state.
            self.gathers_itself = True

    def follow(self, split: SplitOptimizer) -> None:
        self._optimizer = split

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    def state_dict(self) -> dict[str, Any]:
        with self._guard.lifted():
            return self._optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        groups = list(self.param_groups)
        with self._guard.lifted():
            self._optimizer.load_state_dict(state)
        # The user's code may hold the groups, so they stay the same objects.
        for at, (own, loaded) in enumerate(zip(groups, self.param_groups, strict=True)):
            if own is not loaded:
                own.clear()
                own.update(loaded)
                self.param_groups[at] = own
