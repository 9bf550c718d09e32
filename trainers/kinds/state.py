"""The objects that a function has tracked: restoring them, and collecting their states."""

from collections.abc import Mapping
from typing import Any

from rungway.trainers.checkpoints.frozen_weights import FrozenWeights
from rungway.trainers.checkpoints.inheritance import (
    Settings,
    inherit,
    is_optimizer_or_schedule,
    reconcile,
    settings_of,
)
from rungway.trainers.checkpoints.saved_state import SavedState
from rungway.trainers.checkpoints.tracking import (
    Handle,
    can_be_saved,
    handle_for,
    sharding_of,
    state_for,
)


class TrackedState:
    def __init__(self, folders: list[str], is_clone: bool, is_revised: bool) -> None:
        """`folders` are the paths that lead to the trial's own folder.

        If the code or `max_steps` `is_revised`, changed settings hold, as they do in a clone.
        """
        self.handles: dict[str, Handle] = {}
        self.objects: dict[str, object] = {}
        self.built: dict[str, Settings] = {}
        self.frozen: FrozenWeights | None = FrozenWeights()
        self._folders = folders
        self._is_clone, self._may_differ = is_clone, is_clone or is_revised
        self.deferred: dict[str, object] = {}
        """What `add_deferred` is to track."""
        self._inheritors: list[object] = []
        self._optimizing: list[bool] = []  # for each object, whether it is an optimizer or schedule

    def add(self, objects: Mapping[str, object], saved: SavedState | None, is_strict: bool) -> None:
        """Track objects, and restore the new ones from `saved`.

        With `is_strict`, each of them must be in the checkpoint.
        """
        handles = {name: _handle(name, thing) for name, thing in objects.items()}
        new = {name: thing for name, thing in objects.items() if name not in self.handles}
        self.handles |= handles
        self.objects |= objects
        if self.frozen and any(handles[name].model is not None for name in new):
            optimizers = [each for each in self.objects.values() if hasattr(each, "param_groups")]
            self.frozen.add([handles[name] for name in new], optimizers)
        for name, thing in new.items():
            if built := settings_of(thing):
                self.built[name] = built
            if saved and name in saved.objects:
                handles[name].put(self._state_for(name, thing, saved))
            elif saved and is_strict:
                raise ValueError(f"{name} is tracked now, but was not when the trial was saved")
            self._optimizing.append(is_optimizer_or_schedule(thing))
        if not self.deferred:
            reconcile(self._inheritors)

    def add_deferred(self, saved: SavedState | None) -> None:
        """Track the optimizer of a trainer, now that its schedules have been built.

        A schedule's constructor sets the rate, and so would overwrite one that was restored.
        """
        if objects := self.deferred:
            self.deferred = {}
            self.add(objects, saved, is_strict=True)

    def _state_for(self, name: str, thing: object, saved: SavedState) -> object:
        state = state_for(thing, self.handles[name], saved, name)
        if self._is_clone and name in self.built and not saved.built:
            raise ValueError(
                f"the parent's checkpoint does not say how {name} was set up, so the clone's "
                "parameters could not replace the parent's. Clone a trial that was saved later"
            )
        if not (self._may_differ and name in saved.built and name in self.built):
            return saved.relocate(state, self._folders)
        self._inheritors.append(thing)
        return inherit(state, saved.built[name], self.built[name])

    def states(self) -> dict[str, Any]:
        return {name: handle.get() for name, handle in self.handles.items()}

    @property
    def models(self) -> dict[str, Any]:
        return {name: h.model for name, h in self.handles.items() if h.model is not None}

    @property
    def lacks_a_model(self) -> bool:
        return bool(self._optimizing) and all(self._optimizing)


def _handle(name: str, thing: object) -> Handle:
    handle = handle_for(thing)
    if handle is None:
        raise TypeError(
            f"cannot track {name}: a {type(thing).__name__} has no state_dict and "
            "load_state_dict. Give it both, put numbers in a dict of their own, or save it "
            "under trial.checkpoint_dir"
        )
    if (sharding := sharding_of(thing)) and not can_be_saved(sharding, handle):
        raise TypeError(
            f"cannot track {name}: under {sharding}, no rank has its whole state. Save "
            "each rank's part under trial.checkpoint_dir"
        )
    if not name.isidentifier():
        raise ValueError(f"cannot track {name!r}: the name must be an identifier")
    return handle
