"""Training a whole model in one process."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from rungway.trainers.parallel.compiling import compiled
from rungway.trainers.parallel.devices import to_channels_last
from rungway.trainers.parallel.stepping import Stepper
from rungway.trainers.parallel.task import Epoch, Task, Totals


class SingleProcessLearner:
    def __init__(self, model: nn.Module, task: Task) -> None:
        self.model = model.to(task.device)
        if task.puts_channels_last:
            to_channels_last(model)
        self.optimizer = task.make_optimizer(model.parameters())
        self._call = compiled(model) if task.compile else model
        self._task = task

    def close(self) -> None:
        """Do nothing, since it holds only the model."""

    def _forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self._task.puts_channels_last and inputs.ndim == 4:
            inputs = inputs.to(memory_format=torch.channels_last)
        with self._task.precision(self._task.device):
            outputs = self._call(inputs)
        return self._task.loss(outputs, targets), outputs

    def updates(self, epoch: Epoch) -> Iterator[Tensor]:
        """Train, and after each batch yield the sum of the losses, without waiting for it."""
        self.model.train()
        total = torch.zeros((), dtype=torch.float64, device=self._task.device)
        stepper = Stepper(self.optimizer, self._task)
        for batch, (inputs, targets) in enumerate(epoch.on(self._task.device)):
            loss, _ = self._forward(inputs, targets)
            self.optimizer.zero_grad()
            torch.autograd.backward(stepper.scaled(loss))
            stepper.unscale(self.model.parameters())
            if self._task.clip_norm:
                nn.utils.clip_grad_norm_(self.model.parameters(), self._task.clip_norm)
            epoch.before_update(batch)
            stepper.step()
            yield total.add_(loss.detach(), alpha=len(inputs))
        stepper.finish()

    def train(self, epoch: Epoch) -> Totals:
        *_, total = self.updates(epoch)
        return Totals(float(total) / epoch.samples)

    @torch.no_grad()
    def validate(self, epoch: Epoch) -> Totals:
        self.model.eval()
        sums = torch.zeros(3, dtype=torch.float64, device=self._task.device)
        for inputs, targets in epoch.on(self._task.device):
            loss, outputs = self._forward(inputs, targets)
            sums[0].add_(loss, alpha=len(inputs))
            sums[1:] += self._task.loss.hits(outputs, targets)
        total, hits, labels = sums.tolist()
        return Totals(total / epoch.samples, hits, labels)
