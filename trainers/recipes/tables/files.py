"""Reading a table in chunks, from Parquet or CSV: a file, a folder of parts, or a URL."""

import codecs
import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.fs
import pyarrow.parquet

from rungway.common import size_limits
from rungway.common.storage import file_system_of
from rungway.spec.errors import suggest
from rungway.trainers.common.errors import LoadError

_PARQUET, _TEXT = (".parquet", ".parq", ".pq"), (".csv", ".tsv", ".txt")
_DELIMITERS = ",;\t|"
_TITLE_LINES = 50
_CELLS_AT_ONCE = 2**19
_ROW_NUMBERS = re.compile(r"|Unnamed: 0|__index_level_\d+__")  # as pandas and R write them
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class TableError(LoadError, ValueError):
    """A table cannot be used. The message names the file and the cause."""


class Chunk(NamedTuple):
    """Consecutive rows of one file."""

    file: str
    first_row: int
    columns: dict[str, Any]

    def place(self, index: int) -> str:
        return f"{self.file}, data row {self.first_row + index}"

    def require(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.columns:
                raise _lacking_column(self.file, name, self.columns)


def folded(name: str) -> str:
    """Return a column's name without what people vary: its case and its spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _spellings(file: str, found: Sequence[str], known: Collection[str]) -> list[str]:
    """Return the names of a file's columns, with the `known` ones spelled as they are there."""
    lacking = {folded(name): name for name in known if name not in found}
    names = [name if name in known else lacking.get(folded(name), name.strip()) for name in found]
    if twice := [name for at, name in enumerate(names) if name and name in names[:at]]:
        raise TableError(f"{file} has two columns named {twice[0]!r}; rename one")
    return names


def _lacking_column(file: str, name: str, names: Collection[str]) -> TableError:
    return TableError(f"{file} has no column {name!r}; {suggest(name, names)}")


def chunks_in_memory(table: Any, known: Collection[str]) -> Iterator[Chunk]:
    """Cut up a pandas frame, or anything else that `pyarrow.table` takes."""
    try:
        whole = pa.table(table)
    except pa.ArrowException as error:
        raise TableError(f"a column of the table mixes types: {error}") from None
    batches = whole.to_batches(max(_CELLS_AT_ONCE // max(whole.num_columns, 1), 1))
    yield from _chunks("the table", _spellings("the table", whole.column_names, known), batches)


def _chunks(file: str, names: Sequence[str], batches: Any) -> Iterator[Chunk]:
    row = 1
    for batch in batches:
        pairs = zip(names, batch.columns, strict=True)
        if batch.num_rows:
            yield Chunk(
                file, row, {n: cells for n, cells in pairs if not _ROW_NUMBERS.fullmatch(n)}
            )
        row += batch.num_rows


class TableFiles:
    """The parts of a table. They are read anew for each pass, so that memory stays flat."""

    def __init__(self, location: str) -> None:
        is_url = "://" in location
        # A query may hold a credential.
        self.name = urlsplit(location).path if is_url else os.path.basename(location.rstrip("/"))
        try:
            files, root = file_system_of(location if is_url else os.path.realpath(location))
            is_folder = not files.isfile(root)
            found = files.find(root) if is_folder and not location.startswith("http") else [root]
            if is_folder and not files.exists(root):
                raise FileNotFoundError
        except (OSError, ImportError, ValueError) as error:
            raise self._unreadable(self.name, error) from None
        self._files = (
            pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(files))
            if is_url
            else pyarrow.fs.LocalFileSystem()
        )
        below = {path: path.removeprefix(root.rstrip("/")).strip("/") for path in found}
        self._parts = {
            path: part for path, part in below.items() if not is_folder or _is_part(part)
        }
        if not self._parts:
            raise TableError(f"the folder {self.name} holds no .parquet or .csv file")

    def chunks(self, known: Collection[str]) -> Iterator[Chunk]:
        """Yield all rows. A CSV file's header is the line that names the `known` columns."""
        for path, part in sorted(self._parts.items(), key=lambda item: _in_counting_order(item[1])):
            file = f"{self.name}/{part}".rstrip("/")
            read = self._csv if _suffix(file) in _TEXT else self._parquet
            folders = dict(each.split("=", 1) for each in part.split("/")[:-1] if "=" in each)
            keys = _spellings(file, list(map(unquote, folders)), known)
            try:
                for chunk in read(path, file, known):
                    count = len(next(iter(chunk.columns.values()), ()))
                    for key, text in zip(keys, folders.values(), strict=True):
                        value = pa.scalar(
                            None if text == _HIVE_NULL else unquote(text), pa.string()
                        )
                        chunk.columns.setdefault(key, pa.repeat(value, count))
                    yield chunk
            except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
                raise self._unreadable(file, error) from None

    @staticmethod
    def _unreadable(file: str, error: Exception) -> TableError:
        cause = "it does not exist" if isinstance(error, FileNotFoundError) else str(error)
        if "UTF8" in cause or isinstance(error, UnicodeDecodeError):
            cause = "it is not UTF-8; save it as UTF-8"
        elif "Parquet" in cause and _suffix(file) not in _PARQUET:
            cause = "a table must be Parquet, or a text file that ends in .csv or .tsv"
        return TableError(f"cannot read {file}: {cause}")

    def _parquet(self, path: str, file: str, known: Collection[str]) -> Iterator[Chunk]:
        with self._files.open_input_file(path) as source:
            # With a buffer, a row group of any size is read piece by piece.
            parquet = pyarrow.parquet.ParquetFile(
                source, buffer_size=64 * size_limits.KIB, pre_buffer=False
            )
            names = _spellings(file, parquet.schema_arrow.names, known)
            rows = max(_CELLS_AT_ONCE // max(len(names), 1), 1)
            yield from _chunks(file, names, parquet.iter_batches(rows, use_threads=False))

    def _csv(self, path: str, file: str, known: Collection[str]) -> Iterator[Chunk]:
        with self._files.open_input_stream(path) as source:
            # This decoder waits for the rest of a character that is cut off.
            head = codecs.getincrementaldecoder("utf-8-sig")().decode(source.read(size_limits.MIB))
        if not head.strip() and self._parts[path]:  # Spark writes a file for an empty partition.
            return
        delimiter, header, lines = _header(file, head, known)
        if not "".join(io.StringIO(head, newline="").readlines()[lines:]).strip():
            return
        names, ragged = _spellings(file, header, known), []

        def on_ragged(row: Any) -> str:
            if row.text.strip(f'{delimiter}" \t\x1a'):
                ragged.append(row)
            return "error" if ragged else "skip"

        numbered = list(map(str, range(len(names))))
        options = (
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=lines, column_names=numbered),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbered, pa.string())),
        )
        try:
            with self._files.open_input_stream(path) as source:
                batches = pyarrow.csv.open_csv(source, *options)
                yield from _chunks(
                    file, names, (_rows(file, b, header, delimiter) for b in batches)
                )
        except pa.ArrowInvalid:
            if not ragged:
                raise
            raise TableError(
                f"{file}: the header has {len(names)} cells, but the row {ragged[0].text[:80]!r} "
                f"has {ragged[0].actual_columns}; remove that row, or put a cell that holds "
                f"{delimiter!r} in double quotes"
            ) from None


