"""Runs a pipeline schedule: each rank computes its own actions and sends their results on."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rungway.trainers.parallel.batches import Batch
from rungway.trainers.parallel.boxes import Box, extent, shares, within
from rungway.trainers.parallel.chunk import (
    ChunkShapes,
    ForwardContext,
    ModelChunk,
    SavedActivations,
    Stash,
)
from rungway.trainers.parallel.distributed import Exchange, Group, Message, broadcast_from
from rungway.trainers.parallel.layout import Layout, LayoutError, MeshCoordinate
from rungway.trainers.parallel.placement import crossings, samples_of_ranks
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.schedule import Action, ScheduledAction, build_schedule, follower
from rungway.trainers.parallel.sharding import ShardedWeights, Turns

_SENDS_IN_FLIGHT = 4
_SHAPES_KEPT = 1024


class MicroBatch(NamedTuple):
    """The samples of one micro-batch, and the seed of its forward pass."""

    indices: Tensor  # of its samples, over all data replicas
    seed: tuple[int, ...]


class TraceEvent(NamedTuple):
    """When an action ran, in `time.time` seconds, not counting the wait for its input."""

    action: Action
    start: float
    end: float


class OwnSamples(NamedTuple):
    """The samples on which one rank computes a chunk."""

    indices: Tensor
    first: int  # the place of the first one in the micro-batch
    share: float
    """How much this rank's result counts: 0 for a dummy sample, and less than 1 under tiles."""


class PipelineCallbacks(Protocol):
    """What a pipeline needs from the training loop that runs it."""

    def load(self, indices: Tensor) -> Batch:
        """Return some samples, on the device."""

    def score(self, microbatch: int, own: OwnSamples, outputs: Any, batch: Batch) -> Tensor | None:
        """Take the model's outputs, and return this rank's share of the loss."""

    def stash(self) -> Stash | None:
        """Return the stashed weights for the next forward pass, or None to use the current ones."""

    def forwarded(self, action: Action) -> None:
        """Note that a forward pass has ended."""

    def backward(self, action: Action, saved: SavedActivations, run: Callable[[], None]) -> None:
        """Call `run` to do a backward pass, with whatever must come before and after it."""


