"""Reading the rows of a JSON Lines, CSV or Parquet file, each with the place where it stands."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

import fsspec

from rungway.trainers.common.errors import LoadError

_UNDECODED = re.compile("[\0\udc80-\udcff]")
_LONGEST_CELL = 2**30
_NO_DELIMITER = "\x1f"


class Row(NamedTuple):
    place: str
    """The file and the line, as in "chats.jsonl, line 7"."""
    values: dict[str, Any]

    def error(self, cause: str) -> LoadError:
        return LoadError(f"{self.place}: {cause}")


def read_rows(path: str, columns: Collection[str]) -> Iterator[Row]:
    """Yield the rows of a file or a URL. A CSV file's header must name one of `columns`."""
    name = urlsplit(path).path if "://" in path else path  # A query may hold a credential.
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"):
        raise LoadError(f"{name} must be a file that ends in .jsonl, .json, .csv, .tsv or .parquet")
    storage, inside = fsspec.url_to_fs(path)
    try:
        if suffix == ".parquet":
            with storage.open(inside, "rb") as file:
                yield from _parquet(name, file)
            return
        text = {"encoding": "utf-8-sig", "errors": "surrogateescape"}
        with storage.open(inside, "rt", compression="infer", **text) as file:
            lines = _decoded(name, file)
            is_json = "json" in suffix
            yield from _json(name, lines) if is_json else _csv(name, lines, columns)
    except (OSError, EOFError) as error:
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else error
        raise LoadError(f"cannot read {name}: {cause}") from None


def _decoded(name: str, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(file, start=1):
        if found := _UNDECODED.search(line):
            cause = "it holds NUL, as UTF-16 does" if found[0] == "\0" else "this is not UTF-8"
            raise LoadError(f"{name}, line {number}: {cause}; save the file as plain UTF-8")
        yield line


def _json(name: str, lines: Iterator[str]) -> Iterator[Row]:
    """Read one object from each line, or else one array of objects from the whole file."""
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    for count, (number, line) in enumerate(filled):
        is_array = count == 0 and re.match(r"\s*\[\s*(\{\s*(\"(?!role\"|content\")|$)|$)", line)
        try:
            value = json.loads(line + "".join(lines) if is_array else line)
        except json.JSONDecodeError as error:
            at = number + (error.lineno - 1 if is_array else 0)
            fix = "" if is_array else "; each line must hold one whole object"
            raise LoadError(f"{name}, line {at}: this is not JSON ({error.msg}){fix}") from None
        except (RecursionError, ValueError):
            raise LoadError(f"{name}, line {number}: a value is too long or too deep") from None
        places = (f"item {at}" for at in itertools.count(1)) if is_array else [f"line {number}"]
        for place, item in zip(places, value if is_array else [value], strict=False):
            if not isinstance(item, dict):
                example = '{"text": "..."} or {"messages": [...]}'
                raise LoadError(f"{name}, {place}: a row must be an object, such as {example}")
            yield Row(f"{name}, {place}", item)


def _csv(name: str, lines: Iterator[str], columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip(",;\t \n"))
    header_line, first = next(filled, (0, ""))

    def header_by(delimiter: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([first], delimiter=delimiter), [])]

    delimiter = max(",;\t", key=lambda d: sum(c.lower() in columns for c in header_by(d)))
    if len(header := header_by(delimiter)) == 1:
        delimiter = _NO_DELIMITER  # A spreadsheet that separates by ; does not quote a comma.
    if first and not any(cell.lower() in columns for cell in header):
        raise LoadError(
            f"{name}, line {header_line}: the first line must name the columns, and this one has "
            f"none of {', '.join(columns)}, but {first.strip()[:80]!r}. The recipe's `columns` "
            "gives other names"
        )
    if twice := [cell for cell in header if cell and header.count(cell) > 1]:
        raise LoadError(f"{name}, line {header_line}: two columns are named {twice[0]}")
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        place = f"{name}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise LoadError(f'{place}: {error}; a " inside a quoted cell is written ""') from None
        stripped = [cell.strip() for cell in cells]
        if any(stripped[len(header) :]) or any(
            cell and not title for title, cell in zip(header[1:], stripped[1:], strict=False)
        ):
            raise LoadError(
                f"{place}: it has more cells than the header has names; put a cell that holds "
                f"{delimiter!r} in double quotes"
            )
        if any(stripped) and stripped[: len(header)] != header:
            yield Row(place, {k: v for k, v in zip(header, cells, strict=False) if k})


def _parquet(name: str, file: IO[bytes]) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches()
        items = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, item in enumerate(items, start=1):
            yield Row(f"{name}, row {number}", item)
    except pyarrow.ArrowException as error:
        raise LoadError(f"cannot read {name} as Parquet: {error}") from None
