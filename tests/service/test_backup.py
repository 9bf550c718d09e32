import json
import shutil
import time

import pytest
from harness import Harness
from live import eventually

from rungway.common.errors import StartupError
from rungway.common.settings import read_settings
from rungway.service import backup
from rungway.trainers.common.profiles import Profiles


def settings_for(url, files):
    return read_settings({"RUNGWAY_DATABASE_URL": url, "RUNGWAY_STORAGE_URL": str(files)})


@pytest.mark.parametrize("target", ["sqlite", "postgresql"])
def test_a_backup_of_a_live_search_goes_on_in_either_database(
    harness, tmp_path, postgres, target, monkeypatch
):
    id = harness.create(scheduler="full", name="é\U0001f600'")
    token = harness.engine.tokens.create("ada", False)["token"]
    worker = harness.worker(id)
    worker.ask(), worker.train(), worker.call(worker.reports(4, save=True), output="so far")
    Profiles(harness.storage).write("collectives", "a machine", "its profile")
    fetch = backup._fetch

    def fetch_late(*arguments):
        """After the snapshot, the trial saves again and its older checkpoint is given up."""
        if worker.step == 4:
            worker.call(worker.reports(5, save=True))
            time.sleep(1.5)  # a round of the collector
        return fetch(*arguments)

    monkeypatch.setattr(backup, "_fetch", fetch_late)
    assert backup.back_up(settings_for(harness.url, harness.storage.url), tmp_path / "saved") == []
    eventually(lambda: len(harness.checkpoints(id)) == 2)

    url = postgres.new_database() if target == "postgresql" else f"sqlite:///{tmp_path}/new.db"
    Harness(url, tmp_path / "new").close()  # A service has been started on it once.
    assert backup.restore(settings_for(url, tmp_path / "new"), tmp_path / "saved") == 1
    restored = Harness(url, tmp_path / "new")
    restored.engine.release_attached_workers()
    assert restored.database.deployment != harness.database.deployment
    assert restored.engine.tokens.caller(token).name == "ada"
    assert restored.views.output(f"{id}-1") == "so far"
    assert Profiles(restored.storage).read("collectives", "a machine") == "its profile"
    assert restored.metrics(id, 0) == harness.metrics(id, 0)
    assert restored.checkpoints(id) == {"trial0-attempt1-step9", "trial1-attempt1-step4"}
    successor = restored.worker(id)
    assert successor.ask()["start_step"] == 4
    successor.train(wanted=0)
    assert restored.finish(id)["counts"]["completed"] == 9
    assert restored.finish(restored.create())["state"] == "finished"
    restored.close()


def test_a_restore_that_cannot_be_whole_changes_nothing(harness, tmp_path):
    id = harness.create()
    harness.finish(id)
    own, saved = settings_for(harness.url, harness.storage.url), tmp_path / "saved"
    backup.back_up(own, saved)
    with pytest.raises(StartupError, match="exists"):
        backup.back_up(own, saved)
    harness.close()
    with pytest.raises(StartupError, match="has experiments already"):
        backup.restore(own, saved)
    harness.open()
    assert len(harness.trials(id)) == 9

    def newer(folder):
        manifest = json.loads((folder / "backup.json").read_text())
        (folder / "backup.json").write_text(json.dumps(manifest | {"schema": "9999"}))

    fresh = settings_for(f"sqlite:///{tmp_path}/new.db", tmp_path / "new")
    for number, (damage, cause) in enumerate(
        [
            (lambda folder: (folder / "backup.json").unlink(), "is not a backup"),
            (lambda folder: (folder / "tables/results.jsonl").write_text(""), "rows of results"),
            (lambda folder: shutil.rmtree(folder / "files"), "is missing"),
            (lambda folder: next(folder.rglob("weights")).write_text(""), "not whole"),
            (lambda folder: (folder / "backup.json").write_text("{}"), "not whole"),
            (newer, "newer Rungway"),
        ]
    ):
        damage(copy := shutil.copytree(saved, tmp_path / f"copy{number}"))
        with pytest.raises(StartupError, match=cause):
            backup.restore(fresh, copy)
    assert not (tmp_path / "new").exists()
    assert backup.restore(fresh, saved) == 1


def test_a_restore_beside_later_checkpoints_needs_leave_to_replace_them(harness, tmp_path):
    id = harness.create()
    backup.back_up(settings_for(harness.url, harness.storage.url), tmp_path / "saved")
    harness.finish(id)
    same_files = settings_for(f"sqlite:///{tmp_path}/new.db", harness.storage.url)
    with pytest.raises(StartupError, match="--replace-files"):
        backup.restore(same_files, tmp_path / "saved")
    assert harness.checkpoints(id)
    backup.restore(same_files, tmp_path / "saved", replaces_files=True)
    restored = Harness(same_files.database_url, harness.storage.url)
    assert restored.finish(id)["counts"]["failed"] == 0
    restored.close()


def test_deletions_that_a_backup_held_up_are_made_after_a_restart(harness):
    id = harness.create()
    harness.finish(id)
    with backup._holding(harness.storage):
        harness.engine.delete(id)
        harness.restart()
    assert harness.checkpoints(id)
    harness.engine.sweep_all()
    eventually(lambda: not harness.checkpoints(id), 10)
