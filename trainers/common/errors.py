"""The errors that end a job without a fault in its training."""


class LoadError(Exception):
    """The trial cannot run at all; the message says why, and needs no traceback."""


class TryAgain(Exception):
    """The job cannot go on in this process, but can in a new one. The message says why."""


class StartOver(TryAgain):
    """The job cannot go on from its checkpoint, so the trial trains again from step 1."""
