"""A small Llama from transformers: its updates beside torch's, its memory, and the planner's pick.

Usage: python benchmarks/llama.py [--tiny] [steps] [memory] [planner]

`--tiny` only shows that the parts run.
"""

import contextlib
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_trial
import torch
import torch.distributed as dist
from contenders import RUNGWAY, environment, scratch
from figures import print_table
from llama_trial import adamw, idle_bytes, llama, own_loss, peak_bytes, text
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import rungway
from rungway.common.templates import as_yaml
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.distributed import broadcast_from_rank_zero, run_on_rank_zero
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.planner import Planner, PlannerContext
from rungway.trainers.parallel.layouts.ranking import Ranker
from rungway.trainers.parallel.task import BatchLoss, Epoch, Task
from rungway.trainers.recipes.models import build_model

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from ranks import on_ranks

MIB, CPU = 2**20, torch.device("cpu")
Step = Callable[[], object]


class Scale(NamedTuple):
    """The sizes of the models, as width, layers and words, and how much is measured."""

    timed: tuple[int, int, int] = (256, 4, 1024)
    weighed: tuple[int, int, int] = (1024, 8, 4096)
    samples: int = 16
    length: int = 64
    step_rounds: int = 30
    planner_rounds: int = 12
    runs: int = 3
    most_microbatches: int = 8


TINY = Scale((32, 4, 64), (32, 4, 64), 8, 8, 2, 2, 1, 1)


def take_turns(steps: Sequence[Step], rounds: int, warm_ups: int = 1) -> list[list[float]]:
    """Time the steps in turn, so that each round meets the machine at one speed."""
    seconds: list[list[float]] = [[] for _ in steps]
    for number in range(warm_ups + rounds):
        for at in range(len(steps))[:: -1 if number % 2 else 1]:
            dist.barrier()
            began = time.perf_counter()
            steps[at]()
            dist.barrier()
            seconds[at].append(time.perf_counter() - began)
    return broadcast_from_rank_zero([times[warm_ups:] for times in seconds])


def spread(values: Sequence[float], digits: int) -> str:
    low, middle, high = statistics.quantiles(values, method="inclusive")
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def milliseconds(seconds: Sequence[float]) -> str:
    return spread([1000 * each for each in seconds], 0)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    return spread([one / other for one, other in zip(ours, theirs, strict=True)], 2)


# An update beside torch's

MICROBATCHES = 4


def on_own_half(model: nn.Module, batch: dict[str, Tensor]) -> Step:
    optimizer = adamw(model.parameters())
    own = {key: value.chunk(2)[dist.get_rank()] for key, value in batch.items()}

    def step() -> None:
        model(**own).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def sharded(model: Any) -> nn.Module:
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


class Half(nn.Module):
    """One stage of a Llama, cut by hand as torch's pipelining asks."""

    def __init__(self, model: Any, cut: int, is_first: bool) -> None:
        super().__init__()
        self.body, self.head = model.model, None if is_first else model.lm_head
        self.body.layers = self.body.layers[:cut] if is_first else self.body.layers[cut:]
        if is_first:
            self.body.norm = nn.Identity()
        else:
            self.body.embed_tokens = None

    def forward(self, given: Tensor) -> Tensor:
        if self.head is None:
            return self.body(input_ids=given).last_hidden_state
        return self.head(self.body(inputs_embeds=given).last_hidden_state)


def torch_1f1b(model: Any, cut: int, batch: dict[str, Tensor], losses: list[Tensor]) -> Step:
    rank, words, loss = dist.get_rank(), model.config.vocab_size, model.loss_function
    half = Half(model, cut, is_first=rank == 0)
    optimizer, stage = adamw(half.parameters()), PipelineStage(half, rank, 2, CPU)
    schedule = Schedule1F1B(stage, MICROBATCHES, lambda logits, labels: loss(logits, labels, words))

    def step() -> None:
        if rank:
            schedule.step(target=batch["labels"], losses=losses, return_outputs=False)
        else:
            schedule.step(batch["input_ids"])
        optimizer.step()
        optimizer.zero_grad()

    return step


