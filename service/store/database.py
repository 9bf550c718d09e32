"""Opens the database with durable settings, takes the single writer's lock, and migrates."""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from filelock import FileLock, Timeout

from rungway.common.errors import StartupError
from rungway.service.errors import DatabaseInUse, DatabaseUnreachable, Unavailable
from rungway.service.store.tables import deployment

_ADVISORY_LOCK = int.from_bytes(b"rungway")
_LOCK_WAIT_SECONDS = 3  # a killed service's lock takes a moment to come free
_IN_USE = "another Rungway service is using this database; reach it with RUNGWAY_URL"
# Left alone, a call over a cut network would wait for a quarter of an hour.
_CLIENT_OPTIONS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "1",
    "client_encoding": "utf8",  # From a database in SQL_ASCII, text would come as bytes.
}


def parse_url(url: str) -> sa.URL:
    # libpq lists several hosts before the path, and SQLAlchemy in the query.
    several = re.fullmatch(r"(postgres[^:]*://(?:[^/]*@)?)([^/?]*,[^/?]*)(.*)", url)
    try:
        parsed = sa.make_url(several[1] + several[3] if several else url)
    except (sa.exc.ArgumentError, ValueError):
        raise StartupError("RUNGWAY_DATABASE_URL is not a database URL") from None
    if several:
        hosts = {"host": several[2].split(","), "target_session_attrs": "read-write"}
        parsed = parsed.update_query_dict({**hosts, **parsed.query})
    backend = parsed.get_backend_name()
    if backend in ("postgres", "postgresql"):
        return parsed.set(drivername="postgresql+psycopg", query=_CLIENT_OPTIONS | parsed.query)
    if backend != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise StartupError("RUNGWAY_DATABASE_URL must be sqlite:///FILE or postgresql://...")
    return parsed


def reading_engine(url: sa.URL) -> sa.Engine:
    """Make an engine for readers. Each connection sees one moment, and needs no lock."""
    if url.get_backend_name() != "sqlite":
        return sa.create_engine(url, pool_pre_ping=True, isolation_level="REPEATABLE READ")
    engine = _sqlite_engine(url)
    sa.event.listen(engine, "begin", _begin_at_once)
    return engine


def connect(engine: sa.Engine) -> sa.Connection:
    try:
        return engine.connect()
    except sa.exc.DBAPIError as error:
        shown = engine.url.set(query={})
        raise DatabaseUnreachable(f"cannot open the database {shown!r}: {error.orig}") from None


class Snapshots:
    """A database that is open only for reading."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._readers = reading_engine(parse_url(url))

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Open a connection whose queries all see one moment."""
        with self._readers.connect() as connection:
            yield connection


