"""The shipped sbatch file, on a real SLURM with two nodes."""

import contextlib
import json
import textwrap
from collections import Counter

import psutil
import pytest
from live import eventually
from postgres import need
from slurm_cluster import NODES, Slurm, lacking
from specs import document
from stack import ROOT

TRAIN = """
    import json
    import os
    import socket
    import time

    def main(trial):
        state = {"total": 0}
        trial.track(state=state)
        for step in trial.steps():
            time.sleep(0 if os.path.exists(os.environ["LEDGER"] + ".hurry") else 0.3)
            state["total"] += 1
            where = [socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"]]
            with open(os.environ["LEDGER"], "a") as ledger:
                print(json.dumps([trial.number, step, *where]), file=ledger)
            trial.report(loss=trial.params["x"], total=state["total"])
"""


@pytest.fixture(scope="module")
def slurm():
    need(not lacking(), lacking())
    with contextlib.closing(Slurm()) as cluster:
        yield cluster


class Project:
    def __init__(self, slurm, name, **changes):
        self.slurm, self.folder = slurm, slurm.folder / name
        self.folder.mkdir()
        self.ledger = slurm.folder / f"{name}.ledger"
        self.ledger.touch()
        (self.folder / "train.py").write_text(textwrap.dedent(TRAIN))
        changes |= {"env": {"LEDGER": str(self.ledger)}, "scheduler": "full", "max_steps": 900}
        spec = document(limits={"trials": 4, "retries": 0}, **changes)
        (self.folder / "spec.yaml").write_text(json.dumps(spec))

    def submit(self, *options):
        script = ROOT / "deploy/search.sbatch"
        arguments = ["sbatch", "--parsable", *options, script, "spec.yaml"]
        return self.slurm.run(*arguments, cwd=self.folder).strip()

    def ask(self, *command):
        home = str(self.folder / ".rungway/spec.yaml")
        return json.loads(self.slurm.run("rungway", *command, "--json", RUNGWAY_HOME=home))

    def steps(self):
        return [json.loads(line) for line in self.ledger.read_text().splitlines()]

    def wait_for_trials(self, count):
        eventually(lambda: len({trial for trial, *_ in self.steps()}) >= count, 240)

    def finish(self, job):
        self.ledger.with_suffix(".ledger.hurry").touch()
        eventually(lambda: self.slurm.state(job) in ("COMPLETED", "FAILED"), 240)
        (experiment,) = self.ask("list")["items"]
        assert (self.slurm.state(job), experiment["state"]) == ("COMPLETED", "finished")
        leaders = self.ask("leaderboard")["items"]
        assert [each["metrics"]["total"] for each in leaders] == [900] * 4


def assert_nothing_is_left(slurm):
    def left():
        processes = (p for n in slurm.nodes.values() for p in psutil.Process(n.pid).children(True))
        running = [p for p in processes if p.name() not in ("sh", "slurmd")]
        return running + slurm.temporary_files()

    with contextlib.suppress(AssertionError):
        eventually(lambda: not left(), 40)
    assert not left()


def test_a_search_spreads_over_its_allocation_and_goes_on_after_the_warning(slurm):
    project = Project(slurm, "requeued", resources={"cpus": 2})
    job = project.submit()
    project.wait_for_trials(4)
    assert {host for _, _, host, _ in project.steps()} == set(NODES)
    nodes = project.ask("cluster")["nodes"]
    assert sorted((each["cpus"], each["gpus"]) for each in nodes) == [(0, 0), (4, 0), (4, 0)]

    # A change of the files must not make the next allocation start afresh.
    (project.folder / "notes.txt").write_text("new")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    eventually(lambda: slurm.state(job) == "PENDING", 120)
    slurm.run("scontrol", "update", f"job={job}", "StartTime=now")
    project.finish(job)
    assert set(Counter((trial, step) for trial, step, *_ in project.steps()).values()) == {1}
    assert_nothing_is_left(slurm)


def test_two_jobs_on_one_node_do_not_meet_and_a_cancelled_one_can_go_on(slurm):
    lone, spread = (Project(slurm, name, resources={"gpus": 1}) for name in ("lone", "spread"))
    cancelled = spread.submit("--gres=gpu:1", "--cpus-per-task=2")
    other = lone.submit("--gres=gpu:1", "--cpus-per-task=2", "--nodes=1")
    spread.wait_for_trials(2), lone.wait_for_trials(1)
    own, theirs = ({(host, gpu) for *_, host, gpu in each.steps()} for each in (lone, spread))
    assert (len(own), len(theirs), len(own | theirs)) == (1, 2, 3)

    slurm.run("scancel", cancelled)
    eventually(lambda: slurm.state(cancelled) == "CANCELLED", 120)
    lone.finish(other)
    assert_nothing_is_left(slurm)
    spread.finish(spread.submit("--gres=gpu:1"))
