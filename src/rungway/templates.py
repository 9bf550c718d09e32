"""The `{name}` placeholders in a command's arguments."""

import json
import re
from collections.abc import Mapping, Sequence

CHECKPOINT_DIR = "checkpoint_dir"  # a placeholder too, unless a parameter has that name
NAME = r"[^\W\d][\w.\-/]*"
# `{{name}}` is an escape and `${name}` belongs to a shell. Other braces, as in JSON, are plain.
_PLACEHOLDER = re.compile(rf"\{{(\{{{NAME}\}})\}}|(?<!\$)\{{({NAME})\}}")


def placeholders(argument: str) -> list[str]:
    return [match[2] for match in _PLACEHOLDER.finditer(argument) if match[2]]


def escape(argument: str) -> str:
    """So that `fill` gives it back as it is."""
    return re.sub(rf"(?<!\$)\{{{NAME}\}}", r"{\g<0>}", argument)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def fill(command: Sequence[str], params: Mapping[str, object]) -> list[str]:
    """Put in the parameters, and leave out each argument that names an inactive one."""
    return [
        _PLACEHOLDER.sub(lambda match: match[1] or as_text(params[match[2]]), argument)
        for argument in command
        if all(name in params for name in placeholders(argument))
    ]


def as_yaml(block: Mapping[str, object]) -> str:
    """A block of numbers, words and flags, as it would stand on one line of a spec."""
    return "{" + ", ".join(f"{key}: {str(value).lower()}" for key, value in block.items()) + "}"
