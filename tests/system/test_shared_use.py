"""Sharing real workers, and riding out a full disk."""

import json
import os
import subprocess
import time

import pytest
from live import Live, eventually
from postgres import need
from ray._private.utils import get_num_cpus

WHOLE = {"resources": {"cpus": get_num_cpus()}}
LONG = {"scheduler": "full", "limits": {"trials": 1}, "max_steps": 100_000}
TRAIN = """
    import os, random, time

    def main(trial):
        if trial.params["saves"]:
            trial.track(luck=random.Random())
            (trial.checkpoint_dir / "weights").write_bytes(bytes(100_000))
        for step in trial.steps():
            time.sleep(0.02)
            with open(os.environ["LEDGER"], "a") as ledger:
                print(step, file=ledger)
            trial.report(loss=step)
            if os.path.exists(os.environ["LEDGER"] + ".enough"):
                break
"""


class Trial:
    def __init__(self, live, name, saves=True, **changes):
        self.live, self.ledger = live, live.folder / name
        self.ledger.touch()
        own = {"space": {"saves": saves}, "env": {"LEDGER": str(self.ledger)}, "name": name}
        self.id = live.submit(TRAIN, **LONG | own | changes)

    def steps(self):
        return list(map(int, self.ledger.read_text().split()))

    def trains(self):
        before = len(self.steps())
        eventually(lambda: len(self.steps()) > before + 5)

    def reason(self):
        return self.live.experiment(self.id)["reason"] or ""

    def finish_with_no_step_trained_twice(self):
        self.ledger.with_suffix(".enough").touch()
        ended = self.live.ended(self.id)
        assert ended["counts"]["completed"] == 1
        assert self.steps() == list(range(1, ended["steps"] + 1))


def test_an_urgent_experiment_preempts_at_a_steps_end_and_costs_no_work(served):
    low = Trial(served, "low", **WHOLE)
    low.trains()
    urgent = Trial(served, "urgent", **WHOLE, priority=1)
    urgent.trains()
    eventually(lambda: "higher priority" in low.reason())
    cluster = json.loads(served.cli("cluster", "--json").stdout)
    (holder,), (waiter,) = cluster["nodes"][0]["holders"], cluster["waiting"]
    assert (holder["trial_ids"], holder["owner"]) == ([f"{urgent.id}-0"], "admin")
    assert (waiter["experiment_id"], waiter["workers"], waiter["wanted"]) == (low.id, 0, 1)
    served.cli("extend", low.id, "--priority", "2")
    low.trains()
    low.finish_with_no_step_trained_twice()
    urgent.finish_with_no_step_trained_twice()


def test_a_trial_that_cannot_save_is_not_cut_short(served):
    low = Trial(served, "unsaved", saves=False, **WHOLE)
    low.trains()
    urgent = Trial(served, "patient", **WHOLE, priority=1)
    eventually(lambda: "to save and leave" in urgent.reason())
    for _ in range(10):
        low.trains()
    assert "(leaving)" in served.cli("cluster").stdout and not urgent.steps()
    low.finish_with_no_step_trained_twice()
    urgent.finish_with_no_step_trained_twice()


def test_a_gang_gets_its_turn_beside_a_trial_that_never_ends(served):
    small = Trial(served, "small", resources={"cpus": 0.5})
    small.trains()
    program = {"command": ["sh", "-c", "echo rungway: loss=1"]}
    whole = {"ranks": 2, "cpus": get_num_cpus() / 2}
    gang = served.submit(trial=program, resources=whole, limits={"trials": 2})
    assert served.ended(gang)["state"] == "finished"
    small.finish_with_no_step_trained_twice()


def test_tokens_from_the_command_line(served):
    token = served.cli("token", "create", "wall", "--read-only").stdout.strip()
    assert "wall  read" in served.cli("token", "list").stdout
    served.cli("list", RUNGWAY_TOKEN=token)
    refused = served.cli("submit", served.project(TRAIN), code=1, RUNGWAY_TOKEN=token)
    assert "is read-only" in refused.stderr
    served.cli("token", "revoke", "wall")
    assert "revoked" in served.cli("list", code=1, RUNGWAY_TOKEN=token).stderr


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("RUNGWAY_STORAGE_URL", "checkpoints and code is full"), ("RUNGWAY_HOME", "is full")],
)
def test_a_full_disk_pauses_work_until_there_is_room(tmp_path, setting, cause):
    need(os.geteuid() == 0, "root, for a small file system,")
    (disk := tmp_path / "home" if setting == "RUNGWAY_HOME" else tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "small", disk], check=True)
    live = Live(
        tmp_path,
        RUNGWAY_CHECKPOINT_SECONDS="0.1",
        RUNGWAY_LEASE_SECONDS="8",
        **{setting: str(disk)},
    )
    try:
        live.serve()
        trial = Trial(live, "ledger")
        trial.trains()
        with (disk / "filler").open("wb", buffering=0) as filler:

            def is_waiting():
                subprocess.run(["cat", "/dev/zero"], stdout=filler, stderr=subprocess.DEVNULL)
                return cause in trial.reason()

            eventually(is_waiting)
            for _ in range(9):  # for longer than a lease
                time.sleep(1)
                eventually(is_waiting)
        (disk / "filler").unlink()
        trial.trains()
        eventually(lambda: not trial.reason())
        trial.finish_with_no_step_trained_twice()
    finally:
        live.close()
        subprocess.run(["umount", "--lazy", disk], check=True)
