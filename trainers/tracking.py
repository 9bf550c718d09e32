"""How the state of an object is taken out, and put back."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple


class Handle(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]


def handle_for(thing: Any) -> Handle | None:
    """None for an object whose state cannot be saved whole."""
    if isinstance(thing, type):
        return None
    if isinstance(thing, random.Random):
        return Handle(thing.getstate, thing.setstate)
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
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return Handle(thing.state_dict, thing.load_state_dict)
    return None


def _unwrapped(torch: Any, model: Any) -> Any:
    """Checkpoints use the plain model's names, whatever it is wrapped in."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(torch, model.module)
    if isinstance(model, torch.nn.Module) and hasattr(model, "_orig_mod"):  # torch.compile
        return _unwrapped(torch, model._orig_mod)
    return model
