class LoadError(Exception):
    """The trial cannot run at all; the message says why, and needs no traceback."""
