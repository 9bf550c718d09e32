"""Routes that read one trial."""

import contextlib
import os
import tarfile
import tempfile
from functools import partial
from typing import IO, Annotated

from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.background import BackgroundTask

from rungway import caps, wire
from rungway.service.api.parameters import Cursor, Limit, binary
from rungway.service.errors import NotFound
from rungway.service.store.views import Views
from rungway.spec.errors import Fault, SpecError
from rungway.storage import Storage

_TAR = "application/x-tar"


def routes(views: Views, storage: Storage) -> APIRouter:
    router = APIRouter(prefix="/trials", tags=["trials"])

    @router.get("/{id}")
    def get_trial(id: str) -> wire.TrialDetail:
        return views.trial(id)

    @router.get("/{id}/metrics")
    def list_metrics(
        id: str, limit: Limit = caps.PAGE_ITEMS, cursor: Cursor = None
    ) -> wire.Page[wire.StepMetrics]:
        return views.metrics(id, limit, cursor)

    @router.get("/{id}/lineage")
    def list_ancestors(
        id: str, limit: Limit = caps.PAGE_ITEMS, cursor: Cursor = None
    ) -> wire.Page[wire.Ancestor]:
        """From the first ancestor down to this trial: the schedule that trained its weights."""
        return views.lineage(id, limit, cursor)

    @router.get("/{id}/logs", response_class=PlainTextResponse)
    def get_logs(id: str) -> PlainTextResponse:
        """What the trial printed, in all its attempts."""
        return PlainTextResponse(views.output(id), headers={"X-Content-Type-Options": "nosniff"})

    def pack(id: str, best: bool, step: int | None, into: IO[bytes]) -> None:
        while True:
            key = views.checkpoint(id, best, step)
            into.seek(0)
            into.truncate()
            is_whole = False
            with (
                contextlib.suppress(FileNotFoundError),
                storage.reading(key) as folder,
                tarfile.open(fileobj=into, mode="w") as archive,
            ):
                for name in sorted(os.listdir(folder)):
                    archive.add(folder / name, name)
                is_whole = True
            # A running trial may have saved again meanwhile, and this one been half deleted.
            if views.checkpoint(id, best, step) == key:
                if not is_whole:
                    raise NotFound(f"the checkpoint is missing from {storage.locate(key)}")
                return

    @router.get("/{id}/checkpoint", response_class=StreamingResponse, responses={200: binary(_TAR)})
    def get_checkpoint(
        id: str, best: bool = False, step: Annotated[int | None, Query(ge=1, le=caps.STEPS)] = None
    ) -> StreamingResponse:
        """A tar of the latest checkpoint's files, or of the best step's under `keep_best`.

        `step` picks one of a league's snapshots.
        """
        if best and step:
            raise SpecError(Fault("step", "cannot be combined with best; drop one"))
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile())
            pack(id, best, step, file)
            headers = {
                "Content-Length": str(file.tell()),
                "Content-Disposition": f'attachment; filename="{id}.tar"',
            }
            file.seek(0)
            return StreamingResponse(
                iter(partial(file.read, caps.MIB), b""),
                headers=headers,
                media_type=_TAR,
                background=BackgroundTask(cleanup.pop_all().close),
            )

    return router