def _suffix(name: str) -> str:
    return PurePosixPath(re.sub(r"\.(gz|bz2|zst)$", "", name.lower())).suffix


def _is_part(name: str) -> bool:
    """Engines keep their own records in files and folders that begin with _ or a dot."""
    is_hidden = any(each.startswith(("_", ".")) and "=" not in each for each in name.split("/"))
    return not is_hidden and (_suffix(name) in (*_PARQUET, *_TEXT) or _has_no_suffix(name))


def _has_no_suffix(name: str) -> bool:
    """Hive and Athena name their Parquet parts only by a number."""
    return not _suffix(name) and PurePosixPath(name).name[0].isdecimal()


def _in_counting_order(name: str) -> list[tuple[int, str]]:
    return [(int(p), "") if p.isdecimal() else (-1, p) for p in re.split(r"(\d+)", name)]


def _header(file: str, head: str, known: Collection[str]) -> tuple[str, list[str], int]:
    """Return the delimiter, the header, and the number of lines up to its end."""
    if "\0" in head:
        raise TableError(f"{file} holds NUL characters, as UTF-16 does; save it as UTF-8")
    wanted, found = set(map(folded, known)), []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter)
        try:
            for cells in itertools.islice(reader, _TITLE_LINES):
                named = len(wanted.intersection(map(folded, cells)))
                found.append((named, len(cells), -reader.line_num, delimiter, cells))
        except csv.Error:  # Under the wrong delimiter, a quote may never end.
            continue
    if not found:
        raise TableError(f"{file} is empty")
    named, _, lines, delimiter, cells = max(found)
    if not named:
        raise _lacking_column(f"the header of {file}", next(iter(known)), cells)
    return delimiter, cells, -lines


def _rows(file: str, batch: Any, header: Sequence[str], delimiter: str) -> Any:
    """Trim the cells, and drop blank rows and the headers of files that were joined."""
    columns = [pc.utf8_trim(cells, " \t\r\n\xa0\ufeff") for cells in batch.columns]
    a_row = rf"\n([^\n{delimiter}]*[{delimiter}]){{{min(len(header) - 1, 999)}}}"
    for at, (name, cells) in enumerate(zip(header, columns, strict=True)):
        if at and not name.strip() and pc.any(pc.not_equal(cells, "")).as_py():
            raise TableError(f"{file}: column {at + 1} has values but no name in the header")
        broken = cells.filter(pc.match_substring(cells, "\n"))
        if len(header) > 2 and len(rows := broken.filter(pc.match_substring_regex(broken, a_row))):
            raise TableError(
                f"{file}: the cell {rows[0].as_py()[:40]!r} holds whole rows, so its quote is "
                'never closed; a " inside a quoted cell is written ""'
            )
    is_blank = reduce(pc.and_, (pc.equal(cells, "") for cells in columns))
    is_header = reduce(pc.and_, map(pc.equal, columns, (name.strip() for name in header)))
    return pa.record_batch(columns, batch.schema.names).filter(
        pc.invert(pc.or_(is_blank, is_header))
    )
