"""Predicts a layout's time for one update, and the peak memory of its fullest rank."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rungway.trainers.parallel.gradients import BUCKET_BYTES
from rungway.trainers.parallel.layout import Layout, Stage
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.profiling import (
    BlockCost,
    BlockTraits,
    ModelCosts,
    OptimizerCosts,
)
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.schedule import Action, build_schedule, prerequisite

_ACTION_SECONDS = 1e-4  # the pipeline's Python overhead for each action
_STATISTICS_BYTES = 1024


class PredictionInputs(NamedTuple):
    """All that a prediction needs besides the blocks' costs."""

    batch: int
    load_seconds: float  # of one sample
    optimizer: OptimizerCosts
    communication: CommunicationCost
    is_on_gpu: bool
    growth: float = 1
    """How many times the activations of this batch the memory must allow for."""


class Prediction(NamedTuple):
    """The seconds of one update, and the peak bytes of the fullest rank."""

    seconds: float
    memory: float
    computing: float
    talking: float
    """`computing` and `talking` are mean seconds for each rank. For the rest, a rank is idle."""


def samples_of(layout: Layout, batch: int, is_tiled: bool) -> int:
    """Return the number of samples that one rank computes at a time."""
    sharers = 1 if is_tiled else layout.stages[0].ranks
    return math.ceil(batch / (layout.microbatches * layout.data * sharers))


class _ChunkCost:
    """The cost to one rank of running one micro-batch through a chunk."""

    def __init__(
        self, layout: Layout, plan: ChunkPlan, costs: ModelCosts, inputs: PredictionInputs
    ) -> None:
        self._layout, self._plan, self._communication = layout, plan, inputs.communication
        self._samples = samples_of(layout, inputs.batch, plan.is_tiled)
        self._traits = [costs.traits[at] for at in plan.blocks]
        self._figures = figures = [costs.figures(at, self._samples) for at in plan.blocks]
        self._is_last = plan.blocks.stop == len(costs.traits)
        self.weights = {id: weight for t in self._traits for id, weight in t.weights.items()}
        self.uses = Counter(id for traits in self._traits for id in traits.weights)
        self._shards = layout.data if layout.shard_weights else 1
        self.trained = _trained_bytes(self._traits) / self._shards
        self.block_bytes = [sum(size for size, _ in t.weights.values()) for t in self._traits]
        loading = inputs.load_seconds * self._samples * (self._is_last or plan.blocks.start == 0)
        self._recomputes = [layout.recompute and t.can_recompute for t in self._traits[:-1]] + [
            False
        ]
        again = sum(f.forward for f in itertools.compress(figures, self._recomputes))
        forward = sum(f.forward + f.forward_after for f in figures)
        backward = sum(f.backward + f.backward_after for f in figures)
        self.seconds = {
            "forward": _ACTION_SECONDS + loading + forward,
            "backward": _ACTION_SECONDS + again + backward,
        }
        self.communicating = (
            sum(map(self._communication_seconds, self._traits, figures)) / 2
        )  # in each direction
        # FSDP gathers a block for each pass and scatters its gradients: three half all-reduces.
        self.communicating += sum(
            0.75 * self._communication.all_reduce(size, self._shards, layout.ranks)
            for size in self.block_bytes
            if size
        )
        self.handover = (
            0
            if self._is_last
            else self._communication.message(
                figures[-1].output * _crossing_share(plan), layout.pipeline_ranks * layout.tensor
            )
        )
        # The pipeline saves the input, and the output unless the loss takes its place.
        holds_input = plan.blocks.start > 0 or not self._traits[0].keeps_input
        holds_output = not (self._is_last or self._traits[-1].keeps_output)
        self._growth = inputs.growth
        self._ends = figures[0].input * holds_input + figures[-1].output * holds_output
        self.kept = self._growth * (self._ends + sum(self._kept_by_block()))

    def _communication_seconds(self, traits: BlockTraits, figures: BlockCost) -> float:
        layout, communication = self._layout, self._communication
        tiles = layout.stages[0].ranks
        reach = layout.ranks if layout.data > 1 else tiles * layout.tensor
        seconds = traits.tensor_all_reduces * communication.all_reduce(
            figures.all_reduce_bytes, layout.tensor, layout.tensor
        )
        seconds += traits.statistics_all_reduces * communication.all_reduce(
            _STATISTICS_BYTES, layout.data * tiles, reach
        )
        edge = figures.input / math.sqrt(self._plan.pixels / tiles)
        halo = min(tiles - 1, 3) * communication.message(edge, tiles * layout.tensor)
        return seconds + 2 * traits.halos * halo

    def _kept_by_block(self) -> list[float]:
        """Return the bytes that each block, and what follows it, holds for the backward pass."""
        pairs = zip(self._figures, self._recomputes, strict=True)
        return [(f.input if recomputes else f.kept) + f.kept_after for f, recomputes in pairs]

    def backward_peak(self, has_gradients: bool, most_gradients: float) -> float:
        """Return the peak bytes during the backward pass.

        `has_gradients` says whether an earlier micro-batch has allocated the gradients. If not,
        they are allocated while the activations are freed.
        """
        peak = gradients = 0.0
        held = itertools.accumulate(self._kept_by_block())
        blocks = zip(held, self._figures, self._traits, self._recomputes, strict=True)
        for kept, figures, traits, recomputes in reversed(list(blocks)):
            own = figures.kept * recomputes + figures.working - figures.kept_after
            activations = self._ends + kept + max(own, figures.working_after)
            peak = max(peak, self._growth * activations + min(gradients, most_gradients))
            gradients += 0 if has_gradients else _trained_bytes([traits]) / self._shards
        return peak


