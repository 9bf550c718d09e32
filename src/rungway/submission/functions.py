"""Pickling functions from a script or a notebook into a module that a worker can import."""

import hashlib
import inspect
import io
import linecache
import marshal
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle

from rungway.common import size_limits
from rungway.spec.errors import Fault, SpecError

_Functions = Mapping[str, Callable[..., object]]

_MODULE = """\
from rungway.trainers.kinds.sent import receive

globals().update(receive(__file__, python={python}))
"""
_CODE_PARTS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_kwonlyargcount", "co_flags", "co_exceptiontable"),
)


def write_module(functions: _Functions, folder: Path, salt: bytes) -> str:
    """Write the module and return its name, which stays the same while the functions do."""
    try:
        hasher = _HashingPickler(salt)
        hasher.dump(dict(functions))
    except Exception as error:
        cause = f"{_unpicklable(functions) or 'it'} cannot be sent to the workers ({error})"
        raise SpecError(Fault("trial", f"{cause}; make it inside the function")) from error
    _SourcePickler(sent := io.BytesIO()).dump((dict(functions), hasher.definitions, hasher.sources))
    if sent.tell() > size_limits.CODE_BYTES:
        sizes = {
            name: len(cloudpickle.dumps(value))
            for name, value in _outer_variables(functions).items()
        }
        largest = max(sizes, key=sizes.__getitem__, default="its data")
        raise SpecError(
            Fault(
                "trial",
                f"with `{largest}`, the function is over "
                f"{size_limits.CODE_BYTES // size_limits.MIB} MiB; "
                "load that inside the function, from a file in `inputs`",
            )
        )
    name = f"sent_{hasher.digest.hexdigest()[:20]}"
    (folder / f"{name}.py").write_text(_MODULE.format(python=sys.version_info[:2]))
    (folder / f"{name}.pkl").write_bytes(sent.getbuffer())
    return name


def _outer_variables(functions: _Functions) -> dict[str, object]:
    """Return the outer variables of the functions, and of those they call in the same script."""
    found: dict[str, object] = {}
    waiting, seen = list(functions.values()), set()
    while waiting:
        function = waiting.pop()
        if not isinstance(function, FunctionType):  # An adapter holds the user's function.
            function = getattr(function, "__wrapped__", function)
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        outer = inspect.getclosurevars(function)
        for name, value in {**outer.globals, **outer.nonlocals}.items():
            if isinstance(value, FunctionType) and value.__module__ == function.__module__:
                waiting.append(value)
            else:
                found[name] = value
    return found


def _unpicklable(functions: _Functions) -> str | None:
    """Name the first outer variable that cannot be pickled, as the start of a message."""
    for name, value in _outer_variables(functions).items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            return f"the function uses `{name}`, which"
    return None


class _SourcePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that keeps source file names, which cloudpickle drops and tracebacks need."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, CodeType):
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


class _HashingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that hashes its output, less what differs from one process to the next.

    It also collects the script's definitions and source lines. A digest that differs needlessly
    only starts a new search, so nothing else is left out.
    """

    def __init__(self, salt: bytes) -> None:
        self.digest = hashlib.sha256(salt)
        self.definitions: dict[str, object] = {}
        self.sources: dict[str, list[str]] = {}
        super().__init__(SimpleNamespace(write=self._write))

    def _write(self, data: Any) -> None:
        self.digest.update(data.raw() if hasattr(data, "raw") else data)

    def persistent_id(self, thing: Any) -> object:
        if isinstance(thing, CodeType):
            self.sources[thing.co_filename] = linecache.getlines(thing.co_filename)
            return tuple(getattr(thing, part) for part in _CODE_PARTS)
        if type(thing) in (set, frozenset):
            return (type(thing), sorted(thing, key=repr))
        torch = sys.modules.get("torch")
        if torch and isinstance(thing, torch.TypedStorage | torch.UntypedStorage):
            raw = getattr(thing, "_untyped_storage", thing).cpu()
            content = torch.empty(0, dtype=torch.uint8).set_(raw).numpy()
            return (str(getattr(thing, "dtype", "")), hashlib.sha256(content).digest())
        return None

    def reducer_override(self, thing: Any) -> Any:
        reduced = super().reducer_override(thing)
        if reduced is NotImplemented:
            return reduced
        if vars(sys.modules["__main__"]).get(name := getattr(thing, "__qualname__", "")) is thing:
            self.definitions[name] = thing
        if not isinstance(thing, type):
            return reduced
        # cloudpickle gives each class a random id.
        arguments = [a for a in reduced[1] if not (type(a) is str and re.fullmatch(r"\w{32}", a))]
        return (reduced[0], (thing.__qualname__, *arguments), *reduced[2:])
