"""The spec that an import builds, with what its user has to know."""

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
    def __init__(self, tool: str) -> None:
        self.tool = tool
        self.spec: dict[str, Any] = {}
        self.space: dict[str, Any] = {}
        self.limits: dict[str, Any] = {}
        self.to_do: list[str] = []
        self.changed: list[str] = []
        self.left_out: list[str] = []

    def ask(self, field: str, message: str) -> None:
        self.to_do.append(f"{field}: {message}")

    def change(self, field: str, message: str) -> None:
        self.changed.append(f"{field}: {message}")

    def leave_out(self, field: str, value: object) -> None:
        shown = as_text(value)
        self.left_out.append(f"{field}: {shown[:70]}" + "..." * (len(shown) > 70))

    def add(self, source: ConfigReader, name: str, entry: object) -> None:
        if name in self.space:
            source.refuse(name, "is the name of two parameters; rename one")
        self.space[name] = entry

    def limit(self, name: str, source: ConfigReader, key: str) -> None:
        """To these tools, 0 is no limit."""
        if number := source.number(key, 0):
            self.limits[name] = number

    def halve(self, name: str, source: ConfigReader, key: str, default: int) -> dict[str, Any]:
        """Sets a scheduler whose factor stands under `key`, and returns its block."""
        given = source.positive(key, default)
        if (eta := max(round(given), 2)) != given:
            self.change(source.field(key), f"is {eta}, as eta is a whole number from 2")
        block = self.spec["scheduler"] = {"name": name, "eta": eta}
        return block

    def finish(self, source: ConfigReader) -> None:
        for field, value in source.unread():
            self.leave_out(field, value)
        self.spec |= {"space": self.space} | ({"limits": self.limits} if self.limits else {})
        missing = {key: need for key, need in _NEEDED.items() if key not in self.spec}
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
        """The notes go with it, as comments."""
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
    """A line break in a user's text would end the comment that holds it."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in note)


def _by_line(space: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    lines = {}
    for name, entry in space:
        lines[name] = entry
        if isinstance(entry, dict):
            lines[name] = CommentedMap(entry)
            lines[name].fa.set_flow_style()
    return lines


def metric_pattern(metric: str, then: str) -> str:
    """A pattern for the metric's name, which that of `val_metric` does not match."""
    return rf"(?<![\w/-]){re.escape(metric)}{then}"
