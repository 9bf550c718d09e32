"""Statements that run for every job, compiled once.

Building and binding a statement through SQLAlchemy costs several times what SQLite takes to run it.
"""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

_MOST_ROWS_HELD = 16  # For more, a prepared statement beats a saved round trip.


class WriteBuffer:
    """Sends a transaction's writes to PostgreSQL together, to save round trips."""

    def __init__(self, connection: sa.Connection) -> None:
        self.dialect = connection.dialect
        self._connection = connection
        self._held: list[tuple[str, Any]] = []

    def put(self, sql: str, rows: list[Any]) -> None:
        if self.dialect.name == "postgresql" and len(rows) <= _MOST_ROWS_HELD:
            self._held += [(sql, row) for row in rows]
        else:
            self.flush()
            self._connection.exec_driver_sql(sql, rows)

    def flush(self) -> None:
        """Send the buffered writes. Call it before any other statement, and before the commit."""
        if self._held:
            from psycopg import ClientCursor  # SQLite's users never pay for this import.

            driver: Any = self._connection.connection.driver_connection
            with contextlib.closing(ClientCursor(driver)) as binder:
                script = ";".join(binder.mogrify(sql, row) for sql, row in self._held)
            self._held = []
            self._connection.exec_driver_sql(script, execution_options={"no_parameters": True})

    def discard(self) -> None:
        self._held = []


class Write:
    """An INSERT, UPDATE or DELETE whose parameters are the columns' names after an underscore."""

    def __init__(self, buffer: WriteBuffer, statement: Any) -> None:
        compiled = statement.compile(dialect=buffer.dialect)
        columns = statement.table.c
        self._buffer = buffer
        self._sql = str(compiled)
        self._is_positional = compiled.positional
        self._parameters = [
            (name, name[1:], isinstance(columns[name[1:]].type, sa.JSON))
            for name in compiled.positiontup or compiled.params
        ]

    def __call__(self, *rows: Mapping[str, Any]) -> None:
        self._buffer.put(self._sql, [self._bind(row) for row in rows])

    def _bind(self, row: Mapping[str, Any]) -> Any:
        values = {
            name: json.dumps(row[column]) if is_json else row[column]
            for name, column, is_json in self._parameters
        }
        return tuple(values.values()) if self._is_positional else values


def insert(buffer: WriteBuffer, table: sa.Table, names: Sequence[str] = ()) -> Write:
    values: dict[str, Any] = {name: sa.bindparam(f"_{name}") for name in names or table.c.keys()}
    return Write(buffer, table.insert().inline().values(values))


def _matches(table: sa.Table, keys: Sequence[str]) -> list[sa.ColumnElement[bool]]:
    return [table.c[key] == sa.bindparam(f"_{key}") for key in keys]


def update(
    buffer: WriteBuffer, table: sa.Table, keys: Sequence[str], names: Sequence[str]
) -> Write:
    values: dict[str, Any] = {name: sa.bindparam(f"_{name}") for name in names}
    return Write(buffer, table.update().where(*_matches(table, keys)).values(values))


class RowStatements:
    """The statements for a table whose rows are dataclasses. `fixed` columns never change."""

    def __init__(
        self,
        buffer: WriteBuffer,
        table: sa.Table,
        kind: Any,
        keys: Sequence[str],
        fixed: Sequence[str] = (),
    ) -> None:
        names = [field.name for field in dataclasses.fields(kind)]
        matches = _matches(table, keys)
        self.insert = insert(buffer, table, names)
        self.update = update(buffer, table, keys, [n for n in names if n not in (*keys, *fixed)])
        self.delete = Write(buffer, table.delete().where(*matches))
