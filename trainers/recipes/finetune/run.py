"""What one trial trains: its adapter, its optimizer and its place in the data."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rungway.trainers.parallel.task import BatchLoss, Task
from rungway.trainers.recipes.finetune.adapter import Adapter
from rungway.trainers.recipes.finetune.schedule import Schedule, Update
from rungway.trainers.recipes.supervised.optimization import build_optimizer

_DEFAULTS = {"optimizer": "adamw", "lr": 2e-4, "weight_decay": 0.0}


class AdapterRun:
    def __init__(
        self,
        adapter: Adapter,
        schedule: Schedule,
        params: Mapping[str, Any],
        seed: int,
        device: torch.device,
        precision: str,
    ) -> None:
        self.adapter, self.schedule, self.seed = adapter, schedule, seed
        settings: dict[str, Any] = _DEFAULTS | dict(params)
        self._rate: float = settings["lr"]
        clip_norm = params.get("clip_norm")
        if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm >= 0):
            raise ValueError(f"clip_norm must be a number, or 0 for none; got {clip_norm!r}")
        self.task = Task(
            BatchLoss(lambda outputs, batch: outputs.loss),
            lambda _: build_optimizer(adapter.weights.values(), settings),
            device,
            clip_norm,
            is_mixed=precision == "bfloat16",
            allows_tf32=precision == "tf32",
            fused_optimizer=True,
        )
        self.optimizer = self.task.make_optimizer(())
        self.progress: dict[str, Any] = {"examples": 0, "train_loss": math.nan}

    def updates(self, step: int) -> Iterator[Update]:
        """Yield the updates of a step, each with the optimizer's rate set for it."""
        for update in self.schedule.updates(step, self.progress["examples"]):
            self.optimizer.param_groups[0]["lr"] = self._rate * update.rate_factor
            yield update
            self.progress["examples"] += len(update.indices)

    def metrics(self, trained: tuple[float, int], tested: Mapping[str, float]) -> dict[str, float]:
        """Return a step's metrics, given its summed training loss and its number of labels."""
        loss, labels = trained
        if labels:  # A step that is shorter than a batch may have no update.
            self.progress["train_loss"] = loss / labels
        return {"train_loss": self.progress["train_loss"], **tested}


def validation_metrics(loss: float, hits: float | None, labels: int) -> dict[str, float]:
    """Return the means of a summed loss, and of a classifier's hits."""
    metrics = {"val_loss": loss / labels}
    if hits is not None:  # NaN outputs still have an argmax, and would pass for a poor accuracy.
        metrics["val_accuracy"] = hits / labels if math.isfinite(loss) else math.nan
    return metrics
