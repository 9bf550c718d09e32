"""Statements that run for every job, compiled once.

Building and binding a statement through SQLAlchemy costs several times what SQLite takes to run it.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa


class Write:
    """An INSERT, UPDATE or DELETE whose parameters are the columns' names after an underscore."""

    def __init__(self, connection: sa.Connection, statement: Any) -> None:
        compiled = statement.compile(dialect=connection.dialect)
        columns = statement.table.c
        self._connection = connection
        self._sql = str(compiled)
        self._is_positional = compiled.positional
        self._parameters = [
            (name, name[1:], isinstance(columns[name[1:]].type, sa.JSON))
            for name in compiled.positiontup or compiled.params
        ]

    def __call__(self, *rows: Mapping[str, Any]) -> None:
        self._connection.exec_driver_sql(self._sql, [self._bind(row) for row in rows])

    def _bind(self, row: Mapping[str, Any]) -> Any:
        values = {
            name: json.dumps(row[column]) if is_json else row[column]
            for name, column, is_json in self._parameters
        }
        return tuple(values.values()) if self._is_positional else values


def insert(connection: sa.Connection, table: sa.Table, names: Sequence[str] = ()) -> Write:
    values: dict[str, Any] = {name: sa.bindparam(f"_{name}") for name in names or table.c.keys()}
    return Write(connection, table.insert().inline().values(values))


def _matches(table: sa.Table, keys: Sequence[str]) -> list[sa.ColumnElement[bool]]:
    return [table.c[key] == sa.bindparam(f"_{key}") for key in keys]


def update(
    connection: sa.Connection, table: sa.Table, keys: Sequence[str], names: Sequence[str]
) -> Write:
    values: dict[str, Any] = {name: sa.bindparam(f"_{name}") for name in names}
    return Write(connection, table.update().where(*_matches(table, keys)).values(values))


class RowStatements:
    """For a table whose rows are held as the dataclass `kind`. `fixed` columns never change."""

    def __init__(
        self,
        connection: sa.Connection,
        table: sa.Table,
        kind: Any,
        keys: Sequence[str],
        fixed: Sequence[str] = (),
    ) -> None:
        names = [field.name for field in dataclasses.fields(kind)]
        matches = _matches(table, keys)
        self.insert = insert(connection, table, names)
        self.update = update(
            connection, table, keys, [n for n in names if n not in (*keys, *fixed)]
        )
        self.delete = Write(connection, table.delete().where(*matches))
        self.select = sa.select(*(table.c[name] for name in names))
        self.select_one = self.select.where(*matches)
