"""One active service to a PostgreSQL database, whatever happens to its connection."""

import psycopg
import pytest
from harness import LEASE, Harness
from live import eventually

from rungway.common.storage import checkpoint_key
from rungway.service.errors import DatabaseInUse, Unavailable
from rungway.service.store.database import Database

pytestmark = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


def cut_off(database_url):
    with psycopg.connect(database_url, autocommit=True) as other:
        other.execute(
            "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid != pg_backend_pid()"
        )


def test_an_outage_stops_every_clock_and_says_why(harness, database_url):
    id = harness.create(limits={"time": 10 * LEASE})
    worker = harness.worker(id)
    worker.ask()
    cut_off(database_url)
    request = worker.last_request()
    for attempt in (lambda: worker.send(request), lambda: harness.engine.tick(20 * LEASE)):
        with pytest.raises(Unavailable):
            attempt()
    assert "the database is not available" in harness.engine.blocked_reason(id)
    harness.engine.probe()
    harness.engine.tick(LEASE)
    assert worker.send(request)["jobs"] and harness.engine.blocked_reason(id) is None
    assert list(harness.metrics(id, 0)) == [1]


def test_a_service_that_was_replaced_never_writes_again(harness, database_url, tmp_path):
    with pytest.raises(DatabaseInUse):
        Database(database_url)
    id = harness.create()
    worker = harness.worker(id)
    worker.ask()
    cut_off(database_url)
    Harness(database_url, tmp_path / "files").close()  # It has gone again, and the lock is free.
    for _ in range(2):
        with pytest.raises(Unavailable):
            harness.engine.probe()
    with pytest.raises(Unavailable, match="taken the database over"):
        worker.train()
    assert harness.database.is_deposed and harness.metrics(id, 0) == {}


def test_a_silent_service_loses_its_lock(database_url):
    silent = Database(database_url, idle_seconds=8)  # A pause while it migrates is silence too.
    locks = (
        "SELECT 1 FROM pg_locks JOIN pg_database ON oid = database "
        "WHERE locktype = 'advisory' AND datname = current_database()"
    )
    with psycopg.connect(database_url, autocommit=True) as other:
        eventually(lambda: not other.execute(locks).fetchall())
    Database(database_url).close()
    silent.close()


def test_a_sweep_that_meets_an_outage_is_made_after_it(
    harness, database_url, monkeypatch, tmp_path
):
    id = harness.create()
    harness.finish(id)
    server, name = database_url.rsplit("/", 1)
    rounds, names = [], harness.storage.names
    with psycopg.connect(f"{server}/postgres", autocommit=True) as admin:
        harness.restart()
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        harness.database._readers.dispose()
        stray = tmp_path / "files" / checkpoint_key(id, "never-reported")
        stray.mkdir()
        monkeypatch.setattr(harness.storage, "names", lambda key: rounds.append(key) or names(key))
        harness.engine.transactions.sweep(id)
        eventually(lambda: len(rounds) > 1, 30)
        assert stray.exists()
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    eventually(lambda: not stray.exists())
