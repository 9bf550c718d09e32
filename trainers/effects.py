"""Noticing that a call changed more than it returned."""

from collections.abc import Mapping
from typing import Any

_MOST_ITEMS = 1000


def marks_of(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Differs after a variable was set, or an item of a dict, list or set in it."""
    return {name: _mark(value) for name, value in variables.items() if not name.startswith("__")}


def _mark(value: Any) -> object:
    if isinstance(value, int | float | str):
        return repr(value)
    if not isinstance(value, dict | list | set):
        return id(value)
    if not 0 < len(value) <= _MOST_ITEMS:
        return len(value)
    return tuple(map(id, value.values() if isinstance(value, dict) else value))


def changed(before: Mapping[str, Any], variables: Mapping[str, Any]) -> list[str]:
    after = marks_of(variables)
    return sorted(
        name for name in before.keys() | after.keys() if before.get(name) != after.get(name)
    )
