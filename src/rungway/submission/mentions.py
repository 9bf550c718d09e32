"""Finding out, before it runs, whether a user's function calls something."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def mentions(function: Any, name: str) -> bool:
    """Return whether the name occurs in a function, or in the functions that it refers to."""
    waiting, seen = [function], set()
    while waiting:
        each = inspect.unwrap(getattr(each := waiting.pop(), "func", each))
        each = getattr(each if inspect.isroutine(each) else each.__call__, "__func__", each)
        if not inspect.isfunction(each) or each in seen:
            continue
        seen.add(each)
        if name in (names := set(_names_in(each.__code__))):
            return True
        cells = inspect.getclosurevars(each).nonlocals.values()
        waiting += filter(inspect.isfunction, [*cells, *map(each.__globals__.get, names)])
    return False
