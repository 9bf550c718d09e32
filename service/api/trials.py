"""Routes that read one trial."""

import contextlib
import io
import os
import tarfile
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import IO, Annotated

from fastapi import APIRouter, Query
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.background import BackgroundTask

from rungway import wire
from rungway.common import frozen_tensors, size_limits
from rungway.common.storage import DRAFT_PREFIX, Storage, checkpoint_key
from rungway.service.api.parameters import Cursor, Limit, binary
from rungway.service.errors import NotFound
from rungway.service.store.views import Views
from rungway.spec.errors import Fault, SpecError

_TAR = "application/x-tar"


def complete_winners(views: Views, storage: Storage, experiment: str, among: Iterable[str]) -> None:
    """Put the frozen weights into the winner's stored files, before their URL is given out."""
    with contextlib.suppress(OSError):  # A trial can be read with its storage away, or full.
        if storage.exists(checkpoint_key(experiment, frozen_tensors.FROZEN)):
            winners = views.winning_checkpoints(experiment)
            for name in (name for trial in among for name in winners.get(trial, ())):
                frozen_tensors.complete_in_place(storage, experiment, name)


def _add_files(archive: tarfile.TarFile, storage: Storage, experiment: str, folder: Path) -> None:
    split = frozen_tensors.split_files(folder)
    for name in sorted(os.listdir(folder)):
        if name in split:
            with tempfile.NamedTemporaryFile() as whole:
                frozen_tensors.assemble(storage, experiment, folder, name, whole)
                whole.flush()
                archive.add(whole.name, name)
        elif name != frozen_tensors.PARTS and not name.startswith(DRAFT_PREFIX):
            archive.add(folder / name, name)
    for name, text in frozen_tensors.files_beside(folder).items():
        entry = tarfile.TarInfo(name)
        entry.size, entry.mtime = len(content := text.encode()), folder.stat().st_mtime
        archive.addfile(entry, io.BytesIO(content))


def routes(views: Views, storage: Storage) -> APIRouter:
    router = APIRouter(prefix="/trials", tags=["trials"])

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

    def pack(id: str, best: bool, step: int | None, into: IO[bytes]) -> None:
        while True:
            key = views.checkpoint(id, best, step)
            into.seek(0)
            into.truncate()
            is_whole = False
            with (
                contextlib.suppress(FileNotFoundError),
                storage.reading(key) as folder,
                tarfile.open(fileobj=into, mode="w", dereference=True) as archive,
            ):
                _add_files(archive, storage, id.rpartition("-")[0], folder)
                is_whole = True
            # A running trial may have saved again meanwhile, and this one been half deleted.
            if views.checkpoint(id, best, step) == key:
                if not is_whole:
                    raise NotFound(f"the checkpoint is missing from {storage.locate(key)}")
                return

    @router.get("/{id}/checkpoint", response_class=StreamingResponse, responses={200: binary(_TAR)})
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
        with contextlib.ExitStack() as cleanup:
            file = cleanup.enter_context(tempfile.TemporaryFile())
            pack(id, best, step, file)
            headers = {
                "Content-Length": str(file.tell()),
                "Content-Disposition": f'attachment; filename="{id}.tar"',
            }
            file.seek(0)
            return StreamingResponse(
                iter(partial(file.read, size_limits.MIB), b""),
                headers=headers,
                media_type=_TAR,
                background=BackgroundTask(cleanup.pop_all().close),
            )

    return router