def time_steps(scale: Scale) -> list[list[float]]:
    batch = text(scale.samples, scale.length, scale.timed[-1])
    data, shards, stages = (
        rungway.parallelize(llama(*scale.timed), optimizer=adamw, loss=own_loss, parallel=block)
        for block in (
            {"data": 2},
            {"data": 2, "shard_weights": True},
            {"layer": 2, "microbatches": MICROBATCHES},
        )
    )
    first_loss = stages.step(batch)
    cut = sum(".layers." in name for name in stages.learner.plans[0].block_names)
    losses: list[Tensor] = []
    (peer := torch_1f1b(llama(*scale.timed), cut, batch, losses))()
    if dist.get_rank():  # A stage that is cut by hand could leave out some of the work.
        assert math.isclose(torch.stack(losses).mean().item(), first_loss, rel_tol=1e-5)
    ddp = nn.parallel.DistributedDataParallel(llama(*scale.timed), gradient_as_bucket_view=True)
    steps = [
        *(lambda: data.step(batch), on_own_half(ddp, batch)),
        *(lambda: shards.step(batch), on_own_half(sharded(llama(*scale.timed)), batch)),
        *(lambda: stages.step(batch), peer),
    ]
    return take_turns(steps, scale.step_rounds, warm_ups=2)


def steps(scale: Scale) -> None:
    seconds = on_ranks(2, time_steps, scale)[0]
    names = [("data: 2", "DDP"), ("data: 2, shard_weights: true", "FSDP2"), ("layer: 2", "1F1B")]
    print_table(
        f"An update on two ranks: medians of {scale.step_rounds} rounds, with quartiles",
        ["Layout", "ms", "torch's", "Its ms", "Time over torch's"],
        (
            [f"`{block}`", milliseconds(ours), peer, milliseconds(theirs), ratio(ours, theirs)]
            for (block, peer), ours, theirs in zip(names, seconds[::2], seconds[1::2], strict=True)
        ),
    )


# Memory

LAYOUTS = ({"data": 4, "shard_weights": True}, {"layer": 4}, {"tensor": 4})


