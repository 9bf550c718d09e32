"""The trainer behind `trial.parallelize`: a user's model and batches, under any layout."""

import contextlib
import dataclasses
import functools
import inspect
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from rungway.trainers.common import randomness
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel.batches import (
    Batch,
    as_plain,
    can_split,
    count_samples,
    map_tensors,
    structure_of,
    tensors_of,
)
from rungway.trainers.parallel.counting import Count, LossCounter
from rungway.trainers.parallel.distributed import all_agree, broadcast_from_rank_zero, world_size
from rungway.trainers.parallel.hybrid import HybridTrainer, has_equal_weights, uncompiled
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.task import Epoch, Task

_CHECKED_VALUES = 2**16


class LayoutChooser(Protocol):
    def choose(self, model: nn.Module, task: Task, epoch: Epoch) -> Mapping[str, Any] | None:
        """Return the `parallel` block to train with, or None to train plainly on one rank."""

    def after_running_out(self) -> Exception | None:
        """Return the error that has the job tried again in less memory, if it can be."""


@dataclasses.dataclass(frozen=True)
class FixedLayout:
    block: Mapping[str, Any] | None

    def choose(self, model: nn.Module, task: Task, epoch: Epoch) -> Mapping[str, Any] | None:
        return self.block

    def after_running_out(self) -> Exception | None:
        return None


def optimizer_like(
    optimizer: torch.optim.Optimizer, weights: Iterable[nn.Parameter]
) -> torch.optim.Optimizer:
    """Return an optimizer of the same class and defaults for other weights, to measure it."""
    accepted = inspect.signature(type(optimizer)).parameters
    defaults = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    return type(optimizer)(list(weights), **defaults)


