"""Training and validating a split model, a batch at a time."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rungway.trainers.parallel.assembly import Share
from rungway.trainers.parallel.blocks import Flow
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.network import everyone, on_first, own_rank, summed, to_first
from rungway.trainers.parallel.piece import Stash, Tape
from rungway.trainers.parallel.pipeline import Micro
from rungway.trainers.parallel.planning import PiecePlan, check_loss, make_plan
from rungway.trainers.parallel.schedule import Action
from rungway.trainers.parallel.task import Epoch, Task, Totals

_LOSS_SAMPLES = 64
_LOSS_VALUES = 2**24


def uncompiled(model: nn.Module) -> nn.Module:
    """Without torch.compile's wrapper, whose names no checkpoint has."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise LayoutError("a lazy layer cannot be laid out; run the model once as you build it")
    return getattr(model, "_orig_mod", model)


def _some_targets(epoch: Epoch, output: Flow) -> Tensor:
    """From all over the data, which may be sorted by class."""
    count = min(_LOSS_SAMPLES, max(2, _LOSS_VALUES // math.prod(output.shape)))
    indices = torch.cat(list(epoch.batches))
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
    return torch.cat([epoch.load(index[None])[1] for index in indices[order[:count]]])


def plan_for(model: nn.Module, layout: Layout, task: Task, epoch: Epoch) -> list[PiecePlan]:
    """Raises `LayoutError` if the layout cannot train this model exactly."""
    indices = epoch.batches[0]
    share = -(-len(indices) // (layout.microbatches * layout.data))
    inputs, _ = epoch.load(torch.cat([indices, indices])[: max(share, 2)])
    with torch.random.fork_rng(devices=[]):
        plans = make_plan(uncompiled(model), layout, inputs, task.precision, task.device)
        if layout.splits_the_loss:
            require_a_mean(task, epoch, plans[-1].output)
    return plans


def require_a_mean(task: Task, epoch: Epoch, output: Flow) -> None:
    if not task.loss.is_built_in:
        check_loss(task.loss, output, _some_targets(epoch, output))


def _agreed_plan(model: nn.Module, layout: Layout, task: Task, epoch: Epoch) -> list[PiecePlan]:
    """Timings differ, so rank 0 plans for all."""
    with torch.no_grad():
        sizes = to_first(sum(float(weight.abs().sum()) for weight in model.parameters()))

    def plan() -> list[PiecePlan]:
        if max(sizes) - min(sizes) > 1e-5 * max(sizes):
            raise LayoutError(
                "the ranks built different weights; the model function must draw only from "
                "the global random generators, or seed its own"
            )
        return plan_for(model, layout, task, epoch)

    return on_first(plan)


class Hybrid:
    """`model` and `optimizer` are what a trial tracks."""

    def __init__(self, model: nn.Module, layout: Layout, task: Task, epoch: Epoch) -> None:
        """Takes `model` apart. `epoch` gives it samples to try the model on."""
        model = uncompiled(model)
        self.plans = _agreed_plan(model, layout, task, epoch)
        self.share = Share(
            model,
            layout,
            self.plans,
            task.device,
            task.precision,
            task.make_optimizer,
            task.clip_norm,
        )
        self.model, self.optimizer = self.share.model, self.share.optimizer
        self._layout, self._task, self._whole = layout, task, model
        self._may_ignore = task.loss.may_ignore(epoch.load(epoch.batches[0][:1])[1])

    def close(self) -> None:
        self.share.updater.reducer.release()

    def _run_for(self, epoch: Epoch, trains: bool) -> "_Run":
        self._whole.train(trains)
        # The model's own `train` may keep parts frozen, so only the stand-in layers are set here.
        for module in set(self.share.blocks.modules()) - set(self._whole.modules()):
            module.training = trains
        return _Run(self.share, self._layout, self._task, epoch, trains, self._may_ignore)

    def train(self, epoch: Epoch) -> Totals:
        run = self._run_for(epoch, trains=True)
        if self._layout.schedule == "pipedream":
            run.pass_through(range(len(epoch.batches)))
        else:
            for batch in range(len(epoch.batches)):
                run.pass_through(range(batch, batch + 1))
        return run.totals()

    @torch.no_grad()
    def validate(self, epoch: Epoch) -> Totals:
        run = self._run_for(epoch, trains=False)
        run.pass_through(range(len(epoch.batches)))
        return run.totals()


class _Run:
    """One epoch, as the pipeline's job. Under pipedream, a stage updates in mid-pipeline."""

    def __init__(
        self, share: Share, layout: Layout, task: Task, epoch: Epoch, trains: bool, may_ignore: bool
    ) -> None:
        self.load = epoch.load
        self._share, self._layout, self._task, self._epoch = share, layout, task, epoch
        self._trains = trains
        self._is_stale = trains and layout.schedule == "pipedream"
        self._corrects = may_ignore and not self._is_stale
        self._averages = share.averages if trains else {}
        self._counts = layout.seat_of(own_rank()).lane == 0
        # For each batch: its share of the loss, its share of the weight, hits and labels.
        self._sums = torch.zeros(len(epoch.batches), 4, dtype=torch.float64, device=task.device)
        self._batch_of: list[int] = []
        self._stash: Stash | None = None

    def pass_through(self, batches: Sequence[int]) -> None:
        micros, self._batch_of = [], []
        for batch in batches:
            parts = self._epoch.batches[batch].tensor_split(self._layout.microbatches)
            for number, indices in enumerate(part for part in parts if len(part)):
                micros.append(Micro(indices, (*self._epoch.seed, batch, number)))
                self._batch_of.append(batch)
        for averages in self._averages.values():
            averages.begin()
        self._share.pipeline.run(self, micros, self._trains)
        for averages in self._averages.values():
            averages.end()
        if self._trains and not self._is_stale:
            self._update(batches[0])

    def _update(self, batch: int) -> None:
        correction = None
        if self._corrects:  # The mean is over the targets that count, which no rank knew alone.
            correction = 1 / summed(self._sums[batch, 1].clone(), everyone())
        self._epoch.before_update(batch)
        self._share.updater.step(correction)
        self._stash = None

    def score(self, micro: int, outputs: Tensor, targets: Tensor) -> Tensor:
        batch, loss = self._batch_of[micro], self._task.loss
        if not len(targets):
            return outputs.sum()
        share = len(targets) / len(self._epoch.batches[batch])
        counted = loss.counted_share(targets)
        if self._trains and not self._corrects and counted != 1:
            raise LayoutError(
                "targets of -100 cannot be ignored under pipedream, or as the labels of whole "
                "samples in a split batch; leave those samples out"
            )
        value = loss(outputs, targets) * (share * counted) if counted else outputs.sum() * 0
        if self._counts:
            self._sums[batch, 0] += value.detach()
            self._sums[batch, 1] += share * counted
            if not self._trains:
                self._sums[batch, 2:] += loss.hits(outputs, targets)
        return value

    def stash(self) -> Stash | None:
        if self._is_stale and self._stash is None:
            weights = (w for w in self._share.blocks.parameters() if w.requires_grad)
            self._stash = {weight: weight.detach().clone().requires_grad_() for weight in weights}
        return self._stash

    def forwarded(self, action: Action) -> None:
        if averages := self._averages.get(action.piece):
            averages.collect(later_microbatches=len(self._batch_of) - 1 - action.micro)

    def backward(self, action: Action, tape: Tape, run: Callable[[], None]) -> None:
        batch, reducer = self._batch_of[action.micro], self._share.updater.reducer
        is_last = self._batch_of[action.micro + 1 : action.micro + 2] != [batch]
        reducer.closing = action.piece if is_last else None
        run()
        for weight, stashed in (tape.details.stash or {}).items():
            if stashed.grad is not None:
                weight.grad = (
                    stashed.grad if weight.grad is None else weight.grad.add_(stashed.grad)
                )
                stashed.grad = None
        if is_last:
            reducer.close(action.piece)
            if self._is_stale:
                self._update(batch)

    def totals(self) -> Totals:
        sums = summed(self._sums, everyone()).cpu()
        sizes = torch.tensor([len(batch) for batch in self._epoch.batches], dtype=torch.float64)
        loss = (sums[:, 0] / sums[:, 1] * sizes).sum() / sizes.sum()
        return Totals(float(loss), *sums[:, 2:].sum(0).tolist())