def _crossing_share(plan: ChunkPlan) -> float:
    """Return the bytes that leave a chunk, with skips and masks, over its last block's output."""
    trace = plan.trace
    results = trace.nodes[trace.calls[plan.blocks[-1]]].results
    made = sum(trace.activations[number].size for number in results if number is not None)
    return sum(trace.activations[number].size for number in plan.outputs) / made if made else 1


def _trained_bytes(traits: Sequence[BlockTraits]) -> int:
    weights = {id: weight for each in traits for id, weight in each.weights.items()}
    return sum(size for size, is_trained in weights.values() if is_trained)


def _gathered_bytes(chunks: Sequence[_ChunkCost]) -> float:
    """Return the most that FSDP holds beside a rank's shards, during a backward pass.

    That is a block and the next one, its gradients and their buffer, and any tied weights with
    their gradients.
    """
    largest = max(size for chunk in chunks for size in chunk.block_bytes)
    tied = {id: c.weights[id][0] for c in chunks for id, count in c.uses.items() if count > 1}
    return 4 * largest + 2 * sum(tied.values())


@functools.lru_cache(maxsize=256)
def _actions(
    stages: int, microbatches: int, schedule: str, chunks: int, bidirectional: bool
) -> list[tuple[int, Action]]:
    """Return the schedule's actions in order, each with the position of its stage."""
    line = Layout(
        (Stage(1, False),) * stages, schedule=schedule, chunks=chunks, bidirectional=bidirectional
    )
    schedule_order = build_schedule(line, microbatches)
    return [(line.positions(a.chunk, a.direction)[0], a) for _, _, a in schedule_order]


