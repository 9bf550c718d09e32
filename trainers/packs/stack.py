"""Models of one shape, fused: their weights are rows of one matrix, and `vmap` trains them all."""

import copy
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from rungway.trainers.packs import fusing, graphs
from rungway.trainers.packs.dropout import DropoutNoise, MemberDropout
from rungway.trainers.packs.optimizers import FusedOptimizer, OptimizerSettings
from rungway.trainers.packs.replay import CpuReplays
from rungway.trainers.packs.signatures import tensors_of
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.task import Task

_Tensors = dict[str, Tensor]
_WEIGHTS, _GRADS, _SUMS = " weights", " grads", " sums"  # No tensor of a model has such a name.


class DropoutMasks(NamedTuple):
    """What decides each member's dropout in one batch."""

    is_used: tuple[bool, ...]
    keys: Tensor
    limits: Tensor
    scales: Tensor


class Stack:
    """The fused models of alike trials.

    Members fill the first rows. When one leaves, the last takes its row and nothing else moves.
    """

    def __init__(
        self, model: nn.Module, task: Task, learnt: Sequence[str], transposes: bool
    ) -> None:
        """`learnt` are the parameters that get a gradient. torch's optimizers skip the others."""
        self.device = task.device
        self.members: list[SingleProcessLearner] = []
        self.updates: list[int] = []
        """The number of updates that each member's optimizer has made."""
        self.prepared: dict[Hashable, Iterator[tuple[Tensor, Tensor]]] = {}
        """The next epoch's batches, under each row's seed and step, in case the members stay."""
        self._model = copy.deepcopy(model).to(task.device)
        self._task = task
        self._transposes = transposes
        self.optimizer = FusedOptimizer(task.make_optimizer([]), bool(task.clip_norm))
        self._noise = DropoutNoise()
        self._graphs = self._new_graphs()
        tensors = tensors_of(self._model)
        ends = list(itertools.accumulate(tensors[name].numel() for name in learnt))
        self._spans = {
            name: (slice(end - tensors[name].numel(), end), tensors[name].shape)
            for name, end in zip(learnt, ends, strict=True)
        }
        self._fixed = [name for name in tensors if name not in self._spans]
        self._moments = [f" {name}" for name in self.optimizer.moments]
        flat = tensors[learnt[0]].detach().new_zeros(0, ends[-1])
        self.dtype = flat.dtype
        self._tables = dict.fromkeys([_WEIGHTS, _GRADS, *self._moments], flat)
        self._tables[_SUMS] = flat.new_zeros(0, 4, dtype=torch.float64)
        for name in self._fixed:
            self._tables[name] = tensors[name].detach().new_zeros(0, *tensors[name].shape)

    @property
    def rows(self) -> int:
        """The number of rows that are computed. Any rows past the members hold stale values."""
        return graphs.rows_for(len(self.members), self.device)

    @property
    def graph_error(self) -> str | None:
        """Why it trains without CUDA graphs, on a device that has them."""
        return self._graphs.error

    # Members

    def set_members(self, members: Sequence[SingleProcessLearner]) -> None:
        """Make these the members. Any other member is dropped without its progress."""
        wanted, present = set(members), set(self.members)
        for row in reversed(range(len(self.members))):
            if self.members[row] not in wanted:
                self._vacate(row)
        if (rows := graphs.rows_for(len(members), self.device)) > len(self._tables[_WEIGHTS]):
            self._allocate(2 ** (rows - 1).bit_length())
        for member in members:
            if member not in present:
                self._read(member)

    def release(self) -> None:
        """Drop all members, and free the memory."""
        self.members, self.updates, self.prepared = [], [], {}
        if len(self._tables[_WEIGHTS]):
            self._allocate(0)

    def _vacate(self, row: int) -> None:
        last = len(self.members) - 1
        if row < last:
            for table in self._tables.values():
                table[row] = table[last]
        self.members[row], self.updates[row] = self.members[last], self.updates[last]
        del self.members[last], self.updates[last]

    def _new_graphs(self) -> graphs.CudaGraphs | CpuReplays:
        if self.device.type == "cuda":
            return graphs.CudaGraphs(self.device)
        return CpuReplays(lambda: [table[: self.rows] for table in self._tables.values()])

    def _allocate(self, rows: int) -> None:
        self._graphs = self._new_graphs()  # The old ones hold the tables' addresses.
        kept = len(self.members)
        for name, table in self._tables.items():
            self._tables[name] = table.new_zeros(rows, *table.shape[1:])
            self._tables[name][:kept] = table[:kept]

    def _parts(self, table: str, rows: int | slice) -> _Tensors:
        matrix = self._tables[table][rows]
        return {
            name: matrix[..., span].view(matrix.shape[:-1] + shape)
            for name, (span, shape) in self._spans.items()
        }

    def _kept_moments(self, member: SingleProcessLearner) -> list[str]:
        """List the moments that torch keeps for a member: no velocity without momentum."""
        has_momentum = member.optimizer.param_groups[0].get("momentum")
        return [
            name for name in self.optimizer.moments if name != "momentum_buffer" or has_momentum
        ]

    @torch.no_grad()
    def _read(self, member: SingleProcessLearner) -> None:
        row, own = len(self.members), tensors_of(member.model)
        states = [member.optimizer.state.get(own[name], {}) for name in self._spans]
        torch.cat([own[name].reshape(-1) for name in self._spans], out=self._tables[_WEIGHTS][row])
        for name in self._fixed:
            self._tables[name][row] = own[name]
        for moment in self.optimizer.moments:
            matrix = self._tables[f" {moment}"]
            if states[0].get(moment) is None:
                matrix[row] = 0
            else:
                torch.cat([state[moment].reshape(-1) for state in states], out=matrix[row])
        self.members.append(member)
        self.updates.append(int(states[0].get("step", 0)))

    @torch.no_grad()
    def write_back(self, member: SingleProcessLearner) -> None:
        """Bring a member's own model and optimizer up to date."""
        row, own = self.members.index(member), tensors_of(member.model)
        for name, value in self._parts(_WEIGHTS, row).items():
            own[name].copy_(value)
        for name in self._fixed:
            own[name].copy_(self._tables[name][row])
        states = member.optimizer.state
        counts_on = self.device if member.optimizer.param_groups[0].get("fused") else "cpu"
        for name in self._spans if self.optimizer.counts_updates else ():
            states[own[name]]["step"] = torch.full((), float(self.updates[row]), device=counts_on)
        for moment in self._kept_moments(member):
            for name, value in self._parts(f" {moment}", row).items():
                states[own[name]][moment] = value.clone()

    # Computing

    def _others(self) -> _Tensors:
        return {name: self._tables[name][: self.rows] for name in self._fixed}

    def _outputs(
        self, tensors: _Tensors, inputs: Tensor, dropout: MemberDropout | None = None
    ) -> Tensor:
        # vmap would run any other kernel of attention member by member.
        attention, rules = sdpa_kernel(SDPBackend.MATH), fusing.FusedOps(dropout, self._transposes)
        with self._task.precision(self.device), attention, rules:
            outputs: Tensor = functional_call(self._model, tensors, (inputs,))
        return outputs

    def gradients(
        self, inputs: Tensor, targets: Tensor, masks: DropoutMasks
    ) -> tuple[Tensor, Tensor]:
        """Return each row's loss on its own batch, and its gradient."""

        def forward(tensors: _Tensors, own_inputs: Tensor, *own_masks: Tensor) -> Tensor:
            return self._outputs(
                tensors, own_inputs, MemberDropout(self._noise, masks.is_used, *own_masks)
            )

        rows = slice(self.rows)
        weights = self._parts(_WEIGHTS, rows)
        leaves = [weight.requires_grad_() for weight in weights.values()]
        outputs = vmap(forward)(weights | self._others(), inputs, *masks[1:])
        losses = fusing.losses(self._task.loss, outputs, targets)
        grads = torch.autograd.grad(losses.sum(), leaves)
        for place, grad in zip(self._parts(_GRADS, rows).values(), grads, strict=True):
            place.copy_(grad)
        return losses.detach(), self._tables[_GRADS][rows]

    def train(self, inputs: Tensor, targets: Tensor, settings: Tensor, masks: DropoutMasks) -> None:
        """Make one update and add to the sums, without waiting for the device."""

        def step(inputs: Tensor, targets: Tensor, settings: Tensor, *drawn: Tensor) -> None:
            losses, grads = self.gradients(inputs, targets, DropoutMasks(masks.is_used, *drawn))
            weights, *moments = (self._tables[n][: self.rows] for n in [_WEIGHTS, *self._moments])
            self.optimizer.update(weights, grads, moments, OptimizerSettings(*settings))
            self._tables[_SUMS][: self.rows, 0].add_(losses, alpha=inputs.shape[1])

        self._graphs.run(masks.is_used, step, [inputs, targets, settings, *masks[1:]])

    def test(self, inputs: Tensor, targets: Tensor) -> None:
        """Validate all members on the same batch."""

        @torch.no_grad()
        def step(inputs: Tensor, targets: Tensor) -> None:
            tensors = self._parts(_WEIGHTS, slice(self.rows)) | self._others()
            outputs = vmap(self._outputs, (0, None))(tensors, inputs)
            targets = targets.expand(self.rows, *targets.shape)
            losses = fusing.losses(self._task.loss, outputs, targets)
            self._tables[_SUMS][: self.rows, 1].add_(losses, alpha=len(inputs))
            self._tables[_SUMS][: self.rows, 2:].add_(
                fusing.hits(self._task.loss, outputs, targets)
            )

        self._graphs.run(("test", self.rows), step, [inputs, targets])

    def begin(self, *, training: bool) -> None:
        self._model.train(training)
        if training:
            self._tables[_SUMS].zero_()

    def sums(self) -> Iterator[list[float]]:
        """Return each member's summed training loss, summed validation loss, hits and labels."""
        return iter(self._tables[_SUMS][: len(self.members)].tolist())
