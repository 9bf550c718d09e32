"""Giving a trial's folder the same path in all its jobs, whichever worker runs them.

Frameworks remember files by absolute path, with links resolved. So a worker renames its own folder
to the trial's path for the length of a job, and leaves a link where it was.
"""

import contextlib
import fcntl
import os
import shutil
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

SPARE = "spare"
"""A copy of the code and inputs that no trial runs in.

A module may have cached a path from an earlier trial. Between jobs, that path leads here.
"""

_HANDOVER_SECONDS = 10


class TrialFolder:
    def __init__(self, home: Path, shared: Path) -> None:
        self._home, self._shared = home, shared
        # A link of under 60 bytes lies in its inode, and is many times quicker to remove.
        self._shared_from_home = os.path.relpath(shared, home.parent)
        self._last_link = home.with_name("link")
        self._descriptor = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
        self._status = os.fstat(self._descriptor)
        weakref.finalize(self, os.close, self._descriptor)

    @contextlib.contextmanager
    def moved(self, trial: int, rank: int) -> Iterator[Path]:
        path = self._shared / (f"trial{trial}-rank{rank}" if rank else f"trial{trial}")
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self._vacate(path)
        os.rename(self._home, path)
        os.symlink(os.path.join(self._shared_from_home, path.name), self._home)
        try:
            yield path
        finally:
            os.unlink(self._home)
            if os.path.lexists(path) and os.path.samestat(os.lstat(path), self._status):
                os.rename(path, self._home)
                with contextlib.suppress(FileExistsError):  # The next worker is there already.
                    self._link_to_spare(path)
            else:
                os.rename(self._evicted(self._status), self._home)
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _link_to_spare(self, path: Path) -> None:
        """Leave a link to the spare copy at this path.

        Many links share one inode, since creating an inode takes longer than a short job.
        """
        try:
            os.link(self._last_link, path, follow_symlinks=False)
        except FileExistsError:
            raise
        except OSError:  # There is none yet, or it has as many names as it may.
            os.symlink(SPARE, path)
            self._last_link.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                os.link(path, self._last_link, follow_symlinks=False)

    def _evicted(self, status: os.stat_result) -> Path:
        return self._shared / f"evicted{status.st_ino}"

    def _vacate(self, path: Path) -> None:
        """Free a trial's path.

        Its last worker may still be in its `finally` blocks, or be frozen or dead.
        """
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while os.path.lexists(path):
            if os.path.islink(path):
                os.unlink(path)
                return
            with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                theirs = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                cleanup.callback(os.close, theirs)
                if time.monotonic() > deadline:
                    os.rename(path, self._evicted(os.fstat(theirs)))
                    return
                fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.lstat(path), os.fstat(theirs)):  # Its worker is dead.
                    os.rename(path, self._evicted(os.fstat(theirs)))
                    shutil.rmtree(self._evicted(os.fstat(theirs)), ignore_errors=True)
            time.sleep(0.001)
