"""Tables and preparation steps in real searches, with the real engines."""

import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from live import eventually
from ray_nodes import serving_on_nodes
from sample_tables import customers

import rungway
from rungway.client import Client

ENGINES = Path(
    sys.prefix, "engines"
)  # Modin needs an older pandas, so `make engines` keeps it apart.
TABLE = {"model": "mlp", "data": "table", "data_file": "features", "target": "churned"}
PANDAS = """
    import os, time
    import pandas as pd

    def build(params):
        with open(os.environ["LEDGER"], "a") as ledger:
            print(params["power"], file=ledger)
        time.sleep(1)
        if params["power"] == 3:
            return params.get("lr", 1)
        return pd.DataFrame({"value": [2 ** params["power"]], "by": [os.getpid()]})

    def load(params):
        return pd.read_parquet("features").to_numpy()

    def main(trial):
        trial.track(state={"a": 1})
        for step in trial.steps():
            value, by = trial.data(load)[0]
            trial.report(loss=value, by=by)
"""
ON_ENGINES = """
    import contextlib, os
    import psutil

    def doubled(frame):
        return frame.assign(twice=2 * frame["age"])

    def only_on_loopback():
        found = set()
        for each in [psutil.Process(), *psutil.Process().children(True)]:
            with contextlib.suppress(psutil.Error):  # It has just ended.
                found |= {c.laddr.ip for c in each.net_connections() if c.status == "LISTEN"}
                if "gcs_server" in each.name():
                    assert os.path.exists(each.environ()["HOME"] + "/ray_bootstrap_config.yaml")
        assert found and all(ip.endswith("127.0.0.1") or ip == "::1" for ip in found), found

    def on_modin(params):
        import modin.pandas as pd
        frame = doubled(pd.read_parquet(os.path.realpath("raw.parquet")))
        only_on_loopback()
        return frame

    def on_ray(params):
        import ray.data
        rows = ray.data.read_parquet(os.path.realpath("raw.parquet")).repartition(3)
        only_on_loopback()
        return rows.map_batches(doubled, batch_format="pandas")

    def on_spark(params):
        from pyspark.sql import SparkSession
        spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
        spark = spark.config("spark.driver.host", "127.0.0.1").getOrCreate()
        frame = spark.read.parquet("raw.parquet")
        only_on_loopback()
        return frame.withColumn("twice", 2 * frame.age).repartition(3)
"""


def test_each_variant_is_computed_once_for_all_trials_and_nodes(live):
    ledger = live.folder / "ledger"
    nodes = [(str(n), {"TMPDIR": str(live.folder / f"tmp{n}")}) for n in range(2)]
    for _, variables in nodes:
        os.mkdir(variables["TMPDIR"])
    with serving_on_nodes(live, nodes):
        id = live.submit(
            PANDAS,
            inputs={"features": {"function": "train:build", "params": ["power"]}},
            space={
                "power": {"type": "int", "low": 1, "high": 3},
                "lr": {"type": "int", "low": 1, "high": 4},
            },
            sampler="grid",
            limits={},
            max_steps=3,
            env={"LEDGER": str(ledger)},
        )
        ended, trials = live.ended(id), live.trials(id)
        assert ended["state"] == "finished", ended["reason"]
        assert not any("trial.params" in warning for warning in ended["warnings"])
        assert sorted(ledger.read_text().replace("3", "").split()) == ["1", "2"]
        good = [each for each in trials if each["params"]["power"] < 3]
        assert [each["value"] for each in good] == [2 ** each["params"]["power"] for each in good]
        assert len(good) == 8 and len({live.metrics(each["id"])[1]["by"] for each in good}) == 2
        failed = [each for each in trials if each not in good]
        assert all("reads the parameter lr; add that" in each["reason"] for each in failed)
        live.cli("backup", "saved")
    records = list(live.folder.glob("saved/files/checkpoints/*/prepared/*.json"))
    folders = [each.with_name(json.loads(each.read_text())["folder"]) for each in records]
    assert sorted(pd.read_parquet(each).value[0] for each in folders) == [2, 4]


