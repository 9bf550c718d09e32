"""Trials on several ranks, on real Ray."""

import json
import os
import signal

import psutil
import pytest
import torch
from live import eventually, is_alive

TWO = {"resources": {"ranks": 2, "cpus": 1}}
DDP = """
    import os, pathlib, random, time, torch, torch.distributed as dist

    def main(trial):
        assert (trial.rank, trial.world_size) == (dist.get_rank(), int(os.environ["WORLD_SIZE"]))
        if trial.params.get("mishap") == "everywhere":
            raise ValueError("a bad parameter")
        model = torch.nn.Linear(1, 1, bias=False).double()
        torch.nn.init.zeros_(model.weight)
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=trial.params["x"])
        luck = random.Random(trial.rank)
        trial.track(model=model, optimizer=optimizer, luck=luck)
        tally = trial.checkpoint_dir / f"rank{trial.rank}"
        for step in trial.steps():
            print("at step", step)
            mishap = trial.params.get("mishap") if trial.rank == 1 and step == 2 else None
            if mishap == "raises":
                raise KeyError("only here")
            if mishap == "leaves":
                break
            if mishap == "drifts":
                model.module.weight.data += 5
            if step == 5 and (gate := trial.params.get("gate")):
                pathlib.Path(gate, str(trial.rank)).write_text(str(os.getpid()))
                while not os.path.exists(f"{gate}/open"):
                    time.sleep(0.05)
            if trial.params.get("mishap") != "leaves":
                optimizer.zero_grad()
                model(torch.tensor([-1.0 - 2 * trial.rank]).double()).sum().backward()
                optimizer.step()
            with tally.open("a") as file:
                file.write("x")
            seen = torch.tensor([luck.random(), len(tally.read_text())], dtype=torch.float64)
            if trial.params.get("mishap") != "leaves":
                dist.all_reduce(seen)
            loss = float("nan") if trial.params.get("mishap") == "diverges" else model.module.weight
            trial.report(loss=loss, luck=seen[0], tally=seen[1], pid=os.getpid())
"""
COMMAND = """
    import os, pathlib, sys, time
    env = os.environ
    rank, folder = int(env["RANK"]), pathlib.Path(env["RUNGWAY_CHECKPOINT_DIR"])
    assert (env["WORLD_SIZE"], env["LOCAL_RANK"]) == ("2", str(rank))
    assert env["MASTER_ADDR"] == "127.0.0.1"
    start, stop = int(env["RUNGWAY_START_STEP"]), int(env["RUNGWAY_STOP_STEP"])
    if start:
        assert [(folder / str(n)).read_text() for n in (0, 1)] == [str(start)] * 2
    if rank and sys.argv[1] == "raises":
        sys.exit("only here")
    for step in range(start + 1, stop + 1):
        if step == 5 and os.path.isdir(gate := sys.argv[1]):
            pathlib.Path(gate, str(rank)).write_text(str(os.getpid()))
            while not os.path.exists(f"{gate}/open"):
                time.sleep(0.05)
        print(f"rungway: step={step} loss={float(sys.argv[2]) + rank} port={env['MASTER_PORT']}")
        time.sleep(0.05 * (sys.argv[1] == "slow"))
    (folder / str(rank)).write_text(str(stop))
"""


def command(mode, resumable=True):
    return {"trial": {"command": ["python", "train.py", mode, "{x}"], "resumable": resumable}}


def test_plain_ddp_under_asha_resumes_every_rank_on_a_warm_gang(served):
    id = served.submit(DDP, **TWO, limits={"trials": 9, "concurrent": 1})
    assert served.ended(id)["counts"]["completed"]
    curves = {trial["id"]: (trial, served.metrics(trial["id"])) for trial in served.trials(id)}
    for trial, curve in curves.values():
        assert [m["loss"] for m in curve.values()] == pytest.approx(
            [2 * trial["params"]["x"] * s for s in curve]
        )
        assert [m["tally"] for m in curve.values()] == [2 * step for step in curve]
    winner = served.leaders(id)[0]["trial_id"]
    assert len({m["luck"] for m in curves[winner][1].values()}) == 9
    (pid,) = {m["pid"] for _, curve in curves.values() for m in curve.values()}
    assert "[rank 1] at step 9" in served.logs(winner) and pid != os.getpid()


