"""Finding the user's code, and showing its errors without Rungway's own frames."""

import functools
import importlib
import os
import traceback
from collections.abc import Callable
from typing import Any

from rungway.trainers.common.errors import LoadError

_TRAINERS = os.path.dirname(os.path.dirname(__file__))
_OWN_FRAMES = (
    *(os.path.join(_TRAINERS, name, "") for name in ("kinds", "worker", "channel", "process")),
    "<frozen importlib",
    importlib.__file__,
)


def resolve(reference: str) -> Callable[..., Any]:
    """Import and return the function that `module:function` names."""
    module_name, _, path = reference.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise LoadError(
            f"there is no module {module_name!r}: it must be in the spec's folder, and not "
            "ignored by .gitignore or .rungwayignore, or else installed on the workers"
        ) from None
    try:
        function = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        defined = [
            name
            for name, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module_name
        ]
        raise LoadError(
            f"{module_name} has no {path!r}; it defines {', '.join(defined) or 'no function'}"
        ) from None
    if not callable(function):
        raise LoadError(f"{reference} is not a function")
    return function


def describe(error: BaseException) -> str:
    if isinstance(error, LoadError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    if theirs := [frame for frame in report.stack if not frame.filename.startswith(_OWN_FRAMES)]:
        report.stack = traceback.StackSummary.from_list(theirs)
    return "".join(report.format())
