"""Hashes the contents of the global variables that a loader's code refers to.

The search follows the user's functions and classes from module to module, and hashes their data in
full. It goes only a few levels into a library's objects, and cannot see files or the environment. A
loader that depends on those declares a `cache_key`.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rungway.trainers.data.side_effects import attributes_of, holds_settings, is_library

_LIBRARY_DEPTH = 3
_SCALARS = frozenset([int, float, complex, bool, str, bytes, type(None)])


def hash_globals(load: object) -> dict[str, bytes]:
    """Return a hash for each variable that `load` may read, which is the same in every process."""
    return _Search(load).run()


class _Search:
    """Visits each function and class of the user's that can be reached from a loader."""

    def __init__(self, load: object) -> None:
        self._pending: list[Any] = [load]
        self._hashes: dict[str, bytes] = {}
        # The loader's own package is the user's code even if it is installed.
        module = getattr(inspect.unwrap(getattr(load, "func", load)), "__module__", None)  # type: ignore[arg-type]
        self._packages = {str(module).partition(".")[0]} - {"rungway", "builtins", "torch"}

    def run(self) -> dict[str, bytes]:
        visited: dict[int, object] = {}  # Holding each object keeps its ID from being reused.
        while self._pending:
            if id(code := self._pending.pop()) not in visited:
                visited[id(code)] = code
                self._visit(code)
        return dict(sorted(self._hashes.items()))

    def _is_users(self, module: object) -> bool:
        name = str(module)
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        return name.partition(".")[0] in self._packages or not is_library(name, file and str(file))

    def _visit(self, code: Any) -> None:
        if isinstance(code, functools.partial):
            self._pending += filter(callable, [code.func, *code.args, *code.keywords.values()])
        elif isinstance(code, MethodType):
            self._pending += [code.__func__, code.__self__]
        elif isinstance(code, property):
            self._pending.append(code.fget)
        elif isinstance(code, type):
            if self._is_users(code.__module__):
                self._visit_class(code)
        else:
            self._pending += [type(code), inspect.getattr_static(code, "__wrapped__", None)]
            if isinstance(code, staticmethod | classmethod):
                self._pending.append(code.__func__)
            elif isinstance(code, FunctionType) and self._is_users(
                code.__globals__.get("__name__")
            ):
                self._visit_function(code)

    def _visit_class(self, kind: type) -> None:
        self._pending += kind.__bases__
        for name, value in list(vars(kind).items()):
            if callable(value) or isinstance(value, property | classmethod):
                self._pending.append(value)
            elif not name.startswith("__"):
                self._add(f"{kind.__module__}.{kind.__qualname__}.{name}", value)

    def _visit_function(self, function: FunctionType) -> None:
        codes, variables = list(_nested_code(function.__code__)), function.__globals__
        names = sorted({name for code in codes for name in code.co_names})
        loaded = sorted({name for code in codes for name in _loaded_globals(code)})
        for name in filter(variables.__contains__, loaded):
            self._add(f"{variables.get('__name__')}.{name}", variables[name])
            self._add_attributes(variables[name], names, set())
        # A module that the function imports for itself is not among its global variables.
        for name in filter(self._is_users, filter(sys.modules.__contains__, names)):
            self._add_attributes(sys.modules[name], names, set())
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell may still be empty.
                self._pending += filter(callable, [cell.cell_contents])

    def _add_attributes(self, owner: object, names: list[str], visited: set[int]) -> None:
        """Add the attributes of a module or class that have one of these names."""
        if not isinstance(owner, ModuleType | type) or id(owner) in visited:
            return
        visited.add(id(owner))
        is_module = isinstance(owner, ModuleType)
        prefix = owner.__name__ if is_module else f"{owner.__module__}.{owner.__qualname__}"
        for name in filter(vars(owner).__contains__, names):
            self._add(f"{prefix}.{name}", value := vars(owner)[name])
            if self._is_users(owner.__name__ if is_module else owner.__module__):
                self._add_attributes(value, names, visited)

    def _add(self, name: str, value: object) -> None:
        if name not in self._hashes:
            digest = hashlib.sha256()
            try:
                for part in self._contents(value, _LIBRARY_DEPTH, {}):
                    digest.update(part)
            except Exception:
                # What cannot be read may have changed, so give it a hash that matches nothing.
                digest.update(os.urandom(16))
            self._hashes[name] = digest.digest()

    def _contents(self, value: Any, depth: int, seen: dict[int, object]) -> Iterator[Any]:
        """Yield buffers that describe a value. `depth` limits the nesting of library objects."""
        yield f"<{type(value).__qualname__}>".encode()
        if isinstance(value, int | float | complex | str | bytes | os.PathLike | None):
            yield repr(value).encode()
        elif value is os.environ or value is sys.modules or id(value) in seen:
            return  # The first two differ between workers, whatever the loader reads.
        elif (array := _array_contents(value)) is not None:
            yield from array
        elif isinstance(value, ModuleType):
            yield value.__name__.encode()
        elif isinstance(value, set | frozenset):
            yield from sorted(b"".join(self._contents(item, depth, {})) for item in value)
        elif isinstance(value, dict | list | tuple):
            seen[id(value)] = value
            yield str(len(value)).encode()
            items = [*value, *value.values()] if isinstance(value, dict) else list(value)
            if _SCALARS.issuperset(map(type, items)):  # Vocabularies and file lists can be long.
                yield repr(items).encode()
            else:
                for item in items:
                    yield from self._contents(item, depth, seen)
        else:
            seen[id(value)] = value
            yield from self._object_contents(value, depth, seen)

    def _object_contents(self, value: Any, depth: int, seen: dict[int, object]) -> Iterator[Any]:
        self._pending.append(value)
        if isinstance(value, type | FunctionType | MethodType):
            yield f"{value.__module__}.{getattr(value, '__qualname__', '')}".encode()
        elif isinstance(value, functools.partial):
            yield from self._contents((value.func, value.args, value.keywords), depth, seen)
        elif self._is_users(type(value).__module__):
            yield from self._contents(_state_of(value), depth, seen)
        elif holds_settings(value) or (callable(value) and hasattr(value, "__dict__")):
            if depth:
                yield from self._contents(_state_of(value), depth - 1, seen)
        elif "0x" not in (text := repr(value)):
            # Dates, dtypes and the like. Locks and random generators show only their address.
            yield text.encode()


