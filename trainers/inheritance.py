"""What a clone takes from its parent's checkpoint, and what stays as it was just built.

A checkpoint also holds the settings that the parent's optimizers and schedules were built with.
A setting that the clone was built with differently is a changed parameter, and the clone keeps
it. All else is state, such as moments and a schedule's position, and is restored.
"""

import copy
import sys
from collections.abc import Iterable
from typing import Any

Settings = dict[str, Any]


def _is_optimizer(thing: Any) -> bool:
    return hasattr(thing, "param_groups")


def _is_schedule(thing: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.optim.lr_scheduler.LRScheduler)


def settings_of(thing: Any) -> Settings | None:
    """Of an optimizer or a learning-rate schedule that has not been restored or stepped yet."""
    if _is_optimizer(thing):
        groups = [{k: v for k, v in g.items() if k != "params"} for g in thing.param_groups]
        return copy.deepcopy({"param_groups": groups})
    return copy.deepcopy(thing.state_dict()) if _is_schedule(thing) else None


def inherit(saved: Any, parents: Settings, own: Settings) -> Any:
    """The state to load into the clone's object."""
    if "param_groups" not in own:
        return _merge(saved, parents, own)
    groups = zip(saved["param_groups"], parents["param_groups"], own["param_groups"], strict=False)
    merged = [_merge_group(*versions) for versions in groups]
    return saved | {"param_groups": merged + saved["param_groups"][len(merged) :]}


def _merge_group(saved: Settings, parents: Settings, own: Settings) -> Settings:
    merged: Settings = _merge(saved, parents, own)
    # A schedule has decayed the rate by some factor, which carries over to the new base rate.
    old_base, new_base = (float(s.get("initial_lr", s.get("lr")) or 0) for s in (parents, own))
    if old_base != new_base:
        for key in saved.keys() & {"lr", "initial_lr"}:
            merged[key] = saved[key] / old_base * new_base if old_base else own.get(key, own["lr"])
    return merged


def _merge(saved: Any, parents: Any, own: Any) -> Any:
    if _is_same(parents, own):
        return saved
    # Only a plain dict: a table such as a schedule's milestones is one setting.
    if all(type(version) is dict for version in (saved, parents, own)):
        shared = saved.keys() & parents.keys() & own.keys()
        return saved | {key: _merge(saved[key], parents[key], own[key]) for key in shared}
    if all(isinstance(v, list) and len(v) == len(own) for v in (own, parents, saved)):
        return [_merge(*versions) for versions in zip(saved, parents, own, strict=True)]
    return own


def _is_same(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # Tensors and arrays compare element by element.
        return repr(one) == repr(other)


def reconcile(things: Iterable[Any]) -> None:
    """Mend what follows from the changed settings, once a clone's objects are restored."""
    torch = sys.modules.get("torch")
    for thing in things:
        if _is_schedule(thing):
            thing._last_lr = [group["lr"] for group in thing.optimizer.param_groups]
        elif torch and isinstance(thing, torch.optim.RMSprop):
            # It makes this buffer only at its first step, when the momentum may have been 0.
            for group in (group for group in thing.param_groups if group["momentum"]):
                for weight in (weight for weight in group["params"] if thing.state.get(weight)):
                    thing.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
