"""Printing for the user. Results go to standard output, and all else to standard error."""

import json
import re
import sys
import time
from collections.abc import Iterable, Sequence

from rungway.common.templates import as_text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Escape control characters, so that text from a trial or a user cannot steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def print_out(text: str) -> None:
    print(escape_controls(text), flush=True)


def print_err(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


def print_warning(text: str) -> None:
    print_err(f"Warning: {text}")


def print_json(value: object) -> None:
    """Print a value as indented JSON."""
    print(json.dumps(value, indent=2))


def print_json_page(items: Sequence[object]) -> None:
    """Print a list as JSON, in the form of a single page of the REST API."""
    print_json({"items": items, "next": None})


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Align rows in columns. No cell is wrapped or cut, so an id can always be copied or piped."""
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: object) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else as_text(value)
    return escape_controls(text).replace("\n", "\\n").replace("\t", "\\t")


def date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"


def ask(question: str) -> bool | None:
    """Ask a question on the terminal, where the default is no. In a script, return None."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    print(escape_controls(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
