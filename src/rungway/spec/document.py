"""Reading and writing a spec's YAML or JSON text, within the limits on its size."""

import io
import json
import math
import re
from typing import Any, NoReturn

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter

from rungway.common import size_limits
from rungway.spec.errors import Fault, SpecError

_TOO_LARGE = 10**4300  # Python refuses to write such a number as text.
_TOO_DEEP = f"is nested more than {size_limits.SPEC_DEPTH} levels deep; flatten it"
_TOO_MANY = (
    f"holds more than {size_limits.SPEC_VALUES:,} values once aliases are expanded; shorten it"
)


class _Constructor(SafeConstructor):
    """Keeps `2024-05-01` as text, as YAML 1.2 does."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _Representer(SafeRepresenter):
    """Quotes all text but plain words, since some bare text would read back as another type."""

    def represent_str(self, data: str) -> Any:
        style = None if re.fullmatch(r"\w[\w./-]*", data) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Representer.add_representer(str, _Representer.represent_str)


def read_document(raw: bytes, *, is_json: bool = False) -> dict[str, Any]:
    if len(raw) > size_limits.SPEC_BYTES:
        _refuse(
            f"is larger than {size_limits.SPEC_BYTES // size_limits.KIB} KiB; pass data "
            f"through `inputs`"
        )
    try:
        document = json.loads(raw, object_pairs_hook=_without_repeats) if is_json else _yaml(raw)
    except SpecError:
        raise
    except RecursionError:
        _refuse(_TOO_DEEP)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = ", ".join(filter(None, [error.context, error.problem]))
        fix = "; indent with spaces, not tabs" if "'\\t'" in cause else ""
        if "\N{NO-BREAK SPACE}".encode() in raw:
            fix += "; the file has no-break spaces, so retype them as plain ones"
        _refuse(
            f"is not valid YAML at line {mark.line + 1}, column {mark.column + 1}: {cause}{fix}"
        )
    except (ReaderError, UnicodeDecodeError) as error:
        _refuse(f"has a byte that is not text ({' '.join(str(error).split())}); save it as UTF-8")
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        _refuse(f"is not valid {'JSON' if is_json else 'YAML'}: {error}")
    if not isinstance(document, dict):
        _refuse("must be a mapping of keys to values, with lines such as `metric: val_loss`")
    if _check_plain(document, ()) > size_limits.SPEC_VALUES:
        _refuse(_TOO_MANY)
    return document


def write_document(document: dict[str, Any]) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.Representer = _Representer
    writer.width = size_limits.SPEC_BYTES
    writer.dump(document, text)
    return text.getvalue()


def _refuse(message: str, path: tuple[object, ...] = ()) -> NoReturn:
    raise SpecError(Fault(".".join(map(str, path)) or "spec", message))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            _refuse(f"has the key {key!r} twice; keep one")
        mapping[key] = value
    return mapping


def _yaml(raw: bytes) -> Any:
    _check_expansion(raw)
    loader = YAML(typ="safe", pure=True)
    loader.Constructor = _Constructor
    return loader.load(raw)


def _check_expansion(raw: bytes) -> None:
    """Count values from the parser's events, so that an alias bomb is never built."""
    total = 0
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in YAML(typ="safe", pure=True).parse(raw):
        if isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                _refuse(f"has the alias *{event.anchor} inside its own anchor; remove it")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            total += 1
            # Long text weighs more, or a few aliases of it would multiply the spec's size.
            sizes[event.anchor] = 1 + len(event.value) // 16
            total += len(event.value) // 16
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor or ""] = total - before
        if len(opened) > size_limits.SPEC_DEPTH:
            _refuse(_TOO_DEEP)
        if total > size_limits.SPEC_VALUES:
            _refuse(_TOO_MANY)


def _check_plain(value: object, path: tuple[object, ...]) -> int:
    """Refuse what JSON or a database cannot hold, and count the values."""
    if len(path) > size_limits.SPEC_DEPTH:
        _refuse(_TOO_DEEP)
    if isinstance(value, dict):
        for key in value:
            if isinstance(key, str | int):
                _check_plain(key, path)
            if not isinstance(key, str):
                _refuse(f"has the key {key!r}, which is not text; put it in quotes", path)
        return 1 + sum(_check_plain(item, (*path, key)) for key, item in value.items())
    if isinstance(value, list):
        return 1 + sum(_check_plain(item, (*path, index)) for index, item in enumerate(value))
    if isinstance(value, str):
        if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in value):
            _refuse("holds a NUL or half of a surrogate pair; remove it", path)
    elif isinstance(value, float):
        if not math.isfinite(value):
            _refuse("must be a finite number", path)
    elif isinstance(value, int):
        if abs(value) >= _TOO_LARGE:
            _refuse("has over 4,300 digits; put it in quotes if it is text", path)
    elif value is not None:
        _refuse(f"is a {type(value).__name__}; use text, numbers, lists and mappings", path)
    return 1
