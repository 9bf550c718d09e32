"""A command's process tree, read line by line."""

import contextlib
import os
import re
import select
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from rungway.common import size_limits
from rungway.common.processes import ProcessTree

_LONGEST_LINE = 64 * size_limits.KIB
_TAIL_BYTES = 12 * size_limits.KIB
_STOP_GRACE_SECONDS = 2


class CommandProcess:
    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._tree = ProcessTree(
            command, env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        assert self._tree.root.stdout
        self._pipe = self._tree.root.stdout
        self._poller = select.poll()  # `select` fails in a process with over 1,024 open files.
        self._poller.register(self._pipe, select.POLLIN)
        self._tail = b""

    @property
    def exit_code(self) -> int | None:
        return self._tree.root.poll()

    @property
    def is_stopped(self) -> bool:
        """Whether a signal has suspended it, as from a debugger or SIGSTOP."""
        import psutil  # Only a gang needs this import.

        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._tree.root.pid).status() == psutil.STATUS_STOPPED
        return False

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace").strip()

    def lines(self) -> Iterator[str]:
        """Yield its output until it exits, and copy it to ours.

        While it prints nothing, empty lines are yielded so that the caller can check for orders.
        """
        partial = b""
        while (chunk := self._read()) is not None:
            sys.stdout.buffer.write(chunk)
            self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
            *whole, partial = re.split(rb"[\r\n]", partial + chunk)
            partial = partial[-_LONGEST_LINE:]
            yield from (line.decode(errors="replace") for line in whole if line)
            yield ""
        yield partial.decode(errors="replace")

    def _read(self) -> bytes | None:
        if self.exit_code is not None:
            self._tree.kill()  # What it left running may hold the pipe open.
        if self._poller.poll(50):
            if chunk := os.read(self._pipe.fileno(), _LONGEST_LINE):
                return chunk
            try:
                self._tree.root.wait(0.05)
            except subprocess.TimeoutExpired:
                return b""
            return None
        return b""

    def stop(self) -> None:
        self._tree.kill(grace=_STOP_GRACE_SECONDS if self.exit_code is None else 0)
        self._pipe.close()
