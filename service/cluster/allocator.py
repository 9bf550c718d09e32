"""Keeps the workers on Ray in line with what the experiments need."""

import logging
import threading
import time

from rungway.protocol import Launch, Shape
from rungway.service.cluster.cluster import Cluster
from rungway.service.cluster.messages import Notice, Start, Stop
from rungway.service.cluster.sharing import Request, fits, share
from rungway.service.engine.engine import Claim, Engine
from rungway.service.settings import Settings

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_LONGEST_TICK = 2.0  # More than this is the service's own downtime, and costs nobody a lease.
_RESTART_DELAY_SECONDS = 5
_FAILED_STARTS = 3


class Allocator:
    def __init__(self, engine: Engine, cluster: Cluster, settings: Settings, url: str) -> None:
        self.failure: str | None = None
        """Set when embedded Ray will not start at all."""
        self._engine = engine
        self._cluster = cluster
        self._settings = settings
        self._url = url
        self._nodes: list[Shape] | None = None
        self._trouble: str | None = None
        self._failed_starts = 0
        self._restart_at: float | None = None
        self._started: dict[str, str] = {}  # each worker that has not exited, and its experiment
        self._stopping: set[str] = set()
        self._gone: list[tuple[str, str, bool]] = []  # kept until the database has taken it in
        self._wake = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="allocator", daemon=True)
        engine.on_demand = cluster.on_notice = self._wake.set

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        ticked_at = time.monotonic()
        while not self._is_closed:
            self._wake.wait(_TICK_SECONDS)
            self._wake.clear()
            now = time.monotonic()
            try:
                self._step(min(now - ticked_at, _LONGEST_TICK))
            except Exception:
                _log.exception("the allocator failed, and will try again")
                time.sleep(1)
                now = time.monotonic()
            ticked_at = now

    def _step(self, seconds: float) -> None:
        while not self._cluster.notices.empty():
            self._hear(self._cluster.notices.get())
        while self._gone:
            self._engine.remove_worker(*self._gone[0])
            del self._gone[0]
        self._engine.tick(seconds)
        if self._restart_at is not None and time.monotonic() >= self._restart_at:
            self._cluster.start()
            self._restart_at = None
        self._rebalance()

    def _hear(self, notice: Notice) -> None:
        if notice["kind"] == "nodes":
            self._nodes, self._trouble, self._failed_starts = notice["nodes"], None, 0
        elif notice["kind"] == "placed":
            self._engine.mark_placed(notice["worker"])
        elif notice["kind"] == "exited":
            self._gone.append((notice["worker"], notice["cause"], True))
            experiment = self._started.pop(notice["worker"], None)
            if experiment and notice["worker"] in self._stopping:
                self._stopping.remove(notice["worker"])
                self._engine.sweep(experiment)  # It may have written until the moment it died.
        else:
            self._recover(notice["cause"])

    def _recover(self, cause: str) -> None:
        self._trouble = f"Ray is down ({cause}); see {self._cluster.log}"
        _log.warning(self._trouble)
        self._gone += [(worker, "went down with Ray", False) for worker in self._started]
        self._started.clear()
        self._stopping.clear()
        self._failed_starts += self._nodes is None
        self._nodes = None
        self._cluster.stop()
        if self._failed_starts >= _FAILED_STARTS and not self._settings.ray_address:
            self.failure = self._trouble
        else:
            patient = self._failed_starts and self._settings.ray_address
            self._restart_at = time.monotonic() + (_RESTART_DELAY_SECONDS if patient else 0)

    def _rebalance(self) -> None:
        claims = self._engine.claims()
        requests = [Request(c.shape, c.demand, len(c.workers), c.ranks) for c in claims]
        for claim, granted in zip(claims, share(requests, self._nodes or []), strict=True):
            for worker in claim.workers[granted:]:
                self._engine.retire(worker)
            for _ in range(granted - len(claim.workers)):
                self._launch(claim)
            self._engine.annotate(claim.experiment, self._why_it_waits(claim), self._warning(claim))
        for dismissed in self._started.keys() - self._stopping - self._engine.worker_ids():
            self._stopping.add(dismissed)
            self._cluster.send(Stop(kind="stop", worker=dismissed))

    def _launch(self, claim: Claim) -> None:
        worker, token, spec = self._engine.enlist(claim.experiment)
        launch = Launch(
            worker=worker,
            token=token,
            url=self._url,
            experiment=claim.experiment,
            spec=spec,
            storage_url=self._settings.storage_url,
            scratch=str(self._cluster.scratch) if self._cluster.scratch else None,
            lease_seconds=self._settings.lease_seconds,
            checkpoint_seconds=self._settings.checkpoint_seconds,
        )
        self._started[worker] = claim.experiment
        self._cluster.send(Start(kind="start", launch=launch, shape=claim.shape, ranks=claim.ranks))

    def _why_it_waits(self, claim: Claim) -> str | None:
        if not claim.demand or any(worker.ready for worker in claim.workers):
            return None
        if self._nodes is None:
            return self._trouble or "waiting for Ray to start"
        if any(worker.placed for worker in claim.workers):
            return "waiting for a worker to load the code"
        need = f"cpus: {claim.shape['cpus']:g}, gpus: {claim.shape['gpus']:g}"
        need = f"{claim.ranks} ranks, each with {need}" if claim.ranks > 1 else need
        if fits(claim.shape, self._nodes, claim.ranks):
            return f"waiting for Ray to place a worker ({need})"
        if fits(claim.shape, self._nodes):
            cpus, gpus = (sum(n["cpus"] for n in self._nodes), sum(n["gpus"] for n in self._nodes))
            return (
                f"waiting for room for a whole gang ({need}): the cluster has {cpus:g} CPUs and "
                f"{gpus:g} GPUs. Add a node, or lower `resources`; cpus may be a fraction"
            )
        cpus = max((node["cpus"] for node in self._nodes), default=0)
        gpus = max((node["gpus"] for node in self._nodes), default=0)
        return (
            f"waiting for a large enough node ({need}): no node has more than {cpus:g} CPUs "
            f"or {gpus:g} GPUs. Add one, or lower `resources`"
        )

    def _warning(self, claim: Claim) -> str | None:
        if not claim.shape["gpus"] and any(node["gpus"] for node in self._nodes or []):
            return "the cluster has GPUs, but this spec asks for none; set resources.gpus"
        return None
