"""A worker's own folder. One whose owner was killed is removed by the next worker on that node."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "rungway-worker-"


def _lock(folder: Path | str, how: int, cleanup: contextlib.ExitStack) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    cleanup.callback(os.close, descriptor)
    fcntl.flock(descriptor, how)


@contextlib.contextmanager
def scratch_folder(base: str | None) -> Iterator[str]:
    for other in Path(base or tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            _lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB, cleanup)
            shutil.rmtree(other)
    while True:  # Until it is locked, another worker may sweep the new folder away.
        with contextlib.ExitStack() as cleanup:
            folder = cleanup.enter_context(
                tempfile.TemporaryDirectory(prefix=_PREFIX, dir=base, ignore_cleanup_errors=True)
            )
            with contextlib.suppress(FileNotFoundError):
                _lock(folder, fcntl.LOCK_EX, cleanup)
            if os.path.exists(folder):
                yield folder
                return
