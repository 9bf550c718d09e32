"""Finds the line of a model's code that is running, for messages."""

import inspect
import linecache
import traceback
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import FrameType
from typing import Any

_NOT_THE_MODEL = (
    "torch.",
    "contextlib",
    "transformers.modeling_layers",
    "rungway.trainers.parallel",
)


def _text(file: str, number: int) -> str:
    code = linecache.getline(file, number).strip()
    return f"{PurePath(file).name}:{number}" + (f", `{code[:100]}`" if code else "")


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Describe the first of the frames that is the model's, if it comes before the trainer's."""
    for frame, number in frames:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code is call_model.__code__:
            break
        if not module.startswith(_NOT_THE_MODEL):
            return _text(frame.f_code.co_filename, number)
    return ""


def call_model(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a model or a loss. Lines are looked for only below this call."""
    return function(*args, **kwargs)


def current_line() -> str:
    """Return the file, number and text of the line of the model that is running."""
    return _innermost(traceback.walk_stack(inspect.currentframe()))


def checkpoint_frame() -> FrameType | None:
    """Return the outermost call of torch.utils.checkpoint that is running, if there is one."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    calls = [each for each in frames if each.f_globals.get("__name__") == "torch.utils.checkpoint"]
    return next((each for each in calls[::-1] if each.f_code.co_name == "checkpoint"), None)


def line_of(error: BaseException) -> str:
    """Return the line of the model at which an error was raised."""
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def definition_of(function: Callable[..., Any]) -> str:
    """Return the first line of a function, unless it is torch's own."""
    function = inspect.unwrap(function)
    code, module = getattr(function, "__code__", None), getattr(function, "__module__", None)
    if code is None or (module or "").startswith(_NOT_THE_MODEL):
        return ""
    return _text(code.co_filename, code.co_firstlineno)
