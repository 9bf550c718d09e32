"""Backups: every row as of one moment, with the files that those rows name.

A backup is a folder of `tables/NAME.jsonl`, `files/KEY` and, written last, `backup.json`. It holds
no SQL, so it restores into either database.
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rungway.common.errors import StartupError
from rungway.common.frozen_tensors import FROZEN, tensor_key
from rungway.common.settings import Settings, storage_at
from rungway.common.storage import (
    DRAFT_PREFIX,
    HOLDS,
    PREPARED,
    PROFILES,
    Storage,
    checkpoint_key,
    code_key,
)
from rungway.service.store import tables
from rungway.service.store.database import Database, connect, migrate, parse_url, reading_engine

_FORMAT = 1
_MANIFEST = "backup.json"
_HOLD_SECONDS = 600
_ROWS_AT_ONCE = 1000
# A restored service must not take the Ray actors of the one that was backed up for its own.
_NOT_COPIED = ("alembic_version", "deployment", "deleted")
_TUNED = f"{PROFILES}/collectives"  # The other profiles are measured again as they are needed.
_CHECKPOINT_COLUMNS = ("checkpoint", "best_checkpoint")


def _tables(connection: sa.Connection) -> list[sa.Table]:
    """Return the tables of this database's own schema, each after those that it refers to."""
    metadata = sa.MetaData()
    metadata.reflect(connection)
    return [table for table in metadata.sorted_tables if table.name not in _NOT_COPIED]


@contextlib.contextmanager
def _holding(storage: Storage) -> Iterator[None]:
    """Keep the service from deleting checkpoints. If this process is killed, the hold lapses."""
    keys: list[str] = []
    done = threading.Event()

    def renew() -> None:
        keys.append(f"{HOLDS}/{int(time.time() + _HOLD_SECONDS)}-{secrets.token_hex(4)}")
        # A full disk is when a backup is wanted most. What is deleted meanwhile is reported.
        with contextlib.suppress(OSError):
            storage.write(f"{keys[-1]}/held", b"by a backup")

    def keep_renewing() -> None:
        while not done.wait(_HOLD_SECONDS / 3):
            renew()

    renew()
    threading.Thread(target=keep_renewing, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        for key in keys:
            storage.delete(key)


def back_up(settings: Settings, target: Path) -> list[str]:
    """Write a backup, even while the service runs. Return the files that are named but missing."""
    url, storage = parse_url(settings.database_url), storage_at(settings.storage_url)
    if target.exists():
        raise StartupError(f"{target} exists; name a new folder")
    if url.get_backend_name() == "sqlite" and not Path(url.database or "").exists():
        raise StartupError(f"there is no database at {url.database}; check RUNGWAY_HOME")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as drafts, _holding(storage):
        (draft := Path(drafts, "backup")).mkdir(mode=0o700)
        engine = reading_engine(url)
        with connect(engine) as connection:
            if not sa.inspect(connection).has_table("alembic_version"):
                raise StartupError("this database holds nothing of Rungway's")
            schema = connection.execute(sa.text("SELECT version_num FROM alembic_version")).scalar()
            rows, keys = _write_tables(connection, draft / "tables")
        engine.dispose()
        keys |= {f"{_TUNED}/{name}" for name in storage.names(_TUNED) if name.endswith(".json")}
        for id in {key.split("/")[1] for key in keys if key.startswith("checkpoints/")}:
            digests = storage.names(checkpoint_key(id, FROZEN))
            keys |= {tensor_key(id, name) for name in digests if not name.startswith(DRAFT_PREFIX)}
            keys |= set(_prepared_keys(storage, id))
        missing = [key for key in sorted(keys) if not _fetch(storage, key, draft / "files" / key)]
        manifest = {
            "format": _FORMAT,
            "schema": schema,
            "rows": rows,
            "files": {key: _size(draft / "files" / key) for key in sorted(keys - {*missing})},
        }
        (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1))
        os.sync()
        draft.rename(target)
    return missing


def _write_tables(connection: sa.Connection, folder: Path) -> tuple[dict[str, int], set[str]]:
    folder.mkdir()
    counts, keys = {}, set()
    for table in _tables(connection):
        counts[table.name] = 0
        query = table.select().execution_options(yield_per=_ROWS_AT_ONCE)
        with (folder / f"{table.name}.jsonl").open("w") as file:
            for row in connection.execute(query).mappings():
                print(json.dumps(dict(row)), file=file)
                counts[table.name] += 1
                for column in filter(row.get, _CHECKPOINT_COLUMNS):
                    keys.add(checkpoint_key(row["experiment"], row[column]))
                for naming in (row["spec"], *(row.get("versions") or ())) if "spec" in row else ():
                    keys |= {code_key(naming["code"])} if naming.get("code") else set()
    return counts, keys


