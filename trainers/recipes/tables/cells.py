"""Finding out what each column holds, and turning its cells into numbers or plain text."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rungway.trainers.recipes.tables.files import Chunk, TableError

Kind = Literal["number", "time", "boolean", "text"]

_MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n"])
_NO_NUMBER = pa.array(["none", "nil", "?", "-", "--", "\u2013", "\u2014", "."])  # may be categories
_GROUPING = " \xa0\u202f'\u2019"
_EXPONENT = r"(e[+-]?\d+)?"
_WHOLE = r"(0|[1-9]\d*)"  # 01234 is a code, and not a number.
_ZONE = r"(z|[+-]\d\d(:?\d\d)?)"
_FORMS = {
    "plain": rf"[+-]?(({_WHOLE}(\.\d*)?|\.\d+){_EXPONENT}|inf|infinity)",
    "comma": rf"[+-]?(({_WHOLE}|[1-9]\d?\d?([.{_GROUPING}]\d{{3}})+)(,\d+)?{_EXPONENT}|inf)",
    "grouped": rf"[+-]?({_WHOLE}|[1-9]\d?\d?([,{_GROUPING}]\d{{3}})+)(\.\d+)?",
    "time": rf"\d{{4}}-\d\d-\d\d([t ]\d\d:\d\d(:\d\d(\.\d+)?)?{_ZONE}?)?",
    "boolean": "true|false",
    "code": r"\d+",
}
_NUMBERS = ("plain", "comma", "grouped")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_UNIT = r"[$€£¥₹%]|usd|eur|gbp|chf"
_RESEMBLING = {
    "dates": (
        rf"(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?\.?[- ]{_MONTH},?[- ]\d{{2,4}}"
        rf"|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})([ t,].*)?"
    ),
    "numbers": rf"([-+('=\"\s]|{_UNIT})*[.,]?\d[\d.,{_GROUPING}]*{_EXPONENT}([-)\"\s]|{_UNIT})*",
}
_FIXES = {
    "dates": "Write dates as 2024-01-31",
    "numbers": "Write plain numbers, or leave cells empty",
}
_TOTAL = re.compile(r"(grand )?(total|sum)s?:?", re.I)


class ColumnType(NamedTuple):
    kind: Kind
    form: str = "plain"
    """How its numbers are written, where they are text."""
    is_category: bool = False


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _without(cells: Any, markers: Any) -> Any:
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), markers), pa.scalar(None, cells.type), cells)


def _text(cells: Any) -> Any:
    return _without(pc.utf8_trim_whitespace(cells.cast(pa.string())), _MISSING)


def _comparable(cells: Any) -> Any:
    lower = pc.utf8_lower(_without(_text(cells), _NO_NUMBER))
    return pc.replace_substring(lower, "\u2212", "-")


def _kind_of(type: Any) -> Kind | None:
    types = pa.types
    if types.is_integer(type) or types.is_floating(type) or types.is_decimal(type):
        return "number"
    if types.is_temporal(type):
        return "time"
    if types.is_boolean(type):
        return "boolean"
    is_text = types.is_string(type) or types.is_large_string(type) or types.is_string_view(type)
    return "text" if is_text else None


def is_typed(cells: Any) -> bool:
    """Return whether the cells are numbers, times or booleans, and not their text."""
    return _kind_of(_decoded(cells).type) not in ("text", None)


def _decoded(cells: Any) -> Any:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


class _Survey:
    """What has been seen of one column."""

    def __init__(self, name: str, had_decimal_comma: bool) -> None:
        self.name, self._had_decimal_comma = name, had_decimal_comma
        self.kinds: dict[Kind, str] = {}  # of the typed cells, each with a file that has it
        self.is_dictionary = False
        self.forms = set(_FORMS)  # those that all its text fits
        self.texts = 0
        self._resembling = dict.fromkeys(_RESEMBLING, 0)
        self._examples: dict[str, tuple[int, str]] = {}  # each with how far down it is
        self._rows = 0

    def add(self, chunk: Chunk) -> None:
        self.is_dictionary |= pa.types.is_dictionary(chunk.columns[self.name].type)
        cells = _decoded(chunk.columns[self.name])
        if cells.null_count == len(cells):
            return
        if (kind := _kind_of(cells.type)) is None:
            raise TableError(
                f"{chunk.file}: the column {self.name!r} holds {cells.type}, which is neither a "
                "number nor a category; list it under the recipe's `ignore`"
            )
        if kind != "text":
            self.kinds.setdefault(kind, chunk.file)
            return
        lower = _comparable(cells)
        if self.forms or not self._is_plainly_text:
            self._add_text(chunk, cells, lower)
        self._rows += len(cells)

    @property
    def _is_plainly_text(self) -> bool:
        return self.texts > 10_000 and max(self._resembling.values()) < self.texts / 10

    def _add_text(self, chunk: Chunk, cells: Any, lower: Any) -> None:
        def note(example: str, is_one: Any) -> None:
            if example not in self._examples and (at := pc.index(is_one, True).as_py()) >= 0:
                value = cells[at].as_py()[:40]
                text = f"{chunk.place(at)}: {self.name} is {value!r}"
                self._examples[example] = self._rows + at, text

        count = len(lower) - lower.null_count
        self.texts += count
        for form in list(self.forms):
            if pc.any(misfits := pc.invert(_matches(lower, _FORMS[form]))).as_py():
                self.forms.remove(form)
                note(f"not {form}", misfits)
        note("separator", pc.match_substring_regex(lower, "[.,]"))
        for what, pattern in _RESEMBLING.items():
            if "plain" in self.forms:
                self._resembling[what] += count * (what == "numbers")
            else:
                self._resembling[what] += pc.sum(_matches(lower, pattern)).as_py() or 0

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark, if this column leaves no doubt of it."""
        marks = {"," if form == "comma" else "." for form in self.forms if form in _NUMBERS}
        return marks.pop() if len(marks) == 1 else None

    def type(self, marks: Collection[str], is_category: bool) -> ColumnType | None:
        """Decide on the type, given the table's decimal marks. None means all missing."""
        kinds, form = dict(self.kinds), "plain"
        is_category |= self.is_dictionary
        if self.texts:
            kind, form = self._of_text(marks, is_category)
            kinds.setdefault(kind, "another part")
        if len(kinds) > 1:
            found = " and ".join(f"{kind} in {file}" for kind, file in kinds.items())
            raise TableError(f"the column {self.name!r} is {found}; give it one type")
        if not kinds:
            return None
        kind = next(iter(kinds))
        return ColumnType(kind, form, is_category or kind in ("text", "boolean"))

    def _of_text(self, marks: Collection[str], is_category: bool) -> tuple[Kind, str]:
        if forms := [form for form in _NUMBERS if form in self.forms]:
            if self.decimal_mark or "separator" not in self._examples:
                return "number", forms[0]
            if len(marks) == 1:
                return "number", next(f for f in forms if (f == "comma") == ("," in marks))
            if "plain" in forms and self._had_decimal_comma:
                raise TableError(
                    f"{self._examples['separator'][1]}, where the point may mark decimals or, as "
                    "in training, thousands; write thousands with no separator, or one more decimal"
                )
            if "plain" in forms:
                return "number", "plain"
            if not is_category:
                raise TableError(
                    f"{self._examples['separator'][1]}, where the comma may mark decimals or "
                    "thousands; write decimals with a point, and thousands with no separator"
                )
        if self.forms & {"time", "boolean"}:
            return "time" if "time" in self.forms else "boolean", "plain"
        for what, count in self._resembling.items():
            if count >= self.texts / 2 and not (is_category or "code" in self.forms):
                # The form that fitted longest is most likely the one that was meant.
                meant = ["time"] if what == "dates" else _NUMBERS
                _, example = max(self._examples[f"not {form}"] for form in meant)
                raise TableError(
                    f"{example}, in a column that seems to hold {what}. {_FIXES[what]}, or list "
                    "the column under the recipe's `categorical` or `ignore`"
                )
        return "text", "plain"


