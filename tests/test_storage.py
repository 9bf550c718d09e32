import os
import uuid

import pytest
from live import eventually

from rungway.common import storage as module
from rungway.common.storage import StorageUnavailable, open_storage
from rungway.service.engine.checkpoint_collector import CheckpointCollector


@pytest.fixture(params=["folder", "fsspec"])
def storage(request, tmp_path):
    return open_storage(str(tmp_path) if request.param == "folder" else f"memory://{uuid.uuid4()}")


def test_files_round_trip(storage):
    assert not storage.exists("code/a")
    storage.write("code/a", b"bytes")
    assert (storage.read("code/a"), storage.names("code")) == (b"bytes", ["a"])


def test_folders_round_trip_and_are_deleted(storage):
    with storage.writing("checkpoints/e/one") as folder:
        (folder / "deep").mkdir()
        (folder / "deep/weights").write_text("w")
        (folder / ".hidden").write_text("h")
    with storage.reading("checkpoints/e/one") as folder:
        assert (folder / "deep/weights").read_text() + (folder / ".hidden").read_text() == "wh"
    storage.delete("checkpoints/e/one")
    assert storage.names("checkpoints/e") == []
    with pytest.raises(FileNotFoundError), storage.reading("checkpoints/e/one"):
        pass


def test_sync_reaches_every_file_and_folder_of_a_checkpoint(tmp_path, monkeypatch):
    storage = open_storage(str(tmp_path))
    with storage.writing("e/one") as folder:
        (folder / "deep").mkdir()
        (folder / "deep/weights").write_text("w")
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    storage.sync()
    assert synced == {path.stat().st_ino for path in tmp_path.rglob("*")}


def test_a_checkpoint_that_fails_half_way_is_removed(storage):
    with pytest.raises(OSError), storage.writing("e/one") as folder:
        (folder / "weights").write_text("half")
        raise OSError("the disk is full")
    assert storage.names("e") == []


def test_a_deletion_that_keeps_failing_holds_up_no_other(tmp_path, monkeypatch):
    storage, deleted = open_storage(str(tmp_path)), []

    def delete(key):
        if key.endswith("stuck"):
            raise StorageUnavailable("the storage is not available")
        deleted.append(key)

    monkeypatch.setattr(storage, "delete", delete)
    janitor = CheckpointCollector(storage)
    janitor.delete("e", "stuck"), janitor.delete("e", "next")
    assert eventually(lambda: deleted, 30) == ["checkpoints/e/next"]
    janitor.close()


@pytest.mark.parametrize("is_quick", [True, False])
def test_many_checkpoints_are_synced_whole_or_file_by_file(tmp_path, monkeypatch, is_quick):
    opened, files, disks = open_storage(str(tmp_path)), set(), []
    for number in range(8):
        with opened.writing(f"e/{number}") as folder:
            (folder / "weights").write_text("w")
    sync_whole = module._sync_file_system
    monkeypatch.setattr(module, "_is_quick_to_sync_whole", lambda path: is_quick)
    monkeypatch.setattr(module, "_sync_file_system", lambda path: disks.append(sync_whole(path)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: files.add(os.fstat(descriptor).st_ino))
    opened.sync()
    assert (len(disks), len(files)) == ((1, 0) if is_quick else (0, 17))


def test_a_folder_that_goes_while_the_size_is_summed_counts_as_empty(tmp_path, monkeypatch):
    storage, scandir = open_storage(str(tmp_path)), os.scandir
    for name in ("kept", "deleted"):
        (tmp_path / "e" / name).mkdir(parents=True)
        (tmp_path / "e" / name / "model.pt").write_bytes(bytes(100))

    def too_late(path):
        if os.path.basename(path) == "deleted":
            os.rename(path, tmp_path / "elsewhere")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", too_late)
    assert [storage.size(key) for key in ("e", "e/kept/model.pt", "none")] == [100, 100, 0]
