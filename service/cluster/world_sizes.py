"""Chooses the world size of each experiment whose spec gives a range of ranks."""

from collections.abc import Sequence
from functools import partial

from rungway.search.budget.elastic_scaling import choose_world_size
from rungway.service.cluster.resources import Size
from rungway.service.cluster.sharing import ResourceRequest, has_room_for
from rungway.service.engine.workload import Workload


class WorldSizes:
    def __init__(self, worthwhile_seconds: float) -> None:
        self._worthwhile_seconds = worthwhile_seconds
        self._chosen: dict[str, int] = {}

    def choose(
        self,
        workloads: Sequence[Workload],
        smallest: list[ResourceRequest],
        sizes: tuple[tuple[str, Size], ...],
    ) -> list[int]:
        """Return each workload's world size.

        Gangs grow only into what would be idle if every experiment got its `smallest` request.
        """
        requests = list(smallest)
        for index, workload in enumerate(workloads):
            _, *larger = workload.spec.resources.world_sizes
            # After a restart, the adopted workers show what had been chosen.
            adopted = max((worker.ranks for worker in workload.workers), default=1)
            ranks = choose_world_size(
                [requests[index].ranks, *(n for n in larger if n <= workload.max_world_size)],
                self._chosen.get(workload.experiment, adopted),
                partial(has_room_for, tuple(requests), sizes, index),
                workload.longest_job_seconds,
                self._worthwhile_seconds,
            )
            requests[index] = requests[index]._replace(ranks=ranks)
        self._chosen = {w.experiment: r.ranks for w, r in zip(workloads, requests, strict=True)}
        return [request.ranks for request in requests]