def survey(
    chunks: Iterable[Chunk],
    names: Collection[str],
    categorical: Collection[str] = (),
    had_decimal_comma: Collection[str] = (),
) -> dict[str, ColumnType | None]:
    """Find the types of these columns from all their cells."""
    surveys = [_Survey(name, name in had_decimal_comma) for name in names]
    for chunk in chunks:
        for each in surveys:
            each.add(chunk)
    marks = {mark for each in surveys if (mark := each.decimal_mark)}
    return {each.name: each.type(marks, each.name in categorical) for each in surveys}


def refuse_totals(last: Chunk, types: Mapping[str, ColumnType | None]) -> None:
    """Raise if the table ends with a spreadsheet's row of totals: a label that no other row has."""
    for name, cells in last.columns.items():
        if _kind_of(cells.type) == "text" and _TOTAL.fullmatch(label := cells[-1].as_py() or ""):
            others = [c[-1].as_py() for n, c in last.columns.items() if n != name and n in types]
            is_alone = len(cells) > 1 and pc.sum(pc.equal(cells, label)).as_py() == 1
            if is_alone and any(others):
                raise TableError(f"{last.place(len(cells) - 1)} is a row of totals; remove it")


def values_of(chunk: Chunk, name: str, type: ColumnType) -> Any:
    """Return a column's text if it is a category, and else its numbers. A time is in seconds."""
    cells = _decoded(chunk.columns[name])
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), pa.string() if type.is_category else pa.float64())
    if type.kind == "text":
        return _composed(_text(cells))
    is_text = _kind_of(cells.type) == "text"
    if type.kind == "boolean":
        return _comparable(cells)
    try:
        if type.kind == "time":
            numbers = _seconds(_times(_comparable(cells)) if is_text else cells)
        else:
            numbers = _digits(_comparable(cells), type.form) if is_text else cells
            numbers = numbers.cast(pa.float64(), safe=False)
    except pa.ArrowException as error:
        raise TableError(f"{chunk.file}, column {name!r}: {error}") from None
    numbers = pc.if_else(pc.is_finite(numbers), numbers, pa.scalar(None, pa.float64()))
    return numbers.cast(pa.string()) if type.is_category else numbers


