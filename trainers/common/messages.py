"""A job's notes and warnings, which wait for its next report or its ending."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import Ending, Report, Suggestions
from rungway.wire import to_value


class Messages:
    def __init__(self) -> None:
        self._notes: dict[str, Any] = {}
        self._unsent_notes: dict[str, Any] = {}
        self._warnings: set[str] = set()
        self._unsent_warnings: list[str] = []
        self.suggested: Suggestions | None = None
        """An objective's parameters, if they have changed since they were last sent."""

    def warn(self, warning: str) -> None:
        """Queue a warning to be shown on the experiment, unless it was given before."""
        if warning not in self._warnings:
            self._warnings.add(warning)
            self._unsent_warnings.append(_storable(warning))

    def note(self, notes: Mapping[str, Any]) -> None:
        plain = {_storable(str(name)): _as_json(name, value, 0) for name, value in notes.items()}
        if len(json.dumps(self._notes | plain)) > size_limits.NOTES_BYTES:
            raise ValueError(
                f"a trial's notes may take up to "
                f"{size_limits.NOTES_BYTES // size_limits.KIB} KiB; write more "
                "than that to a file in trial.checkpoint_dir"
            )
        self._notes |= plain
        self._unsent_notes |= plain

    def attach_to(self, carrier: Report | Ending) -> None:
        if self.suggested:
            carrier["suggested"], self.suggested = self.suggested, None
        if self._unsent_notes:
            carrier["notes"], self._unsent_notes = self._unsent_notes, {}
        if self._unsent_warnings:
            carrier["warnings"], self._unsent_warnings = self._unsent_warnings, []


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _as_json(name: str, value: Any, depth: int) -> Any:
    if depth > size_limits.SPEC_DEPTH:
        raise ValueError(f"the note {name} holds itself, or is nested too deeply")
    if isinstance(value, str | os.PathLike):
        return _storable(os.fsdecode(value))
    if isinstance(value, float) and not math.isfinite(value):
        return to_value(value)
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, Mapping):
        return {_storable(str(k)): _as_json(name, v, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(name, item, depth + 1) for item in value]
    if not isinstance(value, type) and hasattr(value, "tolist"):  # arrays and tensors
        return _as_json(name, value.tolist(), depth + 1)
    if not isinstance(value, type) and dataclasses.is_dataclass(value):
        return _as_json(name, vars(value), depth + 1)
    raise TypeError(f"the note {name} holds a {type(value).__name__}, which JSON cannot; use str()")
