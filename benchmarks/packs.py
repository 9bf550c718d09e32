"""Whole searches with packs, beside Ray Tune's, on the CPU and on a GPU.

Usage: python benchmarks/packs.py [searches] [auto] [data] [gpu_mlp] [gpu_lenet] [gpu_resnet]
FASHION_MNIST names the folder of that data set, where Debian's package is not installed.
docs/design/performance.md has the method.
"""

import functools
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch
from contenders import WORKLOADS, environment, scratch, service
from figures import print_table
from torch.utils.flop_counter import FlopCounterMode

import rungway
from rungway.common.processes import ProcessTree
from rungway.common.settings import read_settings
from rungway.search.seeds import derive_seed
from rungway.service.cluster.cluster import driver_environment
from rungway.trainers.recipes.models import build_model
from rungway.wire import ENDED

DEVICE = "cuda" if any(part.startswith("gpu_") for part in sys.argv[1:]) else "cpu"
GOAL = 0.9
BATCH = 128
DATA = {"digits": ((1, 8, 8), 1438), "fashion-mnist": ((1, 28, 28), 50_000)}
SGD = {
    "optimizer": "sgd",
    "lr": {"type": "float", "low": 1e-3, "high": 0.1, "log": True},
    "momentum": {"type": "float", "low": 0.5, "high": 0.95},
    "weight_decay": {"type": "float", "low": 1e-6, "high": 1e-3, "log": True},
    "batch_size": BATCH,
}


class Workload(NamedTuple):
    model: str
    data: str
    params: dict[str, Any]
    trials: int
    max_steps: int
    pack: int | str = "auto"

    def spec(self, **changes: Any) -> dict[str, Any]:
        recipe = {"model": self.model, "data": self.data}
        if self.data == "fashion-mnist" and "FASHION_MNIST" in os.environ:
            recipe["data_dir"] = os.path.abspath(os.environ["FASHION_MNIST"])
        return {
            "metric": "val_accuracy",
            "mode": "max",
            "max_steps": self.max_steps,
            "space": SGD | self.params,
            "trial": {"recipe": recipe},
            "scheduler": "full",
            "sampler": "random",
            "limits": {"trials": self.trials},
            "resources": {"gpus": int(DEVICE == "cuda")},
            "pack": self.pack,
        } | changes


ON_CPU = {
    "MLP 64-32-10, digits": Workload("mlp", "digits", {"width": 32, "depth": 1}, 600, 81),
    "MLP 64-128-128-10, digits": Workload("mlp", "digits", {}, 150, 81),
}
# `auto` does not pack on a GPU yet, so these name their sizes.
ON_GPU = {
    "MLP 784-256-256-10": Workload("mlp", "fashion-mnist", {"width": 256}, 512, 20, 256),
    "LeNet": Workload("lenet", "fashion-mnist", {}, 192, 10, 64),
    "ResNet-20": Workload("resnet", "fashion-mnist", {}, 32, 5, 16),
}
ON_GPU_EPOCHS = {"MLP 784-256-256-10": 12, "LeNet": 6, "ResNet-20": 2}  # for timing Tune


class Run(NamedTuple):
    seconds: float
    steps: int
    best: float
    to_goal: float | None
    details: Any = None


def on_rungway(spec: dict[str, Any], watch: Callable[[int], None] = lambda pid: None) -> Run:
    """From the POST to the leaderboard. The service and Ray are up, but no worker is."""
    with scratch() as folder, service(folder) as (url, pid):
        client = rungway.Client(url, (folder / "home/token").read_text())
        while not client.cluster()["nodes"]:
            time.sleep(0.1)
        began, to_goal = time.time(), None
        id = client.submit(spec)["id"]
        while (experiment := client.experiment(id))["state"] not in ENDED:
            if to_goal is None and any(
                each["value"] >= GOAL for each in client.leaderboard(id, by="best", limit=1)
            ):
                to_goal = time.time() - began
            watch(pid)
            time.sleep(0.25)
        assert experiment["state"] == "finished", experiment["reason"]
        best, seconds = client.leaderboard(id, limit=1)[0]["value"], time.time() - began
        return Run(seconds, experiment["steps"], best, to_goal, (experiment, [*client.trials(id)]))


