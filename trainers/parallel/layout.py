"""The mesh of data, pipeline, spatial and tensor parallelism, and each rank's place in it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rungway.trainers.common.errors import LoadError


class LayoutError(LoadError):
    """The layout cannot train this model as one process would."""


class Stage(NamedTuple):
    """A pipeline stage, whose ranks split either the image or the batch."""

    ranks: int
    splits_image: bool


class MeshCoordinate(NamedTuple):
    """A rank's data replica, position in the pipeline, and rank in its tensor-parallel group."""

    replica: int
    position: int  # among the ranks of one pipeline
    tensor_rank: int


@dataclass(frozen=True)
class Layout:
    """How a model is split over ranks.

    A model chunk is a run of consecutive blocks. Each stage holds `chunks` of them, which is more
    than one only under the `interleaved` schedule.
    """

    stages: tuple[Stage, ...]
    data: int = 1
    tensor: int = 1
    microbatches: int = 1
    schedule: str = "1f1b"
    chunks: int = 1
    bidirectional: bool = False
    cuts: tuple[int, ...] | None = None
    tiles: str = "square"
    fused_layers: int = 1
    recompute: bool = False
    shard_optimizer: bool = False
    shard_weights: bool = False
    lists_stages: bool = False

    @classmethod
    def of(cls, parallel: Mapping[str, Any], ranks: int) -> "Layout":
        """Build the layout that a spec's validated `parallel` block describes."""
        options = dict(parallel)
        layer, spatial = options.pop("layer", 1), options.pop("spatial", 1)
        listed = [
            Stage(s.get("ranks", 1), s.get("split") == "image") for s in options.pop("stages", [])
        ]
        if options.pop("halo", "layer") == "fused":
            options.setdefault("fused_layers", 3)
        if options.get("schedule") == "interleaved":
            options.setdefault("chunks", 2)
        if "cuts" in options:
            options["cuts"] = tuple(options["cuts"])
        stages = tuple(listed or [Stage(spatial, spatial > 1)] * layer)
        layout = cls(stages, lists_stages=bool(listed), **options)
        if layout.ranks != ranks:
            raise LayoutError(f"parallel needs {layout.ranks} ranks, but there are {ranks}")
        return layout

    @property
    def pipeline_ranks(self) -> int:
        """The number of ranks in one pipeline, without counting tensor parallelism."""
        return sum(stage.ranks for stage in self.stages)

    @property
    def ranks(self) -> int:
        return self.data * self.pipeline_ranks * self.tensor

    @property
    def total_chunks(self) -> int:
        return len(self.stages) * self.chunks

    @property
    def splits_the_loss(self) -> bool:
        """Whether a batch's loss is computed in several parts."""
        return self.microbatches * self.data * self.stages[-1].ranks > 1

    @property
    def splits_batches(self) -> bool:
        """Whether several ranks compute the same block, on other samples or tiles."""
        return self.data > 1 or any(stage.ranks > 1 for stage in self.stages)

    @property
    def regroups(self) -> bool:
        """Whether samples or pixels may change their place among the ranks from stage to stage."""
        has_tiles = any(stage.splits_image and stage.ranks > 1 for stage in self.stages)
        return has_tiles or len({stage.ranks for stage in self.stages}) > 1

    @property
    def directions(self) -> range:
        return range(1 + self.bidirectional)

    def stage_of(self, chunk: int) -> Stage:
        return self.stages[chunk % len(self.stages)]

    def positions(self, chunk: int, direction: int) -> list[int]:
        """Return the pipeline positions that hold a chunk.

        The mirrored replica of a bidirectional pipeline uses the same positions in reverse.
        """
        first = sum(stage.ranks for stage in self.stages[: chunk % len(self.stages)])
        down = range(first, first + self.stage_of(chunk).ranks)
        return [self.pipeline_ranks - 1 - position if direction else position for position in down]

    def rank_at(self, coordinate: MeshCoordinate) -> int:
        """Return the global rank at a mesh coordinate.

        Tensor-parallel ranks communicate the most, so they are adjacent. A stage's come next.
        """
        return (
            coordinate.replica * self.pipeline_ranks + coordinate.position
        ) * self.tensor + coordinate.tensor_rank

    def coordinate_of(self, rank: int) -> MeshCoordinate:
        rest, tensor_rank = divmod(rank, self.tensor)
        return MeshCoordinate(*divmod(rest, self.pipeline_ranks), tensor_rank)

    def across_replicas(self, positions: list[int], tensor_rank: int) -> tuple[int, ...]:
        """Return the global ranks at these pipeline positions in all data replicas."""
        coordinates = (
            MeshCoordinate(replica, at, tensor_rank)
            for replica in range(self.data)
            for at in set(positions)
        )
        return tuple(sorted(map(self.rank_at, coordinates)))

    def grid(self, tiles: int) -> tuple[int, int]:
        """Return the numbers of rows and columns in which to arrange `tiles` tiles."""
        columns = max(n for n in range(1, math.isqrt(tiles) + 1) if tiles % n == 0)
        columns = {"square": columns, "horizontal": 1, "vertical": tiles}[self.tiles]
        return tiles // columns, columns
