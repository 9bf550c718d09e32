"""Training any number of adapters on one base, whose passes they share."""

import gc
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel.stepping import Stepper
from rungway.trainers.recipes.finetune.adapter import Adapter, Targets
from rungway.trainers.recipes.finetune.examples import Examples, Indices
from rungway.trainers.recipes.finetune.passes import MicroBatch
from rungway.trainers.recipes.finetune.run import AdapterRun, validation_metrics
from rungway.trainers.recipes.finetune.schedule import Update
from rungway.trainers.recipes.finetune.verification import verified_model

# More tokens than this in one pass only take memory. A GPU that runs out gets half as many.
_PASS_TOKENS = {"cpu": 768, "cuda": 8192}


class SharedBase:
    def __init__(self, targets: Targets, examples: Examples) -> None:
        self.targets, self.examples = targets, examples
        self.model, self.why_padded = verified_model(targets, examples)
        self.pass_tokens = _PASS_TOKENS[self.model.device.type]
        self._longest = int(examples.lengths.max())

    def train_step(
        self, steps: Mapping[AdapterRun, int], validation: Indices
    ) -> list[dict[str, float]]:
        """Train each run through its step, and return its metrics."""
        steppers = {run: Stepper(run.optimizer, run.task) for run in steps}
        losses: defaultdict[Adapter, list[Tensor]] = defaultdict(list)
        labels = dict.fromkeys(steps, 0)
        for updates in itertools.zip_longest(*(run.updates(step) for run, step in steps.items())):
            due = {run: update for run, update in zip(steps, updates, strict=True) if update}
            for adapter, sums in self.update(due, steppers).items():
                losses[adapter].append(sums[0])
            for run, update in due.items():
                labels[run] += self.examples.count_labels(update.indices)
        tested = self._sums(dict.fromkeys(steps, validation), {})
        count, metrics = self.examples.count_labels(validation), []
        for run in steps:
            trained = float(sum(losses[run.adapter])), labels[run]
            loss, hits = tested[run.adapter].tolist()
            hits = hits if self.targets.classes else None
            metrics.append(run.metrics(trained, validation_metrics(loss, hits, count)))
        return metrics

    def update(
        self, due: Mapping[AdapterRun, Update], steppers: Mapping[AdapterRun, Stepper]
    ) -> dict[Adapter, Tensor]:
        """Make one update of each run, without waiting for the device."""
        sums = self._sums({run: update.indices for run, update in due.items()}, due)
        for run in due:
            if run.task.clip_norm:
                nn.utils.clip_grad_norm_(run.adapter.weights.values(), run.task.clip_norm)
            steppers[run].step()
            run.optimizer.zero_grad()
        return sums

    def _sums(
        self, indices: Mapping[AdapterRun, Indices], updates: Mapping[AdapterRun, Update]
    ) -> dict[Adapter, Tensor]:
        """Return each adapter's summed loss and hits. Those with an update get gradients."""
        while True:
            batches = [
                batch
                for run, own in indices.items()
                for batch in self._micro_batches(run, own, updates.get(run))
            ]
            sums: dict[Adapter, Tensor] = {}
            try:
                for shared in self._passes(batches):
                    for batch, own in zip(
                        shared, self.model.run(self.examples, shared), strict=True
                    ):
                        sums[batch.adapter] = sums.get(batch.adapter, 0) + own
                return sums
            except Exception as error:
                if not is_out_of_memory(error) or self.pass_tokens <= self._longest:
                    raise
            self.pass_tokens //= 2
            for run in updates:
                run.optimizer.zero_grad()
            gc.collect()
            torch.cuda.empty_cache()

    def _micro_batches(
        self, run: AdapterRun, indices: Indices, update: Update | None
    ) -> Iterator[MicroBatch]:
        """Cut a batch to fit the passes, in a way that does not depend on who shares them."""
        lengths = self.examples.lengths
        indices = indices[np.argsort(-lengths[indices], kind="stable")]
        weight = 1 / self.examples.count_labels(indices) if update else 0
        while len(indices):
            sizes = lengths[indices[: self.pass_tokens]]
            tokens = (
                sizes.cumsum() if self.model.unpads else sizes[0] * np.arange(1, len(sizes) + 1)
            )
            own, indices = np.split(indices, [max(int((tokens <= self.pass_tokens).sum()), 1)])
            seed = None
            if update and run.adapter.dropout:
                place = (run.seed, update.position, len(indices))
                seed = int(np.random.SeedSequence(place).generate_state(1)[0])
            yield MicroBatch(run.adapter, own, weight, seed)

    def _passes(self, batches: Sequence[MicroBatch]) -> list[list[MicroBatch]]:
        """Put each micro-batch into the first pass that has room for it."""
        passes: list[list[MicroBatch]] = []
        room: list[int] = []
        for batch in batches:
            tokens = int(self.examples.lengths[batch.indices].sum())
            fitting = (at for at, left in enumerate(room) if left >= tokens and self.model.unpads)
            if (at := next(fitting, len(passes))) == len(passes):
                passes.append([])
                room.append(self.pass_tokens)
            passes[at].append(batch)
            room[at] -= tokens
        return passes
