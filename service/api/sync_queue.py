"""Gives the engine the workers' calls from one thread, several to a commit when they queue up."""

import contextlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from rungway.common.protocol import SyncAnswer, SyncRequest
from rungway.service.engine.engine import Engine

_MOST_CALLS = 32


class _Call(NamedTuple):
    experiment: str
    worker: str
    request: SyncRequest
    answer: Future[SyncAnswer]


class SyncQueue:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._calls: deque[_Call] = deque()
        # The engine takes one transaction at a time, and its queue must not use up other threads.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sync")

    def submit(self, worker: str, request: SyncRequest) -> Future[SyncAnswer]:
        call = _Call(self._engine.workers.require(worker).experiment, worker, request, Future())
        call.answer.set_running_or_notify_cancel()
        self._calls.append(call)
        self._thread.submit(self._answer_waiting)
        return call.answer

    def _answer_waiting(self) -> None:
        groups: dict[str, list[_Call]] = {}
        for _ in range(min(len(self._calls), _MOST_CALLS)):
            call = self._calls.popleft()
            groups.setdefault(call.experiment, []).append(call)
        for group in groups.values():
            with contextlib.suppress(Exception):  # Each call then meets its own error, below.
                if len(group) > 1:
                    self._answer_together(group)
            for call in (call for call in group if not call.answer.done()):
                try:
                    call.answer.set_result(self._engine.sync(call.worker, call.request))
                except Exception as error:
                    call.answer.set_exception(error)

    def _answer_together(self, group: list[_Call]) -> None:
        answers = self._engine.sync_together([(call.worker, call.request) for call in group])
        for call, answer in zip(group, answers, strict=True):
            if isinstance(answer, Exception):
                call.answer.set_exception(answer)
            else:
                call.answer.set_result(answer)
