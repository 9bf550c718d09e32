"""Whole searches with packs, beside Ray Tune's, on the CPU and on a GPU.

Usage: python benchmarks/packs.py [searches | default_mlp] [auto] [data]
       python benchmarks/packs.py [gpu_mlp] [gpu_lenet] [gpu_resnet] [--small | --rehearsal]
Each gpu_ part takes under 8 minutes. `--small` shortens it, and `--rehearsal` runs it on the CPU.
FASHION_MNIST names the folder of that data set, where Debian's package is not installed. With
neither, the gpu_ parts make up images of the same shape, which train at the same rate.
docs/design/performance.md has the method.
"""

import functools
import math
import os
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from contenders import run_on_tune, scratch, service
from figures import print_table
from torch.utils.flop_counter import FlopCounterMode

import rungway
from rungway.search.seeds import derive_seed
from rungway.trainers.parallel.backends import cuda_flags
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.supervised.datasets import DEBIAN_FASHION_MNIST
from rungway.wire import ENDED, Experiment

SIZE = next((part for part in sys.argv[1:] if part in ("--small", "--rehearsal")), None)
IS_REHEARSAL = SIZE == "--rehearsal"
DEVICE = "cuda" if any(p.startswith("gpu_") for p in sys.argv[1:]) and not IS_REHEARSAL else "cpu"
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
        recipe: dict[str, Any] = {"model": self.model, "data": self.data}
        if DEVICE == "cuda":  # Tune's trials get the same.
            recipe |= {"precision": "tf32", "cudnn_benchmark": True}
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


class GpuPart(NamedTuple):
    """These name their packs' sizes, since `auto` waits for `rungway doctor` on a GPU."""

    workload: Workload
    small: tuple[int, int]
    """The trials and epochs under `--small`."""
    target: float


ON_GPU = {
    "MLP 784-256-256-10": GpuPart(
        Workload("mlp", "fashion-mnist", {"width": 256}, 1024, 20, 256), (256, 20), 15
    ),
    "LeNet": GpuPart(Workload("lenet", "fashion-mnist", {}, 192, 10, 64), (64, 8), 6),
    "ResNet-20": GpuPart(Workload("resnet", "fashion-mnist", {}, 32, 5, 16), (16, 2), 2.5),
}


class Allowance(NamedTuple):
    """The seconds that each side may take, which keep a part within its time on any GPU."""

    search: float
    actors: tuple[int, ...]
    window: float
    """How long Tune is timed, once all its actors are training."""
    tune: float


ALLOWANCE = {
    None: Allowance(180, (12, 4), 20, 110),
    "--small": Allowance(45, (12,), 5, 70),
    "--rehearsal": Allowance(180, (2,), 2, 180),
}[SIZE]


class Run(NamedTuple):
    seconds: float
    steps: int
    best: float
    to_goal: float | None
    details: Any = None


def on_rungway(
    spec: dict[str, Any], watch: Callable[[int, Experiment, float], object] = lambda *_: None
) -> Run:
    """From the POST to the leaderboard. The service and Ray are up, but no worker is.

    `watch` gets the service's process id, the experiment and the seconds. It can return True to
    cut the search short.
    """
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
            if watch(pid, experiment, time.time() - began):
                break
            time.sleep(0.25)
        leaders, seconds = client.leaderboard(id, limit=1), time.time() - began
        trials = [*client.trials(id)]
        is_cut = experiment["state"] not in ENDED
        if not (leaders and (is_cut or experiment["state"] == "finished")):
            logs = client.logs(trials[0]["id"])[-3000:] if trials else ""
            raise RuntimeError(f"{experiment | {'spec': None}}\n{trials[:1]}\n{logs}")
        if is_cut:
            client.cancel(id)
        return Run(seconds, experiment["steps"], leaders[0]["value"], to_goal, (experiment, trials))


def on_tune(workload: Workload, configurations: list[Any], actors: int, once: bool = False) -> Run:
    """`once`: a trial reports only at its end, which leaves little but its bare loop."""
    epochs = workload.max_steps if once else 1
    return Run(**run_tune(workload, configurations, actors, epochs_a_report=epochs))


def run_tune(
    workload: Workload,
    configurations: list[Any],
    actors: int,
    timeout: float | None = None,
    **changes: Any,
) -> dict[str, Any]:
    job = {
        "recipe": workload.spec()["trial"]["recipe"],
        "configurations": configurations,
        "max_steps": workload.max_steps,
        "seed": derive_seed(0, "data"),
        "device": DEVICE,
        "goal": GOAL,
        "actors": actors,
        "epochs_a_report": 1,
        "resources": {"cpu": 1, "gpu": math.floor(1000 / actors) / 1000 * (DEVICE == "cuda")},
    } | changes
    return run_on_tune("recipe_on_tune.py", job, timeout)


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
    with cuda_flags(allows_tf32=DEVICE == "cuda", benchmark=None):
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


def searches(*names: str) -> None:
    rows = []
    for name in names or ON_CPU:
        workload = ON_CPU[name]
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


