"""Measuring a model for inference: its latency, its throughput and its size."""

import copy
import statistics
from collections.abc import Collection

import torch
from torch import nn

from rungway.trainers.common import randomness
from rungway.trainers.parallel.batches import Batch, arguments, first_samples
from rungway.trainers.parallel.devices import to_channels_last, upload_batch
from rungway.trainers.parallel.task import Epoch, Task
from rungway.trainers.parallel.tracing.timing import now

_WARM_UPS = 2
_FEWEST_RUNS, _MOST_RUNS = 5, 200
_SECONDS = 0.1


def measure(model: nn.Module, task: Task, epoch: Epoch, names: Collection[str]) -> dict[str, float]:
    """Measure the named metrics on a copy of the model, so that training is not affected."""
    with randomness.seeded(0), torch.no_grad():
        model = copy.deepcopy(model).to(task.device).eval()
        if task.puts_channels_last:
            to_channels_last(model)
        batch = upload_batch(epoch.load(epoch.batches[0]), task.device)
        args, kwargs = arguments(one := first_samples(batch, 0))
        found: dict[str, float] = {}
        with task.precision(task.device):
            model(*args, **kwargs)  # A lazy layer has no size before this.
            if "latency_ms" in names:
                found["latency_ms"] = 1000 * _seconds(model, one, task.device)
            if "throughput" in names:
                found["throughput"] = len(epoch.batches[0]) / _seconds(model, batch, task.device)
    if "model_bytes" in names:
        found["model_bytes"] = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    return found


def _seconds(model: nn.Module, batch: Batch, device: torch.device) -> float:
    args, kwargs = arguments(batch)
    for _ in range(_WARM_UPS):
        model(*args, **kwargs)
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _SECONDS):
        began = now(device)
        model(*args, **kwargs)
        times.append(now(device) - began)
    return statistics.median(times)