class _PendingInput(NamedTuple):
    """The parts of an action's input: those in flight, and those that this rank made itself."""

    exchange: Exchange
    needed: dict[int, tuple[Box, torch.dtype]]  # by the activation's place among those that cross
    boxes: list[tuple[int, Box]]
    own: list[tuple[tuple[int, Box], Tensor]]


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
        sharded: ShardedWeights | None = None,
    ) -> None:
        """Set up the executor. `chunks` are this rank's, by number and direction.

        `groups` carry the messages to higher ranks and those to lower ones. NCCL runs a group's
        operations in order, so on one group a gradient would queue behind an activation.
        """
        self.trace: list[TraceEvent] | None = None
        """Set this to a list to record the time of each action in it."""
        self._layout = layout
        self._coordinate = coordinate
        self.plans = plans
        self._chunks = chunks
        self._device = device
        self._groups = groups
        self._sharded = sharded
        self._saved: dict[Action, tuple[SavedActivations, list[Tensor], Turns | None]] = {}
        self._known_shapes: dict[Hashable, list[ChunkShapes]] = {}
        self._shapes: list[ChunkShapes] = []
        self._inbox: dict[Action, _PendingInput] = {}
        self._sending: deque[Exchange] = deque()

    def indices_to_load(self, microbatches: Sequence[MicroBatch], trains: bool) -> list[Tensor]:
        """List in order the indices that `run` will pass to `load`, to read them ahead."""
        return [
            self._own(action, microbatches[action.microbatch]).indices
            for _, _, action in build_schedule(self._layout, len(microbatches), trains)
            if action.kind == "forward"
            and self.plans[action.chunk].reads_the_batch
            and (action.chunk, action.direction) in self._chunks
        ]

    def run(
        self,
        callbacks: PipelineCallbacks,
        microbatches: Sequence[MicroBatch],
        trains: bool,
        shape: Hashable,
    ) -> None:
        """Run the micro-batches, whose samples all have the `shape` that this key stands for."""
        layout = self._layout
        if len(self._known_shapes) > _SHAPES_KEPT:
            self._known_shapes.clear()
        self._shapes = self._known_shapes.setdefault(shape, [])
        for action in self._in_own_order(build_schedule(layout, len(microbatches), trains)):
            microbatch, results, shapes = microbatches[action.microbatch], None, None
            if (action.chunk, action.direction) in self._chunks:
                results, shapes = self._compute(callbacks, action, microbatch, trains)
            if target := follower(action, layout.total_chunks):
                if action.kind == "forward":
                    self._agree_on_shapes(action, shapes)
                self._transfer(action, target, microbatch, results)
        while self._sending:
            self._sending.popleft().wait()

    def _agree_on_shapes(self, action: Action, shapes: ChunkShapes | None) -> None:
        """Tell all ranks what a chunk gives, the first time that it meets samples of this shape."""
        layout = self._layout
        if action.chunk == len(self._shapes):
            first = MeshCoordinate(0, layout.positions(action.chunk, action.direction)[0], 0)
            told = broadcast_from(layout.rank_at(first), shapes)
            assert told
            self._shapes.append(told)
        known = self._shapes[action.chunk]
        # Between two paired layers, tensor ranks may have different numbers of features.
        if shapes and (shapes.outputs != known.outputs or (layout.tensor == 1 and shapes != known)):
            plan = self.plans[action.chunk]
            raise LayoutError(
                f"blocks {plan.blocks.start} to {plan.blocks.stop - 1} gave other shapes than "
                "before. Stages need shapes that follow from the batch's, and a recipe's data set "
                "needs inputs of one shape, or a `collate` function"
            )

    def _in_own_order(self, schedule_order: Sequence[ScheduledAction]) -> Iterator[Action]:
        """Reorder the actions so that the next input is requested before this rank computes.

        The input can then arrive meanwhile. This is done only where every stage has one rank, which
        keeps the order of messages, and only on the CPU, because NCCL would block.
        """
        layout = self._layout
        is_early = layout.pipeline_ranks == len(layout.stages) and self._device.type == "cpu"
        is_early &= len(self._shapes) == layout.total_chunks - 1
        held: list[Action] = []
        for _, _, action in schedule_order:
            if is_early and (action.chunk, action.direction) in self._chunks:
                yield from held
                held = [action]
            else:
                yield action
        yield from held

    def _replica_samples(self, microbatch: MicroBatch) -> range:
        return shares(len(microbatch.indices), self._layout.data)[self._coordinate.replica]

    def _own(self, action: Action, microbatch: MicroBatch) -> OwnSamples:
        """Return this rank's samples. One that has none computes on a dummy, with the others."""
        replica, plan = self._replica_samples(microbatch), self.plans[action.chunk]
        every = samples_of_ranks(self._layout, action.chunk, plan, len(replica) or 1)
        own = every[self._index_in_stage(action) or 0]
        share = bool(replica and own) / (len(every) if plan.is_tiled else 1)
        first = (replica.start if replica else 0) + (own.start if own else 0)
        return OwnSamples(microbatch.indices[first : first + (len(own) or 1)], first, share)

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
    ) -> tuple[Sequence[Tensor | None], ChunkShapes | None]:
        received = self._receive(action)
        began, shapes = time.time(), None
        if action.kind == "forward":
            saved = self._forward(callbacks, action, microbatch, list(received.values()), trains)
            results, shapes = saved.outputs, saved.shapes
        else:
            results = self._backward(callbacks, action, received)
        if self.trace is not None:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            self.trace.append(TraceEvent(action, began, time.time()))
        return results, shapes

    def _forward(
        self,
        callbacks: PipelineCallbacks,
        action: Action,
        microbatch: MicroBatch,
        inputs: list[Tensor],
        trains: bool,
    ) -> SavedActivations:
        chunk, own = self._chunks[action.chunk, action.direction], self._own(action, microbatch)
        batch = callbacks.load(own.indices) if chunk.plan.reads_the_batch else None
        context = ForwardContext(
            len(own.indices),
            len(microbatch.indices),
            bool(own.share),
            # Tiles of the same samples get the same seed, which dropout on whole channels needs.
            (*microbatch.seed, own.first),
            callbacks.stash(),
            self._shapes[: action.chunk],
        )
        gathering = self._sharded.forward(action.chunk, trains) if self._sharded else nullcontext()
        with gathering as turns:
            saved = chunk.forward(batch, inputs, context)
        roots = saved.outputs
        if chunk.plan.is_last:
            loss = callbacks.score(action.microbatch, own, saved.outputs, batch)
            roots, saved.outputs = [] if loss is None else [loss], []
        if trains:
            self._saved[action._replace(kind="backward")] = (saved, roots, turns)
        callbacks.forwarded(action)
        return saved

    def _backward(
        self, callbacks: PipelineCallbacks, action: Action, received: dict[int, Tensor]
    ) -> list[Tensor | None]:
        saved, roots, turns = self._saved.pop(action)
        chunk, results = self._chunks[action.chunk, action.direction], []
        gradients: list[Tensor | None] = [None] * len(roots)
        if not chunk.plan.is_last:
            roots, gradients = [roots[place] for place in received], list(received.values())

        def run() -> None:
            if not (self._sharded and turns):
                results.append(chunk.backward(saved, roots, gradients))
                return
            with self._sharded.backward(turns):
                nothing = [marker.detach() for marker in turns.markers]
                results.append(chunk.backward(saved, roots + turns.markers, gradients + nothing))

        callbacks.backward(action, saved, run)
        return results[0]

    def _transfer(
        self,
        source: Action,
        target: Action,
        microbatch: MicroBatch,
        results: Sequence[Tensor | None] | None,
    ) -> None:
        """Post this rank's sends and receives for the results of one action."""
        sender, receiver = self._index_in_stage(source), self._index_in_stage(target)
        if sender is None and receiver is None:
            return
        is_forward, lower = source.kind == "forward", min(source.chunk, target.chunk)
        plans, specs = (self.plans[lower], self.plans[lower + 1]), self._shapes[lower].outputs
        samples = len(self._replica_samples(microbatch)) or 1
        outgoing, incoming, needed, boxes, own = [], [], {}, [], []
        for place, crossing in enumerate(crossings(self._layout, lower, plans, specs, samples)):
            activation, dtype = (
                plans[0].trace.activations[plans[0].outputs[place]],
                specs[place].dtype,
            )
            if not (is_forward or activation.needs_gradient):
                continue
            held, wanted = crossing[:2] if is_forward else (crossing.above, crossing.below)
            if receiver is not None:
                needed[place] = wanted[receiver], dtype
            for below, above, box in crossing.transfers:
                start, end = (below, above) if is_forward else (above, below)
                origin, destination = self._rank(source, start), self._rank(target, end)
                if start == sender and results is not None:
                    if (result := results[place]) is None:
                        fragment = torch.zeros(extent(box), dtype=dtype, device=self._device)
                    else:
                        fragment = result.detach()[within(box, held[start])].to(dtype)
                    if origin == destination:
                        own.append(((place, box), fragment))
                    else:
                        outgoing.append(Message(destination, fragment))
                elif end == receiver:
                    incoming.append((origin, extent(box), dtype))
                    boxes.append((place, box))
        group = self._groups[self._rank(target, 0) < self._rank(source, 0)]
        exchange = Exchange(outgoing, incoming, self._device, group)
        if receiver is not None:
            self._inbox[target] = _PendingInput(exchange, needed, boxes, own)
        else:
            self._sending.append(exchange)
            if len(self._sending) > _SENDS_IN_FLIGHT:
                self._sending.popleft().wait()

    def _rank(self, action: Action, index: int) -> int:
        position = self._layout.positions(action.chunk, action.direction)[index]
        return self._layout.rank_at(self._coordinate._replace(position=position))

    def _receive(self, action: Action) -> dict[int, Tensor]:
        """Wait for an action's inputs, and return each by its place among those that cross."""
        if (arrival := self._inbox.pop(action, None)) is None:
            return {}
        arrived = [*zip(arrival.boxes, arrival.exchange.wait(), strict=True), *arrival.own]
        received = {}
        for place, (box, dtype) in arrival.needed.items():
            fragments = [(part, fragment) for (of, part), fragment in arrived if of == place]
            if len(fragments) == 1 and fragments[0][0] == box:
                received[place] = fragments[0][1]
                continue
            received[place] = torch.zeros(extent(box), dtype=dtype, device=self._device)
            for (
                part,
                fragment,
            ) in fragments:  # Gradients add up where two ranks had the same sample.
                received[place][within(part, box)] += fragment
        return received
