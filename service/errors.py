"""The service's errors."""

from concurrent.futures import Future
from typing import Any

from rungway.common.errors import StartupError


class Refusal(Exception):
    """The service turns a request down. It is raised before anything has changed."""

    status = 400


class Unauthorized(Refusal):
    status = 401


class Forbidden(Refusal):
    status = 403


class NotFound(Refusal):
    status = 404


class Conflict(Refusal):
    status = 409


class TooLarge(Refusal):
    status = 413


class Invalid(Refusal):
    status = 422


class DatabaseInUse(StartupError):
    """Another service is active on this PostgreSQL."""


class DatabaseUnreachable(StartupError):
    pass


class Unavailable(Exception):
    """The database cannot be written now. A call that meets this may be repeated."""


class Replaying(Unavailable):
    """One experiment's search is being rebuilt. The database itself is well."""

    def __init__(self, id: str, replay: Future[Any] | None = None) -> None:
        super().__init__(f"experiment {id} is loading its history")
        self.replay = replay