def _prepared_keys(storage: Storage, experiment: str) -> Iterator[str]:
    """Yield the results of preparation steps. Made anew, they might not fit the checkpoints."""
    top = checkpoint_key(experiment, PREPARED)
    for name in storage.names(top):
        if name.endswith(".json"):
            yield f"{top}/{name}"
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                yield f"{top}/{json.loads(storage.read(f'{top}/{name}'))['folder']}"


def _is_one_file(key: str) -> bool:
    if f"/{PREPARED}/" in key:
        return key.endswith(".json")
    return key.startswith((code_key(""), _TUNED)) or f"/{FROZEN}/" in key


def _fetch(storage: Storage, key: str, target: Path) -> bool:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if _is_one_file(key):
            target.write_bytes(storage.read(key))
        else:
            with storage.reading(key) as folder:
                shutil.copytree(folder, target)
    except FileNotFoundError:
        return False
    return True


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def _read_manifest(source: Path) -> dict[str, Any]:
    if not (source / _MANIFEST).is_file():
        raise StartupError(f"{source} is not a backup: it has no {_MANIFEST}")
    manifest: dict[str, Any] = json.loads((source / _MANIFEST).read_bytes())
    if isinstance(manifest, dict) and manifest.get("format", 0) > _FORMAT:
        raise StartupError("a newer Rungway wrote this backup; upgrade")
    if not (isinstance(manifest, dict) and manifest.keys() >= {"schema", "rows", "files"}):
        raise StartupError(f"the backup is damaged: {_MANIFEST} is not whole")
    for key, size in manifest["files"].items():
        if _size(source / "files" / key) != size:
            raise StartupError(f"the backup is damaged: files/{key} is missing or not whole")
    return manifest


def restore(settings: Settings, source: Path, replaces_files: bool = False) -> int:
    """Restore into a database with no experiments, in one transaction. Return their number."""
    manifest = _read_manifest(source)
    storage, database = (
        storage_at(settings.storage_url),
        Database(settings.database_url, migrates=False),
    )
    connection = database.writer
    with contextlib.closing(database), database.changing_schema():
        _clear(connection)
        migrate(connection, manifest["schema"])
        for table in _tables(connection):
            if _read_table(connection, table, source / "tables") != manifest["rows"][table.name]:
                raise StartupError(f"the backup is damaged: rows of {table.name} are missing")
        if not database.is_local:
            sequence = "pg_get_serial_sequence('experiments', 'position')"
            connection.execute(
                sa.text(f"SELECT setval({sequence}, max(position)) FROM experiments")
            )
        migrate(connection)
        # Later checkpoints would clash with those to come, and may be a live service's.
        for id in connection.execute(sa.select(tables.experiments.c.id)).scalars():
            if storage.names(checkpoint_key(id)) and not replaces_files:
                raise StartupError(
                    f"the storage has checkpoints of {id} already. Restore into another, or, if no "
                    "service needs them, add --replace-files"
                )
            storage.delete(checkpoint_key(id))
        for key in manifest["files"]:
            _store(storage, key, source / "files" / key)
        storage.sync()
    return int(manifest["rows"]["experiments"])


def _clear(connection: sa.Connection) -> None:
    """Drop the empty tables that a service may have made, perhaps of a later schema."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return
    migrate(connection)
    for table in (tables.experiments, tables.tokens):
        if connection.execute(table.select().limit(1)).first():
            raise StartupError(f"this database has {table.name} already; restore into a new one")
    tables.metadata.drop_all(connection)
    connection.execute(sa.text("DROP TABLE alembic_version"))


def _read_table(connection: sa.Connection, table: sa.Table, folder: Path) -> int:
    count = 0
    with (folder / f"{table.name}.jsonl").open() as file:
        while rows := [json.loads(line) for line in itertools.islice(file, _ROWS_AT_ONCE)]:
            connection.execute(table.insert(), rows)
            count += len(rows)
    return count


def _store(storage: Storage, key: str, source: Path) -> None:
    if _is_one_file(key):
        storage.write(key, source.read_bytes())
    else:
        with storage.writing(key) as folder:
            shutil.copytree(source, folder, dirs_exist_ok=True)