class Database(Snapshots):
    """An open database, with the lock that makes this process its only writer."""

    def __init__(self, url: str, idle_seconds: float = 0, migrates: bool = True) -> None:
        """With `idle_seconds`, PostgreSQL takes the lock from a writer that is silent so long."""
        super().__init__(url)
        parsed = parse_url(url)
        self.is_local = parsed.get_backend_name() == "sqlite"
        self.is_deposed = False
        """Another service has been active since this one was, so all that it knows is stale."""
        self._idle_seconds = idle_seconds
        self._holder: str | None = None
        self._file_lock = FileLock(f"{parsed.database}.lock", thread_local=False)
        if self.is_local:
            try:
                self._file_lock.acquire(timeout=_LOCK_WAIT_SECONDS)
            except Timeout:
                raise StartupError(_IN_USE) from None
            self._writers = _sqlite_engine(parsed)
        else:
            self._writers = sa.create_engine(parsed, poolclass=sa.NullPool)
            sa.event.listen(self._writers, "connect", self._take_lock)
        try:
            self.writer = connect(self._writers)
        except StartupError:
            self._file_lock.release()
            raise
        try:
            self.deployment = self._activate() if migrates else ""
        except BaseException:
            self.close()
            raise

    def _activate(self) -> str:
        holder = secrets.token_hex(8)
        try:
            with self.changing_schema():
                migrate(self.writer)
                take_over = deployment.update().values(holder=holder).returning(deployment.c.id)
                # A file lock is never lost, and a full disk must not keep readers out.
                query = sa.select(deployment.c.id) if self.is_local else take_over
                id: str = self.writer.execute(query).scalar_one()
        except sa.exc.OperationalError as error:
            raise DatabaseUnreachable(f"cannot write to the database: {error.orig}") from None
        except sa.exc.ProgrammingError as error:
            cause = str(error.orig).splitlines()[0]
            fix = "give Rungway a database of its own"
            if "permission denied" in cause:
                fix = "as its owner, run: GRANT CREATE ON SCHEMA public TO the user of the URL"
            raise StartupError(f"cannot create Rungway's tables: {cause}; {fix}") from None
        self._holder = holder
        return id

    def _take_lock(self, connection: Any, _: object) -> None:
        """Take the writer's lock. This runs on every reconnect, so no write is made without it."""
        try:
            has_lock = _try_lock(connection, 0 if self._holder else _LOCK_WAIT_SECONDS)
            if self._holder:
                (holder,) = connection.execute("SELECT holder FROM deployment").fetchone()
                self.is_deposed |= holder != self._holder
            if self.is_deposed:
                raise Unavailable("another service has taken the database over")
            if not has_lock:
                raise (Unavailable if self._holder else DatabaseInUse)(_IN_USE)
            _limit_silence(connection, self._idle_seconds)
            connection.commit()
        except BaseException:
            connection.close()
            raise

    @contextmanager
    def changing_schema(self) -> Iterator[None]:
        """Run a transaction on `writer` that covers DDL too."""
        with self.writer.begin():
            if self.is_local:
                _begin_at_once(self.writer)
            yield

    def size(self) -> int:
        """Return the bytes that the database takes."""
        pages = "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()"
        query = pages if self.is_local else "SELECT pg_database_size(current_database())"
        with self.snapshot() as connection:
            return int(connection.execute(sa.text(query)).scalar_one())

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
    """Begin now. SQLite's driver would wait for a write, and leave reads and DDL outside."""
    driver: Any = connection.connection.driver_connection
    driver.execute("BEGIN")


def _try_lock(connection: Any, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not connection.execute("SELECT pg_try_advisory_lock(%s)", [_ADVISORY_LOCK]).fetchone()[0]:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _limit_silence(connection: Any, seconds: float) -> None:
    """Set timeouts, so that a service that is frozen or cut off loses the lock to its standby."""
    milliseconds = round(1000 * seconds)
    for name, value in {
        "idle_session_timeout": milliseconds,
        "idle_in_transaction_session_timeout": milliseconds,
        "tcp_user_timeout": milliseconds,
        "tcp_keepalives_idle": round(seconds / 2),
        "tcp_keepalives_interval": min(1, milliseconds),
    }.items():
        # Through pg_settings, as PostgreSQL before 14 lacks the first.
        query = "SELECT set_config(name, %s, false) FROM pg_settings WHERE name = %s"
        connection.execute(query, [str(min(value, 2**31 - 1)), name])


def migrate(connection: sa.Connection, revision: str = "head") -> None:
    tables = set(sa.inspect(connection).get_table_names())
    if "alembic_version" in tables and not tables >= {"attempts", "results", "events"}:
        known = connection.execute(sa.text("SELECT version_num FROM alembic_version")).first()
        if known:
            raise StartupError(
                "this database holds another program's tables, with its own alembic_version; "
                "give Rungway a database of its own"
            )
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "rungway:migrations")
    try:
        command.upgrade(config, revision)
    except CommandError as error:
        raise StartupError(f"a newer Rungway wrote this database; upgrade ({error})") from None
