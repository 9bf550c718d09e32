import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rungway.service.errors import StartupError
from rungway.service.store.database import Database
from rungway.service.store.tables import metadata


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
