"""What a clone takes from its parent's checkpoint, and what stays as it was just built.

A checkpoint also holds the settings that the parent's optimizers and schedules were built with.
A setting that the clone was built with differently is a changed parameter, and the clone keeps
it. All else is state, such as moments and a schedule's position, and is restored.
"""

import bisect
import copy
import sys
import warnings
from collections.abc import Iterable
from typing import Any

Settings = dict[str, Any]


def _is_optimizer(thing: Any) -> bool:
    return hasattr(thing, "param_groups")


def _is_schedule(thing: Any) -> bool:
    """Whether it drives an optimizer and holds no weights.

    It need not be one of torch's classes.
    """
    if not _is_optimizer(getattr(thing, "optimizer", None)) or "torch" not in sys.modules:
        return False
    from torch.utils._pytree import tree_leaves

    return not any(getattr(leaf, "ndim", 0) for leaf in tree_leaves(thing.state_dict()))


def is_optimizer_or_schedule(thing: Any) -> bool:
    return _is_optimizer(thing) or _is_schedule(thing)


def settings_of(thing: Any) -> Settings | None:
    """Return the settings of an optimizer or a schedule before it is restored or stepped."""
    if _is_optimizer(thing):
        groups = [{k: v for k, v in g.items() if k != "params"} for g in thing.param_groups]
        return copy.deepcopy({"param_groups": groups})
    return copy.deepcopy(thing.state_dict()) if _is_schedule(thing) else None


def inherit(saved: Any, parents: Settings, own: Settings) -> Any:
    """Return the state to load into the clone's object."""
    if "param_groups" not in own:
        return _merge(saved, parents, own)
    groups = zip(saved["param_groups"], parents["param_groups"], own["param_groups"], strict=False)
    merged = [_merge_group(*versions) for versions in groups]
    state = saved | {"param_groups": merged + saved["param_groups"][len(merged) :]}
    _add_momentum_buffers(state)
    return state


def _merge_group(saved: Settings, parents: Settings, own: Settings) -> Settings:
    merged: Settings = _merge(saved, parents, own)
    # A schedule has decayed the rate by some factor, which carries over to the new base rate.
    old_base, new_base = (float(s.get("initial_lr", s.get("lr")) or 0) for s in (parents, own))
    for key in saved.keys() & {"lr", "initial_lr"}:
        merged[key] = saved[key]
        if old_base != new_base:
            merged[key] = saved[key] / old_base * new_base if old_base else new_base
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
    # A parent's tensors come from the host, and a clone's may be on a GPU.
    one, other = (each.tolist() if hasattr(each, "is_cuda") else each for each in (one, other))
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # Tensors and arrays compare element by element.
        return repr(one) == repr(other)


def _add_momentum_buffers(state: Any) -> None:
    """Add the buffers that RMSprop omits if the momentum was 0 at its first step."""
    for group in state["param_groups"]:
        for index in group["params"] if group.get("momentum") else ():
            moments = state["state"].get(index, {})
            if "square_avg" in moments and "momentum_buffer" not in moments:
                moments["momentum_buffer"] = moments["square_avg"].new_zeros(
                    moments["square_avg"].shape
                )


def reconcile(things: Iterable[Any]) -> None:
    """Bring torch's schedules in line with the changed settings, once all is restored."""
    for schedule in (thing for thing in things if hasattr(thing, "_last_lr")):
        kinds, active = sys.modules["torch"].optim.lr_scheduler, schedule
        while isinstance(active, kinds.SequentialLR):
            active = active._schedulers[bisect.bisect_right(active._milestones, active.last_epoch)]
        groups = schedule.optimizer.param_groups
        # These work their rate out from the position alone. The others scale the last one.
        direct = (
            kinds.LambdaLR,
            kinds.OneCycleLR,
            kinds.CyclicLR,
            kinds.CosineAnnealingWarmRestarts,
        )
        if isinstance(active, direct):
            with warnings.catch_warnings(action="ignore"):
                for group, rate in zip(groups, active.get_lr(), strict=True):
                    group["lr"] = rate
        schedule._last_lr = [group["lr"] for group in groups]
