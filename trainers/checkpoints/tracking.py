"""Getting and restoring the state of the objects that a trial tracks."""

import contextlib
import functools
import numbers
import os
import random
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rungway.trainers.checkpoints import devices

if TYPE_CHECKING:
    from rungway.trainers.checkpoints.saved_state import SavedState

# A list or a model in a dict would come back as a copy, which other variables do not see.
_PLAIN = (numbers.Number, str, os.PathLike, type(None))
_FSDP2 = {"DTensor", "FSDPModule"}
_SHARDING = {
    *("ShardedTensor", "FlatParameter", "FullyShardedDataParallel", "ZeroRedundancyOptimizer"),
    *_FSDP2,
}


class Handle(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]
    is_shared: bool = False
    """Whether rank 0's state stands for all ranks. Otherwise each rank's is saved."""
    model: Any = None
    """A torch module, whose weights must then be the same on all ranks."""
    takes_shards: bool = False
    """Whether `put` takes lazy tensors. Only then may `get` return a `ShardedState`."""


def handle_for(thing: Any) -> Handle | None:
    """Return a handle on an object's state, or None if that cannot be saved whole."""
    if isinstance(thing, type | Handle):
        return thing if isinstance(thing, Handle) else None
    if isinstance(thing, random.Random):
        return Handle(thing.getstate, thing.setstate)
    if type(thing) is dict and all(isinstance(v, _PLAIN) for v in thing.values()):
        return Handle(thing.copy, lambda saved: _put_entries(thing, saved))
    if numpy_random := sys.modules.get("numpy.random"):
        if isinstance(thing, numpy_random.RandomState):
            return Handle(thing.get_state, thing.set_state)
        if isinstance(thing, numpy_random.Generator):
            bits = thing.bit_generator
            return Handle(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if torch := sys.modules.get("torch"):
        if isinstance(thing, torch.Generator):
            return Handle(thing.get_state, thing.set_state)
        thing = _unwrapped(torch, thing)
    if _is_estimator(thing) and not hasattr(thing, "state_dict"):
        return Handle(lambda: thing, lambda saved: _put_fit(thing, saved))
    if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
        return None
    model = thing if torch and isinstance(thing, torch.nn.Module) else None
    if sharding_of(thing) in _FSDP2:
        return _handle_for_dtensors(thing)
    is_shared = (
        model is not None or hasattr(thing, "param_groups") or hasattr(thing, "gathers_itself")
    )
    if hasattr(thing, "checkpoint_state"):
        return Handle(thing.checkpoint_state, thing.load_state_dict, True, takes_shards=True)
    if hasattr(thing, "param_groups"):
        return Handle(
            thing.state_dict, lambda saved: _put_optimizer(thing, saved), is_shared, model
        )
    return Handle(thing.state_dict, thing.load_state_dict, is_shared, model)


def _handle_for_dtensors(thing: Any) -> Handle:
    from rungway.trainers.checkpoints import dtensors  # It imports torch.

    if isinstance(thing, sys.modules["torch"].nn.Module):
        dtensors.model_state(thing)  # This refuses now what could not be saved later.
        load = functools.partial(dtensors.load_model, thing)
        return Handle(lambda: dtensors.model_state(thing), load, True, thing, takes_shards=True)
    return Handle(
        lambda: dtensors.optimizer_state(thing),
        lambda saved: _put_optimizer(thing, dtensors.placed_for(thing, saved)),
        is_shared=True,
        takes_shards=True,
    )


def _places_its_state(thing: Any, handle: Handle) -> bool:
    """Whether the object is known to copy a loaded state into tensors of its own."""
    if hasattr(thing, "gathers_itself") or sharding_of(thing):
        return True
    if (model := handle.model) is None:
        return False
    loaders = [type(model).load_state_dict]
    for module in model.modules():
        loaders += [type(module)._load_from_state_dict, type(module).set_extra_state]
        if module._load_state_dict_pre_hooks:
            return False
    return all(loader.__module__.startswith("torch.nn.") for loader in loaders)


def state_for(thing: Any, handle: Handle, saved: "SavedState", name: str) -> Any:
    """Load an object's state onto the devices that it was on, in case the object keeps it as it is.

    A model's stays on the host where possible, since it may not fit beside the model.
    """
    if handle.takes_shards and (lazy := saved.load_lazily(name)) is not None:
        return lazy
    if (torch := sys.modules.get("torch")) and not _places_its_state(thing, handle):
        try:
            return saved.load_to_devices(name)
        except torch.OutOfMemoryError:
            if handle.model is None:
                raise
    elif handle.model is not None and (state := saved.load_mapped(name)) is not None:
        from rungway.trainers.checkpoints.mapped import fill  # It imports torch.

        return fill(handle.model, state) if handle.put == handle.model.load_state_dict else state
    return saved.load(name)


def _is_on_gpu(handle: Handle) -> bool:
    with contextlib.suppress(Exception):  # An object that has not been used may have no state yet.
        return devices.is_in_use() and devices.is_on_gpu(handle.get())
    return False


def restore(objects: Mapping[str, object], saved: "SavedState") -> None:
    """Put another trial's state into these objects, on the GPU only for those that are there."""
    if not objects:
        raise TypeError("name what to restore, as in load(model=network)")
    for name, thing in objects.items():
        if (handle := handle_for(thing)) is None:
            raise TypeError(f"a {type(thing).__name__} has no load_state_dict")
        is_placed = _is_on_gpu(handle) or (
            handle.model is not None and _places_its_state(thing, handle)
        )
        state = state_for(thing, handle, saved, name) if is_placed else saved.load(name)
        handle.put(state)


def _put_entries(own: dict[Any, Any], saved: dict[Any, Any]) -> None:
    own.clear()
    own.update(saved)


def _put_optimizer(optimizer: Any, saved: Any) -> None:
    """Load an optimizer's state, but keep its group dicts, since the user's code may hold them."""
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(saved)
    for index, (own, loaded) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        if own is not loaded:
            _put_entries(own, loaded)
            optimizer.param_groups[index] = own


def _is_estimator(thing: Any) -> bool:
    base = sys.modules.get("sklearn.base")
    return base is not None and isinstance(thing, base.BaseEstimator)


def _put_fit(estimator: Any, saved: Any) -> None:
    """Restore what an estimator learnt, in a pipeline's steps too. A clone keeps its parameters."""
    own, theirs = ({"": each} | each.get_params(deep=True) for each in (estimator, saved))
    for path, part in own.items():
        if _is_estimator(part):
            settings = part.get_params(deep=False)
            vars(part).update({k: v for k, v in vars(theirs[path]).items() if k not in settings})
        elif isinstance(part, sys.modules["numpy.random"].RandomState):
            part.set_state(theirs[path].get_state())


def can_be_saved(sharding: str, handle: Handle) -> bool:
    """Whether the handle saves an object that `sharding_of` has found to be sharded."""
    return sharding in _FSDP2 and handle.takes_shards


def sharding_of(thing: Any) -> str | None:
    """The name of the torch class that leaves each rank only a part of this object, if one does."""
    thing = thing.model if isinstance(thing, Handle) else thing
    parts = [thing]
    if (torch := sys.modules.get("torch")) and isinstance(thing, torch.nn.Module):
        parts += [*thing.modules(), *thing.parameters()]
    elif torch and isinstance(thing, torch.optim.Optimizer):
        parts += [weight for group in thing.param_groups for weight in group["params"]]
    names = {kind.__name__ for own in set(map(type, parts)) for kind in own.__mro__}
    return min(names & _SHARDING - _FSDP2 or names & _FSDP2, default=None)


def _unwrapped(torch: Any, model: Any) -> Any:
    """Return the plain model inside any wrappers, since checkpoints use its names."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(torch, model.module)
    if isinstance(model, torch.nn.Module) and hasattr(model, "_orig_mod"):  # torch.compile
        return _unwrapped(torch, model._orig_mod)
    return model