def _state_of(instance: object) -> Mapping[str, Any]:
    """Return an object's attributes, including those in slots."""
    state = attributes_of(instance) if hasattr(instance, "__dict__") else {}
    for kind in type(instance).__mro__:
        for name, slot in vars(kind).items():
            if inspect.ismemberdescriptor(slot) and not name.startswith("__"):
                state[name] = getattr(instance, name, None)
    return state


def _array_contents(value: Any) -> list[Any] | None:
    """Return the type, shape and bytes of a dense tensor or NumPy array, and otherwise None."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        is_special = value.is_meta or value.is_quantized or value.is_nested
        if is_special or value.layout != torch.strided or torch.nn.parameter.is_lazy(value):
            return [repr(value).encode()]
        dense = value.detach().resolve_conj().resolve_neg().cpu().contiguous()
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
    elif (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        if isinstance(value, numpy.memmap) and value.mode == "r":
            # Reading all of the file for every job could take longer than the loader.
            start = value.ctypes.data - _base_of(value).ctypes.data
            data = repr((value.filename, value.offset, start, value.strides)).encode()
        elif value.dtype.hasobject:
            data = repr(value.tolist()).encode()
        else:
            data = numpy.asarray(value).ravel().view("uint8")
    else:
        return None
    return [f"{value.dtype}{tuple(value.shape)}".encode(), data]


def _base_of(array: Any) -> Any:
    """Return the array of which this one is a view, or else the array itself."""
    return _base_of(array.base) if hasattr(array.base, "ctypes") else array


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _loaded_globals(code: CodeType) -> set[str]:
    instructions = dis.get_instructions(code)
    return {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
