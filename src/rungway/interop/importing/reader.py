"""Reading another tool's file, while keeping track of the keys that were not used."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from rungway.common.templates import as_text
from rungway.spec.errors import Fault, SpecError, suggest

_T = TypeVar("_T")


class ConfigReader:
    """Reads typed values from one mapping, and remembers which keys are still unread.

    A key that is read with no default is required.
    """

    def __init__(self, mapping: Mapping[str, Any], path: str = "") -> None:
        self.path = path
        self._unread = dict(mapping)
        self._mapping = mapping
        self._parts: dict[str, list[ConfigReader]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._mapping

    def __iter__(self) -> Iterator[str]:
        return iter(self._mapping)

    def field(self, key: str) -> str:
        """Return a key's dotted path in the file."""
        return f"{self.path}.{key}".lstrip(".")

    def reject(self, key: str, message: str) -> NoReturn:
        raise SpecError(Fault(self.field(key), message))

    def peek(self, key: str) -> Any:
        """Return a value without marking it as read."""
        return self._mapping.get(key)

    def take(self, key: str) -> Any:
        """Return a value, and mark it as read."""
        self._unread.pop(key, None)
        return self.peek(key)

    def text(self, key: str, default: str | None = None) -> str:
        """Read a scalar as text."""
        value = self._required(key, default)
        if isinstance(value, dict | list):
            self.reject(key, f"must be text, not {value!r:.60}")
        return as_text(value)

    def keyword(self, key: str, meanings: Mapping[str, _T], default: str | None = None) -> _T:
        """Read one of the keys of `meanings`, and return its meaning."""
        word = self.text(key, default)
        if word not in meanings:
            self.reject(key, f"{word!r:.60} is not known; {suggest(word, meanings)}")
        return meanings[word]

    def number(self, key: str, default: float | None = None) -> float:
        value = self._required(key, default)
        if (number := as_number(value)) is None:
            self.reject(key, f"must be a number, not {value!r:.60}")
        return number

    def positive(self, key: str, default: float | None = None) -> float:
        if (number := self.number(key, default)) <= 0:
            self.reject(key, f"must be above 0, not {number}")
        return number

    def items(self, key: str, default: list[Any] | None = None) -> list[Any]:
        value = self._required(key, default)
        if not isinstance(value, list):
            self.reject(key, f"must be a list, not {value!r:.60}")
        return value

    def block(self, key: str) -> "ConfigReader":
        """Return a reader of a nested mapping, which is empty if the key is absent."""
        if key not in self._parts:
            self._parts[key] = [self._part(key, self._required(key, {}))]
        return self._parts[key][0]

    def blocks(self, key: str) -> list["ConfigReader"]:
        if key not in self._parts:
            listed = enumerate(self.items(key, []))
            self._parts[key] = [self._part(f"{key}.{index}", item) for index, item in listed]
        return self._parts[key]

    def adopt(self, key: str, mapping: Mapping[str, Any]) -> "ConfigReader":
        """Return a reader of `mapping`, a reshaped form of `key`, and track its unread keys too."""
        self._parts[key] = [*self._parts.get(key, []), ConfigReader(mapping, self.field(key))]
        return self._parts[key][-1]

    def unread(self) -> Iterator[tuple[str, Any]]:
        """Yield the path and value of each unread key, at any depth."""
        for key in self._mapping:
            if self._unread.get(key) is not None:
                yield self.field(key), self._unread[key]
            for part in self._parts.get(key, []):
                yield from part.unread()

    def _required(self, key: str, default: object) -> Any:
        value = self.take(key)
        if value is None and default is None:
            self.reject(key, "is required")
        return default if value is None else value

    def _part(self, key: str, value: object) -> "ConfigReader":
        if not isinstance(value, dict):
            self.reject(key, f"must be a mapping, not {value!r:.60}")
        return ConfigReader(value, self.field(key))


def as_number(value: object) -> float | None:
    """Parse a number that may be quoted, as Katib's are, or return None. An int stays an int."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = int(value) if str(value).strip().lstrip("+-").isdecimal() else float(value)
        return number if math.isfinite(number) else None
    except (ValueError, OverflowError):
        return None
