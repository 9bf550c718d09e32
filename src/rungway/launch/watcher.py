"""Starting an experiment or going on with it, and following it to its end."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from rungway import wire
from rungway.client import Client
from rungway.common.http import Refused, Unreachable
from rungway.common.retry import Backoff
from rungway.common.terminal import print_err
from rungway.launch.embedded import ServiceLauncher
from rungway.launch.formatting import dashboard_line
from rungway.launch.progress import ProgressDisplay
from rungway.launch.start import Start

_T = TypeVar("_T")


_OUTAGE_SECONDS = 300
_SAVE_SECONDS = 10


class ExperimentWatcher:
    def __init__(self, service: ServiceLauncher, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._service = service
        self._client: Client | None = None
        self._id: str | None = None

    def ask(self, question: Callable[[Client], _T]) -> _T:
        """Rides out a restart of the service. One at a wrong address is reported at once."""
        backoff = Backoff(_OUTAGE_SECONDS, first_delay=0.2, longest_delay=0.2)
        is_told = False
        while True:
            try:
                if self._client is None:
                    self._client = self._service.connect()
                    # An embedded service drives only what it is asked for.
                    if self._id and self._client.experiment(self._id)["state"] == "running":
                        self._client.resume(self._id)
                return question(self._client)
            except Unreachable as error:
                self._client = None
                if self._service.is_remote and not self._id:
                    raise
                if self._id and not is_told:
                    print_err(f"Lost the service, and will go on when it is back ({error})")
                    is_told = True
                if not backoff.wait():
                    raise

    def follow(self, start: Start) -> wire.Experiment:
        try:
            return self._watch(start)
        except KeyboardInterrupt:
            self._interrupt()
            raise

    def _watch(self, start: Start) -> wire.Experiment:
        experiment = self.ask(start)
        id = self._id = experiment["id"]
        if not self._is_quiet:
            print_err(f"Experiment {experiment['name']} ({id})")
            self._tell_link(id)
        told: set[str] = set()
        with contextlib.closing(ProgressDisplay()) as display:
            leaders: list[wire.Standing] = []
            began = time.monotonic()
            while experiment["state"] not in wire.ENDED:
                for warning in experiment["warnings"]:
                    if warning not in told:
                        display.close()  # It is drawn again below the warning.
                        print_err(f"Warning: {warning}")
                        told.add(warning)
                if not self._is_quiet:
                    if experiment["steps"]:
                        leaders = self.ask(lambda client: client.leaderboard(id, limit=5))
                    display.show(experiment, leaders)
                # Often at first; later, asking would only take time from the trials.
                time.sleep(min(max((time.monotonic() - began) / 50, 0.03), 0.5))
                experiment = self.ask(lambda client: client.experiment(id))
        return experiment

    def _tell_link(self, id: str) -> None:
        with contextlib.suppress(Refused):  # An older service has no dashboard.
            link = self.ask(lambda client: client.dashboard_link(id))
            is_exposed = self._service.is_remote and not sys.stderr.isatty()
            print_err(dashboard_line(link, is_exposed))

    def _interrupt(self) -> None:
        """Pause, so that nothing trains on unwatched, and give the trials a moment to save."""
        if self._id is None:
            print_err("Interrupted before the experiment began.")
            return
        is_paused = False
        with contextlib.suppress(KeyboardInterrupt, Unreachable, Refused):
            if client := self._client:
                experiment = client.pause(self._id)
                is_paused = True
                print_err(
                    "Pausing: trials save at the end of their step. Ctrl-C again skips the wait."
                )
                deadline = time.monotonic() + _SAVE_SECONDS
                while experiment["counts"]["running"] and time.monotonic() < deadline:
                    time.sleep(0.05)
                    experiment = client.experiment(self._id)
        if not is_paused and self._service.is_remote:
            print_err(f"It could not be paused, and may train on; try `rungway pause {self._id}`.")
        print_err(
            f"Interrupted. To go on, run the same again, or `rungway resume {self._id} --wait`."
        )