def test_a_clones_rate_holds_on_every_rank(served):
    scheduler = {"name": "pbt", "population": 3, "interval": 2, "mutate": "x"}
    id = served.submit(DDP, **TWO, scheduler=scheduler, limits={})
    assert served.ended(id)["counts"]["stopped"] > 0
    for leader in served.leaders(id):
        line = served.get(f"/trials/{leader['trial_id']}/lineage")["items"]
        rates = sum(each["params"]["x"] * (each["end_step"] - each["start_step"]) for each in line)
        assert leader["value"] == pytest.approx(2 * rates)


def test_a_fault_on_any_rank_ends_only_its_trial_and_says_why(served):
    mishaps = ["everywhere", "diverges", "raises", "leaves", "drifts", "none"]
    space = {"x": 0.1, "mishap": {"type": "choice", "values": mishaps}}
    id = served.submit(DDP, **TWO, space=space, sampler="grid", scheduler="full", max_steps=3)
    served.ended(id)
    trials = served.trials(id)
    assert [trial["reason"] for trial in trials[:3]] == [
        "ValueError: a bad parameter",
        "loss was NaN at step 1",
        "rank 1: KeyError: 'only here'",
    ]
    assert "rank 1 is at the function's end" in trials[3]["reason"]
    assert "its weights differ between ranks 0 and 1" in trials[4]["reason"]
    assert trials[5]["state"] == "completed"
    workers = [served.get(f"/trials/{t['id']}")["attempts"][0]["worker"] for t in trials]
    assert workers[0] == workers[1] == workers[2] != workers[3]


@pytest.mark.parametrize(
    ("kind", "rank", "blow"),
    [
        ("function", 1, signal.SIGKILL),
        ("function", 1, signal.SIGSTOP),
        ("command", 0, signal.SIGKILL),
        ("command", 1, signal.SIGSTOP),
    ],
)
def test_a_gang_that_loses_a_rank_stops_whole_and_resumes(served, tmp_path, kind, rank, blow):
    gate = tmp_path / "gate"
    gate.mkdir()
    code, changes = (DDP, {}) if kind == "function" else (COMMAND, command(str(gate)))
    id = served.submit(code, **TWO, **changes, space={"x": 0.5, "gate": str(gate)})
    pids = [
        int(eventually(lambda file=gate / str(n): file.exists() and file.read_text()))
        for n in (0, 1)
    ]
    if kind == "function":
        listening = [
            c for pid in pids for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"
        ]
        assert listening and {c.laddr.ip for c in listening} == {"127.0.0.1"}
    os.kill(pids[rank], blow)
    (gate / "open").touch()
    assert served.ended(id)["counts"]["completed"] == 1
    assert not any(map(is_alive, pids))
    attempts = served.get(f"/trials/{id}-0")["attempts"]
    assert [(a["start_step"], a["outcome"]) for a in attempts[-2:]] == [
        (3, "lost"),
        (3, "completed"),
    ]
    assert served.leaders(id)[0]["value"] == (9 if kind == "function" else 0.5)


@pytest.mark.parametrize("resumable", [True, False])
def test_a_command_gets_torchruns_variables_and_every_ranks_files(served, resumable):
    id = served.submit(COMMAND, **TWO, **command("slow", resumable), limits={"trials": 5})
    counts = served.ended(id)["counts"]
    assert counts["completed"] and counts["stopped"] == 5 - counts["completed"] > 0
    winner = served.leaders(id)[0]
    assert winner["value"] == winner["params"]["x"] and winner["metrics"]["port"] > 0
    stored = served.get(f"/trials/{winner['trial_id']}")["checkpoint_url"]
    assert sorted(os.listdir(stored)) == [".rungway-checksums.json", "0", "1"]


def test_a_command_fails_if_any_rank_does(served):
    id = served.submit(COMMAND, **TWO, **command("raises"), limits={"trials": 1})
    served.ended(id)
    assert served.trials(id)[0]["reason"].startswith("rank 1: the command exited with code 1")


NETS = """
    import random, torch
    from torch import nn

    class Noisy:
        def __len__(self): return 21
        def __getitem__(self, n):
            image = torch.full((1, 12, 12), n % 3.0) + torch.randn(1, 12, 12) * random.random()
            return image, n % 3

    def load(params): return Noisy(), Noisy()

    def build(params):
        norm = nn.Softmax(-1) if params.get("by_row") else nn.BatchNorm2d(4)
        convolutions = nn.Conv2d(1, 4, 3, padding=1), norm, nn.ReLU(), nn.Conv2d(4, 4, 3, 2)
        head = nn.Flatten(), nn.Linear(100, 8), nn.Tanh(), nn.Linear(8, 3)
        return nn.Sequential(*convolutions, *head)
"""
RECIPE = {
    "trial": {"recipe": {"model": "train:build", "data": "train:load", "precision": "float64"}},
    "metric": "val_loss",
    "max_steps": 4,
}


