"""Accounts, and the settings that a search applies, in real workers."""

import json

import pytest
from live import Live, eventually
from powercap import Powercap

WITNESS = """
import os, sys, time
def burn():
    until = time.process_time() + 0.3
    while time.process_time() < until:
        pass
    cores, threads = len(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"]
    gpus = len(os.environ["CUDA_VISIBLE_DEVICES"])
    print(f"rungway: loss=1 cores={cores} threads={threads} gpus={gpus} latency_ms=1")
burn()
"""
COMMAND = {"trial": {"command": ["python", "train.py"]}, "max_steps": 1, "sampler": "grid"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    powercap = Powercap(folder / "powercap")
    made = Live(
        folder,
        RUNGWAY_PRICES="cpu=3600,gpu=0,T4=36000",
        RUNGWAY_POWERCAP_DIR=str(powercap.folder),
        RAY_OVERRIDE_RESOURCES=json.dumps({"CPU": 2, "GPU": 1, "accelerator_type:T4": 1}),
    )
    made.powercap = powercap
    made.serve()
    yield made
    made.close()


def records(served, id):
    assert served.ended(id)["state"] == "finished"
    return served.get(f"/experiments/{id}/records")["items"]


def choice(*values):
    return {"type": "choice", "values": values}


def test_one_search_tunes_ranks_and_accelerators_and_pays_for_each(served):
    space = {"ranks": choice(1, 2), "accelerator": choice("cpu", "T4")}
    goals = {
        "objectives": {"loss": "min", "cost": "min"},
        "forbid": "ranks == 2 and accelerator == 'T4'",
    }
    found = records(served, served.submit(WITNESS, **COMMAND, **goals, space=space, apply=[*space]))
    assert len(found) == 3
    for record in found:
        ranks, usage = record["params"]["ranks"], record["usage"]
        gpus = record["params"]["accelerator"] == "T4"
        assert record["metrics"]["gpus"] == gpus and ("energy" in usage) != gpus
        assert usage["cpu_seconds"] > 0.25 * ranks
        assert usage["gpu_seconds"] == usage["seconds"] * gpus
        assert usage["cost"] == pytest.approx(usage["seconds"] * (ranks + 10 * gpus))
        assert 0 < record["metrics"]["cost"] <= usage["cost"] * 1.01
    assert "Pareto front: 1 at step 1" in served.cli("leaderboard", "--within", "1%").stdout


def test_a_trial_that_is_timed_has_a_core_for_each_thread_to_itself(served):
    timed = {"constraints": {"latency_ms": {"max": 5}}, "resources": {"cpus": 0.5}}
    id = served.submit(
        WITNESS, **COMMAND, **timed, space={"threads": choice(1, 2)}, apply="threads"
    )
    seen = [(each["metrics"]["threads"], each["metrics"]["cores"]) for each in records(served, id)]
    assert seen == [(1, 1), (2, 2)]


def test_timing_a_model_is_billed_but_is_not_what_it_took_to_train(served):
    code = """
    import time, torch
    class Sluggish(torch.nn.Sequential):
        def forward(self, images):
            time.sleep(0.1 if len(images) == 1 else 0)
            return super().forward(images)
    def build(params):
        return Sluggish(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    """
    recipe = {"trial": {"recipe": {"model": "train:build", "data": "digits"}}, "metric": "val_loss"}
    once = {"space": {"lr": 0.1}, "max_steps": 1, "measure": ["latency_ms", "seconds"]}
    (record,) = records(served, served.submit(code, **recipe, **once))
    assert 0 < record["metrics"]["seconds"] < record["usage"]["seconds"] - 0.5


def test_cores_or_an_accelerator_that_no_node_has_are_named(served):
    id = served.submit(WITNESS, **COMMAND, space={"x": 1}, resources={"affinity": "9999"})
    assert "affinity 9999 has 0 of this node's cores" in served.ended(id)["reason"]
    id = served.submit(WITNESS, **COMMAND, space={"x": 1}, resources={"accelerator": "H100"})
    eventually(lambda: "accelerator H100; there is T4" in (served.experiment(id)["reason"] or ""))
    served.api.post(f"/experiments/{id}/cancel")


def test_two_trials_share_the_energy_of_one_package(served, tmp_path):
    code = """
    import pathlib, time
    def main(trial):
        gates = pathlib.Path(trial.params["gates"])
        (gates / str(trial.number)).touch()
        while not (gates / "open").exists():
            time.sleep(0.05)
        trial.report(loss=1)
    """
    space = {"gates": str(tmp_path), "x": choice(1, 2)}
    id = served.submit(code, space=space, sampler="grid", max_steps=1, measure="energy")
    eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    served.powercap.set(package=7000, dram=200)
    (tmp_path / "open").touch()
    assert [each["metrics"]["energy"] for each in records(served, id)] == pytest.approx([3600] * 2)
    served.submit(WITNESS, **COMMAND, space={"x": 1})
    assert ", 2 Wh\nSpent by admin's" in served.cli("status", id).stdout
