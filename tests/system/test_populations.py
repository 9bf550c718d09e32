"""PBT and Hyperband with real workers, and the commands that go with them."""

import json

import pytest
from specs import EXAMPLES

PBT = {"scheduler": {"name": "pbt", "population": 4, "interval": 2, "mutate": "x"}, "limits": {}}
# Each adds its x to a saved total at every step, so the total shows what it was trained with.
FUNCTION = """
    import random

    class Total:
        value = 0
        def state_dict(self): return self.value
        def load_state_dict(self, value): self.value = value

    def main(trial):
        total, split = Total(), random.random()
        trial.track(total=total)
        for step in trial.steps():
            total.value += trial.params["x"]
            trial.report(loss=total.value, split=split)
"""
COMMAND = """
    import os, pathlib, sys
    saved = pathlib.Path(os.environ["RUNGWAY_CHECKPOINT_DIR"], "total")
    total = float(saved.read_text()) if saved.exists() else 0
    for step in range(int(os.environ["RUNGWAY_START_STEP"]), int(os.environ["RUNGWAY_STOP_STEP"])):
        total += float(sys.argv[1])
        print(f"rungway: step={step + 1} loss={total} split={os.environ['RUNGWAY_SEED']}")
    saved.write_text(str(total))
"""
RUN = {"command": ["python", "train.py", "{x}"]}


@pytest.mark.parametrize(
    ("code", "changes"),
    [(FUNCTION, {}), (COMMAND, {"trial": RUN | {"resumable": True}})],
    ids=["function", "command"],
)
def test_every_member_was_trained_as_its_lineage_says(served, code, changes):
    id = served.submit(code, **PBT, **changes)
    assert served.ended(id)["counts"]["completed"] == 4
    lines = [
        served.get(f"/trials/{leader['trial_id']}/lineage")["items"]
        for leader in served.leaders(id)
    ]
    assert max(map(len, lines)) > 1
    for line in lines:
        total = sum(each["params"]["x"] * (each["end_step"] - each["start_step"]) for each in line)
        assert line[-1]["value"] == pytest.approx(total)
        splits = {m["split"] for each in line for m in served.metrics(each["trial_id"]).values()}
        assert len(splits) == 1
    shown = served.cli("lineage", id).stdout.splitlines()
    assert len(shown) == len(lines[0]) + 2 and shown[-1].endswith("completed")


@pytest.mark.parametrize(
    ("code", "changes"),
    [
        (FUNCTION.replace("trial.track(total=total)", ""), {}),
        (COMMAND.replace("saved.write_text", "len"), {"trial": RUN | {"resumable": True}}),
    ],
    ids=["function", "command"],
)
def test_pbt_without_saved_state_fails_and_says_why(served, code, changes):
    ended = served.ended(served.submit(code, **PBT, **changes))
    assert ended["state"] == "failed" and "saved no state" in ended["reason"]


def test_hyperband_retrains_a_command_that_cannot_resume(served):
    id = served.submit(COMMAND, trial=RUN, scheduler="hyperband")
    served.ended(id)
    board = served.leaders(id)
    assert [leader["params"]["x"] for leader in board] == sorted(b["params"]["x"] for b in board)
    assert board[0]["value"] == pytest.approx(9 * board[0]["params"]["x"])


def test_the_pbt_example_learns(served):
    spec = served.example("pbt")
    winner = json.loads(served.cli("run", spec, "--json").stdout)["items"][0]
    assert winner["step"] == 30 and winner["metrics"]["val_accuracy"] > 0.95


def test_extend_takes_a_new_space(served):
    id = served.submit(FUNCTION, limits={"trials": 2})
    served.ended(id)
    wider = served.project(space={"x": {"type": "int", "low": 5, "high": 9}}, forbid="x > 6")
    served.cli("extend", id, "--trials", "9", "--space", wider, "--wait")
    assert sorted(trial["params"]["x"] for trial in served.trials(id)[2:]) == [5, 6]


def test_simulate(live):
    arguments = ["simulate", EXAMPLES / "simulation/spec.yaml", "--workers", "2", "--curve"]
    assert "2 workers" in live.cli(*arguments, "curves:loss").stdout
    short = live.cli(*arguments, "curves:loss", "--seconds", "60", "--json")
    assert json.loads(short.stdout)["items"][0].keys() == {
        "time",
        "number",
        "step",
        "value",
        "params",
        "metrics",
    }
    assert "has no attribute 'los'" in live.cli(*arguments, "curves:los", code=2).stderr
    assert "--losses" in live.cli(*arguments, "curves:loss", "--losses", "2", code=2).stderr
    assert not live.home.exists()