def _checksum(call: str, batch: Batch) -> int:
    checksum = zlib.crc32(call.encode())
    for tensor in tensors_of(batch):
        values = tensor.detach().reshape(-1)
        some = values[:: len(values) // _CHECKED_VALUES | 1].contiguous()
        checksum = zlib.crc32(repr((tuple(tensor.shape), tensor.dtype)).encode(), checksum)
        checksum = zlib.crc32(some.clone().view(torch.uint8).numpy().tobytes(), checksum)
    return checksum


class ParallelTrainer:
    """Trains a model on batches that every rank passes whole. The first batch splits the model."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        layouts: LayoutChooser,
        place: Callable[[], tuple[int, ...]],
    ) -> None:
        """`place` gives a seed and the trial's step, from which dropout's masks are derived."""
        self.model = model = uncompiled(model)
        if world_size() == 1:
            model.to(task.device)
        else:
            randomness.restore(broadcast_from_rank_zero(randomness.capture(with_devices=False)))
            if not has_equal_weights(model):
                _copy_rank_zero(model)
        self.optimizer = task.make_optimizer(list(model.parameters()))
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise TypeError(f"`optimizer` must return an optimizer, not {self.optimizer!r:.60}")
        like = functools.partial(optimizer_like, self.optimizer)
        self._task = dataclasses.replace(task, make_optimizer=like)
        self._layouts, self._place = layouts, place
        self.learner: SingleProcessLearner | HybridTrainer | None = None
        """What trains the model, once a batch has been seen."""
        self._counters: dict[Hashable, LossCounter] = {}
        self._updates = (place(), 0)

    def step(self, batch: Batch) -> Tensor:
        batch, learner = self._accept("step", batch, scores=True)
        place = self._place()
        done = self._updates[1] if self._updates[0] == place else 0
        self._updates = place, done + 1
        with self._running():
            counts = self._counts(batch) if isinstance(learner, HybridTrainer) else None
            return learner.step(Epoch.of(batch, (*place, done), counts))

    def evaluate(self, batches: Iterable[Batch]) -> float:
        if isinstance(batches, Mapping | Tensor):
            raise TypeError("`evaluate` takes a data loader or a list of batches, not one batch")
        scored = []
        for given in batches:
            batch, learner = self._accept("evaluate", given, scores=True)
            with self._running():
                score = learner.score(Epoch.of(batch, self._place(), self._counts(batch)))
            counter = self._counter(batch)
            counts = {each: float(each.by_sample(batch).sum()) for each in counter.candidates}
            scored.append((score, counter, counts))
        self._agree("the end of evaluate", ())
        if not scored:
            raise ValueError("`evaluate` got no batches; a generator can be used only once")
        # A later batch may have shown what the loss is a mean of.
        total = weights = 0.0
        for score, counter, counts in scored:
            loss, count = score.tolist()
            count = counts[counter.candidates[0]] if counter.candidates else count
            total, weights = total + (loss * count if count else 0), weights + count
        return total / weights if weights else float("nan")

    def predict(self, batch: Batch) -> Any:
        batch, learner = self._accept("predict", batch, scores=False)

        def counts() -> Tensor:
            known = self._counts(batch)
            return Count().by_sample(batch) if known is None else known

        with self._running():
            outputs = learner.predict(Epoch.of(batch, self._place())).joined(counts)
        return map_tensors(lambda tensor: tensor.to(self._task.device), outputs)

    def close(self) -> None:
        if self.learner:
            self.learner.close()

    def learner_for(
        self, epoch: Epoch, scores: bool = True
    ) -> SingleProcessLearner | HybridTrainer:
        """Return what trains the model. The first call chooses the layout, and splits it."""
        if self.learner is None:
            with self._running():
                block = self._layouts.choose(self.model, self._task, epoch)
                if block is None:
                    self.learner = SingleProcessLearner(self.model, self._task, self.optimizer)
                else:
                    self._require_own_weights()
                    layout = Layout.of(block, world_size())
                    self.learner = HybridTrainer(
                        self.model, layout, self._task, epoch, self.optimizer, scores
                    )
        return self.learner

    def _require_own_weights(self) -> None:
        own = set(self.model.parameters())
        if any(w not in own for group in self.optimizer.param_groups for w in group["params"]):
            raise LayoutError(
                "the optimizer has a weight that is not the model's, which the ranks could not "
                "keep equal; make it a parameter of the model"
            )

    def _accept(
        self, call: str, batch: Batch, scores: bool
    ) -> tuple[Batch, SingleProcessLearner | HybridTrainer]:
        batch = as_plain(batch)
        count_samples(batch)  # This refuses what is no batch.
        if world_size() > 1 or not isinstance(self.learner, SingleProcessLearner):
            batch = map_tensors(Tensor.cpu, batch)
        self._agree(call, batch)
        return batch, self.learner or self.learner_for(Epoch.of(batch), scores)

    @staticmethod
    def _agree(call: str, batch: Batch) -> None:
        if world_size() > 1 and not all_agree(_checksum(call, batch)):
            raise ValueError(
                f"the ranks came to `{call}` with different batches. Every rank must make the same "
                "calls with the same whole batch: use no DistributedSampler, and draw only from "
                "the global random generators, equally on all ranks"
            )

    def _counter(self, batch: Batch) -> LossCounter:
        assert self.learner
        if (key := structure_of(batch, with_sizes=False)) not in self._counters:
            self._counters[key] = self.learner.counter()
        return self._counters[key]

    def _counts(self, batch: Batch) -> Tensor | None:
        """Return each sample's number of terms in the loss, or None if the loss says so itself."""
        counter, batch = self._counter(batch), map_tensors(Tensor.cpu, batch)
        counter.observe(batch) if can_split(batch) else counter.assume_samples()
        return counter.candidates[0].by_sample(batch) if counter.candidates else None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Keep the ranks' generators equal, and have a job that runs out of memory tried again."""
        is_plain = isinstance(self.learner, SingleProcessLearner)
        generators = None if is_plain else randomness.capture()
        try:
            with self._task.backend_flags():
                yield
        except Exception as error:
            if is_out_of_memory(error) and (again := self._layouts.after_running_out()):
                raise again from error
            raise
        finally:
            if generators:
                randomness.restore(generators)


@torch.no_grad()
def _copy_rank_zero(model: nn.Module) -> None:
    """Give every rank the weights of rank 0, as DistributedDataParallel does."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.copy_(broadcast_from_rank_zero(tensor.detach().cpu()))
