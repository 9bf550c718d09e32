"""Measuring a model for inference: its latency, its throughput and its size."""

import copy
import statistics
from collections.abc import Collection

import torch
from torch import Tensor, nn

from rungway.trainers.common import randomness
from rungway.trainers.parallel.devices import to_channels_last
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
        inputs = epoch.load(epoch.batches[0])[0].to(task.device)
        found: dict[str, float] = {}
        with task.precision(task.device):
            model(inputs[:1])  # A lazy layer has no size before this.
            if "latency_ms" in names:
                found["latency_ms"] = 1000 * _seconds(model, inputs[:1])
            if "throughput" in names:
                found["throughput"] = len(inputs) / _seconds(model, inputs)
    if "model_bytes" in names:
        found["model_bytes"] = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    return found


def _seconds(model: nn.Module, inputs: Tensor) -> float:
    for _ in range(_WARM_UPS):
        model(inputs)
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _SECONDS):
        began = now(inputs.device)
        model(inputs)
        times.append(now(inputs.device) - began)
    return statistics.median(times)
