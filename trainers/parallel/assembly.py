"""Cuts a whole model down to one rank's part, and creates that rank's process groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from rungway.trainers.parallel.blocks import Precision
from rungway.trainers.parallel.chunk import ModelChunk
from rungway.trainers.parallel.distributed import GlobalRanks, Group, LayoutGroups, own_rank
from rungway.trainers.parallel.gradients import ReplicatedWeights
from rungway.trainers.parallel.halos import Grid
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.normalization import MirroredRunningStats
from rungway.trainers.parallel.pipeline import Pipeline
from rungway.trainers.parallel.planning import ChunkPlan, blocks_for
from rungway.trainers.parallel.state import SplitModel, SplitOptimizer, StateNames
from rungway.trainers.parallel.tensor import TensorGroup, TensorSplitter
from rungway.trainers.parallel.updates import MakeOptimizer, Updater

_WeightOrModule = nn.Parameter | nn.Module


def _weights_and_modules(module: nn.Module) -> list[_WeightOrModule]:
    return [*module.parameters(), *module.modules()]


class LocalModel:
    """One rank's chunks, optimizer and pipeline.

    Every rank builds them from the same whole model, which is split in place.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        plans: Sequence[ChunkPlan],
        device: torch.device,
        precision: Precision,
        make_optimizer: MakeOptimizer,
        clip_norm: float | None,
    ) -> None:
        self._layout, self._plans = layout, plans
        self._groups = LayoutGroups()
        self._coordinate = coordinate = layout.coordinate_of(own_rank())
        names, blocks = StateNames(model), blocks_for(model, layout)
        self._runs = [nn.Sequential(*(blocks[at] for at in plan.blocks)) for plan in plans]
        # the chunk of each block that uses it
        self._users: dict[_WeightOrModule, list[int]] = defaultdict(list)
        for chunk, run in enumerate(self._runs):
            for block in run:
                for thing in _weights_and_modules(block):
                    self._users[thing].append(chunk)
        own = {
            (chunk, direction)
            for chunk in range(layout.total_chunks)
            for direction in layout.directions
            if coordinate.position in layout.positions(chunk, direction)
        }
        self.blocks = nn.ModuleList(self._runs[chunk] for chunk in sorted({p for p, _ in own}))
        held: set[_WeightOrModule] = {
            t for t in self._users if own_rank() in self._holders(t, coordinate.tensor_rank)
        }
        # What no block uses never changes. It stays in rank 0's host memory for the checkpoints.
        unused: set[_WeightOrModule] = set(_weights_and_modules(model)).difference(self._users)
        held |= unused if own_rank() == 0 else set()
        for weight in (weight for weight in names.weights if weight not in held):
            weight.data = weight.data.new_empty(0)

        looped = {
            run.get_submodule(name)
            for run, plan in zip(self._runs, plans, strict=True)
            for name in plan.looped
        }
        splitter = TensorSplitter(model, self._tensor_group(), looped)
        for kept in self.blocks if layout.tensor > 1 else ():
            splitter.split(kept)
        self.blocks.to(device)
        counted = {w for w in names.weights if coordinate.tensor_rank == 0 or w in splitter.shards}
        self.updater = Updater(
            list(self._replicated_weights(names.weights)),
            make_optimizer,
            layout.shard_optimizer,
            clip_norm,
            counted,
            device,
        )
        first = {
            t for t in held - unused if self._holders(t, coordinate.tensor_rank)[0] == own_rank()
        }
        saved = {t for t in first if coordinate.tensor_rank == 0 or t in splitter.shards} | (
            held & unused
        )
        self.model = SplitModel(names, splitter.shards, held, saved)
        keepers: set[_WeightOrModule] = set(counted) if layout.shard_optimizer else saved
        self.optimizer = SplitOptimizer(self.updater.optimizer, names, splitter.shards, keepers)
        self.running_stats = self._running_stats({chunk for chunk, _ in own})
        chunks = self._chunks(own, precision)
        self.pipeline = Pipeline(layout, coordinate, plans, chunks, device, self._pipeline_groups())
        self._groups.connect(device)

    def close(self) -> None:
        """Remove the gradient hooks, and release the process groups."""
        self.updater.reducer.release()
        self._groups.release()

    def _pipeline_groups(self) -> tuple[Group, Group]:
        """Return a group of this rank's pipeline for each direction in which messages travel."""
        layout = self._layout
        if len(layout.stages) == 1:
            return None, None
        every = [
            tuple(
                layout.rank_at(layout.coordinate_of(rank)._replace(position=position))
                for position in range(layout.pipeline_ranks)
            )
            for rank in range(layout.ranks)
        ]
        up, down = (self._groups.make(f"pipeline, {way}", every) for way in ("up", "down"))
        return up[every[own_rank()]], down[every[own_rank()]]

    def _positions(self, chunks: Sequence[int]) -> list[int]:
        layout = self._layout
        return [at for p in set(chunks) for d in layout.directions for at in layout.positions(p, d)]

    def _holders(self, thing: _WeightOrModule, tensor_rank: int) -> GlobalRanks:
        return self._layout.across_replicas(self._positions(self._users[thing]), tensor_rank)

    def _tensor_group(self) -> TensorGroup:
        count = self._layout.tensor
        every = [
            tuple(range(first, first + count)) for first in range(0, self._layout.ranks, count)
        ]
        return TensorGroup(
            self._coordinate.tensor_rank,
            count,
            self._groups.make("tensor", every)[every[own_rank() // count]],
        )

    def _replicated_weights(self, weights: list[nn.Parameter]) -> Iterator[ReplicatedWeights]:
        """Group the trained weights by the ranks over which their gradients are summed."""
        layout = self._layout
        trained = [weight for weight in weights if weight.requires_grad and weight in self._users]
        sorts: dict[tuple[tuple[int, ...], bool], list[nn.Parameter]] = defaultdict(list)
        for weight in trained:
            users = self._users[weight]
            # A bucket cannot be sent early if a mirrored replica or another use of a tied weight
            # finishes at a different time.
            is_early = (
                len(users) == 1 and not layout.bidirectional and layout.schedule != "pipedream"
            )
            sorts[tuple(sorted(set(users))), is_early].append(weight)
        for is_early in (True, False):
            wanted = {
                (chunks, tensor_rank): layout.across_replicas(self._positions(chunks), tensor_rank)
                for chunks, early in sorted(sorts)
                for tensor_rank in range(layout.tensor)
                if early == is_early
            }
            groups = self._groups.make(f"gradients, early: {is_early}", wanted.values())
            for (chunks, _), ranks in wanted.items():
                if own_rank() in ranks:
                    chunk = chunks[0] if is_early else None
                    yield ReplicatedWeights(ranks, groups[ranks], sorts[chunks, is_early], chunk)

    def _running_stats(self, own: set[int]) -> dict[int, MirroredRunningStats]:
        layout = self._layout
        chunks = [
            p for p, plan in enumerate(self._plans) if layout.bidirectional and plan.normalizes
        ]
        holders = {
            (chunk, tensor_rank): layout.across_replicas(self._positions([chunk]), tensor_rank)
            for chunk in chunks
            for tensor_rank in range(layout.tensor)
        }
        groups = self._groups.make("running statistics", holders.values())
        return {
            chunk: MirroredRunningStats(
                self._runs[chunk],
                groups[holders[chunk, self._coordinate.tensor_rank]],
                layout.data * layout.stage_of(chunk).ranks,
            )
            for chunk in chunks
            if chunk in own
        }

    def _chunks(
        self, own: set[tuple[int, int]], precision: Precision
    ) -> dict[tuple[int, int], ModelChunk]:
        layout = self._layout

        def groups_of(
            chunk: int, direction: int, rank: int
        ) -> tuple[GlobalRanks, GlobalRanks, GlobalRanks]:
            """Return the ranks of a rank's tile grid, and its BatchNorm groups for tiles and
            samples.
            """
            coordinate, plan = layout.coordinate_of(rank), self._plans[chunk]
            positions = layout.positions(chunk, direction)
            tiles = tuple(layout.rank_at(coordinate._replace(position=at)) for at in positions)
            sharers = layout.across_replicas(positions, coordinate.tensor_rank)
            # Once a tiled chunk has gathered its images, all its ranks hold the same samples.
            apart = (
                layout.across_replicas([coordinate.position], coordinate.tensor_rank)
                if plan.is_tiled
                else sharers
            )
            return tiles * plan.is_tiled, sharers * plan.normalizes, apart * plan.normalizes

        every = [
            groups_of(chunk, direction, rank)
            for chunk in range(layout.total_chunks)
            for direction in layout.directions
            for rank in range(layout.ranks)
            if layout.coordinate_of(rank).position in layout.positions(chunk, direction)
        ]
        groups = self._groups.make(
            "blocks", (tuple(sorted(ranks)) for three in every for ranks in three)
        )
        chunks = {}
        for chunk, direction in own:
            tiles, on_tiles, on_samples = groups_of(chunk, direction, own_rank())
            grid = None
            if tiles:
                shape, group = layout.grid(len(tiles)), groups[tuple(sorted(tiles))]
                grid = Grid(shape, tiles.index(own_rank()), layout.fused_layers, tiles, group)
            statistics = (groups[on_tiles], groups[on_samples])
            chunks[chunk, direction] = ModelChunk(
                self._runs[chunk], self._plans[chunk], grid, statistics, precision, layout.recompute
            )
        return chunks
