"""Routes that make, change and read experiments."""

import hashlib
import os
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import Field, FiniteFloat
from starlette.concurrency import run_in_threadpool

from rungway import wire
from rungway.common import archive, size_limits
from rungway.common.storage import Storage, code_key
from rungway.search.simulation.plan import make_plan
from rungway.service.api.downloads import TAR
from rungway.service.api.parameters import (
    Authenticated,
    Cursor,
    Document,
    Limit,
    binary,
    document_body,
)
from rungway.service.api.readers import Readers
from rungway.service.api.trials import complete_winners
from rungway.service.engine.engine import Engine
from rungway.service.errors import NotFound
from rungway.service.store.histories import with_histories
from rungway.service.store.leaderboard import Question
from rungway.service.store.views import Views
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import parse_spec

_Short = Annotated[str, Field(min_length=1, max_length=200)]
_QUICK_ROWS = 100


_Commit = Annotated[
    str | None,
    Query(pattern="^[0-9a-f]{7,64}(-dirty)?$", description="The git commit of the code."),
]


def code_response(
    views: Views, storage: Storage, experiment: str, version: int | None = None
) -> Response:
    versions = views.versions(experiment)
    if (version or 1) > len(versions):
        raise NotFound(f"this experiment's code has no version {version}")
    code = versions[(version or 0) - 1]["code"]
    if code is None or not storage.exists(code_key(code)):
        raise NotFound("this experiment's code is not in the storage")
    return Response(storage.read(code_key(code)), media_type=TAR)


def store_code(storage: Storage, uploads: dict[str, float], content: bytes) -> wire.Code:
    files = archive.inspect(content)
    digest = hashlib.sha256(content).hexdigest()
    uploads[digest] = time.monotonic()
    if not storage.exists(code_key(digest)):
        storage.write(code_key(digest), content)
    return wire.Code(id=digest, files=files)


def _records(views: Views, id: str, limit: int, cursor: int | None, history: bool) -> object:
    page = views.details(id, limit, cursor, True) if history else views.records(id, limit, cursor)
    complete_winners(views, views.storage, id, [record["id"] for record in page["items"]])
    return with_histories(views.snapshot, cast(Any, page)) if history else page


