"""A trainer's model and optimizer as checkpoints see them, before and after the split.

A state that is loaded before the split waits for it, so that each rank reads only its own part.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.checkpoints.huggingface_files import files_beside
from rungway.trainers.checkpoints.shards import (
    LazyTensor,
    Piece,
    Region,
    ShardedState,
    map_leaves,
    whole,
)
from rungway.trainers.parallel.distributed import (
    broadcast_from_rank_zero,
    gather_to_rank_zero,
    own_rank,
    world_size,
)
from rungway.trainers.parallel.guard import SplitGuard
from rungway.trainers.parallel.state import SplitModel, SplitOptimizer
from rungway.trainers.parallel.weights.empty_model import EmptyModel, Source, fill
from rungway.trainers.parallel.weights.initialization import NoValues


def _offered(state: Any) -> Any:
    """Offer the tensors of a state that all ranks have whole, so that they share the writing."""

    @functools.cache
    def piece(tensor: Tensor | LazyTensor) -> Piece:
        return Piece(Region.all_of(tensor.shape), tensor)

    return map_leaves(lambda v: piece(v) if isinstance(v, Tensor | LazyTensor) else v, state)


class ModelView:
    """After the split, `state_dict` is a collective that returns the state only on rank 0."""

    gathers_itself = True

    def __init__(
        self, model: nn.Module, guard: SplitGuard, device: torch.device, weights: Source | None
    ) -> None:
        """The weights that are on the meta device become absent here."""
        self._guard = guard
        self._whole: nn.Module = getattr(model, "_orig_mod", model)
        self._split: SplitModel | None = None
        self._empty: EmptyModel | None = EmptyModel(self._whole, device, weights)
        self._waiting: dict[str, Tensor | LazyTensor] = {}
        self.saves_shards = self._empty.lacks_memory
        """Whether each rank writes its own part of a checkpoint."""

    def prepare(self, is_resumed: bool = False) -> None:
        """Give the model its first values, once. Absent weights wait for the split."""
        if self._empty:
            sources, self._empty = self._empty.sources(is_resumed), None
            self._fill(sources)

    def _fill(self, values: Mapping[str, Tensor | LazyTensor]) -> None:
        self._waiting |= fill(self._whole, values, absent_too=world_size() == 1)

    def follow(self, split: SplitModel, shards_weights: bool) -> None:
        self._split, self.saves_shards = split, self.saves_shards or shards_weights
        if not self._waiting:
            return
        refusal = None
        try:
            split.fill(self._waiting)
        except NoValues as error:
            refusal = str(error)
        # Only the ranks that hold a weight find out that nothing initializes it.
        for told in filter(None, broadcast_from_rank_zero(gather_to_rank_zero(refusal))):
            raise NoValues(told)
        self._waiting = {}

    def _unsplit_state(self, keep_vars: bool = False) -> dict[str, Any]:
        self.prepare()
        state = self._whole.state_dict(keep_vars=keep_vars)
        state.update(self._waiting)
        return state

    def state_dict(self) -> dict[str, Any]:
        with self._guard.lifted():
            if self._split:
                return self._split.state_dict()
            state = self._unsplit_state()
            return map_leaves(whole, state) if self._waiting and not own_rank() else state

    def entries(self, names: Collection[str]) -> dict[str, Any]:
        """Return some entries of `state_dict`, without gathering the others."""
        with self._guard.lifted():
            if self._split:
                return self._split.entries(names)
            state = self._unsplit_state()
            return {name: whole(state[name]) for name in names}

    def checkpoint_state(self) -> dict[str, Any] | ShardedState:
        if not self.saves_shards:
            return self.state_dict()
        state = self._split.pieces() if self._split else _offered(self._unsplit_state(True))
        return ShardedState(state, functools.partial(files_beside, self._whole, list(state)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._guard.lifted():
            if self._split:
                self._split.load_state_dict(state)
                return
            self.prepare(is_resumed=True)
            if not (self.saves_shards or any(isinstance(v, LazyTensor) for v in state.values())):
                self._whole.load_state_dict(state)
                return
            if differing := state.keys() ^ self._whole.state_dict().keys():
                raise ValueError(
                    f"the checkpoint is of another model: only one has {min(differing)}"
                )
            self._fill(state)
            # What is left is a module's extra state.
            known = set(dict(self._whole.named_parameters(remove_duplicate=False)))
            known |= dict(self._whole.named_buffers(remove_duplicate=False)).keys()
            if others := {name: state[name] for name in state.keys() - known}:
                self._whole.load_state_dict(map_leaves(whole, others), strict=False)


class OptimizerView:
    """Its state is numbered as that of the optimizer of the whole model."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, guard: SplitGuard, model: ModelView
    ) -> None:
        self._guard, self._model = guard, model
        self._optimizer: torch.optim.Optimizer | SplitOptimizer = optimizer
        self._waiting: dict[int, Any] | None = None
        if world_size() > 1:  # A rank's device may have no room for the whole state.
            self.gathers_itself = True

    def follow(self, split: SplitOptimizer) -> None:
        self._optimizer = split
        if self._waiting is not None:
            split.load_state_dict(split.pieces() | {"state": self._waiting})
        self._waiting = None

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    def _state(self) -> dict[str, Any]:
        with self._guard.lifted():
            state = self._optimizer.state_dict()
        return state if self._waiting is None else state | {"state": self._waiting}

    def state_dict(self) -> dict[str, Any]:
        state = self._state()
        return map_leaves(whole, state) if self._waiting and not own_rank() else state

    def checkpoint_state(self) -> dict[str, Any] | ShardedState:
        if not self._model.saves_shards:
            return self.state_dict()
        if isinstance(self._optimizer, SplitOptimizer):
            return ShardedState(self._optimizer.pieces())
        state = self._state()
        return ShardedState(state | {"state": _offered(state["state"])})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        groups = list(self.param_groups)
        if not isinstance(self._optimizer, SplitOptimizer):
            if world_size() > 1:
                self._waiting, state = state["state"], state | {"state": {}}
            state = map_leaves(whole, state)
        with self._guard.lifted():
            self._optimizer.load_state_dict(state)
        # The user's code may hold the groups, so they stay the same objects.
        for at, (own, loaded) in enumerate(zip(groups, self.param_groups, strict=True)):
            if own is not loaded:
                own.clear()
                own.update(loaded)
                self.param_groups[at] = own