class _Rank:
    """Simulates the clock and the memory of one rank of a stage during an update."""

    def __init__(
        self, layout: Layout, chunks: Sequence[_ChunkCost], inputs: PredictionInputs
    ) -> None:
        self.clock = self.computing = self.talking = 0.0
        self._layout, self._inputs = layout, inputs
        shards = layout.data if layout.shard_weights else 1
        self._copies = layout.data // shards * layout.stages[0].ranks * (1 + layout.bidirectional)
        weights = {id: weight for chunk in chunks for id, weight in chunk.weights.items()}
        self._weights = sum(size for size, _ in weights.values()) / shards
        self._gathered = _gathered_bytes(chunks) if layout.shard_weights else 0
        self.trained = {
            id: size / shards for id, (size, is_trained) in weights.items() if is_trained
        }
        self._trained = list(self.trained.values())
        self._has_gradients: set[_ChunkCost] = set()
        self._held = self._peak = self._last_pass = 0.0

    def act(self, kind: str, chunk: _ChunkCost, ready_at: float) -> None:
        communicating = chunk.communicating + chunk.handover
        self.clock = max(self.clock, ready_at) + chunk.seconds[kind] + communicating
        self.computing += chunk.seconds[kind]
        self.talking += communicating
        if kind == "forward":
            self._held += chunk.kept
            return
        self._held -= chunk.kept
        # With one micro-batch, the gradients move into the buckets as they are computed.
        is_drained = self._copies > 1 and self._layout.microbatches == 1
        own = chunk.backward_peak(
            chunk in self._has_gradients, BUCKET_BYTES if is_drained else math.inf
        )
        self._peak, self._last_pass = (
            max(self._peak, self._held + own + self._gathered),
            chunk.seconds[kind],
        )
        if chunk not in self._has_gradients:
            self._has_gradients.add(chunk)
            self._held += chunk.trained

    def update(self, tied: float) -> float:
        """Add the gradient all-reduce and the optimizer step, and return the peak memory.

        `tied` are the bytes of this rank's trained weights that another stage uses too.
        """
        layout, copies, inputs = self._layout, self._copies, self._inputs
        total, largest, optimizer = sum(self._trained), max([0, *self._trained]), inputs.optimizer
        buckets = min(math.ceil(total / BUCKET_BYTES), len(self._trained))
        communicating = buckets * inputs.communication.all_reduce(
            total / (buckets or 1), copies, layout.ranks
        )
        if inputs.is_on_gpu:  # On a CPU, sending takes the cores that the backward pass needs.
            communicating = max(communicating - self._last_pass, communicating / (buckets or 1))
        if tied:
            communicating += inputs.communication.all_reduce(tied, 2, layout.ranks)
        own: float = total
        if layout.shard_optimizer:
            own = max(total / copies, largest)
            communicating += (
                sum(inputs.communication.all_reduce(s, copies, layout.ranks) for s in self._trained)
                / 2
            )
        work = own * optimizer.seconds_a_byte + len(self._trained) * optimizer.seconds_a_weight
        self.clock += communicating + work
        self.computing += work
        self.talking += communicating
        stepping = total * (copies == 1) + optimizer.working * (
            own if inputs.is_on_gpu else largest
        )
        return (
            self._weights + optimizer.state * own + total * (copies > 1) + max(self._peak, stepping)
        )


def predict(
    layout: Layout,
    plans: Sequence[ChunkPlan],
    costs: Sequence[ModelCosts],
    inputs: PredictionInputs,
) -> Prediction:
    """Simulate one update. `costs` has, for each chunk, the block costs of its variant."""
    chunks = [_ChunkCost(layout, *pair, inputs) for pair in zip(plans, costs, strict=True)]
    actions = _actions(
        len(layout.stages),
        layout.microbatches,
        layout.schedule,
        layout.chunks,
        layout.bidirectional,
    )
    ranks = [
        _Rank(layout, [chunks[p] for p in {a.chunk for at, a in actions if at == place}], inputs)
        for place in range(len(layout.stages))
    ]
    ended: dict[Action | None, float] = {None: 0}
    for place, action in actions:
        ready_at = ended[prerequisite(action, layout.total_chunks)]
        ranks[place].act(action.kind, chunks[action.chunk], ready_at)
        ended[action] = ranks[place].clock
    users = Counter(id for chunk in chunks for id in chunk.weights)
    memory = max(
        rank.update(sum(size for id, size in rank.trained.items() if users[id] > 1))
        for rank in ranks
    )
    computing = sum(rank.computing for rank in ranks) / len(ranks) * inputs.communication.contention
    talking = sum(rank.talking for rank in ranks) / len(ranks)
    # Where ranks share cores, one's idle time is another's gain.
    seconds = max(computing + talking, *(rank.clock for rank in ranks))
    return Prediction(seconds, memory, computing, talking)