def _composed(texts: Any) -> Any:
    """Normalise to NFC. Arrow's own function leaves text decomposed in some of its versions."""
    coded = texts.dictionary_encode()
    values = [unicodedata.normalize("NFC", value) for value in coded.dictionary.to_pylist()]
    return pa.array(values, pa.string()).take(coded.indices)


def _digits(cells: Any, form: str) -> Any:
    if form == "plain":
        return cells
    ungrouped = pc.replace_substring_regex(cells, f"[{_GROUPING}{'.,'[form != 'comma']}]", "")
    return pc.replace_substring(ungrouped, ",", ".")


def _times(cells: Any) -> Any:
    """Parse ISO 8601. A time with no zone is taken as UTC."""
    completions = {r"^(.{10})$": r"\1 00:00", r"(\.\d{6})\d+": r"\1", r"^(.{11}[\d:.]+)$": r"\1Z"}
    cells = pc.utf8_upper(cells)
    for pattern, whole in completions.items():
        cells = pc.replace_substring_regex(cells, pattern, whole)
    return cells.cast(pa.timestamp("us", "UTC"))


def _seconds(times: Any) -> Any:
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("s"), safe=False)
    ticks = times.view(pa.int64() if times.type.bit_width == 64 else pa.int32())
    a_second = 1000 ** ["s", "ms", "us", "ns"].index(times.type.unit)
    return pc.divide(ticks.cast(pa.float64(), safe=False), float(a_second))
