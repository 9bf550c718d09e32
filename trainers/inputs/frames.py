"""Writing what a preparation step returns as a folder of Parquet parts.

A distributed engine's partitions pass through this process one by one, since its executors may not
reach this node's disk.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from rungway.common import size_limits
from rungway.trainers.common.errors import LoadError

_PART_BYTES = 64 * size_limits.MIB
_MODIN_ROWS = 1_000_000


def _of_spark(frame: Any) -> Iterator[Any]:
    # An inner function is sent by value, so the executors do not need Rungway.
    def serialized(batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch({"stream": [sink.getvalue().to_pybytes()]})

    for row in frame.mapInArrow(serialized, "stream binary").toLocalIterator(True):
        yield pa.ipc.open_stream(bytes(row.stream)).read_all()


def _of_pandas(frame: Any) -> Any:
    """Keep an index that has a name, as after `groupby`. Any other only numbers the rows."""
    has_names = any(name is not None for name in frame.index.names)
    return pa.Table.from_pandas(frame.reset_index(drop=not has_names), preserve_index=False)


def _tables_of(frame: Any) -> Iterable[Any]:
    kind, packages = type(frame).__name__, [each.__module__ for each in type(frame).__mro__]

    def is_of(package: str, name: str = "DataFrame") -> bool:
        return name in kind and any(f"{each}.".startswith(f"{package}.") for each in packages)

    if is_of("pyspark.pandas"):
        return _of_spark(frame.to_spark())
    if is_of("pyspark"):
        return _of_spark(frame)
    if is_of("modin"):
        starts = range(0, len(frame), _MODIN_ROWS)
        return (_of_pandas(frame.iloc[at : at + _MODIN_ROWS].modin.to_pandas()) for at in starts)
    if is_of("ray.data", "Dataset"):
        batches: Iterable[Any] = frame.iter_batches(batch_size=None, batch_format="pyarrow")
        return batches
    if is_of("pandas"):
        return [_of_pandas(frame)]
    if isinstance(frame, pa.Table):
        return [frame]
    raise LoadError(
        "the function must return a pandas, Modin or Spark DataFrame, a Ray Dataset or an Arrow "
        f"table, and returned a {kind}"
    )


def write_parts(frame: Any, folder: Path) -> None:
    """Write the parts with one schema, which is what other readers expect of a folder."""
    schemas, tables = [], (each for each in _tables_of(frame) if each.num_rows)
    for number in itertools.count():
        part, size = [], 0
        while size < _PART_BYTES and (table := next(tables, None)) is not None:
            part.append(table.replace_schema_metadata(None))
            size += table.nbytes
        if not part:
            break
        joined = pa.concat_tables(part, promote_options="permissive")
        schemas.append(joined.schema)
        pyarrow.parquet.write_table(joined, _path(folder, number))
    if not schemas:
        raise LoadError("the function returned a table with no rows")
    common = pa.unify_schemas(schemas, promote_options="permissive")
    for number, schema in enumerate(schemas):
        if schema != common:  # A column may have been all missing in this part.
            own = [common.empty_table(), pyarrow.parquet.read_table(_path(folder, number))]
            widened = pa.concat_tables(own, promote_options="permissive")
            pyarrow.parquet.write_table(widened, _path(folder, number))


def _path(folder: Path, number: int) -> Path:
    return folder / f"part-{number:05}.parquet"
