"""Routes for trials that run elsewhere: asking for them, telling their results, importing them."""

import asyncio
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from rungway import wire
from rungway.common import size_limits
from rungway.service.api.parameters import StrictBody
from rungway.service.engine.engine import Engine
from rungway.service.engine.external import Telling
from rungway.service.engine.importing import PastTrial
from rungway.service.store.views import Views

_SAMPLING_SECONDS = 10


class AskRequest(StrictBody):
    lease_seconds: float = Field(default=600, ge=1, le=10**7, description="Of silence.")


class TellRequest(StrictBody):
    lease: Annotated[str, Field(pattern="^[0-9a-z]{1,32}$")]
    step: Annotated[int, Field(ge=1, le=size_limits.STEPS)] | None = None
    metrics: wire.Metrics = Field(default_factory=dict)
    outcome: Literal["completed", "failed", "stopped"] | None = None
    reason: str | None = None
    notes: dict[str, Any] = Field(default_factory=dict)
    checkpoint: Any = None


class ImportRequest(StrictBody):
    trials: list[PastTrial]


def routes(engine: Engine, views: Views) -> APIRouter:
    router = APIRouter(tags=["external"])

    @router.post("/experiments/{id}/ask")
    async def ask(
        id: str,
        request: AskRequest | None = None,
        idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
    ) -> wire.Asked:
        """Get a job. While that is open, the same `Idempotency-Key` gives it again."""
        arguments = id, idempotency_key, (request or AskRequest()).lease_seconds
        began = time.monotonic()
        while True:
            asked, is_sampling = await run_in_threadpool(engine.external.ask, *arguments)
            if not is_sampling or (waited := time.monotonic() - began) > _SAMPLING_SECONDS:
                return asked
            await asyncio.sleep(max(waited / 4, 0.01))

    @router.post("/trials/{id}/tell")
    def tell(id: str, request: TellRequest) -> wire.Told:
        """Report a step of an external trial, or its end, and learn whether to go on."""
        trial = views.trial(id)
        return engine.external.tell(
            trial["experiment_id"], trial["number"], Telling(**dict(request))
        )

    @router.post("/experiments/{id}/records")
    def import_trials(id: str, request: ImportRequest) -> wire.Experiment:
        """Add trials that have ended elsewhere. Those whose numbers are taken are skipped."""
        engine.import_trials(id, request.trials)
        return views.experiment(id)

    return router
