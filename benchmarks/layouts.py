"""The planner against trying every layout, and what elastic scaling does for a search.

Usage: python benchmarks/layouts.py [planner] [elastic_scaling] [simulated]
"""

import contextlib
import itertools
import json
import math
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from contenders import RUNGWAY, environment, scratch
from figures import differences, figure, print_table
from parallel import MIB, TASK, epoch_of, on_ranks, split
from torch import nn

import rungway
from rungway.common.storage import open_storage
from rungway.common.templates import as_yaml
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.distributed import broadcast_from_rank_zero, run_on_rank_zero
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.planner import Planner, PlannerContext
from rungway.trainers.parallel.layouts.ranking import Ranker
from rungway.trainers.parallel.task import Epoch
from rungway.trainers.recipes.models import build_model

# The planner

UPDATES, CLOSEST, ROUNDS = 5000, 6, 15


def text_of(samples: int, context: int, letters: int) -> Epoch:
    inputs, targets = torch.randint(letters, (2, samples, context))
    return Epoch([torch.arange(samples)], lambda rows: (inputs[rows], targets[rows]))


MODELS: dict[str, tuple[str, dict[str, Any], tuple[int, ...], int, Callable[[], Epoch]]] = {
    "wide MLP": ("mlp", {"width": 1536, "depth": 4}, (784,), 10, lambda: epoch_of(32, 784)),
    "ResNet-14": ("resnet", {"depth": 14}, (3, 64, 64), 10, lambda: epoch_of(16, 3, 64, 64)),
    "Transformer": (
        *("transformer", {"width": 128, "depth": 4, "heads": 4}, (64,), 96),
        lambda: text_of(16, 64, 96),
    ),
}


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    return build_model(*MODELS[name][:4])


def update_seconds(name: str, epoch: Epoch, blocks: list[Any], rounds: int) -> list[float]:
    """The layouts take turns, so that each round meets the machine at one speed."""
    twice = Epoch([epoch.batches[0]] * 2, epoch.load)
    with contextlib.ExitStack() as cleanup:
        learners = [split(build(name), epoch, **block) for block in blocks]
        seconds: list[list[float]] = [[] for _ in blocks]
        for learner in learners:
            cleanup.callback(learner.close)
            learner.train(epoch)
        for _, (learner, own) in itertools.product(
            range(rounds), zip(learners, seconds, strict=True)
        ):
            began = time.perf_counter()
            learner.train(twice)
            own.append((time.perf_counter() - began) / 2)
    return broadcast_from_rank_zero(list(map(statistics.median, seconds)))


