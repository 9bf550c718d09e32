"""`rungway.parallelize`: the trainer of `trial.parallelize`, under torchrun or in one process."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from rungway.trainers.common.profiles import Profiles
from rungway.trial import Trainer, TrainerSettings

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass
class _Program:
    """What the planner asks of a trial, for a program that has no service to keep its findings."""

    gpus: float
    profiles: Profiles = dataclasses.field(default_factory=Profiles)
    experiment: str = ""
    max_steps: int = 1
    worker_failures: int = 0

    def outside_steps(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def parallelize(
    model: Any,
    *,
    optimizer: Callable[[Any], Any],
    loss: Callable[[Any, Any], Any],
    parallel: Mapping[str, Any] | str = "auto",
    device: "str | torch.device | None" = None,
    weights: str | os.PathLike[str] | None = None,
    **settings: Unpack[TrainerSettings],
) -> Trainer:
    """Return a trainer as `Trial.parallelize` does, with `parallel` as a spec would give it.

    Under torchrun it starts the process group, unless there is one. By default a rank trains on
    the GPU of its `LOCAL_RANK`, or without GPUs on the CPU.
    """
    import torch
    import torch.distributed as dist

    from rungway.spec.experiment import parse_layout
    from rungway.trainers.kinds.layouts import TrialLayouts
    from rungway.trainers.parallel.distributed import broadcast_from_rank_zero
    from rungway.trainers.parallel.settings import task_of
    from rungway.trainers.parallel.trainer import FixedLayout, ParallelTrainer

    ranks = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    block = parse_layout(parallel, ranks)
    place, share = _claim(device)
    task = task_of(place, optimizer, loss, **settings)
    if ranks > 1 and not dist.is_initialized():
        # NCCL refuses ranks that share a GPU.
        dist.init_process_group("cpu:gloo,cuda:nccl" if share >= 1 else "gloo")
    is_plain = ranks == 1 and block is None
    layouts = FixedLayout(None) if is_plain else TrialLayouts(_Program(share), ranks, block)
    seed = broadcast_from_rank_zero(torch.initial_seed())
    trainer = ParallelTrainer(model, task, layouts, lambda: (seed,), weights=weights)
    if not trainer.model_view.saves_shards:  # One without memory may yet be given a state to load.
        trainer.model_view.prepare()
    return trainer


def _claim(device: "str | torch.device | None") -> tuple["torch.device", float]:
    """Make this rank's device the current one, and return it with the rank's share of a GPU."""
    import torch

    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if place.type != "cuda":
        return place, 0
    if not (count := torch.cuda.device_count()):
        raise ValueError(f"the device is {place}, but torch finds no GPU; pass device='cpu'")
    own = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % count
    torch.cuda.set_device(own if place.index is None else place.index)
    return torch.device("cuda"), min(count / int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
