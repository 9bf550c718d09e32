"""Cuts a whole model down to one rank's part, and creates that rank's process groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from rungway.trainers.parallel.chunk import ModelChunk
from rungway.trainers.parallel.distributed import GlobalRanks, Group, LayoutGroups, own_rank
from rungway.trainers.parallel.gradients import ReplicatedWeights
from rungway.trainers.parallel.halos import Grid
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.normalization import MirroredRunningStats
from rungway.trainers.parallel.optimizer_checks import check_optimizer
from rungway.trainers.parallel.pipeline import Pipeline
from rungway.trainers.parallel.planning import runnable
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.sharding import ShardedWeights, can_shard, rows_of
from rungway.trainers.parallel.state import SplitModel, SplitOptimizer, StateNames
from rungway.trainers.parallel.task import Task
from rungway.trainers.parallel.tensor import Shard, TensorGroup, TensorSplitter
from rungway.trainers.parallel.tracing.interception import blocks_of
from rungway.trainers.parallel.tracing.skeleton import absent
from rungway.trainers.parallel.tracing.trace import Trace
from rungway.trainers.parallel.updates import Updater

_WeightOrModule = nn.Parameter | nn.Module


class LocalModel:
    """One rank's chunks, optimizer and pipelines.

    Every rank builds them from the same whole model, which is split in place.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        layout: Layout,
        known: Sequence[Sequence[ChunkPlan]],
        task: Task,
    ) -> None:
        """`known` has the chunks for training, and then those for any other mode of the model."""
        check_optimizer(optimizer, layout, task.device)
        self._layout, self._plans, self._task = layout, known[0], task
        self._groups = LayoutGroups()
        self._coordinate = coordinate = layout.coordinate_of(own_rank())
        names, trace = StateNames(model), known[0][0].trace
        self.root = runnable(model, trace)
        """The module to call: the model, or the chain of the blocks that it lists."""
        self.modules = list(self.root.modules())
        self._weights = dict(self.root.named_parameters())
        self._users = self._find_users(model, known)
        self._cut = {w for w in names.weights if layout.shard_weights and can_shard(w)}
        self._own = {
            (chunk, direction)
            for chunk in range(layout.total_chunks)
            for direction in layout.directions
            if coordinate.position in layout.positions(chunk, direction)
        }
        held = {t for t in self._users if own_rank() in self._holders(t, coordinate.tensor_rank)}
        self.weights = [weight for weight in names.weights if weight in held]
        for weight in (weight for weight in names.weights if weight not in held):
            weight.data = absent(weight.shape, weight.dtype, task.device)

        shards = self._split_tensors(trace, held)
        rows = {
            weight: rows_of(len(weight), coordinate.replica, layout.data)
            for weight in self.weights
            if weight in self._cut
        }
        for module in (model, self.root):  # FSDP moves its weights a block at a time.
            module._apply(lambda tensor: tensor if tensor in rows else tensor.to(task.device))  # type: ignore[no-untyped-call]
        self.sharded = self._shard_weights(model, known, list(rows))
        counted = {w for w in names.weights if coordinate.tensor_rank == 0 or w in shards}
        self.updater = Updater(
            list(self._replicated_weights(names.weights)),
            layout.shard_optimizer,
            task.clip_norm,
            counted,
            task.device,
        )
        first = {t for t in held if self._holders(t, coordinate.tensor_rank)[0] == own_rank()}
        saved = {t for t in first if coordinate.tensor_rank == 0 or t in shards}
        # Any stage may read a buffer between two blocks, so all of them load all buffers.
        loaded = held | {thing for thing in self._users if isinstance(thing, nn.Module)}
        regions = names.regions(shards, rows)
        self.model = SplitModel(names, regions, loaded, saved)
        keepers = counted if layout.shard_optimizer else saved
        self.optimizer = SplitOptimizer(optimizer, self.updater.stepped, regions, keepers)
        self.running_stats = self._running_stats({chunk for chunk, _ in self._own})
        self._chunk_groups = self._make_chunk_groups()
        self._message_groups = self._pipeline_groups()
        self.pipeline = self.pipeline_for(self._plans)
        self._groups.connect(task.device)

    def _find_users(
        self, model: nn.Module, known: Sequence[Sequence[ChunkPlan]]
    ) -> dict[_WeightOrModule, list[int]]:
        """Return for each weight and module the chunk of every node that uses it."""
        users: dict[_WeightOrModule, list[int]] = {}
        for plans in known:
            found: dict[_WeightOrModule, list[int]] = defaultdict(list)
            for chunk, plan in enumerate(plans):
                for node in plan.own_nodes:
                    modules = self.root.get_submodule(node.name).modules() if node.is_block else ()
                    for thing in (*(self._weights[name] for name in node.weights), *modules):
                        found[thing].append(chunk)
            for thing, chunks in found.items():
                users[thing] = users.get(thing, []) + [
                    chunk for chunk in chunks if chunk not in users.get(thing, ())
                ]
        # Only the last chunk may leave the traced path, so it holds whatever no trace has used.
        every: list[_WeightOrModule] = [*model.parameters(), *model.modules()]
        for thing in every:
            users.setdefault(thing, [self._layout.total_chunks - 1] * 2)
        return users

    def _split_tensors(self, trace: Trace, held: set[_WeightOrModule]) -> dict[nn.Parameter, Shard]:
        """Shard the layers that this rank holds, and return each weight's shard."""

        def chunks_of(module: nn.Module) -> set[int]:
            return {chunk for weight in module.parameters() for chunk in self._users[weight]}

        if self._layout.tensor == 1:
            return {}
        splitter = TensorSplitter(self.root, trace, self._tensor_group())
        runs_whole = self._layout.total_chunks == 1 and not self._layout.recompute
        shards = splitter.split(lambda module: len(chunks_of(module)) > 1, runs_whole)
        return {weight: shard for weight, shard in shards.items() if weight in held}

    def pipeline_for(self, plans: Sequence[ChunkPlan]) -> Pipeline:
        """Return the executor for these chunks, which may be those of another kind of batch."""
        for chunk, plan in enumerate(plans):
            for name in (n for n in plan.weights if chunk not in self._users[self._weights[n]]):
                raise LayoutError(
                    f"for this kind of batch, stage {chunk} needs the weight {name}, which it did "
                    "not use for the first one; give all batches the same keys"
                )
        chunks = {
            (chunk, direction): ModelChunk(
                self.root,
                plans[chunk],
                *groups,
                self._task.precision,
                self._task.device,
                self._layout.recompute,
            )
            for (chunk, direction), groups in self._chunk_groups.items()
        }
        return Pipeline(
            *(self._layout, self._coordinate, plans, chunks, self._task.device),
            *(self._message_groups, self.sharded),
        )

    def close(self) -> None:
        """Remove the gradient hooks, and release the process groups."""
        self.updater.reducer.release()
        if self.sharded:
            self.sharded.close()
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
        """Return the ranks that hold the same values. FSDP gives each replica other rows."""
        ranks = self._layout.across_replicas(self._positions(self._users[thing]), tensor_rank)
        return self._by_replica(ranks)[self._coordinate.replica] if thing in self._cut else ranks

    def _by_replica(self, ranks: GlobalRanks) -> list[GlobalRanks]:
        each = len(ranks) // self._layout.data
        return [ranks[first : first + each] for first in range(0, len(ranks), each)]

    def _shard_weights(
        self, model: nn.Module, known: Sequence[Sequence[ChunkPlan]], weights: list[nn.Parameter]
    ) -> ShardedWeights | None:
        layout = self._layout
        if not layout.shard_weights:
            return None
        every = [
            layout.across_replicas([coordinate.position], coordinate.tensor_rank)
            for coordinate in map(layout.coordinate_of, range(layout.ranks))
        ]
        group = self._groups.make("weights", every)[every[own_rank()]]
        if not (group and weights):
            return None
        device = self._task.device
        return ShardedWeights(model, self.root, known, weights, group, device, layout.recompute)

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
        trained = [weight for weight in weights if weight.requires_grad]
        sorts: dict[tuple[tuple[int, ...], bool, bool], list[nn.Parameter]] = defaultdict(list)
        for weight in trained:
            users, is_cut = self._users[weight], weight in self._cut
            # A bucket cannot be sent early if a mirrored replica or another use of a tied weight
            # finishes at a different time.
            is_early = (
                len(users) == 1 and not layout.bidirectional and layout.schedule != "pipedream"
            )
            is_early &= not self._plans[0].trace.foreign_use  # That is another use too.
            # FSDP sums over the replicas first. The other copies then sum their rows.
            sorts[tuple(sorted(set(users))), is_early and not is_cut, is_cut].append(weight)
        for is_early in (True, False):
            wanted = []
            for chunks, _, is_cut in (sort for sort in sorted(sorts) if sort[1] == is_early):
                for tensor_rank in range(layout.tensor):
                    every = layout.across_replicas(self._positions(chunks), tensor_rank)
                    parts = self._by_replica(every) if is_cut else [every]
                    wanted += [(ranks, chunks, sorts[chunks, is_early, is_cut]) for ranks in parts]
            groups = self._groups.make(f"gradients, early: {is_early}", (w[0] for w in wanted))
            for ranks, chunks, same in wanted:
                if own_rank() in ranks:
                    chunk = chunks[0] if is_early else None
                    yield ReplicatedWeights(ranks, groups[ranks], same, chunk)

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
                nn.ModuleList(blocks_of(self.root, self._plans[chunk].block_names).values()),
                groups[holders[chunk, self._coordinate.tensor_rank]],
                layout.data * layout.stage_of(chunk).ranks,
            )
            for chunk in chunks
            if chunk in own
        }

    def _make_chunk_groups(self) -> dict[tuple[int, int], tuple[Grid | None, tuple[Group, Group]]]:
        """Return the grid of tiles and BatchNorm's groups for each of this rank's chunks."""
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
        for chunk, direction in self._own:
            tiles, on_tiles, on_samples = groups_of(chunk, direction, own_rank())
            grid = None
            if tiles:
                shape, group = layout.grid(len(tiles)), groups[tuple(sorted(tiles))]
                grid = Grid(shape, tiles.index(own_rank()), layout.fused_layers, tiles, group)
            chunks[chunk, direction] = grid, (groups[on_tiles], groups[on_samples])
        return chunks
