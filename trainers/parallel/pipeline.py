"""Runs a pipeline schedule: each rank computes its own actions and sends their results on."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rungway.trainers.parallel.boxes import Box, extent, shares, whole, within
from rungway.trainers.parallel.chunk import ForwardContext, ModelChunk, SavedActivations, Stash
from rungway.trainers.parallel.distributed import Exchange, Group, Message
from rungway.trainers.parallel.layout import Layout, MeshCoordinate
from rungway.trainers.parallel.placement import LocalPart, parts, transfers
from rungway.trainers.parallel.planning import ChunkPlan
from rungway.trainers.parallel.schedule import Action, ScheduledAction, build_schedule, follower

_SENDS_IN_FLIGHT = 4


class MicroBatch(NamedTuple):
    """The samples of one micro-batch, and the seed of its forward pass."""

    indices: Tensor  # of its samples, over all data replicas
    seed: tuple[int, ...]


class TraceEvent(NamedTuple):
    """When an action ran, in `time.time` seconds, not counting the wait for its input."""

    action: Action
    start: float
    end: float


class PipelineCallbacks(Protocol):
    """What a pipeline needs from the training loop that runs it."""

    def load(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs and targets of some samples, on the host or on the device."""

    def score(self, microbatch: int, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return this rank's share of the loss."""

    def stash(self) -> Stash | None:
        """Return the stashed weights for the next forward pass, or None to use the current ones."""

    def forwarded(self, action: Action) -> None:
        """Note that a forward pass has ended."""

    def backward(self, action: Action, saved: SavedActivations, run: Callable[[], None]) -> None:
        """Call `run` to do a backward pass, with whatever must come before and after it."""


class _PendingInput(NamedTuple):
    """The parts of an action's input: those in flight, and those that this rank made itself."""

    exchange: Exchange
    boxes: list[Box]
    own: list[tuple[Box, Tensor]]


class Pipeline:
    """One rank's executor of the pipeline schedule."""

    def __init__(
        self,
        layout: Layout,
        coordinate: MeshCoordinate,
        plans: Sequence[ChunkPlan],
        chunks: Mapping[tuple[int, int], ModelChunk],
        device: torch.device,
        groups: tuple[Group, Group],
    ) -> None:
        """Set up the executor. `chunks` are this rank's, by number and direction.

        `groups` carry the messages to higher ranks and those to lower ones. NCCL runs a group's
        operations in order, so on one group a gradient would queue behind an activation.
        """
        self.trace: list[TraceEvent] | None = None
        """Set this to a list to record the time of each action in it."""
        self._layout = layout
        self._coordinate = coordinate
        self._plans = plans
        self._chunks = chunks
        self._device = device
        self._groups = groups
        self._saved: dict[Action, tuple[SavedActivations, Tensor]] = {}
        self._inbox: dict[Action, _PendingInput] = {}
        self._sending: deque[Exchange] = deque()

    def indices_to_load(self, microbatches: Sequence[MicroBatch], trains: bool) -> list[Tensor]:
        """List in order the indices that `run` will pass to `load`, so that they can be read ahead.

        Only the first and the last stage load, and each does so once for a micro-batch.
        """
        ends = (0, self._layout.total_chunks - 1)
        return [
            self._indices(action, microbatches[action.microbatch])
            for _, _, action in build_schedule(self._layout, len(microbatches), trains)
            if action.kind == "forward"
            and action.chunk in ends
            and (action.chunk, action.direction) in self._chunks
        ]

    def run(
        self, callbacks: PipelineCallbacks, microbatches: Sequence[MicroBatch], trains: bool
    ) -> None:
        layout = self._layout
        for action in self._in_own_order(build_schedule(layout, len(microbatches), trains)):
            microbatch, result = microbatches[action.microbatch], None
            if (action.chunk, action.direction) in self._chunks:
                result = self._compute(callbacks, action, microbatch, trains)
            if target := follower(action, layout.total_chunks):
                self._transfer(action, target, microbatch, result)
        while self._sending:
            self._sending.popleft().wait()

    def _in_own_order(self, schedule_order: Sequence[ScheduledAction]) -> Iterator[Action]:
        """Reorder the actions so that the next input is requested before this rank computes.

        The input can then arrive meanwhile. This is done only where every stage has one rank, which
        keeps the order of messages, and only on the CPU, because NCCL would block.
        """
        is_early = (
            self._layout.pipeline_ranks == len(self._layout.stages) and self._device.type == "cpu"
        )
        held: list[Action] = []
        for _, _, action in schedule_order:
            if is_early and (action.chunk, action.direction) in self._chunks:
                yield from held
                held = [action]
            else:
                yield action
        yield from held

    def _own_samples(self, microbatch: MicroBatch) -> range:
        return shares(len(microbatch.indices), self._layout.data)[self._coordinate.replica]

    def _parts(self, chunk: int, microbatch: MicroBatch) -> list[LocalPart]:
        samples = max(1, len(self._own_samples(microbatch)))
        return parts(self._layout, chunk, self._plans[chunk], samples)

    def _own_part(self, action: Action, microbatch: MicroBatch) -> LocalPart:
        return self._parts(action.chunk, microbatch)[self._index_in_stage(action) or 0]

    def _indices(self, action: Action, microbatch: MicroBatch) -> Tensor:
        """Return the indices of the samples on which this rank computes an action."""
        own, held = self._own_samples(microbatch), self._own_part(action, microbatch).input[0]
        indices = microbatch.indices[own.start : own.stop] if own else microbatch.indices[:1]
        return indices[held.start : held.stop]

    def _index_in_stage(self, action: Action) -> int | None:
        """Return this rank's index among those that run the action, or None if it is not one."""
        positions = self._layout.positions(action.chunk, action.direction)
        return (
            positions.index(self._coordinate.position)
            if self._coordinate.position in positions
            else None
        )

    def _compute(
        self, callbacks: PipelineCallbacks, action: Action, microbatch: MicroBatch, trains: bool
    ) -> Tensor | None:
        part = self._own_part(action, microbatch)
        received = self._receive(action, part)
        began = time.time()
        result: Tensor | None
        if action.kind == "forward":
            result = self._forward(callbacks, action, microbatch, part, received, trains)
        else:
            result = self._backward(callbacks, action, received)
        if self.trace is not None:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            self.trace.append(TraceEvent(action, began, time.time()))
        return result

    def _forward(
        self,
        callbacks: PipelineCallbacks,
        action: Action,
        microbatch: MicroBatch,
        part: LocalPart,
        input: Tensor | None,
        trains: bool,
    ) -> Tensor:
        chunk, own = self._chunks[action.chunk, action.direction], self._own_samples(microbatch)
        is_last, targets = action.chunk == self._layout.total_chunks - 1, None
        held = part.input[0]
        if input is None:
            inputs, targets = callbacks.load(self._indices(action, microbatch))
            input = self._checked(inputs, chunk.plan)[
                within(part.input[1:], whole(chunk.plan.input.shape))
            ]
            input = self._on_device(input, copy=chunk.plan.is_tiled)
        # Tiles of the same samples get the same seed, which dropout on whole channels needs.
        seed = (*microbatch.seed, own.start + held.start)
        saved = chunk.forward(
            input, ForwardContext(part, bool(own), seed, callbacks.stash(), len(microbatch.indices))
        )
        root = saved.output
        if is_last:
            scored = part.output[0] if own else range(0)
            if targets is None:
                _, targets = callbacks.load(self._indices(action, microbatch))
            targets = self._on_device(targets[scored.start - held.start :][: len(scored)])
            root = callbacks.score(action.microbatch, saved.output[: len(scored)], targets)
        if trains:
            self._saved[action._replace(kind="backward")] = (saved, root)
        callbacks.forwarded(action)
        return saved.output

    def _on_device(self, tensor: Tensor, copy: bool = False) -> Tensor:
        if tensor.is_cpu and self._device.type == "cuda":
            tensor = tensor.contiguous().pin_memory()  # A copy from other memory stalls the host.
        return tensor.to(self._device, non_blocking=True, copy=copy)

    @staticmethod
    def _checked(inputs: Tensor, plan: ChunkPlan) -> Tensor:
        if inputs.shape[1:] != plan.input.shape:
            raise ValueError(
                f"a split model needs inputs of one shape, but got {tuple(inputs.shape[1:])} "
                f"after {plan.input.shape}"
            )
        return inputs

    def _backward(
        self, callbacks: PipelineCallbacks, action: Action, gradient: Tensor | None
    ) -> Tensor | None:
        saved, root = self._saved.pop(action)
        chunk, results = self._chunks[action.chunk, action.direction], []
        callbacks.backward(
            action, saved, lambda: results.append(chunk.backward(saved, root, gradient))
        )
        return results[0]

    def _transfer(
        self, source: Action, target: Action, microbatch: MicroBatch, result: Tensor | None
    ) -> None:
        """Post this rank's sends and receives for the result of one action."""
        sender, receiver = self._index_in_stage(source), self._index_in_stage(target)
        is_forward = source.kind == "forward"
        lower = min(source.chunk, target.chunk)
        activation = self._plans[lower].output
        if (sender is None and receiver is None) or not (is_forward or activation.needs_gradient):
            return
        below, above = self._parts(lower, microbatch), self._parts(lower + 1, microbatch)
        held: Box = ()
        if sender is not None:
            held = below[sender].output if is_forward else above[sender].input
            if result is None:
                result = torch.zeros(extent(held), dtype=activation.dtype, device=self._device)
        outgoing, incoming, boxes, own = [], [], [], []
        for transfer in transfers(below, above):
            start, end = transfer[:2] if is_forward else (transfer.receiver, transfer.sender)
            origin, destination = self._rank(source, start), self._rank(target, end)
            if start == sender and result is not None:
                fragment = result[within(transfer.box, held)].detach().to(activation.dtype)
                if origin == destination:
                    own.append((transfer.box, fragment))
                else:
                    outgoing.append(Message(destination, fragment))
            elif end == receiver:
                incoming.append((origin, extent(transfer.box)))
                boxes.append(transfer.box)
        group = self._groups[self._rank(target, 0) < self._rank(source, 0)]
        exchange = Exchange(outgoing, incoming, activation.dtype, self._device, group)
        if receiver is not None:
            self._inbox[target] = _PendingInput(exchange, boxes, own)
        else:
            self._sending.append(exchange)
            if len(self._sending) > _SENDS_IN_FLIGHT:
                self._sending.popleft().wait()

    def _rank(self, action: Action, index: int) -> int:
        position = self._layout.positions(action.chunk, action.direction)[index]
        return self._layout.rank_at(self._coordinate._replace(position=position))

    def _receive(self, action: Action, part: LocalPart) -> Tensor | None:
        if (arrival := self._inbox.pop(action, None)) is None:
            return None
        plan = self._plans[action.chunk]
        box, activation = (
            (part.input, plan.input) if action.kind == "forward" else (part.output, plan.output)
        )
        fragments = [*zip(arrival.boxes, arrival.exchange.wait(), strict=True), *arrival.own]
        if len(fragments) == 1 and fragments[0][0] == box:
            return fragments[0][1]
        assembled = torch.zeros(extent(box), dtype=activation.dtype, device=self._device)
        for place, fragment in fragments:  # Gradients add up where two ranks had the same sample.
            assembled[within(place, box)] += fragment
        return assembled
