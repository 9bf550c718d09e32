"""Routes for workers, besides `sync`. Each accepts only the credential of the worker it names."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from rungway.common.protocol import Address
from rungway.common.storage import Storage
from rungway.service.api.experiments import code_response
from rungway.service.api.parameters import binary
from rungway.service.engine.engine import Engine
from rungway.service.store.views import Views


def routes(engine: Engine, views: Views, storage: Storage) -> APIRouter:
    router = APIRouter(prefix="/workers", tags=["workers"])

    @router.post("/{id}/heartbeat", status_code=204)
    async def heartbeat(
        id: str,
        rank: Annotated[int, Query(ge=0)] = 0,
        hindrance: Annotated[str | None, Query(max_length=1000)] = None,
    ) -> None:
        """Renew a rank's lease. `hindrance` says what blocks it, and stops its trial's clocks."""
        engine.workers.require(id).renew_lease(rank, hindrance)

    @router.put("/{id}/address", status_code=204)
    async def set_address(id: str, address: Address) -> None:
        engine.workers.require(id).address = address

    @router.get("/{id}/address")
    async def get_address(id: str) -> Address | None:
        """Get the address at which a gang's rank 0 waits for the others, once it does."""
        return engine.workers.require(id).address

    @router.get("/{id}/code", response_class=Response, responses={200: binary("application/x-tar")})
    def get_code(id: str) -> Response:
        """Download the code of this worker's own experiment."""
        return code_response(views, storage, engine.workers.require(id).experiment)

    return router