def on_tune(workload: Workload, configurations: list[Any], actors: int, once: bool = False) -> Run:
    """`once`: a trial reports only at its end, which leaves little but its bare loop."""
    job = {
        "recipe": workload.spec()["trial"]["recipe"],
        "configurations": configurations,
        "max_steps": workload.max_steps,
        "seed": derive_seed(0, "data"),
        "device": DEVICE,
        "goal": GOAL,
        "actors": actors,
        "epochs_a_report": workload.max_steps if once else 1,
        "resources": {"cpu": 1, "gpu": math.floor(1000 / actors) / 1000 * (DEVICE == "cuda")},
    }
    with scratch() as folder:
        (folder / "job.json").write_text(json.dumps(job))
        own = environment(folder)
        command = [sys.executable, str(WORKLOADS / "recipe_on_tune.py"), str(folder)]
        env = driver_environment(read_settings(own), own)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(WORKLOADS), env.get("PYTHONPATH")]))
        with open(folder / "log", "w") as log:
            tree = ProcessTree(command, env, stdout=log, stderr=subprocess.STDOUT)
        try:
            if tree.root.wait():
                raise RuntimeError((folder / "log").read_text()[-4000:])
        finally:
            tree.kill()
        return Run(**json.loads((folder / "figures.json").read_text()))


def quickest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(20):
        began = time.perf_counter()
        work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


@functools.cache
def peak_rates() -> tuple[float, float]:
    side = 8192 if DEVICE == "cuda" else 2048
    matrix = torch.randn(side, side, device=DEVICE)
    source, target = torch.ones(2, 2**26, device=DEVICE)
    arithmetic = 2 * side**3 / quickest(lambda: matrix @ matrix)
    return arithmetic, 2 * source.nbytes / quickest(lambda: target.copy_(source))


def shares_of_peak(workload: Workload) -> Callable[[float], str]:
    """From updates a second, to shares of a large product's rate and of a large copy's."""
    shape = DATA[workload.data][0]
    model = build_model(workload.model, workload.params, shape, 10)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(BATCH, *shape)).sum().backward()
    # At the least, the batch is read, and the weights and their momentum are read and written.
    moved = 4 * BATCH * math.prod(shape) + 4 * sum(each.nbytes for each in model.parameters())
    (arithmetic, memory), operations = peak_rates(), counter.get_total_flops()
    return lambda rate: f"{rate * operations / arithmetic:.0%}, {rate * moved / memory:.0%}"


def searches() -> None:
    rows = []
    for name, workload in ON_CPU.items():
        ours = on_rungway(workload.spec())
        experiment, trials = ours.details
        configurations = [trial["params"] for trial in trials]
        actors = os.cpu_count() or 1
        runs = {
            "Rungway": ours,
            "Ray Tune": on_tune(workload, configurations, actors),
            "Ray Tune, one report a trial": on_tune(workload, configurations, actors, once=True),
        }
        shares, batches = shares_of_peak(workload), math.ceil(DATA[workload.data][1] / BATCH)
        for tool, run in runs.items():
            rate = run.steps * batches / run.seconds
            ratio = ours.steps / ours.seconds / (run.steps / run.seconds)
            to_goal = f"{run.to_goal:.1f}" if run.to_goal else "never"
            figures = [f"{run.seconds:.1f}", f"{rate:,.0f}", f"{ratio:.2f}", f"{run.best:.4f}"]
            rows.append([name, tool, *figures, to_goal, shares(rate)])
        print(f"{name}: {experiment['packing']}", flush=True)
    header = ["Search", "Tool", "Seconds", "Updates/s", "Rungway's lead", "Best", "Seconds to 90%"]
    print_table(f"Whole searches on {DEVICE}", [*header, "Share of arithmetic, memory"], rows)


