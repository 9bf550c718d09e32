"""The hybrid-parallel trainer: step times beside torch's own, memory, and idle time.

Usage: python benchmarks/parallel.py [steps] [memory] [idle] [search]
"""

import contextlib
import functools
import itertools
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from contenders import RUNGWAY, environment, scratch, service
from figures import print_table
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from rungway.trainers.parallel.hybrid import HybridTrainer
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.pipeline import TraceEvent
from rungway.trainers.parallel.task import LOSSES, Epoch, Loss, Task
from rungway.trainers.recipes.models import build_model
from rungway.trainers.recipes.supervised.optimization import build_optimizer

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests/support"))
from ranks import on_ranks  # noqa: E402

MIB = 2**20
SGD = functools.partial(build_optimizer, params={"optimizer": "sgd", "lr": 0.01, "momentum": 0.9})
TASK = Task(Loss(LOSSES["cross_entropy"]), SGD, torch.device("cpu"))
Step = Callable[[], object]


def epoch_of(samples: int, *shape: int, batches: int = 1) -> Epoch:
    torch.manual_seed(0)
    inputs, targets = torch.randn(samples, *shape), torch.randint(10, (samples,))
    return Epoch([torch.arange(samples)] * batches, lambda rows: (inputs[rows], targets[rows]))


def split(model: nn.Module, epoch: Epoch, **parallel: Any) -> HybridTrainer:
    return HybridTrainer(model, Layout.of(parallel, dist.get_world_size()), TASK, epoch)


# Step times

WIDTH, BLOCKS, BATCH, MICROBATCHES, ROUNDS = 512, 8, 4096, 16, 40


def mlp() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(BLOCKS))
    return nn.Sequential(*blocks)


