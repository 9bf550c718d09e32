"""The state of a model or an optimizer that the user has sharded with FSDP2, as DTensors."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from rungway.trainers.checkpoints.huggingface_files import files_beside
from rungway.trainers.checkpoints.shards import LazyTensor, Piece, Region, ShardedState, whole


def region_of(tensor: DTensor, name: str) -> Region:
    """Return what this rank holds of a tensor, or raise TypeError if that cannot be saved."""
    mesh, region = tensor.device_mesh, Region.all_of(tensor.shape)
    if mesh.size() != dist.get_world_size():
        raise TypeError(
            f"cannot track {name}: its mesh has {mesh.size()} of the {dist.get_world_size()} "
            "ranks. Save each rank's part under trial.checkpoint_dir"
        )
    for axis, placement in enumerate(tensor.placements):
        if type(placement) is Shard:
            positions = range(region.local_shape[placement.dim])
            size = -(-len(positions) // mesh.size(axis))  # as torch.chunk cuts
            start = size * mesh.get_local_rank(axis)
            region = region.select(placement.dim, positions[start : start + size])
        elif not isinstance(placement, Replicate):
            raise TypeError(
                f"cannot track {name}: it is placed as {placement!r}, and only Shard and Replicate "
                "can be saved. Use trial.parallelize, or save each rank's part under "
                "trial.checkpoint_dir"
            )
    return region


def _piece(value: Any, name: str) -> Any:
    if isinstance(value, DTensor):
        return Piece(region_of(value, name), value.to_local().detach())
    if isinstance(value, Tensor):
        return Piece(Region.all_of(value.shape), None if dist.get_rank() else value)
    return value


def model_state(model: nn.Module) -> ShardedState:
    state = model.state_dict(keep_vars=True)
    # FSDP does not keep buffers equal, so BatchNorm's statistics are each rank's own.
    own = {name: v for name, v in state.items() if type(v) is Tensor}
    pieces = {id(value): _piece(value, name) for name, value in state.items()}
    state.update({name: pieces[id(value)] for name, value in state.items()})
    return ShardedState(state, functools.partial(files_beside, model, list(state)), own)


def load_model(model: nn.Module, saved: Mapping[str, Any]) -> None:
    state = model.state_dict()
    if differing := state.keys() ^ saved.keys():
        raise ValueError(f"the checkpoint is of another model: only one has {min(differing)}")
    for name, tensor in state.items():
        if not isinstance(tensor, DTensor):
            state[name] = whole(saved[name])
        elif saved[name].shape == tensor.shape:
            region_of(tensor, name).copy(saved[name], tensor.to_local())
        else:
            raise ValueError(f"the checkpoint is of another model: {name} has another shape")
    model.load_state_dict(state)


def optimizer_state(optimizer: torch.optim.Optimizer) -> ShardedState:
    state = optimizer.state_dict()
    moments = {
        number: {key: _piece(value, f"the optimizer's {key}") for key, value in values.items()}
        for number, values in state["state"].items()
    }
    return ShardedState(state | {"state": moments})


def _placed(value: Any, weight: Tensor) -> Any:
    """Shard a moment as its weight is. One of another shape, as Adafactor has, is replicated."""
    if not (isinstance(weight, DTensor) and isinstance(value, Tensor | LazyTensor) and value.ndim):
        return whole(value)
    mesh, placements, region = weight.device_mesh, weight.placements, region_of(weight, "a weight")
    if value.shape != weight.shape:
        placements, region = (Replicate(),) * mesh.ndim, Region.all_of(value.shape)
    stride = torch.empty(value.shape, device="meta").stride()
    part = region.of(value, weight.device)
    return DTensor.from_local(part, mesh, placements, shape=value.shape, stride=stride)


def placed_for(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return this rank's part of a whole optimizer's state."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    own = [weight for group in optimizer.param_groups for weight in group["params"]]
    if len(numbers) != len(own):
        raise ValueError("the checkpoint's optimizer has other groups of weights than this one")
    weights = dict(zip(numbers, own, strict=True))
    moments = {
        number: {key: _placed(value, weights[number]) for key, value in values.items()}
        for number, values in saved["state"].items()
    }
    return {**saved, "state": moments}