def plain_peak(scale: Scale, folder: Path) -> int:
    idle = idle_bytes()
    model = llama(*scale.weighed)
    optimizer = adamw(model.parameters())
    for _ in range(llama_trial.UPDATES):
        model(**text(4, 32, scale.weighed[-1])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.save([model.state_dict(), optimizer.state_dict()], folder / "checkpoint.pt")
    return peak_bytes() - idle


def trial_peak(scale: Scale, folder: Path, block: dict[str, Any]) -> int:
    """Run the trial under a service of its own, and return the peak of its fullest rank."""
    (project := folder / "project").mkdir()
    (project / "llama_trial.py").write_text(Path(llama_trial.__file__).read_text())
    sizes = dict(zip(("width", "layers", "words"), scale.weighed, strict=True))
    spec = {
        "trial": {"function": "llama_trial:main"},
        "space": sizes | {"folder": str(folder)},
        "metric": "loss",
        "max_steps": llama_trial.UPDATES,
        "limits": {"trials": 1},
        "resources": {"ranks": 4, "cpus": 0.5},
        "parallel": block,
    }
    (file := project / "spec.yaml").write_text(json.dumps(spec))
    run = subprocess.run([*RUNGWAY, "run", file], env=environment(folder), capture_output=True)
    if run.returncode:
        raise RuntimeError((run.stdout + run.stderr).decode())
    return max(int((folder / f"{rank}.peak").read_text()) for rank in range(4))


def memory(scale: Scale) -> None:
    peaks: list[list[float]] = [[] for _ in (None, *LAYOUTS)]
    for _ in range(scale.runs):
        with scratch() as folder:
            peaks[0].append(on_ranks(1, plain_peak, scale, folder)[0] / MIB)
        for block, own in zip(LAYOUTS, peaks[1:], strict=True):
            with scratch() as folder:
                own.append(trial_peak(scale, folder, block) / MIB)
    names = ["one process, plain torch", *(f"`{as_yaml(block)[1:-1]}`" for block in LAYOUTS)]
    print_table(
        f"Peak resident memory above an idle worker's: medians of {scale.runs} runs, with ranges",
        ["Layout", "The fullest rank, MiB", "Share of one process's"],
        (
            [
                name,
                f"{statistics.median(own):,.0f} ({min(own):,.0f} to {max(own):,.0f})",
                f"{statistics.median(own) / statistics.median(peaks[0]):.2f}",
            ]
            for name, own in zip(names, peaks, strict=True)
        ),
    )


# The planner

RANKS, UPDATES, CLOSEST = 4, 5000, 7
SAVES_MEMORY = {"recompute", "shard_optimizer", "shard_weights"}


def next_letters(outputs: Tensor, batch: Any) -> Tensor:
    return nn.functional.cross_entropy(outputs, batch[1])


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    optimizer: Callable[[Any], torch.optim.Optimizer]
    loss: Callable[[Any, Any], Tensor]
    batch: Any

    @classmethod
    def named(cls, name: str, scale: Scale) -> "Workload":
        if name == "Llama":
            batch = text(scale.samples, scale.length, scale.timed[-1])
            return cls(lambda: llama(*scale.timed), adamw, own_loss, batch)
        sizes = {"width": scale.timed[0] // 2, "depth": 4, "heads": 4}
        return cls(
            lambda: build_model("transformer", sizes, (scale.length,), 96),
            lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9),
            next_letters,
            tuple(text(scale.samples, scale.length, 96).values()),
        )

    def planned(self) -> tuple[nn.Module, Task, Epoch]:
        torch.manual_seed(0)
        return self.build(), Task(BatchLoss(self.loss), self.optimizer, CPU), Epoch.of(self.batch)

    def seconds(self, blocks: Sequence[Any], rounds: int) -> list[list[float]]:
        with contextlib.ExitStack() as cleanup:
            steps: list[Step] = []
            for block in blocks:
                trainer = rungway.parallelize(
                    self.planned()[0], optimizer=self.optimizer, loss=self.loss, parallel=block
                )
                cleanup.callback(trainer.close)
                steps.append(lambda trainer=trainer: trainer.step(self.batch))
            return take_turns(steps, rounds)


def judge(name: str, scale: Scale) -> list[object]:
    work, context = Workload.named(name, scale), PlannerContext(Profiles(), {}, "", 0, UPDATES)
    given, began = work.planned(), time.perf_counter()
    with contextlib.redirect_stdout(None):
        pick = Planner(*given, RANKS, context).choose(worker_failures=0)
    planning = time.perf_counter() - began
    every = run_on_rank_zero(lambda: Ranker(*given, RANKS, CommunicationCost(), math.inf).rank())
    blocks = [
        block
        for block in (layout["parallel"] for layout in every["layouts"])
        if SAVES_MEMORY.isdisjoint(block)
        and block.get("microbatches", 1) <= scale.most_microbatches
    ]
    closest = sorted(blocks, key=lambda block: min(work.seconds([block], 2)[0]))[:CLOSEST]
    medians = list(map(statistics.median, work.seconds(closest, scale.planner_rounds)))
    best = closest[medians.index(min(medians))]
    # The fastest of several was partly lucky, so the comparison has rounds of its own.
    ours, theirs, by_data = work.seconds([pick, best, {"data": RANKS}], 2 * scale.planner_rounds)
    return [
        *(name, f"{len(blocks)} of {every['valid']}", f"{planning:.0f}"),
        *(f"`{as_yaml(block)[1:-1]}`" for block in (pick, best)),
        *(milliseconds(ours), ratio(ours, theirs), ratio(by_data, theirs)),
    ]


def planner(scale: Scale) -> None:
    def rows() -> Iterator[list[object]]:
        for name in ("Llama", "Transformer"):
            yield on_ranks(RANKS, judge, name, scale)[0]

    header = ["Model", "Layouts timed", "Planning, s", "Pick", "Best", "Pick's ms"]
    header += ["Pick's time over the best", "Data parallelism's time over the best"]
    print_table("The planner's pick on four ranks: medians, with quartiles", header, rows())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, memory, planner)}
    for wanted in [word for word in sys.argv[1:] if word != "--tiny"] or parts:
        parts[wanted](TINY if "--tiny" in sys.argv else Scale())
