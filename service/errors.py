"""The service's errors."""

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
