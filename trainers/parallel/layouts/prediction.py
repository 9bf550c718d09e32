"""A layout's time for one update, and the peak memory of its fullest rank."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rungway.trainers.parallel.gradients import BUCKET_BYTES
from rungway.trainers.parallel.layout import Layout, Stage
from rungway.trainers.parallel.layouts.communication_cost import CommunicationCost
from rungway.trainers.parallel.layouts.profiling import Costs, Figures, Traits, Updates
from rungway.trainers.parallel.planning import PiecePlan
from rungway.trainers.parallel.schedule import Action, prerequisite, timetable

_ACTION_SECONDS = 1e-4  # of the pipeline's own Python
_STATISTICS_BYTES = 1024


class Setting(NamedTuple):
    """All that a prediction needs besides the blocks' costs."""

    batch: int
    load_seconds: float  # of one sample
    updates: Updates
    tariff: CommunicationCost
    is_on_gpu: bool


class Prediction(NamedTuple):
    seconds: float
    memory: float
    computing: float
    talking: float
    """These two are a rank's mean seconds. The rest it waits."""


def samples_of(layout: Layout, batch: int, is_tiled: bool) -> int:
    """That one rank computes at a time."""
    sharers = 1 if is_tiled else layout.stages[0].ranks
    return math.ceil(batch / (layout.microbatches * layout.data * sharers))


class _Piece:
    """One rank's part of it, on one micro-batch."""

    def __init__(self, layout: Layout, plan: PiecePlan, costs: Costs, setting: Setting) -> None:
        self._layout, self._plan, self._tariff = layout, plan, setting.tariff
        self._samples = samples_of(layout, setting.batch, plan.is_tiled)
        self._traits = [costs.traits[at] for at in plan.blocks]
        self._figures = figures = [costs.figures(at, self._samples) for at in plan.blocks]
        self._is_last = plan.blocks.stop == len(costs.traits)
        self.weights = {id: weight for t in self._traits for id, weight in t.weights.items()}
        self.trained = _trained_bytes(self._traits)
        loading = setting.load_seconds * self._samples * (self._is_last or plan.blocks.start == 0)
        again = sum(f.forward for f in figures[:-1]) * layout.recompute
        self.seconds = {
            "forward": _ACTION_SECONDS + loading + sum(f.forward for f in figures),
            "backward": _ACTION_SECONDS + again + sum(f.backward for f in figures),
        }
        self.talk = sum(map(self._talk, self._traits, figures)) / 2  # in each direction
        self.handover = (
            0
            if self._is_last
            else self._tariff.message(figures[-1].output, layout.width * layout.tensor)
        )
        # The tape holds the input and the output, and a loss keeps about one more of that.
        holds_input = plan.blocks.start > 0 or not self._traits[0].keeps_input
        self._ends = figures[0].input * holds_input + figures[-1].output * (
            self._is_last + (not self._traits[-1].keeps_output)
        )
        self.kept = self._ends + self._kept_until()[-1]

    def _talk(self, traits: Traits, figures: Figures) -> float:
        layout, tariff = self._layout, self._tariff
        tiles = layout.stages[0].ranks
        reach = layout.ranks if layout.data > 1 else tiles * layout.tensor
        seconds = traits.lane_sums * tariff.all_reduce(
            figures.lane_bytes, layout.tensor, layout.tensor
        )
        seconds += traits.statistics_sums * tariff.all_reduce(
            _STATISTICS_BYTES, layout.data * tiles, reach
        )
        edge = figures.input / math.sqrt(math.prod(self._plan.input.shape[1:]) / tiles)
        halo = min(tiles - 1, 3) * tariff.message(edge, tiles * layout.tensor)
        return seconds + 2 * traits.halos * halo

    def _kept_until(self) -> list[float]:
        """What is held when each block's backward pass begins."""
        figures = self._figures
        if not self._layout.recompute:
            return list(itertools.accumulate(f.kept for f in figures))
        inputs = itertools.accumulate([0, *(f.input for f in figures[1:])])
        return [held + f.kept + f.input for held, f in zip(inputs, figures, strict=True)]

    def backward_peak(self, has_gradients: bool, most_gradients: float) -> float:
        """`has_gradients`: from an earlier micro-batch. If not, they come as activations go."""
        peak = gradients = 0.0
        blocks = zip(self._kept_until(), self._figures, self._traits, strict=True)
        for kept, figures, traits in reversed(list(blocks)):
            peak = max(peak, kept + figures.working + min(gradients, most_gradients))
            gradients += 0 if has_gradients else _trained_bytes([traits])
        loss = self._kept_until()[-1] + 2 * self._figures[-1].output * self._is_last
        return self._ends + max(peak, loss)