def peak_bytes(name: str, epoch: Epoch, block: Any) -> int:
    """All that torch's allocator holds at the worst moment of a second update, weights too."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        learner = split(build(name), epoch, **block)
        learner.train(epoch)
        with torch.autograd.profiler.record_function("update"):
            learner.train(epoch)
    learner.close()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    held = list(itertools.accumulate(e.nbytes() * (e.name() == "[memory]") for e in events))
    peak = torch.tensor(max(held[[event.name() for event in events].index("update") :]))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def judge(name: str, folder: str) -> list[object]:
    torch.manual_seed(0)
    epoch, ranks, began = MODELS[name][4](), dist.get_world_size(), time.perf_counter()
    facts = PlannerContext(Profiles(open_storage(folder)), {}, "benchmark", 0, UPDATES)
    planner = Planner(build(name), TASK, epoch, ranks, facts)
    with contextlib.redirect_stdout(None):
        pick = planner.choose(worker_failures=0)
    planning, predicted = time.perf_counter() - began, planner.preview()["layouts"][0]["memory"]
    every = run_on_rank_zero(
        lambda: Ranker(build(name), TASK, epoch, ranks, CommunicationCost(), math.inf).rank()
    )
    blocks = [layout["parallel"] for layout in every["layouts"]]
    rough = [update_seconds(name, epoch, [block], 2)[0] for block in blocks]
    closest = [blocks[at] for at in sorted(range(len(blocks)), key=rough.__getitem__)[:CLOSEST]]
    finalists = [pick, *(b for b in [{"data": ranks}, *closest] if b != pick)]
    seconds = update_seconds(name, epoch, finalists, ROUNDS)
    by_data, peak = seconds[finalists.index({"data": ranks})], peak_bytes(name, epoch, pick)
    errors = [
        abs(layout["memory"] / peak_bytes(name, epoch, layout["parallel"]) - 1)
        for layout in random.Random(0).sample(every["layouts"], 10)
    ]
    return [
        *(name, ranks, len(blocks), f"{planning:.0f} s", as_yaml(pick), f"{1e3 * seconds[0]:.0f}"),
        *(f"{seconds[0] / min(seconds):.2f}", f"{by_data / min(seconds):.2f}"),
        f"{predicted / MIB:.1f} for {peak / MIB:.1f} ({predicted / peak - 1:+.0%})",
        f"{statistics.median(errors):.0%}, {max(errors):.0%}",
    ]


def planner() -> None:
    def rows() -> Iterator[list[object]]:
        for ranks, name in itertools.product((2, 4), MODELS):
            with scratch() as folder:
                yield on_ranks(ranks, judge, name, str(folder))[0]

    header = ["Model", "Ranks", "Layouts", "Planning", "Pick", "ms", "Over the best"]
    header += ["`data` over the best", "Pick's memory, MiB", "Ten others' error: median, worst"]
    print_table("The planner's pick, against trying every layout", header, rows())


# Elastic scaling

REPEATS, SEEDS = 3, 20
SEARCH = {
    "metric": "val_loss",
    "max_steps": 81,
    "space": {"lr": {"type": "float", "low": 1e-4, "high": 3e-2, "log": True}},
    "sampler": "random",
}


def elastic_scaling() -> None:
    model = {"depth": 14, "width": 32, "batch_size": 256}
    spec = SEARCH | {
        "trial": {"recipe": {"model": "resnet", "data": "digits"}},
        "space": SEARCH["space"] | model,
        "scheduler": {"name": "asha", "eta": 9},
        "limits": {"trials": 9},
    }
    seconds: dict[str, list[float]] = {"1": [], "{min: 1, max: 2}": []}
    for seed in range(REPEATS):
        for ranks, own in zip((1, {"min": 1, "max": 2}), seconds.values(), strict=True):
            with scratch() as folder:
                file = folder / "spec.yaml"
                file.write_text(json.dumps(spec | {"seed": seed, "resources": {"ranks": ranks}}))
                run = partial(
                    subprocess.run, env=environment(folder), capture_output=True, check=True
                )
                if ranks != 1:
                    run([*RUNGWAY, "tune-collectives", "--ranks", "2"])
                began = time.perf_counter()
                run([*RUNGWAY, "run", file])
                own.append(time.perf_counter() - began)
    print_table(
        "ASHA on a ResNet-14, on two cores: seconds of `rungway run`, seed by seed",
        ["ranks", "Seconds"],
        ([name, ", ".join(f"{each:.0f}" for each in own)] for name, own in seconds.items()),
    )


def curve(params: dict[str, float], seed: int) -> Iterator[tuple[float, float]]:
    luck = random.Random(seed)
    pace = 60 * luck.lognormvariate(0, 0.3)
    for step in itertools.count(1):
        yield (math.log10(params["lr"]) + 2.5) ** 2 + 1 / step + luck.gauss(0, 0.02), pace


def simulated() -> None:
    def minutes(ranks: object, speedup: float) -> list[float]:
        spec = SEARCH | {"limits": {"trials": 256}, "resources": {"ranks": ranks}}
        runs = (
            rungway.simulate(spec | {"seed": seed}, curve, 64, speedup=speedup)
            for seed in range(SEEDS)
        )
        return [reports[-1].time / 60 for reports in runs]

    narrow = minutes(1, 1)
    rows = [["1", "", figure(narrow), ""]]
    for speedup in (1.2, 1.5, 1.8):
        wide = minutes({"min": 1, "max": 8}, speedup)
        rows.append(["{min: 1, max: 8}", speedup, figure(wide), figure(differences(narrow, wide))])
    print_table(
        f"Simulated: ASHA with 256 trials on 64 workers, over {SEEDS} seeds",
        ["ranks", "Assumed gain from twice the ranks", "Minutes", "Saved"],
        rows,
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (planner, elastic_scaling, simulated)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
