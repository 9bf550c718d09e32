import json
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from harness import Harness

from rungway.service.errors import StartupError
from rungway.service.store.database import Database
from rungway.service.store.tables import metadata
from rungway.spec.experiment import fingerprint, parse_spec


def test_the_migrations_build_the_schema(harness):
    with harness.database.snapshot() as connection:
        differences = compare_metadata(MigrationContext.configure(connection), metadata)
    # SQLite's reflection does not see the direction of an index's column.
    is_sqlite = harness.url.startswith("sqlite")
    assert [d for d in differences if not (is_sqlite and "trials_by_rank" in str(d))] == []


def test_a_newer_database_is_refused(database_url):
    database = Database(database_url)
    with database.writer.begin():
        database.writer.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    database.close()
    with pytest.raises(StartupError, match="newer Rungway"):
        Database(database_url)


def test_experiments_stored_under_schema_0001_open_whole_and_go_on(database_url, tmp_path):
    rows = json.loads(Path(__file__).with_name("schema_0001.json").read_text())
    engine = sa.create_engine(database_url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "rungway:migrations")
        command.upgrade(config, "0001")
        for name, stored in rows.items():
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            connection.execute(table.insert(), stored)
    engine.dispose()

    harness = Harness(database_url, tmp_path / "files")
    for stored in rows["experiments"]:
        id = stored["id"]
        assert fingerprint(parse_spec(stored["spec"])) == stored["fingerprint"]
        before = [row for row in rows["trials"] if row["experiment"] == id]
        shown = ("number", "params", "state", "step", "origin", "reason")
        assert [[trial[key] for key in shown] for trial in harness.trials(id)] == [
            [trial[key] for key in shown] for trial in before
        ]
        assert harness.views.experiment(id)["steps"] == sum(trial["step"] for trial in before)
        harness.engine.amend(id, {"limits": {"trials": 20}})
        ended = harness.finish(id)
        assert (ended["state"], ended["trials"]) == ("finished", 20)
    harness.close()
