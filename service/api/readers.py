"""Answers queries about large experiments in processes of their own.

In a thread they would compete with the workers' calls for Python's lock, and slow every search.
"""

import contextlib
import itertools
import os
import pickle
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any, Concatenate, ParamSpec

from fastapi import Response
from pydantic_core import to_json

from rungway.common.processes import ProcessTree
from rungway.common.storage import open_storage
from rungway.service.api import problems
from rungway.service.api.streams import ClosingStream
from rungway.service.errors import Unavailable
from rungway.service.store.database import Snapshots
from rungway.service.store.views import Views

_Arguments = ParamSpec("_Arguments")

LARGE = 3000  # events, which about a thousand trials cause
_MOST_PROCESSES = 4
_IDLE_SECONDS = 120
_LENGTH = struct.Struct("!I")
_JSON = "application/json"


def _chunks(answer: Any) -> Iterator[bytes]:
    """A query returns a value, or JSON text in pieces."""
    return answer if isinstance(answer, Iterator) else iter([to_json(answer)])


class _Reader:
    """A process that answers one query at a time, with frames of text and an empty one at the end.

    The first frame is the status.
    """

    def __init__(self, database_url: str, storage_url: str) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._tree = ProcessTree(command, os.environ, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.timer: threading.Timer | None = None
        self.send((database_url, storage_url))  # An argument would show the password.

    def send(self, message: object) -> None:
        assert self._tree.root.stdin
        with contextlib.suppress(BrokenPipeError):  # Reading the answer then fails.
            pickle.dump(message, self._tree.root.stdin)
            self._tree.root.stdin.flush()

    def frame(self) -> bytes:
        pipe = self._tree.root.stdout
        assert pipe
        if len(head := pipe.read(_LENGTH.size)) == _LENGTH.size:
            (length,) = _LENGTH.unpack(head)
            if len(content := pipe.read(length)) == length:
                return bytes(content)
        raise Unavailable("the process that reads large experiments has died; try again")

    def close(self) -> None:
        self._tree.kill()
        for pipe in filter(None, (self._tree.root.stdin, self._tree.root.stdout)):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()


class Readers:
    def __init__(self, views: Views, database_url: str, has_workers: Callable[[], bool]) -> None:
        """Unless the service `has_workers`, there is no call to slow, and no process is used."""
        self._views, self._has_workers = views, has_workers
        self._urls = database_url, views.storage.url
        self._idle: list[_Reader] = []
        self._room = threading.Semaphore(_MOST_PROCESSES)

    def respond_here(
        self,
        query: Callable[Concatenate[Views, str, _Arguments], Any],
        id: str,
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> Response:
        """Answer a query that is quick at any size."""
        return Response(to_json(query(self._views, id, *arguments, **options)), media_type=_JSON)

    def respond(
        self,
        query: Callable[Concatenate[Views, str, _Arguments], Any],
        id: str,
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> Response:
        """Answer with what a module's function says about an experiment."""
        with contextlib.ExitStack() as cleanup:
            if self._has_workers() and self._views.size(id) >= LARGE:
                chunks = self._ask((query, (id, *arguments), options))
                cleanup.callback(chunks.close)
                status = int(next(chunks))
                if status != 200:
                    return Response(b"".join(chunks), status, media_type=problems.MEDIA_TYPE)
                content: Iterator[bytes] = chunks
            else:
                content = _chunks(query(self._views, id, *arguments, **options))
            first, second = next(content), next(content, None)
            if second is None:
                return Response(first, media_type=_JSON)
            pieces = itertools.chain([first, second], content)
            return ClosingStream(pieces, cleanup.pop_all(), media_type=_JSON)

    def _ask(self, message: object) -> Generator[bytes, None, None]:
        with self._room, contextlib.ExitStack() as unless_whole:
            reader = self._take()
            unless_whole.callback(reader.close)
            reader.send(message)
            yield from iter(reader.frame, b"")
            unless_whole.pop_all()
            reader.timer = threading.Timer(_IDLE_SECONDS, self._dismiss, [reader])
            reader.timer.daemon = True
            reader.timer.start()
            self._idle.append(reader)

    def _take(self) -> _Reader:
        try:
            reader = self._idle.pop()
        except IndexError:
            return _Reader(*self._urls)
        assert reader.timer
        reader.timer.cancel()
        return reader

    def _dismiss(self, reader: _Reader) -> None:
        with contextlib.suppress(ValueError):  # It has been taken just now.
            self._idle.remove(reader)
            reader.close()

    def close(self) -> None:
        for reader in list(self._idle):
            self._dismiss(reader)


def _serve(questions: IO[bytes], answers: IO[bytes]) -> None:
    def send(content: bytes) -> None:
        answers.write(_LENGTH.pack(len(content)) + content)

    database_url, storage_url = pickle.load(questions)
    views = Views(Snapshots(database_url), open_storage(storage_url))
    while True:
        query, arguments, options = pickle.load(questions)
        try:
            status, content = 200, _chunks(query(views, *arguments, **options))
        except problems.EXPECTED as error:
            refusal = problems.response_to(error)
            status, content = refusal.status_code, iter([bytes(refusal.body)])
        for frame in itertools.chain([b"%d" % status], filter(None, content), [b""]):
            send(frame)
            answers.flush()


if __name__ == "__main__":
    os.nice(10)
    with contextlib.suppress(EOFError), os.fdopen(os.dup(1), "wb") as frames:
        os.dup2(2, 1)  # What a library prints must not come between the frames.
        _serve(sys.stdin.buffer, frames)