def routes(engine: Engine, views: Views, readers: Readers, uploads: dict[str, float]) -> APIRouter:
    """`uploads` gets the time at which each archive is sent."""
    storage = views.storage
    router = APIRouter(tags=["experiments"])

    @router.post("/experiments", status_code=201, openapi_extra=document_body("Spec"))
    def create_experiment(
        document: Document,
        response: Response,
        caller: Authenticated,
        idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
        code: Annotated[str | None, Query(description="Stands for the spec's `code`.")] = None,
        commit: _Commit = None,
        paused: Annotated[bool, Query(description="Start no trial until it is resumed.")] = False,
    ) -> wire.Experiment:
        """Start an experiment. The same `Idempotency-Key` and spec give the same one again."""
        spec = parse_spec(document | {"code": code} if code else document)
        if faults := [
            Fault(f"inputs.{name}", "must be a URL, or an absolute path on the workers")
            for name, source in spec.inputs.items()
            if isinstance(source, str) and "://" not in source and not os.path.isabs(source)
        ]:
            raise SpecError(*faults)
        id = engine.create(spec, idempotency_key, caller.name, commit, paused)
        response.headers["Location"] = f"{wire.API}/experiments/{id}"
        return views.experiment(id)

    @router.get("/experiments")
    def list_experiments(
        caller: Authenticated,
        limit: Limit = 100,
        cursor: Cursor = None,
        fingerprint: Annotated[str | None, Query(pattern="^[0-9a-f]{64}$")] = None,
        mine: bool = False,
    ) -> wire.Page[wire.Experiment]:
        """List experiments, newest first. `mine` lists only those that this token owns."""
        return views.experiments(limit, cursor, fingerprint, caller.name if mine else None)

    @router.get("/experiments/{id}")
    def get_experiment(id: str) -> wire.Experiment:
        return views.experiment(id)

    @router.patch("/experiments/{id}", openapi_extra=document_body("Amendment"))
    def amend_experiment(id: str, document: Document, commit: _Commit = None) -> wire.Experiment:
        """Change a part of the spec. An ended experiment goes on if it then has work."""
        engine.amend(id, document, commit)
        return views.experiment(id)

    @router.delete("/experiments/{id}", status_code=204)
    def delete_experiment(id: str) -> None:
        """Delete an experiment that is not running, with its trials and checkpoints."""
        engine.delete(id)

    @router.post("/experiments/{id}/pause")
    def pause_experiment(id: str) -> wire.Experiment:
        """Pause an experiment. Running trials save and stop at the end of their step."""
        engine.command(id, "pause")
        return views.experiment(id)

    @router.post("/experiments/{id}/resume")
    def resume_experiment(id: str) -> wire.Experiment:
        engine.command(id, "resume")
        return views.experiment(id)

    @router.post("/experiments/{id}/cancel")
    def cancel_experiment(id: str) -> wire.Experiment:
        """End an experiment at once and for good. Its results stay."""
        engine.command(id, "cancel")
        return views.experiment(id)

    @router.get("/experiments/{id}/trials", response_model=wire.Page[wire.TrialSummary])
    def list_trials(
        id: str, limit: Limit = 100, cursor: Cursor = None, state: wire.TrialState | None = None
    ) -> Response:
        respond = readers.respond_here if limit <= _QUICK_ROWS else readers.respond
        return respond(Views.trials, id, limit, cursor, state)

    @router.get("/experiments/{id}/records", response_model=wire.Page[wire.Record])
    def list_records(
        id: str, limit: Limit = 100, cursor: Cursor = None, history: bool = False
    ) -> Response:
        """List trials in full. `history` adds their metrics by step, and may shorten a page."""
        return readers.respond(_records, id, limit, cursor, history)

    @router.get("/experiments/{id}/code", response_class=Response, responses={200: binary(TAR)})
    def download_code(id: str, version: Annotated[int | None, Query(ge=1)] = None) -> Response:
        """Download the archive that the experiment's trials run, or that of an earlier version."""
        return code_response(views, storage, id, version)

    @router.get("/experiments/{id}/leaderboard", response_model=wire.Leaderboard)
    def get_leaderboard(
        id: str,
        limit: Limit = 100,
        cursor: Cursor = None,
        by: Literal["last", "best"] = "last",
        step: Annotated[int | None, Query(ge=1, le=size_limits.STEPS)] = None,
        where: Annotated[Sequence[_Short], Query(max_length=size_limits.CONSTRAINTS)] = (),
        within: _Short | None = None,
        prefer: _Short | None = None,
        reference: Annotated[Sequence[FiniteFloat], Query(max_length=size_limits.OBJECTIVES)] = (),
    ) -> Response:
        """Rank trials by step reached and then by value, by their best value, or at one step.

        `where=latency_ms<5` leaves out all others. `within=1%` keeps those so near the best, the
        cheapest first, or the best by the metric `prefer`. `reference` is the hypervolume's.
        """
        if by == "best" and step:
            raise SpecError(Fault("step", "cannot be combined with by=best; drop one"))
        question = Question(by == "best", step, where, within, prefer, reference)
        is_quick = limit <= _QUICK_ROWS and views.is_plain(id, question)
        return (readers.respond_here if is_quick else readers.respond)(
            Views.answer, id, question, limit, cursor
        )

    @router.get("/experiments/{id}/league", response_model=wire.League)
    def get_league(id: str) -> Response:
        """Get a league's snapshots with their ratings, oldest first, and all their matches."""
        return readers.respond(Views.league, id)

    @router.get("/experiments/{id}/importance", response_model=wire.Importance)
    def get_importance(
        id: str, step: Annotated[int | None, Query(ge=1, le=size_limits.STEPS)] = None
    ) -> Response:
        """Estimate how much each parameter matters, from the results up to `step` or from all."""
        return readers.respond(Views.importance, id, step)

    @router.get("/spending")
    def list_spending() -> wire.Page[wire.Spending]:
        """List what each owner's experiments have used, the most expensive first."""
        return {"items": views.spending(), "next": None}

    @router.post("/plans", openapi_extra=document_body("Spec"))
    def plan_experiment(document: Document) -> wire.Plan:
        """Work out what a spec would run, without running it."""
        return make_plan(parse_spec(document))

    @router.post(
        "/code",
        status_code=201,
        openapi_extra={"requestBody": binary(TAR, "application/octet-stream")},
    )
    async def upload_code(request: Request) -> wire.Code:
        """Store a .tar or .tar.gz of a trial's code. A spec names its `id` as `code`."""
        return await run_in_threadpool(store_code, storage, uploads, await request.body())

    return router
