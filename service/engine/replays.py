"""Builds searches from their stored events. A long history is replayed outside the engine's lock.

A transaction that needs such a replay is rolled back with `Replaying`. A thread does the work, and
the same transaction then finds its runner ready.
"""

import contextlib
import gc
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from rungway.search.events import StoredEvent
from rungway.service.engine.freeing import free_gradually
from rungway.service.engine.pacing import Pacer
from rungway.service.engine.search_runner import SearchRunner
from rungway.service.errors import Replaying, Unavailable
from rungway.service.store.database import Database
from rungway.service.store.reader import StoreReader
from rungway.spec.experiment import Spec

_T = TypeVar("_T")

LONG_HISTORY = 1000  # events, which take some 30 ms
_EVENTS_PER_FREEZE = 5000


class _History(NamedTuple):
    """What a search follows from: a spec, the committed events, and those of one transaction."""

    spec: dict[str, Any]
    committed: int
    added: list[StoredEvent]


class Replays:
    """Use it under the engine's lock, except for `patiently`."""

    def __init__(self, database: Database, pacer: Pacer, on_ready: Callable[[], None]) -> None:
        self._database, self._pacer, self._on_ready = database, pacer, on_ready
        self._started: dict[str, list[tuple[_History, Future[SearchRunner]]]] = {}
        self._holders: dict[str, int] = {}  # the thread that alone may change each experiment
        self._turns = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._is_closed = False

    def is_busy(self, id: str) -> bool:
        """Return whether the experiment must not change now, as that would outdate a replay."""
        is_held = self._holders.get(id, threading.get_ident()) != threading.get_ident()
        return is_held or not all(replay.done() for _, replay in self._started.get(id, ()))

    def require_idle(self, id: str) -> None:
        if self.is_busy(id):
            running = (each for _, each in self._started.get(id, ()) if not each.done())
            raise Replaying(id, next(running, None))

    def runner_for(
        self, reader: StoreReader, id: str, spec: Spec, committed: int | None
    ) -> SearchRunner:
        """Return a runner that has seen all stored events, or raise `Replaying`.

        `committed` counts the events from before this transaction. None means to replay here.
        """
        if committed is None or committed <= LONG_HISTORY:
            return free_gradually(SearchRunner(spec, list(reader.events(id))), self._pacer)
        history = _History(spec.as_json(), committed, list(reader.events(id, committed)))
        started = self._started.setdefault(id, [])
        for at, (known, replay) in enumerate(started):
            if known == history:
                del started[at]
                return replay.result()
        started.append((history, replay := Future()))
        thread = threading.Thread(
            target=self._replay, args=[id, spec, history, replay], daemon=True
        )
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()
        raise Replaying(id, replay)

    def keep(self, id: str, runner: SearchRunner, committed: int) -> None:
        """Keep the runner of a transaction that was rolled back before it had seen any event."""
        replay = Future[SearchRunner]()
        replay.set_result(runner.rewound(committed))
        self._started.setdefault(id, []).append(
            (_History(runner.spec.as_json(), committed, []), replay)
        )

    def forget(self, id: str) -> None:
        """Drop the runners that a transaction has turned out not to need."""
        self._started.pop(id, None)

    def _replay(
        self, id: str, spec: Spec, history: _History, replay: "Future[SearchRunner]"
    ) -> None:
        try:
            with self._database.snapshot() as connection:
                stored = itertools.islice(StoreReader(connection).events(id), history.committed)
                events = [*self._paced(stored), *history.added]
            replay.set_result(free_gradually(SearchRunner(spec, events, self._paced), self._pacer))
        except BaseException as error:
            replay.set_exception(error)
        self._on_ready()

    def _paced(self, events: Iterable[StoredEvent]) -> Iterator[StoredEvent]:
        for count, event in enumerate(self._pacer.paced(events), start=1):
            if self._is_closed:
                raise Unavailable("the service is stopping")
            if count % _EVENTS_PER_FREEZE == 0:
                # A full collection of a long history would stop every thread for a second.
                gc.collect(1)
                gc.freeze()
            yield event

    def patiently(self, id: str, action: Callable[[], _T]) -> _T:
        """Run a user's transaction, and run it again after each replay that it needs."""
        with contextlib.ExitStack() as turn:
            while True:
                try:
                    return action()
                except Replaying as busy:
                    if self._holders.get(id) != threading.get_ident():
                        turn.enter_context(self._holding(id))
                    if busy.replay:
                        busy.replay.exception()

    @contextlib.contextmanager
    def _holding(self, id: str) -> Iterator[None]:
        with self._turns:
            self._turns.wait_for(lambda: id not in self._holders)
            self._holders[id] = threading.get_ident()
        try:
            yield
        finally:
            with self._turns:
                del self._holders[id]
                self._turns.notify_all()

    def close(self) -> None:
        self._is_closed = True
        for thread in self._threads:
            thread.join()
