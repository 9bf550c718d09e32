"""Watching an experiment to its end, through restarts of the service."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from rungway import wire
from rungway.client import Client
from rungway.common.http import Refused, Unreachable
from rungway.common.retry import Backoff
from rungway.common.terminal import print_err, print_warning
from rungway.launch.embedded import ServiceLauncher
from rungway.launch.formatting import dashboard_line
from rungway.launch.progress import ProgressDisplay
from rungway.launch.requeue import Requeuing, WallTimeWarning
from rungway.launch.start import Start

_T = TypeVar("_T")
OnPoll = Callable[[wire.Experiment], object]


_OUTAGE_SECONDS = 300
_SAVE_SECONDS = 10
_REQUEUED = 75  # an exit code: try again later


class ExperimentWatcher:
    """Shows an experiment's progress until it ends, and pauses it on Ctrl-C."""

    def __init__(self, service: ServiceLauncher, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._service = service
        self._client: Client | None = None
        self._id: str | None = None
        slurm = None if service.is_remote else service.settings.slurm
        self._requeuing = Requeuing(slurm, service.settings.home) if slurm else None

    def call(self, request: Callable[[Client], _T]) -> _T:
        """Run `request`, and retry it while the service restarts.

        A remote service that fails before the experiment has begun is reported at once, since its
        address is probably wrong.
        """
        backoff = Backoff(_OUTAGE_SECONDS, first_delay=0.2, longest_delay=0.2)
        has_warned = False
        while True:
            try:
                if self._client is None:
                    self._client = self._service.connect()
                    # A new embedded service runs only the experiments that are resumed on it.
                    if self._id and self._client.experiment(self._id)["state"] == "running":
                        self._client.resume(self._id)
                return request(self._client)
            except Unreachable as error:
                self._client = None
                if self._service.is_remote and not self._id:
                    raise
                if self._id and not has_warned:
                    print_err(f"Lost contact with the service; waiting for it to return ({error})")
                    has_warned = True
                if not backoff.wait():
                    raise

    def watch(self, start: Start, on_poll: OnPoll = lambda experiment: None) -> wire.Experiment:
        """Start the experiment, and return it once it has ended."""
        try:
            if self._requeuing is None:
                return self._poll(start, on_poll)
            with self._requeuing.listening():
                return self._poll_in_allocation(self._requeuing, start, on_poll)
        except KeyboardInterrupt:
            self._interrupt()
            raise

    def _poll_in_allocation(
        self, requeuing: Requeuing, start: Start, on_poll: OnPoll
    ) -> wire.Experiment:
        def watch_the_time(experiment: wire.Experiment) -> None:
            on_poll(experiment)
            requeuing.check(experiment)

        try:
            return self._poll(requeuing.remembering(start), watch_the_time)
        except WallTimeWarning:
            print_err("The wall time is nearly up. Trials save at the end of their step.")
            paused = self.call(
                lambda client: _pause(client, str(self._id), requeuing.seconds_to_save)
            )
        self._service.close()
        requeuing.requeue(paused["steps"])
        raise SystemExit(_REQUEUED)

    def _poll(self, start: Start, on_poll: OnPoll) -> wire.Experiment:
        experiment = self.call(start)
        id = self._id = experiment["id"]
        if not self._is_quiet:
            print_err(f"Experiment {experiment['name']} ({id})")
            self._print_link(id)
        shown: set[str] = set()
        with contextlib.closing(ProgressDisplay()) as display:
            leaders: list[wire.Standing] = []
            began = time.monotonic()
            while experiment["state"] not in wire.ENDED:
                for warning in experiment["warnings"]:
                    if warning not in shown:
                        display.close()  # It is drawn again below the warning.
                        print_warning(warning)
                        shown.add(warning)
                if not self._is_quiet:
                    if experiment["steps"]:
                        leaders = self.call(lambda client: client.leaderboard(id, limit=5))
                    display.show(experiment, leaders)
                on_poll(experiment)
                # Poll less often as time goes on, since polling takes CPU time from the trials.
                time.sleep(min(max((time.monotonic() - began) / 50, 0.03), 0.5))
                experiment = self.call(lambda client: client.experiment(id))
        return experiment

    def _print_link(self, id: str) -> None:
        with contextlib.suppress(Refused):  # An older service has no dashboard.
            link = self.call(lambda client: client.dashboard_link(id))
            is_reachable = self._service.is_remote or self._requeuing is not None
            is_exposed = is_reachable and not sys.stderr.isatty()
            print_err(dashboard_line(link, is_exposed))

    def _interrupt(self) -> None:
        """Pause the experiment, so that nothing trains unwatched, and let its trials save."""
        if self._id is None:
            print_err("Interrupted before the experiment began.")
            return
        is_paused = False
        with contextlib.suppress(KeyboardInterrupt, Unreachable, Refused):
            if client := self._client:
                client.pause(self._id)
                is_paused = True
                print_err(
                    "Pausing: trials save at the end of their step. Ctrl-C again skips the wait."
                )
                _pause(client, self._id, _SAVE_SECONDS)
        if not is_paused and self._service.is_remote:
            print_err(
                f"Could not pause it, so it may keep training; try `rungway pause {self._id}`."
            )
        print_err(
            f"Interrupted. To go on, repeat this run, or use `rungway resume {self._id} --wait`."
        )


def _pause(client: Client, id: str, seconds: float) -> wire.Experiment:
    """Pause an experiment, and wait that long at most for its trials to save."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(Refused):  # It has ended just now.
        client.pause(id)
    while (experiment := client.experiment(id))["counts"][
        "running"
    ] and time.monotonic() < deadline:
        time.sleep(0.05)
    return experiment


@contextlib.contextmanager
def watching(
    warnings: Callable[[bool], list[str]], is_quiet: bool = False
) -> Iterator[ExperimentWatcher]:
    """Find or start a service, print the warnings, and yield a watcher on that service.

    `warnings` is told whether the workers will be started from this process's environment.
    """
    with contextlib.closing(ServiceLauncher()) as service:
        for warning in warnings(service.will_start_workers):
            print_warning(warning)
        yield ExperimentWatcher(service, is_quiet)
