"""Detects changes to the user's global variables, by comparing cheap fingerprints of them.

A fingerprint covers a few levels of a value, and only the length of a large container.
"""

import argparse
import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Container, Iterable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

_MOST_ITEMS = 200
_DEPTH = 3
_OURS = ("rungway", "torch", "")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep  # Conda's may lie in the project.

Fingerprints = dict[str, object]


def fingerprints_of(variables: Mapping[str, Any], may_change: Container[int] = ()) -> Fingerprints:
    """Fingerprint each variable, so that assigning to it or to a part of it shows.

    `may_change` holds the IDs of the tensors whose in-place changes are to be ignored.
    """
    home = variables.get("__name__")
    return {
        name: _fingerprint(
            attributes_of(value) if _is_class_of(value, home) else value, _DEPTH, may_change
        )
        for name, value in list(variables.items())
        if not name.startswith("__")
    }


def _is_class_of(value: object, module: object) -> bool:
    return isinstance(value, type) and value.__module__ == module


def attributes_of(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if not name.startswith("__")}


def holds_settings(value: object) -> bool:
    """Return whether an object's attributes may be settings.

    The standard library's objects, such as loggers, change all the time without affecting results.
    """
    module = str(type(value).__module__)  # Cython's own types give no string.
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    is_record = hasattr(value, "__dict__") and not (is_standard or callable(value))
    return is_record or isinstance(value, SimpleNamespace | argparse.Namespace)


def _fingerprint(value: Any, depth: int, may_change: Container[int]) -> object:
    """Return a value's fingerprint, which is comparable only within this process."""
    if isinstance(value, int | float | str | os.PathLike | None):
        return repr(value)
    if isinstance(value, dict | list | tuple | set):
        if not (depth and 0 < len(value) <= _MOST_ITEMS):
            return len(value)
        parts = value.values() if isinstance(value, dict) else value
        return [_fingerprint(part, depth - 1, may_change) for part in list(parts)]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.is_inference():
            return None
        return id(value), id(value) in may_change or value._version
    if depth and holds_settings(value):
        return _fingerprint(attributes_of(value), depth, may_change)
    return id(value)


def changed(before: Fingerprints, after: Fingerprints) -> list[str]:
    """Return the names of the variables whose fingerprints differ."""
    return sorted(
        name for name in before.keys() | after.keys() if before.get(name) != after.get(name)
    )


def _unwrapped(function: Any) -> Any:
    function = function.func if isinstance(function, functools.partial) else function
    return inspect.unwrap(function) if callable(function) else function


class UserGlobals:
    """The global variables of some functions' modules, and of the user's modules beside them."""

    def __init__(self, functions: Iterable[object]) -> None:
        namespaces = (getattr(_unwrapped(function), "__globals__", {}) for function in functions)
        self._namespaces = [
            own for own in namespaces if own.get("__name__", "").split(".")[0] not in _OURS
        ]

    def fingerprints(self) -> dict[str, Fingerprints]:
        """Fingerprint the variables of each module."""
        roots = frozenset(_root(own) for own in self._namespaces if "__file__" in own)
        spaces = [*self._namespaces, *map(vars, _modules_under(roots, len(sys.modules)))]
        named = {own.get("__name__", ""): own for own in spaces}
        return {name: fingerprints_of(own) for name, own in named.items()}

    def changes_since(self, before: Mapping[str, Fingerprints]) -> list[str]:
        """Return the variables that have changed. Newly imported modules are ignored."""
        after = self.fingerprints()
        both = sorted(before.keys() & after.keys())
        return [f"{own}.{name}" for own in both for name in changed(before[own], after[own])]


def _root(variables: Mapping[str, Any]) -> str:
    root = str(variables["__file__"]).removesuffix(f"{os.sep}__init__.py")
    for _ in variables["__name__"].split("."):
        root = os.path.dirname(root)
    return root + os.sep


def is_library(module: str, file: str | None) -> bool:
    """Return whether a module is installed, built in or Rungway's, and so not the user's."""
    package = module.partition(".")[0]
    if file is None:  # Of the user's code, only a notebook's has no file.
        return package != "__main__"
    return "-packages" in file or file.startswith(_STANDARD_LIBRARY) or package == "rungway"


@functools.lru_cache(4)
def _modules_under(roots: frozenset[str], modules_so_far: int) -> list[ModuleType]:
    def is_own(name: str, module: ModuleType) -> bool:
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        return file.startswith(tuple(roots)) and not is_library(name, file)

    return [module for name, module in list(sys.modules.items()) if is_own(name, module)]
