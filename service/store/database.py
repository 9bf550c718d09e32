"""Opening the database: durable settings, the single writer's lock, and migrations."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock, Timeout

from rungway.service.errors import StartupError

_ADVISORY_LOCK = int.from_bytes(b"rungway")
_LOCK_WAIT_SECONDS = 3  # a killed service's lock takes a moment to come free
_IN_USE = "another Rungway service is using this database; reach it with RUNGWAY_URL"


class Database:
    """Whoever holds one is the database's only writer."""

    def __init__(self, url: str) -> None:
        try:
            parsed = sa.make_url(url)
        except sa.exc.ArgumentError:
            raise StartupError("RUNGWAY_DATABASE_URL is not a database URL") from None
        backend = parsed.get_backend_name()
        self.is_local = backend == "sqlite"
        self._file_lock = FileLock(f"{parsed.database}.lock", thread_local=False)
        if backend in ("postgres", "postgresql"):
            parsed = parsed.set(drivername="postgresql+psycopg")
            self._readers = sa.create_engine(
                parsed, pool_pre_ping=True, isolation_level="REPEATABLE READ"
            )
            self._writers = sa.create_engine(parsed, poolclass=sa.NullPool)
            sa.event.listen(self._writers, "connect", _take_advisory_lock)
        elif backend == "sqlite" and parsed.database not in (None, "", ":memory:"):
            try:
                self._file_lock.acquire(timeout=_LOCK_WAIT_SECONDS)
            except Timeout:
                raise StartupError(_IN_USE) from None
            self._readers, self._writers = _sqlite_engine(parsed), _sqlite_engine(parsed)
            sa.event.listen(self._readers, "begin", _begin_at_once)
        else:
            raise StartupError("RUNGWAY_DATABASE_URL must be sqlite:///FILE or postgresql://...")
        try:
            self.writer = self._writers.connect()
        except sa.exc.DBAPIError as error:
            self._file_lock.release()
            raise StartupError(f"cannot open the database {parsed!r}: {error.orig}") from None
        try:
            _migrate(self.writer)
        except CommandError as error:
            self.close()
            raise StartupError(f"a newer Rungway wrote this database; upgrade ({error})") from None

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """A connection whose queries all see one moment."""
        with self._readers.connect() as connection:
            yield connection

    def close(self) -> None:
        self.writer.close()
        self._writers.dispose()
        self._readers.dispose()
        self._file_lock.release()


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"check_same_thread": False, "timeout": 30})

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _begin_at_once(connection: sa.Connection) -> None:
    """SQLite's driver begins only before a write, which leaves reads and DDL outside."""
    driver: Any = connection.connection.driver_connection
    driver.execute("BEGIN")


def _take_advisory_lock(connection: Any, _: object) -> None:
    """Runs on every reconnect too, so no write is ever made without the lock."""
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while not connection.execute("SELECT pg_try_advisory_lock(%s)", [_ADVISORY_LOCK]).fetchone()[0]:
        if time.monotonic() > deadline:
            connection.close()
            raise StartupError(_IN_USE)
        time.sleep(0.1)
    connection.commit()


def _migrate(connection: sa.Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "rungway:migrations")
    with connection.begin():
        if connection.dialect.name == "sqlite":
            _begin_at_once(connection)
        command.upgrade(config, "head")