def make_up_images(folder: Path, count: int) -> None:
    """Write IDX files like Fashion-MNIST's. An image is its class's pattern under noise."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(10, (count,), generator=generator)
    patterns, noise = (
        torch.randint(most, (rows, 28, 28), generator=generator, dtype=torch.uint8)
        for most, rows in ((56, 10), (200, count))
    )
    for name, values in {"images-idx3": patterns[labels] + noise, "labels-idx1": labels}.items():
        header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
        (folder / f"train-{name}-ubyte").write_bytes(header + values.byte().numpy().tobytes())


def on_gpu(name: str) -> None:
    part = ON_GPU[name]
    trials, epochs = {None: part.workload[3:5], "--small": part.small, "--rehearsal": (4, 3)}[SIZE]
    workload = part.workload._replace(trials=trials, max_steps=epochs)
    images, before = 300 if IS_REHEARSAL else 60_000, dict(os.environ)
    with scratch() as folder:
        if IS_REHEARSAL or not os.path.isdir(os.environ.get("FASHION_MNIST", DEBIAN_FASHION_MNIST)):
            print(f"{name}: the images are made up, so the accuracy means nothing", flush=True)
            make_up_images(folder, images)
            os.environ["FASHION_MNIST"] = str(folder)
        try:
            beside_tune(name, workload, math.ceil(images * 5 / 6 / BATCH), part.target)
        finally:
            os.environ.pop("FASHION_MNIST", None)
            os.environ.update(before)


def beside_tune(name: str, workload: Workload, batches: int, target: float) -> None:
    """Rungway's whole search, beside the rate that Tune's actors keep up once they are running.

    Tune's whole search would take many times longer, so it is projected from that rate and its
    start-up. Its best number of actors counts.
    """

    def say(text: str) -> None:
        print(f"{name}: {text}", flush=True)

    progress: list[tuple[float, int]] = []
    said_at = 0.0

    def watch(_: int, experiment: Experiment, seconds: float) -> bool:
        nonlocal said_at
        if experiment["steps"] > (progress[-1][1] if progress else 0):
            progress.append((seconds, experiment["steps"]))
        if seconds > said_at + 10:
            said_at = seconds
            say(f"{experiment['steps']} epochs after {seconds:.0f} s; {experiment['packing']}")
        return seconds > ALLOWANCE.search

    say(f"{workload.trials} trials of {workload.max_steps} epochs on {DEVICE}")
    ours = on_rungway(workload.spec(), watch)
    experiment, trials = ours.details
    updates, ending = ours.steps * batches, experiment["state"].replace("running", "cut short")
    whole = updates / ours.seconds
    say(f"{ending}; {experiment['counts']}; best {ours.best:.4f}; {experiment['packing']}")
    say(f"Rungway, start-up included: {whole:,.0f} updates/s over {ours.seconds:.1f} s")
    running = whole
    if len(progress) > 1:
        (first_at, first), (last_at, last) = progress[0], progress[-1]
        running = (last - first) * batches / (last_at - first_at)
        say(f"Rungway, from its first result at {first_at:.1f} s: {running:,.0f} updates/s")
    rates = []
    for actors in dict.fromkeys(min(n, os.cpu_count() or 1) for n in ALLOWANCE.actors):
        configurations = [trials[at % len(trials)]["params"] for at in range(actors)]
        found = run_tune(workload, configurations, actors, ALLOWANCE.tune, window=ALLOWANCE.window)
        steady, start = found["epochs_a_second"] * batches, found["start_up"]
        rates.append((steady, updates / (start + updates / steady)))
        say(
            f"Ray Tune, {actors} actors, after a start-up of {start:.1f} s: {steady:,.0f} updates/s"
        )
        steady, projected = map(max, zip(*rates, strict=True))
        say(
            f"Rungway's lead (target {target}): {whole / projected:.2f} over Tune's projected "
            f"whole search, {running / steady:.2f} with no start-up on either side, and "
            f"{whole / steady:.2f} with only Rungway's"
        )
    if DEVICE == "cuda":  # This comes last, so that no other context is on the GPU before.
        shares = shares_of_peak(workload)(running)
        say(f"shares of the arithmetic and the memory of {torch.cuda.get_device_name()}: {shares}")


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

    def watch(pid: int, *_: object) -> None:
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
    benchmarks["default_mlp"] = functools.partial(searches, "MLP 64-128-128-10, digits")
    for name, part in ON_GPU.items():
        benchmarks[f"gpu_{part.workload.model}"] = functools.partial(on_gpu, name)
    chosen = [name for name in sys.argv[1:] if name != SIZE]
    if unknown := set(chosen) - benchmarks.keys():
        sys.exit(f"there is no benchmark {min(unknown)!r}; use {', '.join(benchmarks)}")
    if SIZE and not (chosen and all(name.startswith("gpu_") for name in chosen)):
        sys.exit(f"{SIZE} is only for the gpu_ parts; name one of them")
    if DEVICE == "cuda" and not torch.cuda.device_count():
        sys.exit("torch sees no GPU; add --rehearsal to run on the CPU")
    for name in chosen or by_default:
        benchmarks[name]()
