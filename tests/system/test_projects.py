"""Projects as people write them, under the default scheduler, on one real service."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from live import eventually

from rungway.client import Client

GRID = {
    "space": {"lr": {"type": "int", "low": 1, "high": 6}},
    "sampler": "grid",
    "limits": {"concurrent": 2},
}
ONCE = {"limits": {"trials": 1}, "max_steps": 1, "scheduler": "full"}
EVALUATES_FIRST = """
    import sys
    lr = float(sys.argv[1])
    for iteration in range(0, 91, 10):
        print(f"iter {iteration}: val loss {10 - iteration * lr / 100:.3f}")
"""


def script(*arguments, **more):
    return {"command": [sys.executable, "train.py", *arguments]} | more


def run(served, *arguments, **changes):
    experiment = served.ended(served.submit(*arguments, **changes))
    return experiment, served.leaders(experiment["id"]), " ".join(experiment["warnings"])


def only_trial(served, *arguments, **changes):
    (trial,) = served.trials(served.ended(served.submit(*arguments, **ONCE | changes))["id"])
    return served.get(f"/trials/{trial['id']}")


@pytest.fixture
def client(served):
    with Client(served.service()["url"], (served.home / "token").read_text()) as made:
        yield made


def test_a_function_that_validates_now_and_then_is_judged_past_each_rung(served):
    code = """
        def main(trial):
            trial.track(counts={"made": 1})
            for step in trial.steps():
                trial.report(train=1)
                if step % 25 == 0:
                    trial.report(loss=abs(trial.params["lr"] - 2) + 1 / step)
    """
    _, (best, *others), warnings = run(served, code, max_steps=100, **GRID)
    assert (best["params"], best["step"], warnings) == ({"lr": 2}, 100, "")
    assert {trial["step"] for trial in others} <= {25, 50, 100} and others[-1]["step"] == 25


def test_a_scripts_own_steps_can_be_declared_and_its_untrained_value_is_not_ranked(served):
    trial = script("{lr}", metrics={"loss": "val loss", "step": "iter"}, step_numbers="printed")
    _, (best, *_), warnings = run(served, EVALUATES_FIRST, trial=trial, max_steps=90, **GRID)
    assert (best["params"], best["step"], warnings) == ({"lr": 6}, 90, "")
    assert list(served.metrics(best["trial_id"])) == list(range(10, 91, 10))


@pytest.mark.parametrize("patterns", [{}, {"step": "iter"}, {"loss": r"0: val loss"}])
def test_without_that_the_search_and_the_check_name_the_cause(served, patterns):
    changes = GRID | {"trial": script("{lr}", metrics={"loss": "val loss"} | patterns)}
    warnings = run(served, EVALUATES_FIRST, max_steps=10, **changes)[2]
    checked = served.cli("check", served.project(EVALUATES_FIRST, max_steps=10, **changes), code=1)
    for said in (warnings, checked.stderr):
        assert "before training" in said or "untrained" in said
        assert "`step` pattern" in said and "`step_numbers: printed`" in said


def test_parameters_that_change_nothing_are_named_while_the_search_runs(served):
    code = "def main(trial):\n    trial.report(loss=0 * trial.params['x'])"
    id = served.submit(code, max_steps=1, limits={"trials": 100_000, "concurrent": 1})
    eventually(lambda: "seem to change nothing" in str(served.experiment(id)["warnings"]))
    served.cli("cancel", id)


def test_flags_lists_and_booleans_reach_a_command(served):
    code = """
        import argparse, json
        parser = argparse.ArgumentParser()
        for flag in ("--nesterov", "--amp"):
            parser.add_argument(flag, action="store_true")
        parser.add_argument("--sizes", nargs="+", type=int)
        parser.add_argument("--bias", choices=["True", "False"])
        parser.add_argument("--epochs", type=int)
        print(json.dumps(vars(parser.parse_args())), "rungway: loss=1", sep="\\n")
    """
    given = ("{nesterov:flag}", "{amp:flag}", "--sizes", "{sizes:each}", "--bias={bias:python}")
    space = {"nesterov": True, "amp": False, "sizes": [8, 4], "bias": False}
    trial = only_trial(served, code, trial=script(*given, "--epochs={max_steps}"), space=space)
    expected = {"nesterov": True, "amp": False, "sizes": [8, 4], "bias": "False", "epochs": 1}
    assert json.dumps(expected) in served.logs(trial["id"])


@pytest.mark.parametrize(
    ("folder", "changes"),
    [
        ("src", {"trial": {"function": "project.fit:main"}}),
        ("src", {"trial": {"command": [sys.executable, "-m", "project.fit"]}}),
        ("lib", {"trial": {"function": "project.fit:main"}, "env": {"PYTHONPATH": "lib"}}),
    ],
)
def test_a_src_layout_and_a_relative_pythonpath_import(served, folder, changes):
    code = "print('rungway: loss=1')\ndef main(trial):\n    trial.report(loss=1)"
    files = {f"{folder}/project/__init__.py": "", f"{folder}/project/fit.py": code}
    assert only_trial(served, files=files, **changes)["state"] == "completed"


def test_notes_are_kept_and_exported_as_text(served, client, tmp_path):
    code = """
        import pathlib
        def main(trial):
            trial.note(run="=cmd()", sizes=(1, 2), path=pathlib.Path("a"), loss={"of": None})
            trial.report(loss=1)
    """
    trial = only_trial(served, code)
    assert trial["notes"] == {"run": "=cmd()", "sizes": [1, 2], "path": "a", "loss": {"of": None}}
    assert trial["metrics"] == {"loss": 1}
    table = served.cli("export", trial["experiment_id"], "--format", "csv").stdout
    assert "notes.run" in table and "'=cmd()" in table


@pytest.mark.parametrize("trial", [{"function": "train:main"}, script()])
def test_data_that_git_ignores_is_named_with_inputs(served, trial):
    code = (
        "def main(trial=None):\n    open('data/rows.csv')\nif __name__ == '__main__':\n    main()"
    )
    files = {".gitignore": "data/", "data/rows.csv": "1"}
    error = only_trial(served, code, files, trial=trial)["reason"]
    assert "data/rows.csv is not among the uploaded files" in error and "`inputs`" in error


def test_a_trial_that_is_killed_shows_its_output_and_its_step(served):
    code = """
        import os
        def main(trial):
            for step in trial.steps():
                print("loading shard", step)
                if step == 3:
                    os.kill(os.getpid(), 9)
                trial.report(loss=1)
    """
    trial = only_trial(served, code, max_steps=5, limits={"trials": 1, "retries": 0})
    assert "in step 3" in trial["reason"] and "loading shard 3" in served.logs(trial["id"])


def test_a_pattern_that_would_never_end_fails_with_its_name(served):
    code = "print('the quick brown fox jumps over the lazy dog and then runs home again today.')"
    error = only_trial(served, code, trial=script("{x}", metrics={"loss": r"(\w+\s?)+loss"}))
    assert "the pattern trial.metrics.loss took over 2 s" in error["error"]


def test_the_shells_settings_for_a_tracker_are_named_at_submission(served):
    spec = served.project("def main(trial):\n    trial.report(loss=1)", **ONCE)
    said = served.cli("submit", spec, WANDB_MODE="offline", WANDB_API_KEY="k").stderr
    assert "WANDB_MODE; add that to the spec's `env`" in said
    assert "WANDB_API_KEY; add that to the spec's `secrets`" in said


def test_every_way_to_a_checkpoint_with_frozen_weights_gives_it_whole(served, client, tmp_path):
    code = """
        import torch
        def main(trial):
            model = torch.nn.ParameterDict({"base": torch.arange(2.0**18), "own": torch.zeros(1)})
            model["base"].requires_grad_(False)
            trial.track(model=model, optimizer=torch.optim.SGD(model.parameters()))
            for step in trial.steps():
                model["own"].data += trial.params["lr"]
                trial.report(loss=model["own"].item())
    """
    experiment, (best, *_, worst), _ = run(served, code, **GRID)
    folders = [
        served.cli("checkpoint", experiment["id"]).stdout.strip(),
        served.cli("checkpoint", experiment["id"], worst["number"], "-o", "worst").stdout.strip(),
        client.trial(best["trial_id"])["checkpoint_url"].removeprefix("file://"),
    ]
    read = "import sys, torch\nfor f in sys.argv[1:]:\n    m = torch.load(f + '/model.pt')\n"
    read += "    torch.load(f + '/optimizer.pt'), print(m['own'].item(), m['base'][-1].item())"
    command = [sys.executable, "-c", read, *folders]
    printed = subprocess.check_output(command, cwd=served.folder, text=True).splitlines()
    assert printed == [f"{each['metrics']['loss']} 262143.0" for each in (best, worst, best)]
    stored = Path(client.trial(worst["trial_id"])["checkpoint_url"].removeprefix("file://"))
    assert torch.load(stored / "model.pt")["base"].shape == (2**18,)
    assert sum(path.stat().st_size for path in stored.rglob("*")) < 2**16


def test_uv_run(live):
    spec = live.project("def main(trial):\n    trial.report(loss=1)", **ONCE)
    uv = [Path(sys.executable).with_name("uv"), "run", "--no-project", "--offline"]
    command = [*uv, "--python", sys.executable, "python", "-m", "rungway", "run", spec]
    done = subprocess.run(command, env=live.env, cwd=live.folder, capture_output=True, timeout=120)
    assert done.returncode == 0 and b"Finished: 1/1" in done.stderr
