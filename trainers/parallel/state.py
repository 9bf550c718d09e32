"""Saves and loads a split model's state as if it were whole, so any layout can resume from it."""

import functools
from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.checkpoints.shards import LazyTensor, Piece, Region, whole
from rungway.trainers.parallel.distributed import own_rank, stream_to_rank_zero
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.tensor import Shard
from rungway.trainers.parallel.tracing.skeleton import is_absent

Regions = Mapping[nn.Parameter, Region | Shard]
"""What this rank holds of each weight that it does not hold whole."""


def _as_region(part: Region | Shard) -> Region:
    if isinstance(part, Region):
        return part
    return Region.all_of(part.shape).select(part.dim, part.indices.tolist())


def _assembled(own: Mapping[Any, Any]) -> dict[Any, Any]:
    """Gather the pieces into whole tensors in rank 0's host memory. Every rank must call it."""
    joined: dict[Any, Any] = {}
    # A tied weight is sent once, and a view is sent without the rest of its storage.
    host_copy = functools.cache(lambda tensor: tensor.detach().to("cpu", copy=True))
    on_host = {
        key: Piece(value.region, host_copy(value.values)) if isinstance(value, Piece) else value
        for key, value in own.items()
        if not isinstance(value, Piece) or value.values is not None
    }
    for parts in stream_to_rank_zero(on_host):
        for key, part in parts.items():
            if not isinstance(part, Piece):
                joined[key] = part
                continue
            values = whole(part.values)
            if part.region == Region.all_of(values.shape):
                joined[key] = values
                continue
            if key not in joined:
                joined[key] = values.new_empty(part.region.shape)
            for outer, inner in part.region.boxes():
                joined[key][outer] = values[inner]
    return joined


class StateNames:
    """The whole model's names for its weights and buffers, recorded before it is split."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = list(model.parameters())
        self.shapes = {weight: weight.shape for weight in self.weights}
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

    def regions(
        self, shards: Mapping[nn.Parameter, Shard], rows: Mapping[nn.Parameter, range]
    ) -> dict[nn.Parameter, Region]:
        """Return what is left of each weight: its tensor-parallel shard, and of that its `rows`."""
        regions = {weight: _as_region(shard) for weight, shard in shards.items()}
        for weight, own in rows.items():
            region = regions.get(weight) or Region.all_of(self.shapes[weight])
            regions[weight] = region.select(0, own)
        return regions


class SplitModel:
    """The checkpointed view of a split model.

    `state_dict` is a collective, and returns the whole state only on rank 0.
    """

    gathers_itself = True

    def __init__(
        self,
        names: StateNames,
        regions: Regions,
        held: Container[nn.Parameter | nn.Module],
        saved: Container[nn.Parameter | nn.Module],
    ) -> None:
        """Wrap the weights and modules that this rank has (`held`) and sends to rank 0 (`saved`).

        A held weight that is absent gets memory here, and its values from `load_state_dict`.
        """
        self._names = names
        self._regions = {weight: _as_region(part) for weight, part in regions.items()}
        self._held = held
        self._saved = saved
        for weight in names.weights:
            if weight in held and is_absent(weight):
                weight.data = weight.data.contiguous()

    def _tensors(self) -> Iterator[tuple[str, nn.Parameter | nn.Module, Tensor, Region]]:
        """Yield each name, its weight or its buffer's module, and this rank's part of it."""
        for name, place in self._names.places.items():
            if isinstance(place, tuple):
                yield name, place[0], getattr(*place), Region.all_of(getattr(*place).shape)
            else:
                region = self._regions.get(place) or Region.all_of(self._names.shapes[place])
                yield name, place, place, region

    def _pieces(self, offers_copies: bool) -> dict[str, Piece]:
        tied: dict[tuple[int, int], Piece] = {}
        pieces = {}
        for name, owner, tensor, region in self._tensors():
            is_copy = offers_copies and owner is tensor and owner in self._held
            piece = Piece(region, tensor if is_copy or owner in self._saved else None)
            pieces[name] = tied.setdefault((id(owner), id(tensor)), piece)
        return pieces

    def pieces(self) -> dict[str, Piece]:
        """Return this rank's part of the state, without copying or sending anything."""
        return self._pieces(offers_copies=True)

    def state_dict(self) -> dict[str, Tensor]:
        return self.entries(self._names.places)

    def entries(self, names: Collection[str]) -> dict[str, Tensor]:
        """Gather only these entries of the state."""
        pieces = self._pieces(offers_copies=False)
        joined = _assembled({name: pieces[name] for name in names})
        return {name: joined[name] for name in names} if own_rank() == 0 else {}

    def load_state_dict(self, state: Mapping[str, Tensor | LazyTensor]) -> None:
        if differing := state.keys() ^ self._names.places.keys():
            raise ValueError(f"the checkpoint is of another model: only one has {min(differing)}")
        self.fill(state)

    def fill(self, state: Mapping[str, Tensor | LazyTensor]) -> None:
        """Load this rank's part of some entries of the state."""
        filled = set()
        for name, owner, tensor, region in self._tensors():
            if name in state and state[name].shape != region.shape:
                raise ValueError(f"the checkpoint is of another model: {name} has another shape")
            if name in state and owner in self._held and tensor not in filled:
                filled.add(region.copy(state[name], tensor))


