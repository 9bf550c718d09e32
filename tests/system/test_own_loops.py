"""Functions that call `trial.parallelize`, through the commands and on real Ray."""

import json
import runpy

import pytest
import torch
from specs import EXAMPLES

import rungway


def test_the_llama_example_learns_on_two_ranks_and_its_winner_loads(served):
    best, *_ = json.loads(served.cli("run", EXAMPLES / "llama/spec.yaml", "--json").stdout)["items"]
    assert best["step"] == 4 and best["value"] < 3.5  # Guessing gives 5.5.
    model = runpy.run_path(str(EXAMPLES / "llama/train.py"))["build"](best["params"])
    client = rungway.Client(served.service()["url"], (served.home / "token").read_text())
    rungway.Result(best["trial_id"].rpartition("-")[0], client).load(model=model)
    tokens = torch.tensor([list(b"return self._parse(action)")])
    assert model(input_ids=tokens, labels=tokens).loss < 4


def test_the_unet_example_learns_in_two_tiles(served):
    best, *_ = json.loads(served.cli("run", EXAMPLES / "unet/spec.yaml", "--json").stdout)["items"]
    assert best["step"] == 4 and best["value"] > 0.7


LOOP = """
    import torch
    from torch import nn

    def main(trial):
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        trainer = trial.parallelize(
            model,
            optimizer=lambda weights: torch.optim.Adam(weights, trial.params["x"]),
            loss=lambda outputs, batch: (outputs - batch[1]).square().mean(),
        )
        trial.track(schedule=(schedule := torch.optim.lr_scheduler.LinearLR(trainer.optimizer)))
        for step in trial.steps():
            inputs = torch.randn(8, 4).double()
            trial.report(loss=trainer.step((inputs, inputs[:, :1])))
            schedule.step()
"""
SMALL = {"space": {"x": 0.05}, "max_steps": 4}


def test_a_function_changes_its_layout_and_gives_the_numbers_of_one_process(served):
    solo = served.ended(served.submit(LOOP, **SMALL))["id"]
    id = served.submit(LOOP, **SMALL, resources={"ranks": 2}, limits={"steps": 1})
    served.ended(id)
    other = served.project(resources={"ranks": 2}, parallel={"tensor": 2})
    served.cli("extend", id, "--steps", "4", "--layout", other, "--wait")
    assert served.ended(id)["warnings"] == [] and "parallel: {" in served.logs(f"{id}-0")
    theirs = served.metrics(f"{solo}-0")
    assert served.metrics(f"{id}-0") == {n: pytest.approx(m, abs=1e-10) for n, m in theirs.items()}


def test_check_and_plan_try_a_functions_layout_without_a_gang(live):
    two = SMALL | {"resources": {"ranks": 2}}
    said = live.cli("check", live.project(LOOP, **two, parallel={"layer": 2})).stdout
    assert "Stage 1: blocks" in said and "same numbers after a pause" in said
    planned = json.loads(live.cli("plan", live.project(LOOP, **two), "--json").stdout)
    assert planned["layouts"]["ranks"] == 2 and planned["layouts"]["valid"] > 1
