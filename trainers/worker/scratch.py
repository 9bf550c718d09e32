"""A worker's scratch folders. If a worker is killed, the next on that node removes its folder."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "rungway-worker-"


def _lock(folder: Path | str, how: int, cleanup: contextlib.ExitStack) -> os.stat_result:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    cleanup.callback(os.close, descriptor)
    fcntl.flock(descriptor, how)
    return os.fstat(descriptor)


@contextlib.contextmanager
def scratch_folder(base: str | None) -> Iterator[str]:
    """Create and lock a new folder for one worker, and remove it afterwards."""
    for other in Path(base or tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        _remove_if_free(other)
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


@contextlib.contextmanager
def shared_folder(base: str | None, experiment: str) -> Iterator[Path]:
    """Yield the folder that an experiment's workers share on this node.

    The last of them removes it.
    """
    folder = Path(base or tempfile.gettempdir(), f"{_PREFIX}of-{experiment}")
    while True:  # Until it is locked, another worker may remove it.
        with contextlib.ExitStack() as cleanup, contextlib.suppress(FileNotFoundError):
            with contextlib.suppress(FileExistsError):
                folder.mkdir(mode=0o700)
            status = _lock(folder, fcntl.LOCK_SH, cleanup)
            if status.st_uid != os.getuid():
                raise PermissionError(f"{folder} belongs to another user")
            if os.path.samestat(folder.lstat(), status):
                held = cleanup.pop_all()
                break
    try:
        with held:
            yield folder
    finally:
        _remove_if_free(folder)


def _remove_if_free(folder: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        status = _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB, cleanup)
        if os.path.samestat(folder.lstat(), status):
            shutil.rmtree(folder)
