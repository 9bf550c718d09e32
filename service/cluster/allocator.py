"""Keeps the workers on Ray in line with what the experiments need."""

import logging
import threading
import time

from rungway.common.protocol import Launch
from rungway.common.settings import Settings
from rungway.service.cluster.cluster import RayCluster
from rungway.service.cluster.messages import Adopt, Notice, Placed, Start, Stop, Want
from rungway.service.cluster.overview import ClusterOverview, size_of
from rungway.service.cluster.resources import Size, Spot
from rungway.service.cluster.sharing import ResourceRequest, plan
from rungway.service.cluster.turns import Turns
from rungway.service.cluster.world_sizes import WorldSizes
from rungway.service.engine.attempt import shape_of
from rungway.service.engine.claims import Claim
from rungway.service.engine.engine import Engine
from rungway.service.errors import Unavailable
from rungway.wire import Node

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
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
        self._trouble: str | None = _STARTING
        self._failed_starts = 0
        self._restart_at: float | None = None
        self._turns = Turns(settings.turn_seconds)
        self._widths = WorldSizes(settings.widen_seconds)
        self._want: Want | None = None
        self._postings: dict[
            str, Placed
        ] = {}  # each worker that has not exited, as planned at first
        self._stopping: set[str] = set()
        self._gone: list[tuple[str, str, bool]] = []  # kept until the database has taken it in
        self._wake = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="allocator", daemon=True)
        engine.on_demand = cluster.on_notice = self._wake.set

    def start(self) -> None:
        self._cluster.send(self._adopt)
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
            except Unavailable:
                pass  # Time stands still until the database is back.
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
        self._engine.tick(seconds, blames=not self._trouble)
        if self._restart_at is not None and time.monotonic() >= self._restart_at:
            self._cluster.start()
            self._cluster.send(self._adopt)
            self._restart_at = None
        if not self._trouble:
            self._reconcile()
        claims = {claim.experiment: claim for claim in self._engine.claims()}
        queue = [claims[id] for id in self._turns.order(claims)]
        self.overview = ClusterOverview(self._trouble, self._nodes, queue, dict(self._postings))
        if not self._trouble:
            self._rebalance(queue, seconds)
            self._tell_autoscaler(queue)
        for claim in queue:
            reason = self.overview.why_it_waits(claim)
            self._engine.annotate(claim.experiment, reason, self._warning(claim))

    def _hear(self, notice: Notice) -> None:
        if notice["kind"] == "nodes":
            self._nodes = notice["nodes"]
            _log.info("the cluster has %d nodes", len(self._nodes), extra={"nodes": self._nodes})
        elif notice["kind"] == "adopted":
            self._postings = {posting["worker"]: posting for posting in notice["workers"]}
            self._trouble, self._failed_starts = None, 0
        elif notice["kind"] == "placed":
            self._postings[notice["worker"]] = notice
            self._engine.mark_placed(notice["worker"])
        elif notice["kind"] == "exited":
            self._gone.append((notice["worker"], notice["cause"], notice["blame"]))
            posting = self._postings.pop(notice["worker"], None)
            if posting and notice["worker"] in self._stopping:
                self._stopping.remove(notice["worker"])
                self._engine.sweep(posting["experiment"])  # It may have written until it died.
        else:
            self._recover(notice["cause"])

    def _recover(self, cause: str) -> None:
        """On an outside cluster the workers may live on, and their leases will tell."""
        self._failed_starts += bool(self._trouble)
        self._trouble = f"Ray is down ({cause}); see {self._cluster.log}"
        _log.warning(self._trouble)
        if not self._settings.ray_address:
            self._gone += [(worker, "went down with Ray", False) for worker in self._postings]
        self._postings, self._stopping, self._nodes, self._want = {}, set(), [], None
        self._cluster.stop()
        if self._failed_starts >= _FAILED_STARTS and not self._settings.ray_address:
            self.failure = self._trouble
        else:
            patient = self._failed_starts and self._settings.ray_address
            self._restart_at = time.monotonic() + (_RESTART_DELAY_SECONDS if patient else 0)

    def _reconcile(self) -> None:
        known = self._engine.worker_ids()
        for absent in known - self._postings.keys():
            self._engine.remove_worker(absent, "was not found on Ray", blame=False)
        for dismissed in self._postings.keys() - self._stopping - known:
            self._stopping.add(dismissed)
            self._cluster.send(Stop(kind="stop", worker=dismissed))

    def _spot(self, worker: str) -> Spot:
        return tuple(node for node, _ in self._postings[worker]["berths"])

    def _need(self, claim: Claim, demand: int, ranks: int) -> ResourceRequest:
        size = size_of(claim.resources)
        # Capped, so that the request, and with it the plan, seldom changes.
        most = int(sum(node["cpus"] for node in self._nodes) / size.cpus) + 1
        return ResourceRequest(
            size, min(max(demand, 0), most), ranks, claim.spec.priority, claim.spec.weight
        )

    def _request(self, claim: Claim, ranks: int) -> ResourceRequest:
        if claim.spec.apply:
            held = tuple((worker, self._spot(worker)) for worker in claim.needed)
            sizes = tuple(Size(**self._postings[worker]["shape"]) for worker in claim.needed)
            demand = len(held) + (claim.lacking is not None)
            return self._need(claim, 0, ranks)._replace(demand=demand, held=held, sizes=sizes)
        staying = [w.id for w in claim.workers if not w.retiring and w.ranks == ranks]
        leaving = sum(w.id not in staying and w.id in claim.trials for w in claim.workers)
        held = tuple((worker, self._spot(worker)) for worker in staying)
        return self._need(claim, claim.demand - leaving, ranks)._replace(held=held)

    def _rebalance(self, claims: list[Claim], seconds: float) -> None:
        sizes = tuple(self.overview.sizes.items())
        narrowest = [self._need(c, c.demand, c.resources.widths[0]) for c in claims]
        requests = tuple(map(self._request, claims, self._widths.choose(claims, narrowest, sizes)))
        staying = {worker for request in requests for worker, _ in request.held}
        leaving = tuple(
            (Size(**posting["shape"]), self._spot(worker))
            for worker, posting in self._postings.items()
            if worker not in staying
        )
        made = plan(requests, sizes, leaving)
        for worker in (w for claim in claims for w in claim.workers if w.id not in made.kept):
            self._engine.retire(worker)
        for index, spot in made.launches:
            self._launch(claims[index], spot)
        served = {claims[index].experiment for index in made.served}
        shut_out = {
            claim.experiment: (request.priority, request.weight)
            for claim, request in zip(claims, requests, strict=True)
            if request.demand
            and claim.experiment not in served
            and self.overview.can_hold(request.size, request.ranks)
        }
        running = {
            c.experiment for c in claims if any(w.ready and not w.retiring for w in c.workers)
        }
        self._turns.tick(seconds, running, served - running, shut_out)

    def _launch(self, claim: Claim, spot: Spot) -> None:
        if claim.spec.apply and claim.lacking is None:
            return  # One of its workers is to move. The next round says what it then lacks.
        is_detached, nodes = bool(self._settings.ray_address), self.overview.sizes
        kinds = [nodes[node].accelerator for node in spot]
        worker, token, spec = self._engine.enlist(
            claim.experiment, is_detached, len(spot), claim.lacking, kinds
        )
        if (
            spec["resources"]
            != claim.spec.under(claim.lacking or {}).on_ranks(len(spot))["resources"]
        ):
            return  # It was amended just now. The next round finds this worker absent.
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
        if self._settings.data_cache_bytes is not None:
            launch["data_cache_bytes"] = self._settings.data_cache_bytes
        if self._settings.powercap_dir:
            launch["powercap_dir"] = self._settings.powercap_dir
        shape, berths = shape_of(claim.resources), [(node, "") for node in spot]
        self._postings[worker] = Placed(
            kind="placed", worker=worker, experiment=claim.experiment, shape=shape, berths=berths
        )
        self._cluster.send(Start(kind="start", launch=launch, shape=shape, nodes=list(spot)))

    def _tell_autoscaler(self, claims: list[Claim]) -> None:
        if not self._settings.ray_address:
            return
        ranks = [
            (shape_of(c.resources), min(c.demand * c.resources.widths[0], _MOST_RANKS_WANTED))
            for c in claims
        ]
        if (want := Want(kind="want", ranks=ranks)) != self._want:
            self._want = want
            self._cluster.send(want)

    def _warning(self, claim: Claim) -> str | None:
        may_ask = claim.resources.gpus or {"gpus", "accelerator"}.intersection(claim.spec.apply)
        if not may_ask and any(node["gpus"] for node in self._nodes):
            return "the cluster has GPUs, but this spec asks for none; set resources.gpus"
        return None
