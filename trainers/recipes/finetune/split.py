"""Training an adapter on a base that is split over ranks, through PEFT and the parallel trainer."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rungway.trainers.checkpoints.store import SafetensorsState
from rungway.trainers.checkpoints.tracking import Handle
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.parallel.task import Epoch, Task, widened
from rungway.trainers.parallel.trainer import ParallelTrainer
from rungway.trainers.recipes.finetune.examples import Examples, Indices
from rungway.trainers.recipes.finetune.run import AdapterRun, validation_metrics


class SplitRun:
    """Its checkpoints are those of one rank, so a trial can move between the two."""

    def __init__(self, run: AdapterRun, base: nn.Module, examples: Examples) -> None:
        self._run, self._examples = run, examples
        self._model, self._names = run.adapter.inside(base)
        self._task = dataclasses.replace(
            run.task, make_optimizer=lambda _: run.optimizer, fused_optimizer=False
        )
        # The planner then allows for the most memory that any batch can take.
        longest = np.argsort(-examples.lengths, kind="stable")[: run.schedule.batch_size]
        self._largest = Epoch.of(examples.batch(longest))

    def to_plan(self) -> tuple[nn.Module, Task, Epoch]:
        """Return what a layout is chosen for, without training."""
        measured = dataclasses.replace(self._task, make_optimizer=torch.optim.AdamW)
        return self._model, measured, self._largest

    def start(self, trial: RunningTrial) -> dict[str, object]:
        """Make the trainer, and return what the trial is to track."""
        progress = self._run.progress
        self._trainer = ParallelTrainer(
            self._model, self._task, trial.layouts(), lambda: (trial.seed, progress["examples"])
        )
        adapter = Handle(self.gathered, self._run.adapter.load_state_dict, is_shared=True)
        return {"adapter": adapter, "optimizer": self._trainer.optimizer_view}

    def close(self) -> None:
        self._trainer.close()

    def gathered(self) -> SafetensorsState:
        """Return the whole adapter on rank 0. Every rank must call it."""
        state = self._trainer.model_view.entries(self._names)
        return self._run.adapter.as_files({self._names[name]: state[name] for name in state})

    def train_step(self, step: int, validation: Indices) -> dict[str, float]:
        trainer, examples = self._trainer, self._examples
        trainer.learner_for(self._largest)
        losses, labels = [], 0
        for update in self._run.updates(step):
            count = examples.count_labels(update.indices)
            losses.append(trainer.step(examples.batch(update.indices)).double() * count)
            labels += count
        return self._run.metrics((float(sum(losses)), labels), self._validate(validation))

    def _validate(self, indices: Indices) -> dict[str, float]:
        if self._examples.classes is None:
            return {"val_loss": self._trainer.evaluate(self._batches(indices))}
        sums = torch.zeros(2, dtype=torch.float64)
        for batch in self._batches(indices):
            labels = batch.pop("labels")
            logits: Any = widened(self._trainer.predict(batch).logits.cpu())
            sums[0] += nn.functional.cross_entropy(logits, labels, reduction="sum")
            sums[1] += (logits.argmax(1) == labels).sum()
        loss, hits = sums.tolist()
        return validation_metrics(loss, hits, len(indices))

    def _batches(self, indices: Indices) -> Iterator[dict[str, Tensor]]:
        """Yield batches of similar lengths, which need little padding."""
        indices = indices[np.argsort(self._examples.lengths[indices], kind="stable")]
        size = self._run.schedule.batch_size
        return (
            self._examples.batch(indices[at : at + size]) for at in range(0, len(indices), size)
        )
