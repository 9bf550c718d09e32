"""Building an imported spec, along with the notes for its user."""

import io
import re
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from rungway.common.templates import as_text
from rungway.interop.importing.reader import ConfigReader
from rungway.spec.errors import SpecError
from rungway.spec.experiment import Spec, parse_spec

_NEEDED: dict[str, tuple[object, str]] = {
    "metric": ("loss", "the metric to optimise, with `mode: max` if higher is better"),
    "max_steps": (10**9, "how many steps (often epochs) a full training has"),
    "trial": ({"function": "train:main"}, 'such as {function: "train:main"}, or a command'),
}


class SpecBuilder:
    """Collects a spec's keys, and notes on what is to do, was changed or was left out."""

    def __init__(self, tool: str) -> None:
        self.tool = tool
        self.spec: dict[str, Any] = {}
        self.space: dict[str, Any] = {}
        self.limits: dict[str, Any] = {}
        self.to_do: list[str] = []
        self.changed: list[str] = []
        self.left_out: list[str] = []

    def add_to_do(self, field: str, message: str) -> None:
        self.to_do.append(f"{field}: {message}")

    def note_change(self, field: str, message: str) -> None:
        self.changed.append(f"{field}: {message}")

    def note_left_out(self, field: str, value: object) -> None:
        shown = as_text(value)
        self.left_out.append(f"{field}: {shown[:70]}" + "..." * (len(shown) > 70))

    def add(self, source: ConfigReader, name: str, entry: object) -> None:
        if name in self.space:
            source.reject(name, "is the name of two parameters; rename one")
        self.space[name] = entry

    def set_limit(self, name: str, source: ConfigReader, key: str) -> None:
        """Copy a limit, unless it is 0, which means no limit in these tools."""
        if number := source.number(key, 0):
            self.limits[name] = number

    def set_halving(
        self, name: str, source: ConfigReader, key: str, default: int
    ) -> dict[str, Any]:
        """Set a halving scheduler whose `eta` is read from `key`, and return its block."""
        given = source.positive(key, default)
        if (eta := max(round(given), 2)) != given:
            self.note_change(source.field(key), f"is {eta}, as eta is a whole number from 2")
        block = self.spec["scheduler"] = {"name": name, "eta": eta}
        return block

    def finish(self, source: ConfigReader) -> None:
        """Note the unread keys, check the spec, and list what the user must add or fix."""
        for field, value in source.unread():
            self.note_left_out(field, value)
        self.spec |= {"space": self.space} | ({"limits": self.limits} if self.limits else {})
        missing = {key: need for key, need in _NEEDED.items() if key not in self.spec}
        if "wandb" in self.spec.get("trial", ()):  # The script trains until it ends.
            missing.pop("max_steps", None)
        asked = [f"{key}: add {hint}" for key, (_, hint) in missing.items()]
        try:
            asked += parse_spec(self.spec | {k: need[0] for k, need in missing.items()}).warnings()
        except SpecError as error:
            asked += [f"{field}: {message}" for field, message in error.faults]
        self.to_do[:0] = asked

    def notes(self) -> list[str]:
        lines = [f"Imported from {self.tool}."]
        for title, notes in [
            ("To do:", self.to_do),
            ("Changed:", self.changed),
            ("Not carried over:", self.left_out),
        ]:
            lines += [title, *(f"  {_one_line(note)}" for note in notes)] if notes else []
        return lines

    def as_yaml(self) -> str:
        """Format the spec as YAML, with the notes as comments above it."""
        writer, text = YAML(pure=True), io.StringIO()
        writer.width = 100
        writer.representer.ignore_aliases = lambda _: True
        document = CommentedMap()
        for key in filter(self.spec.__contains__, Spec.model_fields):
            value = self.spec[key]
            document[key] = _by_line(value.items()) if key == "space" else value
        writer.dump(document, text)
        return "".join(f"# {line}\n" for line in self.notes()) + text.getvalue()


def _one_line(note: str) -> str:
    """Escape unprintable characters, since a line break would end the note's comment."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in note)


def _by_line(space: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Mark each entry of the space to be written on one line."""
    lines = {}
    for name, entry in space:
        lines[name] = entry
        if isinstance(entry, dict):
            lines[name] = CommentedMap(entry)
            lines[name].fa.set_flow_style()
    return lines


def metric_pattern(metric: str, then: str) -> str:
    """Return a pattern for the metric's name and `then`. `loss` does not match in `val_loss`."""
    return rf"(?<![\w/-]){re.escape(metric)}{then}"
