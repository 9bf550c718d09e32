"""Describes the cluster to users: who holds what, who waits, and why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rungway import wire
from rungway.common.protocol import resources_of_rank
from rungway.service.cluster.messages import Placed
from rungway.service.cluster.resources import FreeResources, Size
from rungway.service.engine.workload import Workload
from rungway.service.store.tables import trial_id
from rungway.spec.resources import Resources


def size_of(resources: Resources) -> Size:
    nodes = tuple(resources.nodes or ())
    return Size(
        resources.cpus, resources.gpus, resources.accelerator, nodes, resources.has_cpu_actors
    )


@dataclass(frozen=True)
class ClusterOverview:
    """The cluster at one moment. `outage` is set while Ray is out of reach."""

    outage: str | None
    nodes: Sequence[wire.Node] = ()
    workloads: Sequence[Workload] = ()
    placements: Mapping[str, Placed] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[str, Size]:
        return {n["id"]: Size(n["cpus"], n["gpus"], n.get("accelerator")) for n in self.nodes}

    def can_hold(self, size: Size, ranks: int) -> bool:
        return FreeResources(self.sizes).find(size, ranks) is not None

    def waiting_reason(self, workload: Workload) -> str | None:
        """Say why an experiment has work and no worker, or return None if that is not so."""
        if not workload.demand or any(worker.ready for worker in workload.workers):
            return None
        if self.outage:
            return self.outage
        if any(worker.placed for worker in workload.workers):
            return "waiting for a worker to load the code"
        size, ranks = size_of(workload.resources), workload.resources.world_sizes[0]
        need = f"cpus: {size.cpus:g}, gpus: {size.gpus:g}"
        need = f"{ranks} ranks, each with {need}" if ranks > 1 else need
        need += " for rank 0 only" * (size.has_cpu_actors and ranks > 1)
        if workload.workers:
            return f"waiting for Ray to place a worker ({need})"
        if self.can_hold(size, ranks):
            return f"{self._behind_others(workload)} ({need})"
        if absent := next((id for id in size.nodes[:ranks] if id not in self.sizes), None):
            return f"waiting for the node {absent} of resources.nodes, which is not in the cluster"
        if size.nodes:
            return f"waiting, as the nodes of resources.nodes are too small ({need})"
        kinds = {node.accelerator for node in self.sizes.values()}
        if size.accelerator and size.accelerator not in kinds:
            known = ", ".join(sorted(filter(None, kinds))) or "none that Ray has named"
            return f"waiting for a node with the accelerator {size.accelerator}; there is {known}"
        sizes = [(0, 0), *(node[:2] for node in self.sizes.values())]
        fix = (
            "lower `resources`"
            if workload.needs.are_interchangeable
            else "narrow the space with `extend`"
        )
        if self.can_hold(size, 1):
            cpus, gpus = map(sum, zip(*sizes, strict=True))
            return (
                f"waiting for room for a whole gang ({need}): the cluster has {cpus:g} CPUs and "
                f"{gpus:g} GPUs. Add a node, or {fix}; cpus may be a fraction"
            )
        cpus, gpus = map(max, zip(*sizes, strict=True))
        return (
            f"waiting for a large enough node ({need}): no node has more than {cpus:g} CPUs "
            f"or {gpus:g} GPUs. Add one, or {fix}"
        )

    def _behind_others(self, workload: Workload) -> str:
        others = [other for other in self.workloads if other is not workload and other.workers]
        if any(worker.retiring for other in others for worker in other.workers):
            return "waiting for other experiments' workers to save and leave"
        if any(other.spec.priority > workload.spec.priority for other in others):
            return "waiting behind experiments of a higher priority"
        return "waiting for its turn" if others else "waiting for more room in the cluster"

    def as_json(self) -> wire.Cluster:
        nodes = {node["id"]: wire.HeldNode(**node, holders=[]) for node in self.nodes}
        waiting = []
        for workload in self.workloads:
            id, spec = workload.experiment, workload.spec
            placed = [w for w in workload.workers if w.placed and w.id in self.placements]
            for worker in placed:
                placement = self.placements[worker.id]
                for rank, (node, devices) in enumerate(placement["placements"]):
                    gpus = resources_of_rank(placement["shape"], rank)["gpus"]
                    holder = wire.Holder(
                        worker=worker.id,
                        rank=rank,
                        experiment_id=id,
                        owner=workload.owner,
                        trial_ids=[trial_id(id, n) for n in workload.trials.get(worker.id, [])],
                        cpus=placement["shape"]["cpus"],
                        gpus=gpus,
                        devices=devices.split(",") if gpus else [],
                        is_leaving=worker.retiring,
                    )
                    if node in nodes:
                        nodes[node]["holders"].append(holder)
            if workload.demand > len(placed):
                waiter = wire.Waiter(
                    experiment_id=id,
                    name=spec.name,
                    owner=workload.owner,
                    priority=spec.priority,
                    weight=spec.weight,
                    workers=len(placed),
                    wanted=workload.demand,
                    reason=self.waiting_reason(workload)
                    or "it could use more workers than its share",
                )
                waiting.append(waiter)
        waiting.sort(key=lambda waiter: -waiter["priority"])
        return wire.Cluster(nodes=list(nodes.values()), waiting=waiting, reason=self.outage)
