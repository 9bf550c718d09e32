"""Steering real searches from the command line."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from live import eventually

from rungway.client import Client

TRAIN = """
import time

import torch


def main(trial):
    x = trial.params["x"]
    if x > 0.7:
        raise KeyError("a bug")
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1 + x, momentum=0.1)
    trial.track(model=model, optimizer=optimizer)
    for step in trial.steps():
        time.sleep(600 if x == 0.123 else 0)
        optimizer.zero_grad()
        model.weight.sum().backward()
        optimizer.step()
        trial.report(loss=model.weight.item() / 100 + torch.rand(()).item() / 1000 - x)
"""
FIRST = [{"x": 0.6}, {"x": 0.9}, {"x": 0.2}]


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def git(folder, *arguments):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *author, *arguments], cwd=folder, text=True).strip()


def answering(live, answer, *arguments):
    """Run a command on a terminal. Return its exit code and all that it has shown there."""
    main, terminal = pty.openpty()
    os.write(main, f"{answer}\n".encode())
    command = [sys.executable, "-m", "rungway", *map(str, arguments)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(command, env=live.env, cwd=live.folder, **streams) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError), open(main, "rb", buffering=0) as screen:
            while True:
                shown += screen.read(4096)
    return process.returncode, shown.decode()


def test_a_search_is_mended_lengthened_and_added_to_across_a_kill(live):
    service = live.serve()
    options = {"max_steps": 3, "try_first": FIRST, "limits": {"trials": 3}}
    spec = live.project(TRAIN, name="mine", trackers="tensorboard", **options)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        git(spec.parent, *command)
    id = live.cli("submit", spec).stdout.strip()
    assert live.ended(id)["counts"]["failed"] == 1

    edit(spec.with_name("train.py"), "x > 0.7", "x > 1")
    edit(spec, '"max_steps": 3', '"max_steps": 4')
    said = live.cli("extend", "mine", "--space", spec).stderr
    assert "max_steps (use --max-steps)" in said and "--code sends it" in said
    assert "version 2" in live.cli("extend", "mine", "--code", spec).stderr
    live.cli("retry", "mine", "--wait")
    assert (live.leaders(id)[0]["number"], live.leaders(id)[0]["versions"]) == (1, [2])
    assert "mixes results of versions 1, 2" in live.cli("leaderboard", "mine").stderr
    commit, (first, second) = git(spec.parent, "rev-parse", "HEAD"), live.experiment(id)["versions"]
    assert (first["commit"], second["commit"]) == (commit, f"{commit}-dirty")
    assert {"python", "torch"} <= second["packages"].keys()
    assert "same" in live.cli("check", "--trial", "mine-1").stdout

    live.cli("add", "mine", "--params", '{"x": 0.123}')
    eventually(lambda: live.trials(id)[3]["state"] == "running")
    live.cli("stop", "mine-3")
    assert live.ended(id)["counts"]["stopped"] == 2

    live.cli("pause", "mine", code=1)
    assert "can rise again" in live.cli("extend", "mine", "--max-steps", 6).stderr
    live.cli("add", "mine", "--params", '{"x": 1}', "--from", "mine-0")
    service.send_signal(signal.SIGKILL)
    service.wait()
    live.serve()
    live.ended(id)
    clone, winner = live.get(f"/trials/{id}-4"), live.get(f"/trials/{id}-1")
    assert (clone["parent"], clone["start_step"], clone["step"]) == (f"{id}-0", 3, 6)
    assert winner["step"] == 6 and winner["attempts"][-1]["start_step"] >= 3
    eventually(lambda: len(list(live.home.glob(f"tensorboard/{id}/*/*"))) == 5)


def test_only_a_terminal_is_asked(served):
    code = "def main(trial):\n    trial.report(loss=trial.params['x'])"
    spec = served.project(code, name="asked", max_steps=1, limits={"trials": 3})
    id = json.loads(served.cli("run", spec, "--json").stdout)["items"][0]["trial_id"][:10]
    edit(spec, '"trials": 3', '"trials": 5')
    assert "Go on with it?" in answering(served, "y", "run", spec)[1]
    assert served.experiment(id)["trials"] == 5

    code, shown = answering(served, "n", "extend", id, "--trials", 2)
    assert code == 1 and "below the 5" in shown
    assert served.experiment(id)["spec"]["limits"]["trials"] == 5
    assert "limits.trials is 2, of 5" in served.cli("extend", id, "--trials", 2).stderr
    assert "This starts afresh" in served.cli("run", spec).stderr

    assert answering(served, "", "delete", id)[0] == 1
    assert f"Deleted asked ({id}), with 5 trials" in served.cli("delete", id).stdout


SPACE = {"lr": {"type": "float", "low": 0.01, "high": 0.1}}
RECIPE = {"trial": {"recipe": {"model": "mlp", "data": "digits"}}, "metric": "val_loss"}
SCRIPT = """
import os, pathlib, sys

saved = pathlib.Path(os.environ["RUNGWAY_CHECKPOINT_DIR"], "step")
done = int(saved.read_text()) if saved.exists() else 0
for step in range(done + 1, int(os.environ["RUNGWAY_STOP_STEP"]) + 1):
    print(f"rungway: step={step} loss={float(sys.argv[1]) / step}")
    saved.write_text(str(step))
"""
KINDS = {
    "packed": RECIPE | {"pack": 3},
    "population": RECIPE
    | {"scheduler": {"name": "pbt", "population": 3, "interval": 2, "mutate": "lr"}, "limits": {}},
    "command": {"trial": {"command": [sys.executable, "train.py", "{lr}"], "resumable": True}},
}


@pytest.mark.parametrize("changes", KINDS.values(), ids=KINDS)
def test_other_kinds_of_trial_train_on_from_their_last_checkpoints(served, changes):
    changes = {"space": SPACE, "limits": {"trials": 3}} | changes
    id = served.submit(SCRIPT, max_steps=3, **changes)
    served.ended(id)
    with Client(served.service()["url"], (served.home / "token").read_text()) as client:
        client.amend(id, max_steps=6)
        ended, records = served.ended(id), list(client.records(id))
    winner = served.leaders(id)[0]
    assert (ended["state"], ended["counts"]["failed"], winner["step"]) == ("finished", 0, 6)
    trained = sum(a["end_step"] - a["start_step"] for each in records for a in each["attempts"])
    assert trained == ended["steps"]
    if "scheduler" not in changes:
        served.ended(straight := served.submit(SCRIPT, max_steps=6, scheduler="full", **changes))
        value = served.trials(straight)[winner["number"]]["value"]
        assert winner["value"] == pytest.approx(value, rel=1e-3)
