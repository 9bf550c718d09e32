"""Keeps the workers on Ray in line with what the experiments need."""

import contextlib
import logging
import threading
import time

from rungway.common.protocol import Launch, resources_of_rank
from rungway.common.settings import Settings
from rungway.service.cluster.cluster import RayCluster
from rungway.service.cluster.messages import Adopt, Notice, Placed, Start, Stop, Want
from rungway.service.cluster.overview import ClusterOverview, size_of
from rungway.service.cluster.resources import Holding, RankDevices, RankNodes, Size
from rungway.service.cluster.sharing import ResourceRequest, plan, worth_moving
from rungway.service.cluster.turns import Turns
from rungway.service.cluster.world_sizes import WorldSizes
from rungway.service.engine.engine import Engine
from rungway.service.engine.workers import shape_of
from rungway.service.engine.workload import Workload
from rungway.service.errors import NotFound, Replaying, Unavailable
from rungway.wire import Node

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_BUSY_SHARE = 0.03
_LONGEST_TICK = 2.0  # More than this is the service's own downtime, and costs nobody a lease.
_RESTART_DELAY_SECONDS = 5
_FAILED_STARTS = 3
_MOST_RANKS_WANTED = 1024  # for one experiment; under a time limit alone it could use any number
_STARTING = "waiting for Ray to start"