def on_gpu(name: str) -> None:
    """Rungway's whole search, beside the rate that Tune's actors keep up once they are running.

    Tune's whole search would take many times longer. Leaving out its start-up only favours it.
    """
    workload = ON_GPU[name]
    ours = on_rungway(workload.spec())
    experiment, trials = ours.details
    configurations = [trial["params"] for trial in trials]
    shares, batches = shares_of_peak(workload), math.ceil(DATA[workload.data][1] / BATCH)
    rate = ours.steps * batches / ours.seconds
    print(
        f"{name}: {experiment['packing']}; {ours.seconds:.1f} s; best {ours.best:.4f}", flush=True
    )
    rows = [["Rungway, start-up included", f"{rate:,.0f}", "", shares(rate)]]
    for actors in sorted({min(count, os.cpu_count() or 1) for count in (4, 12)}):
        short = workload._replace(max_steps=min(workload.max_steps, ON_GPU_EPOCHS[name]))
        epochs = on_tune(short, configurations[:actors], actors).details
        theirs = actors * batches / statistics.median(epochs)
        figures = [f"{theirs:,.0f}", f"{rate / theirs:.2f}", shares(theirs)]
        rows.append([f"Ray Tune, {actors} actors", *figures])
    header = ["Tool", "Updates/s", "Rungway's lead", "Share of arithmetic, memory"]
    print_table(f"{name} on {torch.cuda.get_device_name()}", header, rows)


def auto() -> None:
    widths = {"width": {"type": "int", "low": 32, "high": 256}}
    small = Workload("mlp", "digits", {"width": 32, "depth": 1}, 2500, 27)
    specs = {
        "MLP 784-256-10": Workload(
            "mlp", "fashion-mnist", {"width": 256, "depth": 1}, 32, 4
        ).spec(),
        "LeNet": Workload("lenet", "fashion-mnist", {}, 8, 2).spec(),
        "MLPs of 225 widths": Workload("mlp", "digits", widths, 150, 27).spec(),
        "MLP 64-32-10, ASHA and the default sampler": small.spec(scheduler="asha", sampler="auto"),
    }
    rows = []
    for name, spec in specs.items():
        # In the order A B B A, a steady drift in the machine's speed hits both alike.
        runs = [on_rungway(spec | {"pack": pack}) for pack in ("auto", False, False, "auto")]
        packed, plain = (sum(run.seconds for run in pair) for pair in (runs[::3], runs[1:3]))
        times = ", ".join(f"{run.seconds:.0f}" for run in runs)
        steps = ", ".join(f"{run.steps}" for run in runs)
        rows.append([name, times, steps, f"{packed / plain:.2f}", runs[0].details[0]["packing"]])
        print(*rows[-1], sep="; ", flush=True)
    header = [
        "Search",
        "Seconds: auto, false, false, auto",
        "Steps",
        "Time over false's",
        "Packing",
    ]
    print_table("`pack: auto` beside `pack: false`", header, rows)


def data() -> None:
    most = {"workers": 0, "mapped": 0, "held": 0}
    watched_at = time.time()

    def watch(pid: int) -> None:
        nonlocal watched_at
        if time.time() - watched_at < 10:
            return
        watched_at, maps = time.time(), []
        for process in psutil.Process(pid).children(recursive=True):
            try:
                maps += [m for m in process.memory_maps() if "rungway-data" in m.path]
            except psutil.Error:
                continue
        for name, now in zip(
            most, (len(maps), sum(m.rss for m in maps), sum(m.pss for m in maps)), strict=True
        ):
            most[name] = max(most[name], now)

    resources = {"cpus": (os.cpu_count() or 1) / 8, "gpus": (DEVICE == "cuda") / 8}
    rows = []
    for name, workload in {
        "MLP 784-256-256-10": Workload("mlp", "fashion-mnist", {"width": 256}, 16, 6, 1),
        "LeNet": Workload("lenet", "fashion-mnist", {}, 8, 2, 1),
    }.items():
        most = dict.fromkeys(most, 0)
        experiment, _ = on_rungway(workload.spec(resources=resources), watch).details
        sizes = [f"{most[kind] / 1e6:.0f}" for kind in ("mapped", "held")]
        rows.append([name, most["workers"], *sizes, f"{experiment['data_wait']:.1%}"])
    header = ["Search", "Workers", "MB that they see", "MB in memory", "Waiting for data"]
    print_table("Eight workers on Fashion-MNIST", header, rows)


if __name__ == "__main__":
    benchmarks = {run.__name__: run for run in (searches, auto, data)}
    by_default = list(benchmarks)
    for name, workload in ON_GPU.items():
        benchmarks[f"gpu_{workload.model}"] = functools.partial(on_gpu, name)
    if unknown := set(sys.argv[1:]) - benchmarks.keys():
        sys.exit(f"there is no benchmark {min(unknown)!r}; use {', '.join(benchmarks)}")
    for name in sys.argv[1:] or by_default:
        benchmarks[name]()
