"""Collects the metrics that Prometheus reads. docs/guides/operations.md lists the series."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi.responses import PlainTextResponse
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy.exc import DBAPIError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rungway.service.engine.engine import Engine
from rungway.service.health import HealthMonitor
from rungway.service.store.views import Views


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"rungway_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


class PrometheusMetrics(Collector):
    def __init__(self, engine: Engine, views: Views, monitor: HealthMonitor) -> None:
        self._engine = engine
        self._views = views
        self._monitor = monitor
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.requests = Histogram(
            "rungway_request_seconds",
            "Time until the answer began",
            ["route", "status"],
            registry=self._registry,
        )

    def response(self) -> PlainTextResponse:
        return PlainTextResponse(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        overview, counts = self._monitor.overview(), self._engine.counts
        cluster = overview.as_json()
        holders = [holder for node in cluster["nodes"] for holder in node["holders"]]
        up = {("database",): not self._engine.outage, ("ray",): not overview.outage}
        yield _gauge(
            "up", "Whether a part is in reach", ["part"], {k: float(v) for k, v in up.items()}
        )
        yield CounterMetricFamily("rungway_reports", "Reports acknowledged", counts["reports"])
        yield CounterMetricFamily(
            "rungway_lost_workers", "Workers lost in mid-job", counts["lost_workers"]
        )
        with contextlib.suppress(DBAPIError):
            states = self._views.states().items()
            yield _gauge("experiments", "Experiments", ["state"], {(s,): n for s, n in states})
        yield _gauge("nodes", "Live Ray nodes", [], {(): len(cluster["nodes"])})
        for kind in ("cpus", "gpus"):
            held: dict[tuple[str, ...], float] = {}
            for holder in holders:
                held[holder["owner"],] = held.get((holder["owner"],), 0) + holder[kind]
            total = sum(node[kind] for node in cluster["nodes"])
            yield _gauge(kind, "In the cluster", [], {(): total})
            yield _gauge(f"held_{kind}", "Held by workers", ["owner"], held)
        workloads, label = overview.workloads, ["experiment"]
        yield _gauge(
            "workers",
            "Workers",
            label,
            {(each.experiment,): len(each.workers) for each in workloads},
        )
        yield _gauge(
            "wanted_workers",
            "Workers that could be busy",
            label,
            {(each.experiment,): each.demand for each in workloads},
        )
        blocked = {
            (each.experiment,): float(bool(self._engine.blocked_reason(each.experiment)))
            for each in workloads
        }
        yield _gauge("hindered", "Whether a full disk or an outage holds it up", label, blocked)


class TimingMiddleware:
    def __init__(self, app: ASGIApp, metrics: PrometheusMetrics) -> None:
        self._app = app
        self._requests = metrics.requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The label is the route's name, as paths would give an unbounded number of series.
                other = "sync" if scope["path"].endswith("/sync") else "none"
                route = getattr(scope.get("route"), "name", other)
                self._requests.labels(route, message["status"]).observe(time.perf_counter() - began)
            await send(message)

        await self._app(scope, receive, send_and_note)
