"""Calling functions in a child process, so that a crash or a hang costs only that call."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar, cast

from rungway.common.processes import ProcessTree, describe_exit

_T = TypeVar("_T")

_CALL_SECONDS = 60
_OUTPUT_BYTES = 400


class CallFailed(Exception):
    """The function raised, crashed or hung."""


class _Child:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        with theirs:
            self.tree = ProcessTree(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                os.environ,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
            )

    def close(self) -> str:
        """Kill its whole tree, and return the end of its output."""
        self.tree.kill()
        self.connection.close()
        with self._output as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
            return output.read().decode(errors="replace")


class Isolation:
    """One child serves call after call, since torch is slow to load.

    It is replaced after any failure, which may have left the device's context unusable.
    """

    def __init__(self, seconds: float = _CALL_SECONDS) -> None:
        self._seconds = seconds
        self._child: _Child | None = None

    def call(self, function: Callable[..., _T], *arguments: object) -> _T:
        child = self._child or _Child()
        self._child = None
        try:
            child.connection.send((function, arguments))
            if not child.connection.poll(self._seconds):
                raise CallFailed(
                    f"it hung, and was ended after {self._seconds:g} s\n{child.close()}"
                )
            error, result = child.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.tree.root.wait(5)  # Killing it now could replace its own exit code.
            output = child.close()
            ending = describe_exit(child.tree.root.returncode)
            raise CallFailed(f"its process {ending}\n{output}") from None
        if error:
            raise CallFailed(f"{error}\n{child.close()}")
        self._child = child
        return cast(_T, result)

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.close()


def _serve(connection: "Connection[Any, Any]") -> None:
    while True:
        message = connection.recv_bytes()
        os.ftruncate(1, 0)  # A failure is to show only its own output.
        os.lseek(1, 0, os.SEEK_SET)
        try:
            function, arguments = pickle.loads(message)
            connection.send((None, function(*arguments)))
        except Exception as error:
            connection.send((f"{type(error).__name__}: {error}", None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv.pop())))
