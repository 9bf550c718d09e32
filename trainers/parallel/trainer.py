"""The trainer behind `trial.parallelize`: a user's model and batches, under any layout."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import os
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rungway.trainers.common import randomness
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.parallel.batches import (
    Batch,
    as_plain,
    can_split,
    count_samples,
    map_tensors,
    structure_of,
)
from rungway.trainers.parallel.counting import Count, LossCounter
from rungway.trainers.parallel.distributed import (
    all_agree,
    broadcast_from_rank_zero,
    own_rank,
    world_size,
)
from rungway.trainers.parallel.guard import SplitGuard
from rungway.trainers.parallel.hybrid import HybridTrainer, has_equal_weights, uncompiled
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.task import Epoch, Task, Totals
from rungway.trainers.parallel.tracing.skeleton import is_absent
from rungway.trainers.parallel.views import ModelView, OptimizerView
from rungway.trial import Trainer

_CHECKED_VALUES = 2**16


class LayoutChooser(Protocol):
    def choose(
        self, model: nn.Module, task: Task, epoch: Epoch, scores: bool
    ) -> Mapping[str, Any] | None:
        """Return the `parallel` block to train with, or None to train plainly on one rank.

        Without `scores`, the epoch lacks what the loss needs.
        """

    def after_running_out(self) -> Exception | None:
        """Return the error that has the job tried again in less memory, if it can be."""


@dataclasses.dataclass(frozen=True)
class FixedLayout:
    block: Mapping[str, Any] | None

    def choose(
        self, model: nn.Module, task: Task, epoch: Epoch, scores: bool
    ) -> Mapping[str, Any] | None:
        return self.block

    def after_running_out(self) -> Exception | None:
        return None


def optimizer_like(
    optimizer: torch.optim.Optimizer, weights: Iterable[nn.Parameter]
) -> torch.optim.Optimizer:
    """Return an optimizer of the same class and defaults for other weights, to measure it."""
    accepted = inspect.signature(type(optimizer)).parameters
    defaults = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    weights = list(weights)
    try:
        return type(optimizer)(weights, **defaults)
    except (TypeError, ValueError):  # It takes other arguments, or only some kinds of weight.
        return torch.optim.AdamW(weights)


def _checksum(call: str, batch: Batch) -> int:
    checksum = zlib.crc32(call.encode())
    for leaf in tree_leaves(batch):
        if isinstance(leaf, Tensor):
            values = leaf.detach().reshape(-1)
            some = values[:: len(values) // _CHECKED_VALUES | 1]
            # The sum covers the values that the sample leaves out, and takes far less time.
            total = int(_bits(values).sum()) if len(some) < len(values) else 0
            checksum = zlib.crc32(repr((tuple(leaf.shape), leaf.dtype, total)).encode(), checksum)
            checksum = zlib.crc32(_bits(some).numpy().tobytes(), checksum)
        elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, int | float):  # Text may be a path in a rank's own folder.
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
    return checksum


def _bits(values: Tensor) -> Tensor:
    if values.stride() != (1,):
        values = values.clone(memory_format=torch.contiguous_format)
    return values.view(torch.uint8 if values.element_size() % 4 else torch.int32)


class ParallelTrainer(Trainer):
    """Trains a model on batches that every rank passes whole. The first batch splits the model."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        layouts: LayoutChooser,
        place: Callable[[], tuple[int, ...]],
        around_split: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
        weights: str | os.PathLike[str] | None = None,
    ) -> None:
        """`place` gives a seed and the trial's step, from which dropout's masks are derived."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module; got {model!r:.60}")
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise TypeError("pass the model without its wrapper; `parallel.data` replicates it")
        self.model = model = model if world_size() == 1 else uncompiled(model)
        self._guard = SplitGuard()
        self.model_view = ModelView(model, self._guard, task.device, weights)
        if world_size() == 1:
            model.to(task.device)
        else:
            randomness.restore(broadcast_from_rank_zero(randomness.capture(with_devices=False)))
            if not has_equal_weights(model):
                _copy_rank_zero(model)
        self.optimizer = task.make_optimizer(list(model.parameters()))
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise TypeError(f"`optimizer` must return an optimizer, not {self.optimizer!r:.60}")
        self.optimizer_view = OptimizerView(self.optimizer, self._guard, self.model_view)
        like = functools.partial(optimizer_like, self.optimizer)
        self._task = dataclasses.replace(task, make_optimizer=like)
        self._layouts, self._place, self._around_split = layouts, place, around_split
        self.learner: SingleProcessLearner | HybridTrainer | None = None
        """What trains the model, once a batch has been seen."""
        self._counters: dict[Hashable, LossCounter] = {}
        self._updates = (place(), 0)

    @property
    def _done(self) -> int:
        """The number of updates at the present place."""
        return self._updates[1] if self._updates[0] == self._place() else 0

    def step(self, batch: Batch) -> Tensor:
        batch, learner = self._accept("step", batch, scores=True)
        place, done = self._place(), self._done
        self._updates = place, done + 1
        with self.running():
            counts = self._counts(batch) if isinstance(learner, HybridTrainer) else None
            return learner.step(Epoch.of(batch, (*place, done), counts))

    def evaluate(self, batches: Iterable[Batch]) -> float:
        return self.validate(batches).loss

    def validate(self, batches: Iterable[Batch]) -> Totals:
        """Return the mean loss over the batches, with the numbers of hits and of labels."""
        if isinstance(batches, Mapping | Tensor):
            raise TypeError("`evaluate` takes a data loader or a list of batches, not one batch")
        scored = []
        for given in batches:
            batch, learner = self._accept("evaluate", given, scores=True)
            with self.running():
                if isinstance(learner, HybridTrainer):
                    score = learner.score(Epoch.of(batch, self._place(), self._counts(batch)))
                else:
                    score = learner.score(Epoch.of(batch))
                scored.append((score, *self._sizes(batch)))
        self._agree("the end of evaluate", ())
        if not scored:
            raise ValueError("`evaluate` got no batches; a generator can be used only once")
        sums = np.zeros(4)
        for score, counter, sizes in scored:
            loss, count, *hits = score.tolist()
            # A later batch may have shown what the loss is a mean of.
            count = sizes[counter.candidates[0]] if counter else count
            sums += [loss * count if count else 0, count, *(hits or (0, 0))]
        total, count, *hits = sums.tolist()
        return Totals(total / count if count else float("nan"), *hits)

    def predict(self, batch: Batch) -> Any:
        batch, learner = self._accept("predict", batch, scores=False)

        def counts() -> Tensor:
            known = self._counts(batch)
            return Count().by_sample(batch) if known is None else known

        with self.running():
            outputs = learner.predict(Epoch.of(batch, self._place())).joined(counts)
        return map_tensors(lambda tensor: tensor.to(self._task.device), outputs)

    def state_dict(self) -> dict[str, Any]:
        self._agree("state_dict", ())
        state = {
            "model": self.model_view.state_dict(),
            "optimizer": self.optimizer_view.state_dict(),
            "updates": self._done,
        }
        if own_rank():
            return {}
        # A split model's state is a copy on the host already.
        return state if isinstance(self.learner, HybridTrainer) else _copy_to_host(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._agree("load_state_dict", ())
        if world_size() > 1 and not all_agree(bool(state)):
            state = broadcast_from_rank_zero(state)
        if not (state and state.keys() >= {"model", "optimizer"}):
            raise ValueError("`load_state_dict` takes what `trainer.state_dict()` gave on rank 0")
        self.model_view.load_state_dict(state["model"])
        # An optimizer keeps the tensors that it is given, and would train the caller's own.
        self.optimizer_view.load_state_dict(copy.deepcopy(state["optimizer"]))
        self._updates = self._place(), state.get("updates", 0)

    def close(self) -> None:
        self._guard.close()
        if self.learner:
            self.learner.close()

    def learner_for(
        self, epoch: Epoch, scores: bool = True
    ) -> SingleProcessLearner | HybridTrainer:
        """Return what trains the model. The first call chooses the layout, and splits it."""
        if self.learner is None:
            with self.running():
                self.model_view.prepare()
                block = self._layouts.choose(self.model, self._task, epoch, scores)
                if block is None:
                    self.learner = SingleProcessLearner(self.model, self._task, self.optimizer)
                else:
                    self.learner = self._split(Layout.of(block, world_size()), epoch, scores)
        return self.learner

    def _split(self, layout: Layout, epoch: Epoch, scores: bool) -> HybridTrainer:
        if world_size() > 1:
            self._require_own_weights()
        if layout.schedule == "pipedream" and (self._task.clip_norm or self._task.scales_loss):
            raise LayoutError(
                "under pipedream each stage updates on its own, so the stages can share neither "
                "`clip_norm` nor float16's loss scale; use 1f1b"
            )
        if not self.model.training:
            self.model.train()
        with self._around_split():
            split = HybridTrainer(self.model, layout, self._task, epoch, self.optimizer, scores)
        self.model_view.follow(split.model, layout.shard_weights)
        self.optimizer_view.follow(split.optimizer)
        self._guard.watch(self.model, self.optimizer, layout)
        return split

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

    def _counter(self, batch: Batch) -> LossCounter | None:
        """Show a batch on the host to its kind's counter. A (sum, count) needs none."""
        learner = self.learner
        assert learner
        if isinstance(learner, HybridTrainer):
            is_sum = learner.plans[0].trace.loss_is_sum
        else:
            is_sum = learner.loss_is_sum
        if is_sum:
            return None
        splits = can_split(batch)
        if (key := (structure_of(batch, with_sizes=False), splits)) not in self._counters:
            self._counters[key] = learner.counter()
        counter = self._counters[key]
        counter.observe(batch) if splits else counter.assume_samples()
        return counter if counter.candidates else None

    def _counts(self, batch: Batch) -> Tensor | None:
        """Return each sample's number of terms in the loss, or None if the loss says so itself."""
        counter = self._counter(batch)
        return counter.candidates[0].by_sample(batch) if counter else None

    def _sizes(self, batch: Batch) -> tuple[LossCounter | None, dict[Count, float]]:
        """Return the batch's counter, and its number of terms by each way to count that is left."""
        counter = self._counter(batch := map_tensors(Tensor.cpu, batch))
        ways = counter.candidates if counter else ()
        return counter, {way: float(way.by_sample(batch).sum()) for way in ways}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keep the ranks' generators equal, and have a job that runs out of memory tried again."""
        is_plain = isinstance(self.learner, SingleProcessLearner)
        generators = None if is_plain else randomness.capture()
        try:
            with self._task.backend_flags(), self._guard.lifted():
                yield
        except Exception as error:
            if is_out_of_memory(error) and (again := self._layouts.after_running_out()):
                raise again from error
            raise
        finally:
            if generators:
                randomness.restore(generators)


def _copy_to_host(state: dict[str, Any]) -> dict[str, Any]:
    copies = {
        id(leaf): leaf.to("cpu", copy=True)
        for leaf in tree_leaves(state)
        if isinstance(leaf, Tensor)
    }
    return copy.deepcopy(state, copies)


@torch.no_grad()
def _copy_rank_zero(model: nn.Module) -> None:
    """Give every rank the weights of rank 0, as DistributedDataParallel does."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not (isinstance(tensor, nn.Parameter) and is_absent(tensor)):
            tensor.copy_(broadcast_from_rank_zero(tensor.detach().cpu()))
