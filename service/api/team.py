"""Routes for sharing a service: the cluster, and named tokens."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from rungway import wire
from rungway.service.api.parameters import Authenticated
from rungway.service.api.passes import Credentials
from rungway.service.engine.engine import Engine
from rungway.service.errors import Unauthorized
from rungway.service.health import HealthMonitor


class TokenRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]*$", max_length=100)]
    read_only: bool = False


def routes(engine: Engine, credentials: Credentials, monitor: HealthMonitor) -> APIRouter:
    router = APIRouter(tags=["team"])

    @router.get("/cluster")
    def get_cluster() -> wire.Cluster:
        """List the nodes, who holds their CPUs and GPUs, and who waits."""
        return monitor.overview().as_json()

    @router.post("/passes", status_code=201)
    def create_pass(caller: Authenticated) -> wire.Pass:
        """Make a pass for the dashboard. It lasts a day, or until its token is revoked."""
        if issued := credentials.issue(caller):
            return issued
        raise Unauthorized("this token was revoked")

    @router.post("/tokens", status_code=201)
    def create_token(request: TokenRequest) -> wire.NewToken:
        """Make a token, which is shown only here. Unless read-only, it can run code on workers."""
        return engine.tokens.create(request.name, request.read_only)

    @router.get("/tokens")
    def list_tokens() -> wire.Page[wire.Token]:
        return {"items": engine.tokens.listed(), "next": None}

    @router.delete("/tokens/{name}", status_code=204)
    def revoke_token(name: str) -> None:
        """Revoke a token. Its experiments go on, and keep its name as their owner."""
        engine.tokens.revoke(name)

    return router
