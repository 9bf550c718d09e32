"""Cuts a whole model down to one rank's share, and joins that rank to its groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from rungway.trainers.parallel.blocks import Precision
from rungway.trainers.parallel.gradients import Holding
from rungway.trainers.parallel.halos import Grid
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.network import Ranks, everyone, make_groups, own_rank, summed
from rungway.trainers.parallel.normalization import MirroredAverages
from rungway.trainers.parallel.piece import Piece
from rungway.trainers.parallel.pipeline import Pipeline
from rungway.trainers.parallel.planning import PiecePlan, blocks_for
from rungway.trainers.parallel.state import Names, SplitModel, SplitOptimizer
from rungway.trainers.parallel.tensor import Lanes, Splitter
from rungway.trainers.parallel.updates import MakeOptimizer, Updater

_Thing = nn.Parameter | nn.Module


def _things(module: nn.Module) -> list[_Thing]:
    return [*module.parameters(), *module.modules()]


class Share:
    """Every rank builds its share from the same whole model, which this takes apart."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        plans: Sequence[PiecePlan],
        device: torch.device,
        precision: Precision,
        make_optimizer: MakeOptimizer,
        clip_norm: float | None,
    ) -> None:
        self._layout, self._plans = layout, plans
        # NCCL needs every rank in a group's first operation, and a pipeline's would be a pair's.
        summed(torch.zeros(1, device=device), everyone())
        self._seat = seat = layout.seat_of(own_rank())
        names, blocks = Names(model), blocks_for(model, layout)
        self._runs = [nn.Sequential(*(blocks[at] for at in plan.blocks)) for plan in plans]
        self._users: dict[_Thing, list[int]] = defaultdict(list)  # a piece for each block
        for piece, run in enumerate(self._runs):
            for block in run:
                for thing in _things(block):
                    self._users[thing].append(piece)
        own = {
            (piece, direction)
            for piece in range(layout.pieces)
            for direction in layout.directions
            if seat.position in layout.positions(piece, direction)
        }
        self.blocks = nn.ModuleList(self._runs[piece] for piece in sorted({p for p, _ in own}))
        held: set[_Thing] = {t for t in self._users if own_rank() in self._holders(t, seat.lane)}
        # What no block uses never changes. It stays on rank 0's host, for the checkpoints.
        unused: set[_Thing] = set(_things(model)).difference(self._users)
        held |= unused if own_rank() == 0 else set()
        for weight in (weight for weight in names.weights if weight not in held):
            weight.data = weight.data.new_empty(0)

        looped = {
            run.get_submodule(name)
            for run, plan in zip(self._runs, plans, strict=True)
            for name in plan.looped
        }
        splitter = Splitter(model, self._lanes(), looped)
        for kept in self.blocks if layout.tensor > 1 else ():
            splitter.split(kept)
        self.blocks.to(device)
        counted = {w for w in names.weights if seat.lane == 0 or w in splitter.shards}
        self.updater = Updater(
            list(self._holdings(names.weights)),
            make_optimizer,
            layout.shard_optimizer,
            clip_norm,
            counted,
            device,
        )
        first = {t for t in held - unused if self._holders(t, seat.lane)[0] == own_rank()}
        saved = {t for t in first if seat.lane == 0 or t in splitter.shards} | (held & unused)
        self.model = SplitModel(names, splitter.shards, held, saved)
        keepers: set[_Thing] = set(counted) if layout.shard_optimizer else saved
        self.optimizer = SplitOptimizer(self.updater.optimizer, names, splitter.shards, keepers)
        self.averages = self._averages({piece for piece, _ in own})
        self.pipeline = Pipeline(layout, seat, plans, self._pieces(own, precision), device)

    def _positions(self, pieces: Sequence[int]) -> list[int]:
        layout = self._layout
        return [at for p in set(pieces) for d in layout.directions for at in layout.positions(p, d)]

    def _holders(self, thing: _Thing, lane: int) -> Ranks:
        return self._layout.across_replicas(self._positions(self._users[thing]), lane)

    def _lanes(self) -> Lanes:
        count = self._layout.tensor
        every = [
            tuple(range(first, first + count)) for first in range(0, self._layout.ranks, count)
        ]
        return Lanes(
            self._seat.lane, count, make_groups("lanes", every)[every[own_rank() // count]]
        )

    def _holdings(self, weights: list[nn.Parameter]) -> Iterator[Holding]:
        layout = self._layout
        trained = [weight for weight in weights if weight.requires_grad and weight in self._users]
        sorts: dict[tuple[tuple[int, ...], bool], list[nn.Parameter]] = defaultdict(list)
        for weight in trained:
            users = self._users[weight]
            # A mirror finishes at another time, and so does each use of a tied weight.
            is_early = (
                len(users) == 1 and not layout.bidirectional and layout.schedule != "pipedream"
            )
            sorts[tuple(sorted(set(users))), is_early].append(weight)
        for is_early in (True, False):
            wanted = {
                (pieces, lane): layout.across_replicas(self._positions(pieces), lane)
                for pieces, early in sorted(sorts)
                for lane in range(layout.tensor)
                if early == is_early
            }
            groups = make_groups(f"gradients, early: {is_early}", wanted.values())
            for (pieces, _), ranks in wanted.items():
                if own_rank() in ranks:
                    piece = pieces[0] if is_early else None
                    yield Holding(ranks, groups[ranks], sorts[pieces, is_early], piece)

    def _averages(self, own: set[int]) -> dict[int, MirroredAverages]:
        layout = self._layout
        pieces = [
            p for p, plan in enumerate(self._plans) if layout.bidirectional and plan.normalizes
        ]
        holders = {
            (piece, lane): layout.across_replicas(self._positions([piece]), lane)
            for piece in pieces
            for lane in range(layout.tensor)
        }
        groups = make_groups("averages", holders.values())
        return {
            piece: MirroredAverages(
                self._runs[piece],
                groups[holders[piece, self._seat.lane]],
                layout.data * layout.stage_of(piece).ranks,
            )
            for piece in pieces
            if piece in own
        }

    def _pieces(
        self, own: set[tuple[int, int]], precision: Precision
    ) -> dict[tuple[int, int], Piece]:
        layout = self._layout

        def circles(piece: int, direction: int, rank: int) -> tuple[Ranks, Ranks, Ranks]:
            """A rank's tiles; and who shares statistics with it on tiles, and on whole samples."""
            seat, plan = layout.seat_of(rank), self._plans[piece]
            positions = layout.positions(piece, direction)
            tiles = tuple(layout.rank_at(seat._replace(position=at)) for at in positions)
            sharers = layout.across_replicas(positions, seat.lane)
            # Once a tiled piece has gathered its images, all its ranks hold the same samples.
            apart = layout.across_replicas([seat.position], seat.lane) if plan.is_tiled else sharers
            return tiles * plan.is_tiled, sharers * plan.normalizes, apart * plan.normalizes

        every = [
            circles(piece, direction, rank)
            for piece in range(layout.pieces)
            for direction in layout.directions
            for rank in range(layout.ranks)
            if layout.seat_of(rank).position in layout.positions(piece, direction)
        ]
        groups = make_groups("blocks", (tuple(sorted(ranks)) for three in every for ranks in three))
        pieces = {}
        for piece, direction in own:
            tiles, on_tiles, on_samples = circles(piece, direction, own_rank())
            grid = None
            if tiles:
                shape, group = layout.grid(len(tiles)), groups[tuple(sorted(tiles))]
                grid = Grid(shape, tiles.index(own_rank()), layout.fused_layers, tiles, group)
            statistics = (groups[on_tiles], groups[on_samples])
            pieces[piece, direction] = Piece(
                self._runs[piece], self._plans[piece], grid, statistics, precision, layout.recompute
            )
        return pieces