def _trained_bytes(traits: Sequence[Traits]) -> int:
    weights = {id: weight for each in traits for id, weight in each.weights.items()}
    return sum(size for size, is_trained in weights.values() if is_trained)


@functools.lru_cache(maxsize=256)
def _actions(
    stages: int, microbatches: int, schedule: str, chunks: int, bidirectional: bool
) -> list[tuple[int, Action]]:
    """In their order, each with its stage's place."""
    line = Layout(
        (Stage(1, False),) * stages, schedule=schedule, chunks=chunks, bidirectional=bidirectional
    )
    slots = timetable(line, microbatches)
    return [(line.positions(a.piece, a.direction)[0], a) for _, _, a in slots]


class _Rank:
    """One of a stage's ranks, going through an update."""

    def __init__(self, layout: Layout, pieces: Sequence[_Piece], setting: Setting) -> None:
        self.clock = self.computing = self.talking = 0.0
        self._layout, self._setting = layout, setting
        self._copies = layout.data * layout.stages[0].ranks * (1 + layout.bidirectional)
        weights = {id: weight for piece in pieces for id, weight in piece.weights.items()}
        self._weights = sum(size for size, _ in weights.values())
        self._trained = [size for size, is_trained in weights.values() if is_trained]
        self._has_gradients: set[_Piece] = set()
        self._held = self._peak = self._last_pass = 0.0

    def act(self, kind: str, piece: _Piece, ready_at: float) -> None:
        talk = piece.talk + piece.handover / 2
        self.clock = max(self.clock, ready_at) + piece.seconds[kind] + talk
        self.computing += piece.seconds[kind]
        self.talking += talk
        if kind == "forward":
            self._held += piece.kept
            return
        self._held -= piece.kept
        # A lone pass moves its gradients into the buckets as it goes.
        is_drained = self._copies > 1 and self._layout.microbatches == 1
        own = piece.backward_peak(
            piece in self._has_gradients, BUCKET_BYTES if is_drained else math.inf
        )
        self._peak, self._last_pass = max(self._peak, self._held + own), piece.seconds[kind]
        if piece not in self._has_gradients:
            self._has_gradients.add(piece)
            self._held += piece.trained

    def update(self) -> float:
        """Returns its peak memory."""
        layout, copies, setting = self._layout, self._copies, self._setting
        total, largest, updates = sum(self._trained), max([0, *self._trained]), setting.updates
        buckets = min(math.ceil(total / BUCKET_BYTES), len(self._trained))
        talk = buckets * setting.tariff.all_reduce(total / (buckets or 1), copies, layout.ranks)
        if setting.is_on_gpu:  # On a CPU, sending takes the cores that the backward pass needs.
            talk = max(talk - self._last_pass, talk / (buckets or 1))
        own: float = total
        if layout.shard_optimizer:
            own = max(total / copies, largest)
            talk += (
                sum(setting.tariff.all_reduce(s, copies, layout.ranks) for s in self._trained) / 2
            )
        work = own * updates.seconds_a_byte + len(self._trained) * updates.seconds_a_weight
        self.clock += talk + work
        self.computing += work
        self.talking += talk
        stepping = total * (copies == 1) + updates.working * (own if setting.is_on_gpu else largest)
        return (
            self._weights + updates.state * own + total * (copies > 1) + max(self._peak, stepping)
        )


def predict(
    layout: Layout, plans: Sequence[PiecePlan], costs: Sequence[Costs], setting: Setting
) -> Prediction:
    """`costs` are those of each piece's variant."""
    pieces = [_Piece(layout, *pair, setting) for pair in zip(plans, costs, strict=True)]
    actions = _actions(
        len(layout.stages),
        layout.microbatches,
        layout.schedule,
        layout.chunks,
        layout.bidirectional,
    )
    ranks = [
        _Rank(layout, [pieces[p] for p in {a.piece for at, a in actions if at == place}], setting)
        for place in range(len(layout.stages))
    ]
    ended: dict[Action | None, float] = {None: 0}
    for place, action in actions:
        ready_at = ended[prerequisite(action, layout.pieces)]
        ranks[place].act(action.kind, pieces[action.piece], ready_at)
        ended[action] = ranks[place].clock
    memory = max(rank.update() for rank in ranks)
    computing = sum(rank.computing for rank in ranks) / len(ranks) * setting.tariff.crowding
    talking = sum(rank.talking for rank in ranks) / len(ranks)
    # Where ranks share cores, one's idle time is another's gain.
    seconds = max(computing + talking, *(rank.clock for rank in ranks))
    return Prediction(seconds, memory, computing, talking)
