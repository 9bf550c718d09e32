"""Saves and loads a split model's state as if it were whole, so any layout can resume from it."""

import functools
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.parallel.distributed import own_rank, stream_to_rank_zero
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.tensor import Shard

_Parts = dict[Any, tuple[Any, Shard | None]]


def _part_of(value: Any, shard: Shard | None) -> Any:
    """Return this rank's shard of a value. Optimizer moments are sharded, but step counts not."""
    if shard is None or not isinstance(value, Tensor) or value.shape != shard.shape:
        return value
    return value.index_select(shard.dim, shard.indices.to(value.device))


def _assembled(own: _Parts) -> dict[Any, Any]:
    """Gather the shards into whole tensors in rank 0's host memory. Every rank must call it."""
    whole: dict[Any, Any] = {}
    # A tied weight is sent once, and a view is sent without the rest of its storage.
    host_copy = functools.cache(lambda tensor: tensor.detach().to("cpu", copy=True))
    on_host = {
        key: (host_copy(value) if isinstance(value, Tensor) else value, shard)
        for key, (value, shard) in own.items()
    }
    for parts in stream_to_rank_zero(on_host):
        for key, (value, shard) in parts.items():
            if shard is None or not getattr(value, "ndim", 0):
                whole[key] = value
            else:
                whole.setdefault(key, value.new_empty(shard.shape))
                whole[key].index_copy_(shard.dim, shard.indices, value)
    return whole


class StateNames:
    """The whole model's names for its weights and buffers, recorded before it is split."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = list(model.parameters())
        self.places: dict[str, nn.Parameter | tuple[nn.Module, str]] = {}
        weights = dict(model.named_parameters(remove_duplicate=False))
        buffers = dict(model.named_buffers(remove_duplicate=False))
        state = model.state_dict()
        self.metadata = getattr(state, "_metadata", None)
        for name in state:
            if name in weights:
                self.places[name] = weights[name]
            # Moving a module replaces its buffers, so keep the owner.
            elif name in buffers:
                owner, _, attribute = name.rpartition(".")
                self.places[name] = (model.get_submodule(owner), attribute)
            else:
                raise LayoutError(f"the model's state {name!r} is neither a parameter nor a buffer")


class SplitModel:
    """The checkpointed view of a split model.

    `state_dict` is a collective, and returns the whole state only on rank 0.
    """

    gathers_itself = True

    def __init__(
        self,
        names: StateNames,
        shards: Mapping[nn.Parameter, Shard],
        held: set[nn.Parameter | nn.Module],
        saved: set[nn.Parameter | nn.Module],
    ) -> None:
        """Wrap the weights and modules that this rank has (`held`) and writes out (`saved`)."""
        self._names = names
        self._shards = shards
        self._held = held
        self._saved = saved

    def _tensors(
        self, among: set[nn.Parameter | nn.Module]
    ) -> dict[str, tuple[Tensor, Shard | None]]:
        found: dict[str, tuple[Tensor, Shard | None]] = {}
        for name, place in self._names.places.items():
            if isinstance(place, tuple) and place[0] in among:
                found[name] = (getattr(*place), None)
            elif isinstance(place, nn.Parameter) and place in among:
                found[name] = (place, self._shards.get(place))
        return found

    def state_dict(self) -> dict[str, Tensor]:
        whole = _assembled(dict(self._tensors(self._saved)))
        return {name: whole[name] for name in self._names.places} if own_rank() == 0 else {}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if differing := state.keys() ^ self._names.places.keys():
            raise ValueError(f"the checkpoint is of another model: only one has {min(differing)}")
        for name, (tensor, shard) in self._tensors(self._held).items():
            if state[name].shape != (shard.shape if shard else tensor.shape):
                raise ValueError(f"the checkpoint is of another model: {name} has another shape")
            tensor.copy_(_part_of(state[name], shard))


class SplitOptimizer:
    """The checkpointed view of a split optimizer, whose state is numbered as in one process."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        stepped: Container[nn.Parameter],
        shards: Mapping[nn.Parameter, Shard],
        saved: Container[Any],
    ) -> None:
        """Narrow an optimizer of the whole model down to the weights that it is to step here."""
        self.local = optimizer
        self._shards, self._saved = shards, saved
        whole = optimizer.state_dict()
        self._numbers = {weight: number for number, weight in enumerate(self._weights)}
        self._members = [group["params"] for group in whole["param_groups"]]
        for group in self.param_groups:
            group["params"] = [weight for weight in group["params"] if weight in stepped]
        self.load_state_dict(whole)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.local.param_groups

    @property
    def _weights(self) -> list[nn.Parameter]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        own: _Parts = {
            (self._numbers[weight], key): (value, self._shards.get(weight))
            for weight in self._weights
            if weight in self._saved
            for key, value in self.local.state.get(weight, {}).items()
        }
        state: dict[int, dict[str, Any]] = {}
        for (number, key), value in sorted(_assembled(own).items(), key=lambda item: item[0][0]):
            state.setdefault(number, {})[key] = value
        groups = zip(self.param_groups, self._members, strict=True)
        return {"state": state, "param_groups": [g | {"params": list(all)} for g, all in groups]}

    def load_state_dict(self, whole: Mapping[str, Any]) -> None:
        if [group["params"] for group in whole["param_groups"]] != self._members:
            raise ValueError("the checkpoint's optimizer has other groups of weights than this one")
        state = {
            self._numbers[weight]: {
                key: _part_of(value, self._shards.get(weight))
                for key, value in whole["state"][self._numbers[weight]].items()
            }
            for weight in self._weights
            if self._numbers[weight] in whole["state"]
        }
        kept = list(self.param_groups)
        groups = [
            saved | {"params": [self._numbers[weight] for weight in own["params"]]}
            for saved, own in zip(whole["param_groups"], kept, strict=True)
        ]
        self.local.load_state_dict({"state": state, "param_groups": groups})
        # The user's code may hold the groups, so they stay the same objects.
        for own, loaded in zip(kept, self.param_groups, strict=True):
            own.clear()
            own.update(loaded)
        self.local.param_groups = kept