class SplitOptimizer:
    """The checkpointed view of a split optimizer, whose state is numbered as in one process."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        stepped: Container[nn.Parameter],
        regions: Regions,
        saved: Container[Any],
    ) -> None:
        """Narrow an optimizer of the whole model down to the weights that it is to step here."""
        self.local = optimizer
        self._regions = {weight: _as_region(part) for weight, part in regions.items()}
        self._saved = saved
        state = optimizer.state_dict()
        self._numbers = {weight: number for number, weight in enumerate(self._weights)}
        self._members = [group["params"] for group in state["param_groups"]]
        for group in self.param_groups:
            group["params"] = [weight for weight in group["params"] if weight in stepped]
        self.load_state_dict(state)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.local.param_groups

    @property
    def _weights(self) -> list[nn.Parameter]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def _moments(self, weight: nn.Parameter) -> dict[str, Any]:
        """Return a weight's state. Moments are sharded as it is, but step counts are not."""
        moments = dict(self.local.state.get(weight, {}))
        for key, value in moments.items():
            if isinstance(value, Tensor):
                region = self._regions.get(weight) if value.ndim else None
                if region and value.shape != region.local_shape:
                    raise LayoutError(
                        f"the optimizer's {key} has another shape than its weight, so it cannot be "
                        "sharded; use an optimizer that works element by element"
                    )
                moments[key] = Piece(region or Region.all_of(value.shape), value)
        return moments

    def _with_groups(self, state: dict[int, dict[str, Any]]) -> dict[str, Any]:
        groups = zip(self.param_groups, self._members, strict=True)
        return {"state": state, "param_groups": [g | {"params": list(all)} for g, all in groups]}

    def pieces(self) -> dict[str, Any]:
        """Return this rank's part of the state, without copying or sending anything."""
        stepped = (weight for weight in self._weights if self.local.state.get(weight))
        return self._with_groups({self._numbers[w]: self._moments(w) for w in stepped})

    def state_dict(self) -> dict[str, Any]:
        own = {
            (self._numbers[weight], key): value
            for weight in self._weights
            if weight in self._saved
            for key, value in self._moments(weight).items()
        }
        state: dict[int, dict[str, Any]] = {}
        for (number, key), value in sorted(_assembled(own).items(), key=lambda item: item[0][0]):
            state.setdefault(number, {})[key] = value
        return self._with_groups(state)

    def _part_of(self, value: Any, weight: nn.Parameter) -> Any:
        region = self._regions.get(weight)
        if region and isinstance(value, Tensor | LazyTensor) and value.shape == region.shape:
            return region.of(value, weight.device)
        return whole(value)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if [group["params"] for group in saved["param_groups"]] != self._members:
            raise ValueError("the checkpoint's optimizer has other groups of weights than this one")
        state = {
            self._numbers[weight]: {
                key: self._part_of(value, weight)
                for key, value in saved["state"][self._numbers[weight]].items()
            }
            for weight in self._weights
            if self._numbers[weight] in saved["state"]
        }
        kept = list(self.param_groups)
        groups = [
            theirs | {"params": [self._numbers[weight] for weight in own["params"]]}
            for theirs, own in zip(saved["param_groups"], kept, strict=True)
        ]
        self.local.load_state_dict({"state": state, "param_groups": groups})
        # The user's code may hold the groups, so they stay the same objects.
        for own, loaded in zip(kept, self.param_groups, strict=True):
            own.clear()
            own.update(loaded)
        self.local.param_groups = kept