def test_a_result_that_is_damaged_or_whose_worker_died_is_made_anew(served, tmp_path):
    code = PANDAS.replace(
        "time.sleep(1)", 'time.sleep(600 * os.path.exists(os.environ["LEDGER"] + ".hang"))'
    )
    (hang := tmp_path / "ledger.hang").touch()
    id = served.submit(
        code,
        inputs={"features": {"function": "train:build", "params": ["power"]}},
        space={"power": 1, "x": {"type": "float", "low": 0, "high": 1}},
        limits={"trials": 1},
        max_steps=1,
        env={"LEDGER": str(tmp_path / "ledger")},
    )
    eventually((tmp_path / "ledger").exists)
    eventually(lambda: "inputs.features is being prepared" in json.dumps(served.experiment(id)))
    (step,) = served.processes("rungway.trainers.inputs.process")
    hang.unlink()
    step.parent().kill()
    assert served.ended(id)["counts"]["completed"] == 1 and not step.is_running()
    (part,) = served.home.glob(f"**/{id}/prepared/*/part-00000.parquet")
    part.write_bytes(part.read_bytes()[::-1])
    eventually(lambda: not list(served.home.glob(f"scratch/*of-{id}")))  # Its node has no copy.
    served.cli("extend", id, "--trials", 2, "--wait")
    assert [each["value"] for each in served.trials(id)] == [2, 2]
    assert "is damaged" in served.logs(f"{id}-1")


@pytest.mark.parametrize("engine", ["modin", "ray", "spark"])
def test_a_step_runs_on_its_engine_and_the_winner_predicts(served, tmp_path, engine):
    if not (os.environ.get("CI") or engine == "ray" or (ENGINES.exists() and shutil.which("java"))):
        pytest.skip("It needs `make engines`, and Java.")
    frame = customers().drop(columns="spend")
    frame.to_parquet(tmp_path / "raw.parquet")
    env = {"SPARK_LOCAL_IP": "127.0.0.1"} | (
        {} if engine == "ray" else {"PYTHONPATH": str(ENGINES)}
    )
    id = served.submit(
        ON_ENGINES,
        inputs={
            "raw.parquet": str(tmp_path / "raw.parquet"),
            "features": {"function": f"train:on_{engine}"},
        },
        metric="val_accuracy",
        mode="max",
        trial={"recipe": TABLE},
        env=env,
        space={"lr": 0.02, "batch_size": 32},
        limits={"trials": 1},
    )
    ended = served.ended(id)
    assert ended["state"] == "finished", ended["reason"]
    (folder,) = {each.parent for each in served.home.glob(f"**/{id}/prepared/*/*.parquet")}
    stored = pd.read_parquet(folder)
    assert (
        sorted(stored.twice) == sorted(2 * frame.age)
        and stored.income.isna().sum() == frame.income.isna().sum()
    )
    with Client(served.service()["url"], (served.home / "token").read_text()) as client:
        predicted = (
            rungway.Result(id, client).predictor().predict(frame.assign(twice=2 * frame.age))
        )
    assert (predicted == frame.churned).mean() > 0.9
    eventually(
        lambda: len(served.processes(named="raylet")) == 1 and not served.processes(named="java")
    )


def test_two_ranks_stream_a_table_to_the_numbers_of_one(live, tmp_path):
    customers(2000).to_csv(tmp_path / "t.csv")
    live.env["RUNGWAY_DATA_CACHE_BYTES"] = "6000"
    live.serve()
    recipe = TABLE | {"data_file": str(tmp_path / "t.csv"), "precision": "float64"}
    common = {"metric": "val_loss", "space": {"lr": 0.01}, "max_steps": 2, "limits": {"trials": 1}}
    one, two = (
        live.ended(live.submit(trial={"recipe": recipe}, **common, **own))["id"]
        for own in ({}, {"resources": {"ranks": 2}, "parallel": {"data": 2}})
    )
    assert live.metrics(f"{two}-0")[2] == pytest.approx(live.metrics(f"{one}-0")[2], rel=1e-9)
    assert list(live.home.glob("**/*.large"))