def test_a_search_changes_layout_twice_and_gives_the_numbers_of_one_process(served):
    space = {
        "lr": 0.05,
        "batch_size": 8,
        "clip_norm": 0.5,
        "lr_schedule": "cosine",
        "optimizer": "sgd",
        "momentum": 0.9,
    }
    solo = served.submit(NETS, **RECIPE, space=space)
    served.ended(solo)
    four = {"resources": {"ranks": 4, "cpus": 0.5}, "parallel": {"spatial": 2, "layer": 2}}
    id = served.submit(NETS, **RECIPE, space=space, **four, limits={"steps": 1})
    served.ended(id)
    other = served.project(**TWO, parallel={"tensor": 2})
    served.cli("extend", id, "--steps", "3", "--layout", other, "--wait")
    served.api.patch(
        f"/experiments/{id}", json={"limits": {"steps": 4}, "resources": {}}
    ).raise_for_status()
    assert served.ended(id)["warnings"] == []
    theirs = served.metrics(f"{solo}-0")
    assert served.metrics(f"{id}-0") == {n: pytest.approx(m, abs=1e-10) for n, m in theirs.items()}
    weights = [
        torch.load(served.get(f"/trials/{each}-0")["checkpoint_url"] + "/model.pt")
        for each in (id, solo)
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-10)


def test_a_layout_that_the_model_cannot_take_is_refused_by_check_and_by_the_trial(served):
    space = {"by_row": {"type": "choice", "values": [True, False]}}
    spec = served.project(
        NETS, **RECIPE, **TWO, parallel={"spatial": 2}, space=space, sampler="grid"
    )
    cause = "block 1 (Softmax): along the rows or columns, `softmax` cannot be split into tiles"
    assert cause in served.cli("check", spec, code=1).stderr
    id = served.cli("submit", spec).stdout.strip()
    assert served.ended(id)["counts"]["completed"] == 1
    assert served.trials(id)[0]["reason"].startswith(cause)


def test_a_gang_too_large_for_the_cluster_says_why_it_waits(served):
    id = served.submit(DDP, resources={"ranks": 1000})
    eventually(lambda: "room for a whole gang" in (served.experiment(id)["reason"] or ""))
    served.cli("cancel", id)


def test_the_resnet_example_learns_on_four_ranks(served):
    spec = served.example("resnet")
    board = json.loads(served.cli("run", spec, "--json").stdout)["items"]
    assert board[0]["step"] == 4 and board[0]["value"] > 0.8


def test_a_gang_has_its_interface_and_its_timeout_and_keeps_the_users_choice(served):
    code = """
    import os, torch, torch.distributed as dist

    def main(trial):
        groups = dist.group.WORLD, dist.new_group([0, 1])
        timeouts = {group._get_backend(torch.device("cpu")).options._timeout for group in groups}
        interface = os.environ["NCCL_SOCKET_IFNAME"]
        trial.report(loss=max(timeouts).total_seconds(), is_own=interface == "ib0")
        assert interface in ("ib0", os.environ["GLOO_SOCKET_IFNAME"])
    """
    for env in ({}, {"NCCL_SOCKET_IFNAME": "ib0"}):
        id = served.submit(code, **TWO, env=env, limits={"trials": 1}, max_steps=1)
        served.ended(id)
        (trial,) = served.trials(id)
        assert trial["state"] == "completed", trial["reason"]
        assert served.metrics(trial["id"])[1] == {"loss": 600, "is_own": bool(env)}


@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1)])
def test_a_trial_that_starts_the_worker_again_fails_and_names_ranks(served, ranks, rank):
    code = f"""
    import subprocess, sys, threading

    def main(trial):
        if trial.rank == {rank}:
            subprocess.Popen([sys.executable, "-m", sys.modules["__main__"].__spec__.name])
        threading.Event().wait()
    """
    id = served.submit(code, resources={"ranks": ranks}, limits={"trials": 1})
    served.ended(id)
    (trial,) = served.trials(id)
    assert trial["state"] == "failed" and "resources.ranks" in trial["reason"]
