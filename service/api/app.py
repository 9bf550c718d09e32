"""Puts the routes together."""

from typing import Any

from fastapi import FastAPI
from fastapi.responses import PlainTextResponse
from pydantic import TypeAdapter

from rungway import wire
from rungway.common.protocol import SyncAnswer, SyncRequest
from rungway.common.version import VERSION
from rungway.service.api import (
    doctor,
    events,
    experiments,
    external,
    overview,
    problems,
    steering,
    sync,
    team,
    trials,
    workers,
)
from rungway.service.api.auth import AuthMiddleware
from rungway.service.api.metrics import PrometheusMetrics, TimingMiddleware
from rungway.service.api.names import NameMiddleware
from rungway.service.api.passes import Credentials
from rungway.service.api.readers import Readers
from rungway.service.dashboard import pages
from rungway.service.dashboard import routes as dashboard
from rungway.service.engine.engine import Engine
from rungway.service.errors import Unavailable
from rungway.service.health import HealthMonitor
from rungway.service.store.database import Database
from rungway.service.store.views import Views
from rungway.spec.experiment import Amendment, Spec


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add what FastAPI cannot see: authentication, `sync`, errors, and YAML bodies."""
        schema = super().openapi()
        if "security" not in schema:
            _, extra = TypeAdapter.json_schemas(
                [
                    (kind, "validation", TypeAdapter(kind))
                    for kind in (Spec, Amendment, wire.Problem, SyncRequest, SyncAnswer)
                ],
                ref_template="#/components/schemas/{model}",
            )
            schema["components"]["schemas"] |= extra["$defs"]
            schema["components"]["securitySchemes"] = {
                "token": {"type": "http", "scheme": "bearer"}
            }
            schema["paths"][sync.PATH] = {"post": sync.OPERATION}
            schema["security"] = [{"token": []}]
        return schema


def create_app(
    engine: Engine,
    database: Database,
    views: Views,
    readers: Readers,
    token: str,
    monitor: HealthMonitor,
) -> FastAPI:
    storage = views.storage
    metrics = PrometheusMetrics(engine, views, monitor)
    credentials = Credentials(token, engine.tokens)
    uploads: dict[str, float] = {}
    app = _App(
        title="Rungway",
        version=VERSION,
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    for router in (
        workers.routes(engine, views, storage),
        experiments.routes(engine, views, readers, uploads),
        steering.routes(engine, views),
        external.routes(engine, views),
        overview.routes(engine, database, views, storage, uploads),
        trials.routes(views, storage, engine.collector),
        events.routes(credentials, views, monitor),
        team.routes(engine, credentials, monitor),
        doctor.routes(engine, views, storage, monitor),
        dashboard.routes(views, readers, monitor, uploads),
    ):
        app.include_router(router, prefix=wire.API, responses=problems.RESPONSES)
    app.include_router(pages.routes())

    @app.get("/healthz", openapi_extra={"security": []})
    async def health(ready: bool = False) -> wire.Health:
        """Check health. With `ready`, answer 503 unless this service is active and can write."""
        if ready and (engine.outage or monitor.is_stopping):
            raise Unavailable(
                "the database is not available" if engine.outage else "it is stopping"
            )
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse, responses=problems.RESPONSES)
    def get_metrics() -> PlainTextResponse:
        """Get the service's metrics in Prometheus's format."""
        return metrics.response()

    problems.install(app)
    app.add_middleware(NameMiddleware, views=views)
    app.add_middleware(sync.SyncRoute, engine=engine, database_is_local=database.is_local)
    app.add_middleware(
        AuthMiddleware,
        credentials=credentials,
        engine=engine,
        is_still_active=monitor.is_still_active,
    )
    app.add_middleware(TimingMiddleware, metrics=metrics)
    return app
