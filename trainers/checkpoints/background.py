"""Finishes a large checkpoint in a thread, while the worker trains on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from rungway.common.processes import OWN_THREAD
from rungway.common.protocol import Checkpoint


class BackgroundWriter:
    """Writes one checkpoint at a time. The job channel holds its report back until that is done."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        """`on_error` runs in the writing thread, and must not return."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=OWN_THREAD)
        self._on_error = on_error
        self._latest: tuple[Checkpoint, Future[None]] | None = None

    def start(self, checkpoint: Checkpoint, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
            except BaseException as error:
                self._on_error(error)

        self.wait()
        self._latest = checkpoint, self._thread.submit(run)

    def has_started(self, checkpoint: Checkpoint | None) -> bool:
        """Return whether this is the checkpoint that it was given last."""
        return self._latest is not None and self._latest[0] is checkpoint

    def is_writing(self, checkpoint: Checkpoint | None) -> bool:
        latest = self._latest
        return latest is not None and latest[0] is checkpoint and not latest[1].done()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait until nothing is being written, and return whether that is so."""
        return self._latest is None or bool(wait([self._latest[1]], seconds).done)
