"""Training a whole model in one process."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.parallel.batches import Batch, arguments, map_tensors
from rungway.trainers.parallel.compiling import compiled
from rungway.trainers.parallel.counting import LossCounter, probe
from rungway.trainers.parallel.devices import to_channels_last, upload_batch
from rungway.trainers.parallel.modes import evaluating
from rungway.trainers.parallel.predictions import Predictions
from rungway.trainers.parallel.stepping import Stepper
from rungway.trainers.parallel.task import Epoch, Task, Totals
from rungway.trainers.parallel.tracing.interception import caching_configs, without_caches


class SingleProcessLearner:
    def __init__(
        self, model: nn.Module, task: Task, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self.model = model.to(task.device)
        if task.puts_channels_last:
            to_channels_last(model)
        self.optimizer = optimizer or task.make_optimizer(model.parameters())
        self._call = compiled(model) if task.compile else model
        self._configs = caching_configs(model)
        self._task = task
        self.loss_is_sum = False
        """Whether the loss has come with its count."""

    def close(self) -> None:
        """Do nothing, since it holds only the model."""

    def _outputs(self, batch: Batch) -> Any:
        args, kwargs = arguments(batch)
        if self._task.puts_channels_last:
            args, kwargs = map_tensors(_channels_last, (args, kwargs))
        with self._task.precision(self._task.device), without_caches(self._configs):
            return self._call(*args, **kwargs)

    def _forward(self, batch: Batch) -> tuple[Tensor, Any, Any]:
        """Return a batch's mean loss, the count if the loss gives one, and the outputs."""
        loss = self._task.loss.of_batch(outputs := self._outputs(batch), batch)
        self.loss_is_sum = isinstance(loss, tuple | list)
        if self.loss_is_sum:
            return loss[0] / loss[1], loss[1], outputs
        return loss, None, outputs

    def _update(self, batch: Batch, stepper: Stepper, before: Callable[[], None]) -> Tensor:
        loss = self._forward(batch)[0]
        self.optimizer.zero_grad()
        torch.autograd.backward(stepper.scaled(loss))
        stepper.unscale(self.model.parameters())
        if self._task.clip_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self._task.clip_norm)
        before()
        stepper.step()
        return loss.detach()

    # A batch at a time

    def step(self, epoch: Epoch) -> Tensor:
        """Train on an epoch of one batch, and return its loss."""
        if not self.model.training:
            self.model.train()
        stepper = Stepper(self.optimizer, self._task)
        loss = self._update(next(epoch.on(self._task.device)), stepper, lambda: None)
        stepper.finish()
        self.model.zero_grad()
        return loss.reshape(())

    def score(self, epoch: Epoch) -> Tensor:
        """Return for an epoch of one batch its mean loss, the loss's own count, hits and labels."""
        batch = next(epoch.on(self._task.device))
        with evaluating(self.model):
            loss, count, outputs = self._forward(batch)
            hits = self._task.loss.hits_in(outputs, batch)
        score = torch.zeros(4, dtype=torch.float64, device=self._task.device)
        score[:1] += loss.reshape(())
        score[1:2] += 0 if count is None else count
        score[2:] += 0 if hits is None else hits
        return score

    def predict(self, epoch: Epoch) -> Predictions:
        with evaluating(self.model):
            outputs = self._outputs(next(epoch.on(self._task.device)))
        return Predictions([(epoch.batches[0], outputs)], [])

    def counter(self) -> LossCounter:
        def compute(batch: Batch) -> Any:
            args, kwargs = arguments(batch := upload_batch(batch, self._task.device))
            with evaluating(self.model), without_caches(self._configs):
                return self._task.loss.exactly(self.model(*args, **kwargs), batch)

        return LossCounter(lambda batch: probe(lambda: compute(batch)), is_strict=False)

    # An epoch at a time

    def updates(self, epoch: Epoch) -> Iterator[Tensor]:
        """Train, and after each batch yield the sum of the losses, without waiting for it."""
        self.model.train()
        total = torch.zeros((), dtype=torch.float64, device=self._task.device)
        stepper = Stepper(self.optimizer, self._task)
        for number, batch in enumerate(epoch.on(self._task.device)):
            loss = self._update(batch, stepper, functools.partial(epoch.before_update, number))
            yield total.add_(loss, alpha=len(epoch.batches[number]))
        stepper.finish()

    def train(self, epoch: Epoch) -> Totals:
        *_, total = self.updates(epoch)
        return Totals(float(total) / epoch.samples)

    @torch.no_grad()
    def validate(self, epoch: Epoch) -> Totals:
        self.model.eval()
        sums = torch.zeros(3, dtype=torch.float64, device=self._task.device)
        for indices, batch in zip(epoch.batches, epoch.on(self._task.device), strict=True):
            loss, _, outputs = self._forward(batch)
            sums[0].add_(loss, alpha=len(indices))
            if (hits := self._task.loss.hits_in(outputs, batch)) is not None:
                sums[1:] += hits
        total, hits, labels = sums.tolist()
        return Totals(total / epoch.samples, hits, labels)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
