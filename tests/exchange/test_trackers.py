"""Mirroring a search to the real clients of TensorBoard, MLflow and Weights & Biases."""

import json

import pytest
from harness import Harness

from rungway.service.trackers.mirror import Mirror

pytestmark = pytest.mark.slow


@pytest.fixture
def harness(tmp_path):
    harness = Harness(f"sqlite:///{tmp_path}/rungway.db", tmp_path / "files")
    yield harness
    harness.close()


def mirror_of(harness, name, home):
    return Mirror(name, harness.views, harness.storage, home, harness.engine.replace_warning)


def search_mirrored(harness, name, home, restarts=True):
    """Mirror after every job. Return each trial's parameter, curve and ending by its number."""
    id = harness.create(trackers=name, limits={"trials": 4})
    assert harness.views.tracked_by(name) == [id]
    worker, mirror = harness.worker(id), mirror_of(harness, name, home)
    while worker.job or worker.ask():
        worker.train()
        mirror = mirror_of(harness, name, home) if restarts else mirror
        mirror.catch_up([id])
    mirror.close()
    assert harness.views.experiment(id)["warnings"] == []
    return {
        trial["number"]: (
            trial["params"]["x"],
            [
                (s, pytest.approx(m["loss"]))
                for s, m in harness.metrics(id, trial["number"]).items()
            ],
            f"stopped: {trial['reason']}" if trial["reason"] else "completed",
        )
        for trial in harness.trials(id)
    }


def test_tensorboard(harness, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    expected, found = search_mirrored(harness, "tensorboard", tmp_path), {}
    for run in tmp_path.glob("tensorboard/*/trial-*"):
        read = EventAccumulator(str(run)).Reload()
        (start,) = read.PluginTagToContent("hparams").values()
        (ending,) = read.Tensors("ending")
        found[int(run.name[6:])] = (
            parse_session_start_info_plugin_data(start).hparams["x"].number_value,
            [(each.step, each.value) for each in read.Scalars("loss")],
            ending.tensor_proto.string_val[0].decode().strip(),
        )
    assert found == expected


def test_mlflow(harness, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    expected = search_mirrored(harness, "mlflow", tmp_path)
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert sorted(run.info.status for run in runs) == ["FINISHED", *["KILLED"] * 3]
    assert expected == {
        int(run.info.run_name[6:]): (
            float(run.data.params["x"]),
            [
                (each.step, each.value)
                for each in client.get_metric_history(run.info.run_id, "loss")
            ],
            run.data.tags["rungway.ending"],
        )
        for run in runs
    }


def wandb_records(path):
    """Read an offline run's file, which is in the log format of LevelDB, and under one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = path.read_bytes()[7:]
    while rest:
        length = int.from_bytes(rest[4:6], "little")
        yield Record.FromString(rest[7 : 7 + length])
        rest = rest[7 + length :]


def test_wandb(harness, tmp_path, monkeypatch):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    def values(items):
        return {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}

    expected, found = search_mirrored(harness, "wandb", tmp_path, restarts=False), {}
    wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    for file in files:
        records = list(wandb_records(file))
        run = next(each.run for each in records if each.HasField("run"))
        rows = [values(each.history.item) for each in records if each.HasField("history")]
        found[int(run.run_id.rpartition("-")[2])] = (
            values(run.config.update)["x"],
            [(row["_step"], row["loss"]) for row in rows],
            values(item for each in records for item in each.summary.update)["ending"],
        )
    assert found == expected and len(files) == 4


def test_a_tracker_that_is_down_costs_only_a_warning_and_catches_up(harness, tmp_path):
    (tmp_path / "tensorboard").write_text("a file is in the way")
    id, mirror = harness.create(trackers="tensorboard"), mirror_of(harness, "tensorboard", tmp_path)
    assert harness.finish(id)["state"] == "finished"
    mirror.catch_up([id])
    assert "tensorboard is behind" in harness.views.experiment(id)["warnings"][0]
    (tmp_path / "tensorboard").unlink()
    mirror.catch_up([id], is_last=True)
    assert harness.views.experiment(id)["warnings"] == []
    assert len(list(tmp_path.glob("tensorboard/*/*"))) == 9
