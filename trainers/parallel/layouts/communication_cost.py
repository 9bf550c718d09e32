"""The cost of communication within a gang, and how much its ranks slow each other down."""

import timeit
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from rungway.common.size_limits import MIB
from rungway.trainers.parallel.collectives.profile import Locality, Profile, interpolate, row_for
from rungway.trainers.parallel.distributed import (
    all_reduce,
    broadcast_from_rank_zero,
    own_rank,
    world_group,
    world_size,
)
from rungway.trainers.parallel.tracing.timing import now


@dataclass(frozen=True)
class CommunicationCost:
    """Predicts the seconds that messages and all-reduces take.

    The defaults are about gloo's on one host, and serve where there is no gang to measure.
    """

    latency: float = 2e-4
    seconds_a_byte: float = 5e-10
    contention: float = 1
    """The factor by which a rank's computation slows down when all ranks compute at once."""
    profiles: Mapping[Locality, Profile] = field(default_factory=dict)
    ranks_a_host: float = float("inf")

    def _profile(self, reach: int) -> Profile | None:
        return self.profiles.get("host" if reach <= self.ranks_a_host else "network")

    def message(self, size: float, reach: int) -> float:
        """Return the seconds for one message whose ends lie within `reach` consecutive ranks."""
        if profile := self._profile(reach):
            return interpolate(profile["link"], size)
        return self.latency + size * self.seconds_a_byte

    def all_reduce(self, size: float, ranks: int, reach: int) -> float:
        """Return the seconds for an all-reduce among ranks within `reach` consecutive ones."""
        if ranks == 1:
            return 0
        profile = self._profile(reach)
        if profile and (row := row_for(profile, ranks)):
            return interpolate(list(zip(profile["sizes"], row["seconds"], strict=True)), size)
        # a ring
        return 2 * (ranks - 1) * (self.latency + size / ranks * self.seconds_a_byte)


def probe(
    device: torch.device, profiles: Mapping[Locality, Profile], ranks_a_host: int
) -> CommunicationCost:
    """Measure the gang's communication cost in a fraction of a second. All ranks must call it."""
    ranks = world_size()
    if ranks == 1:
        return CommunicationCost()

    def seconds_to_sum(size: int) -> float:
        message = torch.zeros(size // 4, device=device)
        times = timeit.repeat(
            lambda: all_reduce(message, world_group()),
            number=1,
            repeat=6,
            timer=lambda: now(device),
        )
        return sorted(times)[2] / (2 * (ranks - 1))

    latency = seconds_to_sum(64)
    per_byte = max(seconds_to_sum(4 * MIB) - latency, 0) * ranks / (4 * MIB)
    if device.type != "cpu":
        return CommunicationCost(latency, per_byte)
    return CommunicationCost(latency, per_byte, _contention(), profiles, ranks_a_host)


def _contention() -> float:
    square = torch.ones(256, 256)

    def work() -> float:
        return timeit.timeit(lambda: square @ square, number=100)

    alone = broadcast_from_rank_zero(min(work(), work()) if own_rank() == 0 else 0)
    together = all_reduce(torch.tensor(work()), world_group()) / world_size()
    return max(float(together / alone), 1)
