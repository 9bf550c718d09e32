"""The routes that the dashboard reads its data from. They are internal, and change with it."""

import time
from typing import Annotated, cast

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import PlainTextResponse
from typing_extensions import TypedDict

from rungway import wire
from rungway.common import size_limits
from rungway.search.simulation.cutoffs import cuts_after
from rungway.service.api.parameters import Cursor
from rungway.service.api.readers import Readers
from rungway.service.dashboard import curves, importance, timeline, trial_table
from rungway.service.dashboard.estimate import ProgressEstimate, estimate_progress
from rungway.service.health import HealthMonitor
from rungway.service.store.database import Database
from rungway.service.store.leaderboard import Question
from rungway.service.store.reader import StoreReader
from rungway.service.store.views import Views
from rungway.spec.document import write_document
from rungway.spec.experiment import load_spec

PREFIX = "/dashboard"
_PAGE_SIZE = 50
_TrialNumber = Annotated[int, Query(ge=0, lt=2**31)]


class ExperimentSummary(wire.Experiment, ProgressEstimate):
    best: wire.Standing | None


class ExperimentPage(ExperimentSummary):
    estimate: wire.Estimate | None
    leaderboard_warning: str | None


class RungCutoff(TypedDict):
    """At this rung, the best `kept` trials of `of` are promoted, and the last has `value`."""

    bracket: int | None
    step: int
    value: float
    kept: int
    of: int


def _cuts(views: Views, id: str) -> list[RungCutoff]:
    spec = load_spec(views.spec(id))
    with views.snapshot() as connection:
        found = cuts_after(spec, StoreReader(connection).events(id))
    return [cast(RungCutoff, cut._asdict()) for cut in found[-300:]]


def routes(database: Database, views: Views, readers: Readers, health: HealthMonitor) -> APIRouter:
    def note_watcher() -> None:
        """Record that a page is open, so that an embedded service waits before it exits."""
        health.watched_at = time.monotonic()

    router = APIRouter(prefix=PREFIX, tags=["dashboard"], dependencies=[Depends(note_watcher)])

    def summarize(experiment: wire.Experiment) -> ExperimentSummary:
        best = next(iter(views.leaderboard(experiment["id"], 1)["items"]), None)
        return {**experiment, **estimate_progress(experiment), "best": best}

    @router.get("/experiments")
    def list_summaries(cursor: Cursor = None) -> wire.Page[ExperimentSummary]:
        page = views.experiments(_PAGE_SIZE, cursor)
        return {"items": [summarize(each) for each in page["items"]], "next": page["next"]}

    @router.get("/experiments/{id}")
    def get_summary(id: str) -> ExperimentPage:
        summary, board = summarize(views.experiment(id)), views.answer(id, Question(), 1)
        estimate, warning = board.get("estimate"), board.get("warning")
        return {**summary, "estimate": estimate, "leaderboard_warning": warning}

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
        spec = views.spec(id)
        with database.snapshot() as connection:
            return Response(
                trial_table.encode_table(connection, id, spec), media_type="application/json"
            )

    @router.get("/experiments/{id}/progress")
    def get_progress(id: str) -> timeline.BestSoFar:
        steps = views.experiment(id)["steps"]
        with database.snapshot() as connection:
            return timeline.best_so_far(connection, id, steps)

    @router.get("/experiments/{id}/curves")
    def get_curves(
        id: str, metric: str, trial: Annotated[list[_TrialNumber], Query(max_length=300)]
    ) -> list[curves.Curve]:
        views.spec(id)
        with database.snapshot() as connection:
            return curves.read_curves(connection, id, trial, metric)

    @router.get("/experiments/{id}/cuts", response_model=list[RungCutoff])
    def get_cuts(id: str) -> Response:
        return readers.respond(_cuts, id)

    @router.get("/experiments/{id}/importance")
    def get_importance(
        id: str, step: Annotated[int | None, Query(ge=1, le=size_limits.STEPS)] = None
    ) -> importance.Importance:
        spec = load_spec(views.spec(id))
        with database.snapshot() as connection:
            return importance.estimate_importance(connection, id, spec, step)

    @router.get("/jobs")
    def list_jobs(experiment: str | None = None) -> list[timeline.TimelineJob]:
        """List the jobs of one experiment, or of the ten newest and all active ones."""
        ids = [views.experiment(experiment)["id"]] if experiment else views.lately_active(10)
        with database.snapshot() as connection:
            return timeline.latest_jobs(connection, ids)

    return router