class Allocator:
    def __init__(
        self, engine: Engine, cluster: RayCluster, settings: Settings, url: str, deployment: str
    ) -> None:
        self.failure: str | None = None
        """Set when embedded Ray will not start at all."""
        self.overview = ClusterOverview(_STARTING)
        self._engine = engine
        self._cluster = cluster
        self._settings = settings
        self._url = url
        self._adopt = Adopt(kind="adopt", deployment=deployment if settings.ray_address else None)
        self._nodes: list[Node] = []
        self._outage: str | None = _STARTING
        self._failed_starts = 0
        self._restart_at: float | None = None
        self._turns = Turns(settings.turn_seconds)
        self._world_sizes = WorldSizes(settings.scale_up_seconds)
        self._want: Want | None = None
        self._spread_for: object = None  # the experiments and nodes when fractions were last moved
        # Where each live worker is, or is planned to be until Ray has placed it.
        self._placements: dict[str, Placed] = {}
        self._stopping: set[str] = set()
        self._exited: list[tuple[str, str, bool]] = []  # kept until it is committed
        self._wake = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="allocator", daemon=True)
        engine.transactions.on_demand = cluster.on_notice = self._wake.set

    def start(self) -> None:
        self._cluster.send(self._adopt)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        ticked_at, cost = time.monotonic(), 0.0
        while not self._is_closed:
            # With very many experiments or workers, looking at them all must not fill a core.
            self._wake.wait(min(max(_TICK_SECONDS, cost / _BUSY_SHARE), _LONGEST_TICK / 2))
            self._wake.clear()
            now, began = time.monotonic(), time.thread_time()
            try:
                self._step(min(now - ticked_at, _LONGEST_TICK))
            except (Unavailable, NotFound):
                pass  # The database is away, or a user has changed an experiment just now.
            except Exception:
                _log.exception("the allocator failed, and will try again")
                time.sleep(1)
                now = time.monotonic()
            ticked_at, cost = now, time.thread_time() - began

    def _step(self, seconds: float) -> None:
        while not self._cluster.notices.empty():
            self._handle_notice(self._cluster.notices.get())
        for exited in list(self._exited):
            with contextlib.suppress(Replaying):
                self._engine.remove_worker(*exited)
                self._exited.remove(exited)
        self._engine.tick(seconds, blames=not self._outage)
        if self._restart_at is not None and time.monotonic() >= self._restart_at:
            self._cluster.start()
            self._cluster.send(self._adopt)
            self._restart_at = None
        if not self._outage:
            self._reconcile()
        workloads = {workload.experiment: workload for workload in self._engine.workloads()}
        queue = [workloads[id] for id in self._turns.order(workloads)]
        self.overview = ClusterOverview(self._outage, self._nodes, queue, dict(self._placements))
        if not self._outage:
            self._rebalance(queue, seconds)
            self._tell_autoscaler(queue)
        for workload in queue:
            reason = self.overview.waiting_reason(workload)
            self._engine.annotate(workload.experiment, reason, self._warning(workload))

    def _handle_notice(self, notice: Notice) -> None:
        if notice["kind"] == "nodes":
            self._nodes = notice["nodes"]
            _log.info("the cluster has %d nodes", len(self._nodes), extra={"nodes": self._nodes})
        elif notice["kind"] == "adopted":
            self._placements = {placement["worker"]: placement for placement in notice["workers"]}
            self._outage, self._failed_starts = None, 0
            for worker in self._placements:
                self._tell_devices(worker)
        elif notice["kind"] == "placed":
            self._placements[notice["worker"]] = notice
            self._engine.workers.mark_placed(notice["worker"])
            self._tell_devices(notice["worker"])
        elif notice["kind"] == "exited":
            self._exited.append((notice["worker"], notice["cause"], notice["blame"]))
            placement = self._placements.pop(notice["worker"], None)
            if placement and notice["worker"] in self._stopping:
                self._stopping.remove(notice["worker"])
                self._engine.transactions.sweep(
                    placement["experiment"]
                )  # It may have written until it died.
        else:
            self._recover(notice["cause"])

    def _recover(self, cause: str) -> None:
        """Restart Ray's driver. On an outside cluster, workers live on until their leases end."""
        self._failed_starts += bool(self._outage)
        self._outage = f"Ray is down ({cause}); see {self._cluster.log}"
        _log.warning(self._outage)
        if not self._settings.ray_address:
            self._exited += [(worker, "went down with Ray", False) for worker in self._placements]
        self._placements, self._stopping, self._nodes, self._want = {}, set(), [], None
        self._cluster.stop()
        if self._failed_starts >= _FAILED_STARTS and not self._settings.ray_address:
            self.failure = self._outage
        else:
            waits = self._failed_starts and self._settings.ray_address
            self._restart_at = time.monotonic() + (_RESTART_DELAY_SECONDS if waits else 0)

    def _reconcile(self) -> None:
        """Remove the workers that Ray does not have, and stop those that the engine dropped."""
        known = self._engine.worker_ids()
        for absent in known - self._placements.keys() - {worker for worker, *_ in self._exited}:
            with contextlib.suppress(Replaying):
                self._engine.remove_worker(absent, "was not found on Ray", blame=False)
        for dismissed in self._placements.keys() - self._stopping - known:
            self._stopping.add(dismissed)
            self._cluster.send(Stop(kind="stop", worker=dismissed))

    def _nodes_of(self, worker: str) -> RankNodes:
        return tuple(node for node, _ in self._placements[worker]["placements"])

    def _holding_of(self, worker: str) -> Holding:
        placement = self._placements[worker]
        devices = tuple(map(tuple, placement["devices"]))
        return Holding(Size(**placement["shape"]), self._nodes_of(worker), devices)

    def _tell_devices(self, worker: str) -> None:
        if state := self._engine.workers.find(worker):
            state.devices = frozenset(self._holding_of(worker).all_devices)

    def _sized_request(self, workload: Workload, demand: int, ranks: int) -> ResourceRequest:
        size = size_of(workload.resources)
        # Capped, so that the request, and with it the plan, seldom changes.
        most = int(sum(node["cpus"] for node in self._nodes) / size.cpus) + 1
        return ResourceRequest(
            size, min(max(demand, 0), most), ranks, workload.spec.priority, workload.spec.weight
        )

    def _request(self, workload: Workload, ranks: int) -> ResourceRequest:
        """Describe the workers that a workload holds, and how many it could use."""
        # A worker that is gone is still listed if its experiment was being replayed just now.
        alive = self._placements
        if not workload.needs.are_interchangeable:
            in_use = [worker for worker in workload.needs.in_use if worker in alive]
            held = tuple((worker, self._nodes_of(worker)) for worker in in_use)
            sizes = tuple(Size(**alive[worker]["shape"]) for worker in in_use)
            demand = len(held) + (workload.needs.missing_setting is not None)
            return self._sized_request(workload, 0, ranks)._replace(
                demand=demand, held=held, sizes=sizes
            )
        staying = [w.id for w in workload.workers if not w.retiring and w.ranks == ranks]
        leaving = sum(w.id not in staying and w.id in workload.trials for w in workload.workers)
        held = tuple((worker, self._nodes_of(worker)) for worker in staying if worker in alive)
        return self._sized_request(workload, workload.demand - leaving, ranks)._replace(held=held)

    def _rebalance(self, workloads: list[Workload], seconds: float) -> None:
        """Share the cluster among the workloads, and start and retire workers to match."""
        sizes = tuple(self.overview.sizes.items())
        smallest = [
            self._sized_request(each, each.demand, each.resources.world_sizes[0])
            for each in workloads
        ]
        requests = tuple(
            map(self._request, workloads, self._world_sizes.choose(workloads, smallest, sizes))
        )
        staying = {worker for request in requests for worker, _ in request.held}
        held = {worker: self._holding_of(worker) for worker in self._placements}
        leaving = tuple(holding for worker, holding in held.items() if worker not in staying)
        placed = {worker.id for each in workloads for worker in each.workers if worker.placed}
        devices = tuple((w, held[w].devices) for w in sorted(held, key=lambda w: w not in placed))
        allocation = plan(requests, sizes, leaving, devices, self._engine.workers.crowded_devices())
        if allocation.kept == held.keys() and not allocation.launches:
            self._spread_again(workloads, held)
        for worker in (
            w for workload in workloads for w in workload.workers if w.id not in allocation.kept
        ):
            self._engine.retire(worker)
        for (index, rank_nodes), gpus in zip(allocation.launches, allocation.devices, strict=True):
            self._launch(workloads[index], rank_nodes, gpus)
        served = {workloads[index].experiment for index in allocation.served}
        starved = {
            workload.experiment: (request.priority, request.weight)
            for workload, request in zip(workloads, requests, strict=True)
            if request.demand
            and workload.experiment not in served
            and self.overview.can_hold(request.size, request.ranks)
        }
        running = {
            each.experiment
            for each in workloads
            if any(w.ready and not w.retiring for w in each.workers)
        }
        self._turns.tick(seconds, running, served - running, starved)

    def _spread_again(self, workloads: list[Workload], held: dict[str, Holding]) -> None:
        """Move packed fractions to the GPUs that have come free.

        It does so once for each change of the experiments or nodes, because a GPU that seems free
        may be held by another user of Ray, and then a move gains nothing.
        """
        workers = [worker for workload in workloads for worker in workload.workers]
        situation = ({each.experiment for each in workloads if each.workers}, self._nodes)
        if situation != self._spread_for and all(worker.placed for worker in workers):
            self._spread_for = situation
            moving = worth_moving(held, self.overview.sizes, self._engine.workers.crowded_devices())
            for worker in (
                w for each in workloads if not each.resources.nodes for w in each.workers
            ):
                if worker.id in moving:
                    self._engine.retire(worker)

    def _launch(self, workload: Workload, rank_nodes: RankNodes, devices: RankDevices) -> None:
        if not workload.needs.are_interchangeable and workload.needs.missing_setting is None:
            return  # One of its workers is to move. The next round says what it then lacks.
        is_detached, nodes = bool(self._settings.ray_address), self.overview.sizes
        kinds = [nodes[node].accelerator for node in rank_nodes]
        worker, token, spec = self._engine.register_worker(
            workload.experiment, is_detached, len(rank_nodes), workload.needs.missing_setting, kinds
        )
        if (
            spec["resources"]
            != workload.spec.with_applied(workload.needs.missing_setting or {}).on_ranks(
                len(rank_nodes)
            )["resources"]
        ):
            return  # It was amended just now. The next round finds this worker absent.
        launch = Launch(
            worker=worker,
            token=token,
            url=self._url,
            experiment=workload.experiment,
            spec=spec,
            storage_url=self._settings.storage_url,
            scratch=str(self._cluster.scratch) if self._cluster.scratch else None,
            lease_seconds=self._settings.lease_seconds,
            checkpoint_seconds=self._settings.checkpoint_seconds,
        )
        if self._settings.data_cache_bytes is not None:
            launch["data_cache_bytes"] = self._settings.data_cache_bytes
        if self._settings.powercap_dir:
            launch["powercap_dir"] = self._settings.powercap_dir
        shape, ranks = shape_of(workload.resources), [(node, "") for node in rank_nodes]
        self._placements[worker] = Placed(
            kind="placed",
            worker=worker,
            experiment=workload.experiment,
            shape=shape,
            placements=ranks,
            devices=devices,
        )
        self._tell_devices(worker)
        self._cluster.send(
            Start(
                kind="start",
                launch=launch,
                shape=shape,
                nodes=list(rank_nodes),
                devices=devices,
                is_pinned=bool(workload.resources.nodes),
            )
        )

    def _tell_autoscaler(self, workloads: list[Workload]) -> None:
        if not self._settings.ray_address:
            return
        ranks = []
        for each in workloads:
            shape = shape_of(each.resources)
            count = min(each.demand * each.resources.world_sizes[0], _MOST_RANKS_WANTED)
            leaders = (
                count // each.resources.world_sizes[0] if each.resources.has_cpu_actors else count
            )
            ranks += [(shape, leaders)]
            ranks += [(resources_of_rank(shape, 1), count - leaders)] * (leaders < count)
        if (want := Want(kind="want", ranks=ranks)) != self._want:
            self._want = want
            self._cluster.send(want)

    def _warning(self, workload: Workload) -> str | None:
        may_ask = workload.resources.gpus or {"gpus", "accelerator"}.intersection(
            workload.spec.apply
        )
        if not may_ask and any(node["gpus"] for node in self._nodes):
            return "the cluster has GPUs, but this spec asks for none; set resources.gpus"
        return None
