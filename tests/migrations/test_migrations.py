import json
import runpy
import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa
import torch
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from harness import Harness
from local import Local

from rungway.common import archive
from rungway.common.errors import StartupError
from rungway.common.settings import read_settings
from rungway.common.storage import code_key
from rungway.service.backup import restore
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


STORED = Path(__file__).with_name("stored")


def test_every_schema_has_a_stored_search():
    config = Config()
    config.set_main_option("script_location", "rungway:migrations")
    revisions = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    stored = {json.loads(file.read_text())["schema"] for file in STORED.glob("*/backup.json")}
    assert stored == revisions


@pytest.mark.parametrize("schema", sorted(folder.name for folder in STORED.iterdir()))
def test_a_stored_search_opens_whole_and_its_checkpoint_trains_on(database_url, tmp_path, schema):
    """Each folder is a backup of what the code of that schema wrote: two trials, one cut short."""
    variables = {
        "RUNGWAY_DATABASE_URL": database_url,
        "RUNGWAY_STORAGE_URL": str(tmp_path / "files"),
    }
    restore(read_settings(variables), STORED / schema)
    harness = Harness(database_url, tmp_path / "files")
    (experiment,) = harness.views.experiments(10)["items"]
    assert (experiment["owner"], experiment["steps"]) == ("admin", 4)
    winner, cut = (
        harness.views.trial(each["trial_id"]) for each in harness.leaders(experiment["id"])
    )
    assert harness.views.output(winner["id"]) == "step 1\nstep 2\nstep 3\n"
    weights = torch.load(Path(winner["checkpoint_url"], "model.pt"))
    assert weights["weight"].item() == winner["value"]

    archive.unpack(harness.storage.read(code_key(experiment["spec"]["code"])), tmp_path)
    local = Local(tmp_path, runpy.run_path(tmp_path / "train.py")["main"], params=cut["params"])
    shutil.copytree(cut["checkpoint_url"], local.folder / "stored")
    local.saved = {"step": 1, "checkpoint": {"name": "stored"}}
    # Three steps under a momentum of 0.5 go 1 + 1.5 + 1.75 times the rate.
    assert local.train(3)[3]["loss"] == pytest.approx(-4.25 * cut["params"]["x"])
    harness.engine.amend(experiment["id"], {"limits": {"trials": 9}})
    assert harness.finish(experiment["id"])["trials"] == 9
    harness.close()
