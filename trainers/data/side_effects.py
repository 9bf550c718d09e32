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
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

_MOST_ITEMS = 200
_DEPTH = 3
_OURS = ("rungway", "torch", "")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep  # Conda's may lie in the project.

Fingerprints = dict[str, object]


def marks_of(variables: Mapping[str, Any], may_change: Container[int] = ()) -> Fingerprints:
    """Fingerprint each variable, so that assigning to it or to a part of it shows.

    `may_change` holds the IDs of the tensors whose in-place changes are to be ignored.
    """
    home = variables.get("__name__")
    return {
        name: _fingerprint(
            _attributes(value) if _is_class_of(value, home) else value, _DEPTH, may_change
        )
        for name, value in list(variables.items())
        if not name.startswith("__")
    }


def _is_class_of(value: object, module: object) -> bool:
    return isinstance(value, type) and value.__module__ == module


def _attributes(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if not name.startswith("__")}


def _holds_settings(value: object) -> bool:
    """Return whether an object's attributes may be settings.

    The standard library's objects, such as loggers, change all the time without affecting results.
    """
    module = str(type(value).__module__)  # Cython's own types give no string.
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    is_record = hasattr(value, "__dict__") and not (is_standard or callable(value))
    return is_record or isinstance(value, SimpleNamespace | argparse.Namespace)


def _fingerprint(value: Any, depth: int, may_change: Container[int] | None) -> object:
    """Return a value's fingerprint, which is comparable only within this process."""
    if isinstance(value, int | float | str | os.PathLike | None):
        return repr(value)
    if isinstance(value, dict | list | tuple | set):
        if not (depth and 0 < len(value) <= _MOST_ITEMS):
            return len(value)
        parts = value.values() if isinstance(value, dict) else value
        return [_fingerprint(part, depth - 1, may_change) for part in list(parts)]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if may_change is None or value.is_inference():
            return None
        return id(value), id(value) in may_change or value._version
    if depth and _holds_settings(value):
        return _fingerprint(_attributes(value), depth, may_change)
    return None if may_change is None else id(value)


def changed(before: Fingerprints, after: Fingerprints) -> list[str]:
    """Return the names of the variables whose fingerprints differ."""
    return sorted(
        name for name in before.keys() | after.keys() if before.get(name) != after.get(name)
    )


def _unwrapped(function: Any) -> Any:
    function = function.func if isinstance(function, functools.partial) else function
    return inspect.unwrap(function) if callable(function) else function


class Project:
    """The global variables of some functions' modules, and of the user's modules beside them."""

    def __init__(self, functions: Iterable[object]) -> None:
        namespaces = (getattr(_unwrapped(function), "__globals__", {}) for function in functions)
        self._namespaces = [
            own for own in namespaces if own.get("__name__", "").split(".")[0] not in _OURS
        ]

    def marks(self) -> dict[str, Fingerprints]:
        """Fingerprint the variables of each module."""
        roots = frozenset(_root(own) for own in self._namespaces if "__file__" in own)
        spaces = [*self._namespaces, *map(vars, _modules_under(roots, len(sys.modules)))]
        named = {own.get("__name__", ""): own for own in spaces}
        return {name: marks_of(own) for name, own in named.items()}

    def changes_since(self, before: Mapping[str, Fingerprints]) -> list[str]:
        """Return the variables that have changed. Newly imported modules are ignored."""
        after = self.marks()
        both = sorted(before.keys() & after.keys())
        return [f"{own}.{name}" for own in both for name in changed(before[own], after[own])]


def _root(variables: Mapping[str, Any]) -> str:
    root = str(variables["__file__"]).removesuffix(f"{os.sep}__init__.py")
    for _ in variables["__name__"].split("."):
        root = os.path.dirname(root)
    return root + os.sep


@functools.lru_cache(4)
def _modules_under(roots: frozenset[str], modules_so_far: int) -> list[ModuleType]:
    def is_own(name: str, module: ModuleType) -> bool:
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_installed = "-packages" in file or file.startswith(_STANDARD_LIBRARY)
        is_library = is_installed or name.partition(".")[0] == "rungway"
        return file.startswith(tuple(roots)) and not is_library

    return [module for name, module in list(sys.modules.items()) if is_own(name, module)]


def settings_read_by(function: object, seen: set[int] | None = None) -> list[object]:
    """The plain values of the global variables that it names, or its module's functions do."""
    seen = set() if seen is None else seen
    function = _unwrapped(function)
    if not isinstance(function, FunctionType) or id(function) in seen:
        return []
    seen.add(id(function))
    names, variables = sorted(_names_in(function.__code__)), function.__globals__
    found: list[object] = []
    for value in (variables[name] for name in names if name in variables):
        if isinstance(value, ModuleType | type):
            found += [
                _fingerprint(vars(value)[name], 1, None) for name in names if name in vars(value)
            ]
        elif getattr(_unwrapped(value), "__globals__", None) is variables:
            found += settings_read_by(value, seen)
        else:
            found.append(_fingerprint(value, _DEPTH, None))
    return found


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