def torch_ddp(epoch: Epoch) -> Step:
    model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=True)
    optimizer, rows = SGD(model.parameters()), epoch.batches[0].chunk(2)[dist.get_rank()]

    def step() -> None:
        for left, part in zip(range(MICROBATCHES, 0, -1), rows.chunk(MICROBATCHES), strict=True):
            inputs, targets = epoch.load(part)
            with model.no_sync() if left > 1 else contextlib.nullcontext():
                (TASK.loss(model(inputs), targets) / MICROBATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def torch_1f1b(epoch: Epoch) -> Step:
    rank = dist.get_rank()
    half = mlp()[rank * BLOCKS // 2 :][: BLOCKS // 2]
    optimizer = SGD(half.parameters())
    schedule = Schedule1F1B(PipelineStage(half, rank, 2, TASK.device), MICROBATCHES, TASK.loss)

    def step() -> None:
        inputs, targets = epoch.load(epoch.batches[0])
        if rank:
            schedule.step(target=targets, return_outputs=False)
        else:
            schedule.step(inputs)
        optimizer.step()
        optimizer.zero_grad()

    return step


def one_rank(epoch: Epoch) -> Step:
    model = mlp()
    optimizer = SGD(model.parameters())

    def step() -> None:
        for part in epoch.batches[0].chunk(MICROBATCHES):
            inputs, targets = epoch.load(part)
            (TASK.loss(model(inputs), targets) / MICROBATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def time_steps() -> dict[str, list[float]]:
    """The contenders take turns, so that each round meets the machine at one speed."""
    epoch = epoch_of(BATCH, WIDTH)
    data = split(mlp(), epoch, data=2, microbatches=MICROBATCHES)
    staged = split(mlp(), epoch, layer=2, cuts=[BLOCKS // 2], microbatches=MICROBATCHES)
    contenders = {
        "one rank": one_rank(epoch) if dist.get_rank() == 0 else lambda: None,
        "two halves that never talk": one_rank(epoch_of(BATCH // 2, WIDTH)),
        "torch's DDP": torch_ddp(epoch),
        "data": lambda: data.train(epoch),
        "torch's 1F1B": torch_1f1b(epoch),
        "1f1b": lambda: staged.train(epoch),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, step) in itertools.product(range(ROUNDS + 2), contenders.items()):
        dist.barrier()
        began = time.perf_counter()
        step()
        dist.barrier()
        seconds[name].append(time.perf_counter() - began)
    return {name: times[2:] for name, times in seconds.items()}


def steps() -> None:
    seconds = on_ranks(2, time_steps)[0]

    def ratio(name: str, other: str) -> str:
        ratios = [a / b for a, b in zip(seconds[name], seconds[other], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        return f"{middle:.2f} ({low:.2f} to {high:.2f})"

    peers = {"data": "torch's DDP", "1f1b": "torch's 1F1B"}
    print_table(
        f"A step on two ranks: medians of {ROUNDS} rounds, with quartiles",
        ["Trainer", "ms", "Over torch's", "Speed-up", "Best ms"],
        (
            [
                name,
                f"{1000 * statistics.median(times):.0f}",
                ratio(name, peers[name]) if name in peers else "",
                ratio("one rank", name),
                f"{1000 * min(times):.0f}",
            ]
            for name, times in seconds.items()
        ),
    )


# Memory

SIDE, CAP = 1024, 1536 * MIB


def resnet_step(tiles: int) -> Step:
    epoch = epoch_of(2, 3, SIDE, SIDE)
    model = build_model("resnet", {"depth": 14}, (3, SIDE, SIDE), 10)
    learner = split(model, epoch, spatial=tiles) if tiles > 1 else SingleProcessLearner(model, TASK)
    return lambda: learner.train(epoch)


def peak_bytes(tiles: int) -> int:
    """The most that torch's allocator holds in a step, over what it held before."""
    step = resnet_step(tiles)
    step()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def under_cap(tiles: int) -> str:
    """The cap holds from before the model is built, so planning must keep to it too."""
    limit = psutil.Process().memory_info().data + CAP
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        step = resnet_step(tiles)
        step(), step()
    except RuntimeError as error:
        if tiles > 1 or "allocate" not in str(error):
            raise
        return "out of memory"
    return "trains"


def memory() -> None:
    peaks = {tiles: max(on_ranks(tiles, peak_bytes, tiles)) for tiles in (1, 4)}
    print_table(
        f"ResNet-14 on two images of {SIDE} x {SIDE}",
        ["Tiles", "Peak of the largest rank, MiB", "Share", f"With {CAP // MIB} MiB to spare"],
        (
            [n, peak // MIB, f"{peak / peaks[1]:.3f}", on_ranks(n, under_cap, n)[0]]
            for n, peak in peaks.items()
        ),
    )


# Idle time

STAGES, MICROS, STALE_BATCHES, BLOCK_SECONDS = 4, 8, 4, 0.05
SCHEDULES: dict[str, tuple[dict[str, Any], str, float]] = {
    "gpipe": ({"schedule": "gpipe"}, "(p - 1) / (m + p - 1)", 3 / (MICROS + 3)),
    "1f1b": ({}, "(p - 1) / (m + p - 1)", 3 / (MICROS + 3)),
    "interleaved": ({"schedule": "interleaved"}, "(p - 1) / (vm + p - 1)", 3 / (2 * MICROS + 3)),
    "bidirectional": ({"bidirectional": True}, "(p - 2) / (1.5m + p - 2)", 2 / (1.5 * MICROS + 2)),
    "pipedream": (
        {"schedule": "pipedream"},
        "(p - 1) / (bm + p - 1)",
        3 / (STALE_BATCHES * MICROS + 3),
    ),
}


class Sleeper(nn.Linear):
    """Takes time without a core, as if each rank had a device. Backward takes twice as long."""

    def forward(self, inputs: Tensor) -> Tensor:
        time.sleep(BLOCK_SECONDS)
        outputs = super().forward(inputs)
        if outputs.requires_grad:
            outputs.register_hook(lambda _: time.sleep(2 * BLOCK_SECONDS))
        return outputs


def trace(parallel: dict[str, Any]) -> list[TraceEvent]:
    schedule = parallel.get("schedule")
    epoch = epoch_of(64, 10, batches=STALE_BATCHES if schedule == "pipedream" else 1)
    model = nn.Sequential(*(Sleeper(10, 10) for _ in range(2 * STAGES)))
    every = 1 if schedule == "interleaved" else 2
    cuts = range(every, len(model), every)
    learner = split(model, epoch, layer=STAGES, microbatches=MICROS, cuts=cuts, **parallel)
    learner.local_model.pipeline.trace = spans = []
    dist.barrier()
    learner.train(epoch)
    return spans


def idle() -> None:
    rows, events = [], []
    for process, (name, (parallel, formula, expected)) in enumerate(SCHEDULES.items()):
        spans = [
            (r, span) for r, own in enumerate(on_ranks(STAGES, trace, parallel)) for span in own
        ]
        began, ended = min(s.start for _, s in spans), max(s.end for _, s in spans)
        share = 1 - sum(s.end - s.start for _, s in spans) / (STAGES * (ended - began))
        rows.append([name, f"{share:.3f}", formula, f"{expected:.3f}"])
        events.append({"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}})
        events += [
            {
                "ph": "X",
                "pid": process,
                "tid": STAGES * process + rank,
                "name": f"{action.kind} {action.microbatch}",
                "ts": round(1e6 * (start - began)),
                "dur": int(1e6 * (end - start)),
                "args": action._asdict(),
            }
            for rank, (action, start, end) in spans
        ]
    file = ROOT / "build/schedules.json"
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"traceEvents": events}))
    print_table(
        f"Idle share, p = {STAGES} and m = {MICROS}; open {file.relative_to(ROOT)} in Perfetto",
        ["Schedule", "Measured", "Formula", "which gives"],
        rows,
    )


def search() -> None:
    with scratch() as folder, service(folder):
        began = time.perf_counter()
        command = [*RUNGWAY, "run", str(ROOT / "examples/resnet/spec.yaml"), "--json"]
        run = subprocess.run(command, env=environment(folder), capture_output=True, check=True)
        seconds = time.perf_counter() - began
    print_table(
        f"ASHA on a ResNet over four ranks: {seconds:.0f} s from POST to leaderboard",
        ["Trial", "Step", "Accuracy"],
        ([e["number"], e["step"], f"{e['value']:.3f}"] for e in json.loads(run.stdout)["items"]),
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, memory, idle, search)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
