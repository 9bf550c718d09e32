"""Runs a search's sampler beside the transactions, so that a slow model delays no report."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from rungway.search.samplers.proposer import Proposal, Proposer

_Pending = Future[Proposal | None]


class Proposals:
    def __init__(self, proposer: Proposer) -> None:
        self._proposer = proposer
        self.on_ready: Callable[[], None] = lambda: None
        self._number = -1
        self._latest: _Pending | None = None

    def prefetch(self) -> _Pending | None:
        """Return the next trial's proposal, if it was requested or the sampler works ahead."""
        is_asked = self._number == self._proposer.opened
        return self.request() if is_asked or self._proposer.works_ahead else None

    def request(self) -> _Pending:
        """Return the next trial's proposal, and start the sampler on it if necessary."""
        if self._latest is None or self._number != self._proposer.opened:
            earlier, self._latest, self._number = self._latest, Future(), self._proposer.opened
            arguments = (self._proposer.task(), self._latest, earlier)
            if self._proposer.is_instant:
                _propose(*arguments)
            else:
                self._latest.add_done_callback(lambda _: self.on_ready())
                threading.Thread(target=_propose, args=arguments, daemon=True).start()
        return self._latest


def _propose(
    task: Callable[[], Proposal | None], future: _Pending, earlier: _Pending | None
) -> None:
    if earlier and not earlier.done():  # A clone took its number while the sampler was running.
        wait([earlier])
    try:
        future.set_result(task())
    except Exception as error:
        future.set_exception(error)
