"""Keeps a sampler one proposal ahead of the search."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from rungway.search.events import Event, Opened
from rungway.search.samplers.base import Sampler
from rungway.wire import Params


class Proposals:
    """Proposal n sees exactly the events up to the opening of trial n - 1.

    That prefix is known a whole job before the proposal is needed, so a model is fitted while
    workers train. It is chosen by count, so neither timing nor a restart changes a proposal.
    """

    def __init__(self, sampler: Sampler, on_ready: Callable[[], None]) -> None:
        self.origin = sampler.name
        self._sampler = sampler
        self._on_ready = on_ready
        self._held: list[Event] = []
        self._number = 0
        self._next: Future[Params | None] | None = None

    def observe(self, event: Event) -> None:
        self._held.append(event)
        if isinstance(event, Opened):
            # The proposal that it used is done, so no other thread is in the sampler.
            for held in self._held:
                self._sampler.observe(held)
            self._held.clear()
            self._number = event.trial + 1
            self._next = None

    def upcoming(self) -> Future[Params | None]:
        """The next trial's parameters. A sampler that learns works them out in a thread."""
        if self._next is None:
            self._next = Future()
            if self._sampler.learns:
                self._next.add_done_callback(lambda _: self._on_ready())
                threading.Thread(target=self._propose, args=[self._next], daemon=True).start()
            else:
                self._propose(self._next)
        return self._next

    def _propose(self, future: Future[Params | None]) -> None:
        try:
            future.set_result(self._sampler.propose(self._number))
        except Exception as error:
            future.set_exception(error)
