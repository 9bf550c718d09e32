"""The `{name}` placeholders in a command's arguments."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

CHECKPOINT_DIR = "checkpoint_dir"
BUILT_IN = (CHECKPOINT_DIR, "max_steps", "seed")  # placeholders, unless a parameter has that name
STYLES = ("flag", "each", "python")
NAME = r"[^\W\d][\w.\-/]*"
_FIELD = rf"{NAME}(?::(?:{'|'.join(STYLES)}))?"
# `{{name}}` is an escape and `${name}` belongs to a shell. Other braces, as in JSON, are plain.
_PLACEHOLDER = re.compile(rf"\{{(\{{{_FIELD}\}})\}}|(?<!\$)\{{({_FIELD})\}}")


class Placeholder(NamedTuple):
    name: str
    style: str
    """One of `STYLES`, or empty."""


def placeholders(argument: str) -> list[Placeholder]:
    return [_parse(match[2]) for match in _PLACEHOLDER.finditer(argument) if match[2]]


def _parse(field: str) -> Placeholder:
    name, _, style = field.partition(":")
    return Placeholder(name, style)


def escape(argument: str) -> str:
    """Escape an argument's placeholders, so that `fill` returns it unchanged."""
    return re.sub(rf"(?<!\$)\{{{_FIELD}\}}", r"{\g<0>}", argument)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def fill(command: Sequence[str], params: Mapping[str, Any]) -> list[str]:
    """Fill in the parameters, and leave out each argument that names an inactive one."""
    return [filled for argument in command for filled in _expand(argument, params)]


def _expand(argument: str, params: Mapping[str, Any]) -> list[str]:
    found = placeholders(argument)
    if any(name not in params for name, _ in found):
        return []

    def written(item: object) -> str:
        def replace(match: re.Match[str]) -> str:
            if match[1]:
                return match[1]
            name, style = _parse(match[2])
            if style == "flag":
                return f"--{name}" if params[name] else ""
            if style == "python":
                return str(params[name])
            return as_text(item if style == "each" else params[name])

        return _PLACEHOLDER.sub(replace, argument)

    if lists := [params[name] for name, style in found if style == "each"]:
        return [written(item) for item in lists[0]]
    text = written(None)
    return [text] if text or all(style != "flag" for _, style in found) else []


def as_yaml(block: Mapping[str, object]) -> str:
    """Format a block of numbers, words and flags as one line of a spec."""
    return "{" + ", ".join(f"{key}: {str(value).lower()}" for key, value in block.items()) + "}"
