"""Routes that read one trial."""

import contextlib
from collections.abc import Iterable
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse, StreamingResponse

from rungway import wire
from rungway.common import frozen_tensors, size_limits
from rungway.common.checksums import DamagedCheckpoint
from rungway.common.storage import Storage, checkpoint_key
from rungway.service.api.downloads import TAR, Downloads
from rungway.service.api.parameters import Cursor, Limit, binary
from rungway.service.engine.checkpoint_collector import CheckpointCollector
from rungway.service.store.views import Views
from rungway.spec.errors import Fault, SpecError


def complete_winners(views: Views, storage: Storage, experiment: str, among: Iterable[str]) -> None:
    """Put the frozen weights into the winner's stored files, before their URL is given out."""
    # A trial can be read with its storage away, or full.
    with contextlib.suppress(OSError, DamagedCheckpoint):
        if storage.exists(checkpoint_key(experiment, frozen_tensors.FROZEN)):
            winners = views.winning_checkpoints(experiment)
            for name in (name for trial in among for name in winners.get(trial, ())):
                frozen_tensors.complete_in_place(storage, experiment, name)


def routes(views: Views, storage: Storage, collector: CheckpointCollector) -> APIRouter:
    router = APIRouter(prefix="/trials", tags=["trials"])
    downloads = Downloads(views, storage, collector)

    @router.get("/{id}")
    def get_trial(id: str) -> wire.TrialDetail:
        trial = views.trial(id)
        complete_winners(views, storage, trial["experiment_id"], [id])
        return trial

    @router.get("/{id}/metrics")
    def list_metrics(
        id: str, limit: Limit = size_limits.PAGE_ITEMS, cursor: Cursor = None
    ) -> wire.Page[wire.StepMetrics]:
        return views.metrics(id, limit, cursor)

    @router.get("/{id}/lineage")
    def list_ancestors(
        id: str, limit: Limit = size_limits.PAGE_ITEMS, cursor: Cursor = None
    ) -> wire.Page[wire.Ancestor]:
        """List the trials that trained this one's weights, from its first ancestor down."""
        return views.lineage(id, limit, cursor)

    @router.get("/{id}/logs", response_class=PlainTextResponse)
    def get_logs(id: str) -> PlainTextResponse:
        """Get what the trial printed, in all its attempts."""
        return PlainTextResponse(views.output(id), headers={"X-Content-Type-Options": "nosniff"})

    @router.get("/{id}/checkpoint", response_class=StreamingResponse, responses={200: binary(TAR)})
    def get_checkpoint(
        id: str,
        best: bool = False,
        step: Annotated[int | None, Query(ge=1, le=size_limits.STEPS)] = None,
    ) -> StreamingResponse:
        """Download a tar of the latest checkpoint, or of the best step's under `keep_best`.

        `step` picks one of a league's snapshots.
        """
        if best and step:
            raise SpecError(Fault("step", "cannot be combined with best; drop one"))
        return downloads.respond(id, best, step)

    return router
