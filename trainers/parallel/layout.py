"""Which rank does what."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from rungway.trainers.common.errors import LoadError


class LayoutError(LoadError):
    """The layout cannot train this model as one process would."""


class Stage(NamedTuple):
    ranks: int
    splits_image: bool


class MeshCoordinate(NamedTuple):
    replica: int
    position: int  # among the ranks of one pipeline
    lane: int


@dataclass(frozen=True)
class Layout:
    """A *piece* is a run of blocks. Each stage holds one, or under `interleaved` several."""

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
    lists_stages: bool = False

    @classmethod
    def of(cls, parallel: Mapping[str, Any], ranks: int) -> "Layout":
        """From a spec's checked `parallel` block."""
        block = dict(parallel)
        layer, spatial = block.pop("layer", 1), block.pop("spatial", 1)
        listed = [Stage(s["ranks"], s["split"] == "image") for s in block.pop("stages", [])]
        if block.pop("halo", "layer") == "fused":
            block.setdefault("fused_layers", 3)
        if block.get("schedule") == "interleaved":
            block.setdefault("chunks", 2)
        if "cuts" in block:
            block["cuts"] = tuple(block["cuts"])
        stages = tuple(listed or [Stage(spatial, spatial > 1)] * layer)
        layout = cls(stages, lists_stages=bool(listed), **block)
        if layout.ranks != ranks:
            raise LayoutError(f"parallel needs {layout.ranks} ranks, but there are {ranks}")
        return layout

    @property
    def width(self) -> int:
        return sum(stage.ranks for stage in self.stages)

    @property
    def ranks(self) -> int:
        return self.data * self.width * self.tensor

    @property
    def pieces(self) -> int:
        return len(self.stages) * self.chunks

    @property
    def splits_the_loss(self) -> bool:
        return self.microbatches * self.data * self.stages[-1].ranks > 1

    @property
    def directions(self) -> range:
        return range(1 + self.bidirectional)

    def stage_of(self, piece: int) -> Stage:
        return self.stages[piece % len(self.stages)]

    def positions(self, piece: int, direction: int) -> list[int]:
        """The mirrored replica lies over the same positions, from the other end."""
        first = sum(stage.ranks for stage in self.stages[: piece % len(self.stages)])
        down = range(first, first + self.stage_of(piece).ranks)
        return [self.width - 1 - position if direction else position for position in down]

    def rank_at(self, seat: MeshCoordinate) -> int:
        """Lanes talk the most, so they are neighbours; then come the ranks of a stage."""
        return (seat.replica * self.width + seat.position) * self.tensor + seat.lane

    def seat_of(self, rank: int) -> MeshCoordinate:
        rest, lane = divmod(rank, self.tensor)
        return MeshCoordinate(*divmod(rest, self.width), lane)

    def across_replicas(self, positions: list[int], lane: int) -> tuple[int, ...]:
        seats = (
            MeshCoordinate(replica, at, lane)
            for replica in range(self.data)
            for at in set(positions)
        )
        return tuple(sorted(map(self.rank_at, seats)))

    def grid(self, tiles: int) -> tuple[int, int]:
        """Rows and columns of tiles."""
        columns = max(n for n in range(1, math.isqrt(tiles) + 1) if tiles % n == 0)
        columns = {"square": columns, "horizontal": 1, "vertical": tiles}[self.tiles]
        return tiles // columns, columns
