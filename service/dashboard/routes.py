"""The routes that the dashboard draws from. They are internal, and change with it."""

import time
from typing import Annotated, cast

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import PlainTextResponse
from typing_extensions import TypedDict

from rungway import wire
from rungway.common import size_limits
from rungway.search.simulation.cutoffs import cuts_after
from rungway.service.api.parameters import Cursor
from rungway.service.dashboard import board, importance, timeline
from rungway.service.dashboard.estimate import ProgressEstimate, outlook_of
from rungway.service.health import HealthMonitor
from rungway.service.store.database import Database
from rungway.service.store.views import Views
from rungway.service.store.writer import read_events
from rungway.spec.document import write_document
from rungway.spec.experiment import load_spec

PREFIX = "/dashboard"
_LISTED = 50
_Number = Annotated[int, Query(ge=0, lt=2**31)]


class Overview(wire.Experiment, ProgressEstimate):
    best: wire.Standing | None


class Cut(TypedDict):
    bracket: int | None
    step: int
    value: float
    kept: int
    of: int


def routes(database: Database, views: Views, vitals: HealthMonitor) -> APIRouter:
    def note_watcher() -> None:
        vitals.watched_at = time.monotonic()

    router = APIRouter(prefix=PREFIX, tags=["dashboard"], dependencies=[Depends(note_watcher)])

    def overview(experiment: wire.Experiment) -> Overview:
        best = next(iter(views.leaderboard(experiment["id"], 1)["items"]), None)
        return {**experiment, **outlook_of(experiment), "best": best}

    @router.get("/experiments")
    def list_overviews(cursor: Cursor = None) -> wire.Page[Overview]:
        page = views.experiments(_LISTED, cursor)
        return {"items": [overview(each) for each in page["items"]], "next": page["next"]}

    @router.get("/experiments/{id}")
    def get_overview(id: str) -> Overview:
        return overview(views.experiment(id))

    @router.get("/experiments/{id}/spec", response_class=PlainTextResponse)
    def get_spec(id: str) -> str:
        """As text, since JavaScript would turn 1.0 into 1."""
        spec = views.spec(id)
        for entry in spec["space"].values():
            if isinstance(entry, dict) and entry.get("when") == {}:
                del entry["when"]  # Without it, a parameter takes one line.
        return write_document(spec)

    @router.get("/experiments/{id}/table", response_model=list[list[object]])
    def get_table(id: str) -> Response:
        spec = views.spec(id)
        with database.snapshot() as connection:
            return Response(board.table(connection, id, spec), media_type="application/json")

    @router.get("/experiments/{id}/progress")
    def get_progress(id: str) -> timeline.BestSoFar:
        steps = views.experiment(id)["steps"]
        with database.snapshot() as connection:
            return timeline.progress(connection, id, steps)

    @router.get("/experiments/{id}/curves")
    def get_curves(
        id: str, metric: str, trial: Annotated[list[_Number], Query(max_length=300)]
    ) -> list[board.Curve]:
        views.spec(id)
        with database.snapshot() as connection:
            return board.curves(connection, id, trial, metric)

    @router.get("/experiments/{id}/cuts")
    def get_cuts(id: str) -> list[Cut]:
        spec = load_spec(views.spec(id))
        with database.snapshot() as connection:
            found = cuts_after(spec, read_events(connection, id))
        return [cast(Cut, cut._asdict()) for cut in found[-300:]]

    @router.get("/experiments/{id}/importance")
    def get_importance(
        id: str, step: Annotated[int | None, Query(ge=1, le=size_limits.STEPS)] = None
    ) -> importance.Importance:
        spec = load_spec(views.spec(id))
        with database.snapshot() as connection:
            return importance.importance(connection, id, spec, step)

    @router.get("/jobs")
    def list_jobs(experiment: str | None = None) -> list[timeline.TimelineJob]:
        """Of one experiment, or of the ten newest and all that hold or want workers."""
        ids = [views.experiment(experiment)["id"]] if experiment else views.lately_active(10)
        with database.snapshot() as connection:
            return timeline.jobs(connection, ids)

    return router
