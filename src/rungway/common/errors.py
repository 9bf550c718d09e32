"""The error that the settings, the client and the service share."""


class StartupError(Exception):
    """The service cannot start, or cannot be reached, for a reason that its user can fix."""
