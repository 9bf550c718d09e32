"""Training a whole model in one process."""

import torch
from torch import Tensor, nn

from rungway.trainers.parallel.task import Epoch, Task, Totals


class Solo:
    def __init__(self, model: nn.Module, task: Task) -> None:
        self.model = model.to(task.device)
        self.optimizer = task.make_optimizer(model.parameters())
        self._task = task

    def close(self) -> None:
        """It holds nothing but the model."""

    def _forward(self, epoch: Epoch, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, targets = (part.to(self._task.device) for part in epoch.load(indices))
        with self._task.precision(self._task.device):
            outputs = self.model(inputs)
        return self._task.loss(outputs, targets), outputs, targets

    def train(self, epoch: Epoch) -> Totals:
        self.model.train()
        total = torch.zeros((), dtype=torch.float64, device=self._task.device)
        for batch, indices in enumerate(epoch.batches):
            loss, _, _ = self._forward(epoch, indices)
            self.optimizer.zero_grad()
            torch.autograd.backward(loss)
            if self._task.clip_norm:
                nn.utils.clip_grad_norm_(self.model.parameters(), self._task.clip_norm)
            epoch.before_update(batch)
            self.optimizer.step()
            total.add_(loss.detach(), alpha=len(indices))
        return Totals(float(total) / sum(map(len, epoch.batches)))

    @torch.no_grad()
    def validate(self, epoch: Epoch) -> Totals:
        self.model.eval()
        sums = torch.zeros(3, dtype=torch.float64, device=self._task.device)
        for indices in epoch.batches:
            loss, outputs, targets = self._forward(epoch, indices)
            sums[0].add_(loss, alpha=len(indices))
            sums[1:] += self._task.loss.hits(outputs, targets)
        total, hits, labels = sums.tolist()
        return Totals(total / sum(map(len, epoch.batches)), hits, labels)
