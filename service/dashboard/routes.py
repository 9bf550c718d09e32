"""The routes that the dashboard reads its data from. They are internal, and change with it."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.concurrency import run_in_threadpool

from rungway import wire
from rungway.service.api.experiments import store_code
from rungway.service.api.parameters import Cursor, binary
from rungway.service.api.readers import Readers
from rungway.service.dashboard import curves, front, queries, timeline
from rungway.service.dashboard.uploads import archive_of
from rungway.service.health import HealthMonitor
from rungway.service.store.leaderboard import Question
from rungway.service.store.views import Views
from rungway.spec.document import write_document

PREFIX = "/dashboard"
_PAGE_SIZE = 50
_TrialNumber = Annotated[int, Query(ge=0, lt=2**31)]


def routes(
    views: Views, readers: Readers, health: HealthMonitor, uploads: dict[str, float]
) -> APIRouter:
    def note_watcher() -> None:
        """Record that a page is open, so that an embedded service waits before it exits."""
        health.watched_at = time.monotonic()

    router = APIRouter(prefix=PREFIX, tags=["dashboard"], dependencies=[Depends(note_watcher)])

    @router.get("/experiments")
    def list_summaries(cursor: Cursor = None) -> wire.Page[queries.ExperimentSummary]:
        page = views.experiments(_PAGE_SIZE, cursor)
        items = [queries.summary(each, views.leaderboard(each["id"], 1)) for each in page["items"]]
        return {"items": items, "next": page["next"]}

    @router.get("/experiments/{id}")
    def get_summary(id: str) -> queries.ExperimentPage:
        return queries.page(views.experiment(id), views.answer(id, Question(), 1))

    @router.get("/experiments/{id}/spec", response_class=PlainTextResponse)
    def get_spec(id: str) -> str:
        """Return the spec as YAML text, since JavaScript would turn 1.0 into 1."""
        spec = views.spec(id)
        for entry in spec["space"].values():
            if isinstance(entry, dict) and entry.get("when") == {}:
                del entry["when"]  # Without it, a parameter takes one line.
        return write_document(spec)

    @router.get("/experiments/{id}/table", response_model=list[list[object]])
    def get_table(id: str) -> Response:
        return readers.respond(queries.table, id)

    @router.get("/experiments/{id}/front", response_model=front.Front)
    def get_front(id: str) -> Response:
        return readers.respond(queries.pareto_front, id)

    @router.get("/experiments/{id}/progress", response_model=timeline.BestSoFar)
    def get_progress(id: str) -> Response:
        return readers.respond(queries.progress, id)

    @router.get("/experiments/{id}/spending", response_model=list[list[float]])
    def get_best_by_spending(id: str) -> Response:
        return readers.respond(queries.spending, id)

    @router.get("/experiments/{id}/curves", response_model=list[curves.Curve])
    def get_curves(
        id: str, metric: str, trial: Annotated[list[_TrialNumber], Query(max_length=300)]
    ) -> Response:
        return readers.respond(queries.learning_curves, id, trial, metric)

    @router.get("/experiments/{id}/cuts", response_model=list[queries.RungCutoff])
    def get_cuts(id: str) -> Response:
        return readers.respond(queries.cuts, id)

    @router.get("/trials/{id}")
    def get_trial_page(id: str) -> queries.TrialPage:
        return queries.trial_page(views, id)

    @router.get("/jobs")
    def list_jobs(experiment: str | None = None) -> list[timeline.TimelineJob]:
        """List the jobs of one experiment, or of the ten newest and all active ones."""
        ids = [views.experiment(experiment)["id"]] if experiment else views.lately_active(10)
        with views.snapshot() as connection:
            return timeline.latest_jobs(connection, ids)

    @router.post(
        "/code", status_code=201, openapi_extra={"requestBody": binary("application/octet-stream")}
    )
    async def upload_files(request: Request) -> wire.Code:
        """Store files, a folder or an archive as a trial's code."""
        content = await run_in_threadpool(archive_of, await request.body())
        return await run_in_threadpool(store_code, views.storage, uploads, content)

    return router
