"""Carries a search from one SLURM allocation into the next."""

import contextlib
import hashlib
import itertools
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from rungway import wire
from rungway.client import Client
from rungway.common import slurm
from rungway.common.terminal import print_err
from rungway.launch.start import Start

_STOPPING_SECONDS = 20  # for the service to stop, and for the requeue
_LONGEST_SAVE_SECONDS = 3600
_searches = itertools.count()


class WallTimeWarning(BaseException):
    """The allocation is about to end."""


class Requeuing:
    """Remembers a job's search, and queues the job again when its time is nearly up."""

    def __init__(self, allocation: slurm.Allocation, home: Path) -> None:
        self._allocation, self._folder = allocation, home / "slurm"
        self._is_warned = False
        self._steps_at_start: int | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Take SIGUSR1 as the warning, unless the program has another use for it."""
        is_main = threading.current_thread() is threading.main_thread()
        with contextlib.ExitStack() as cleanup:
            if is_main and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
                signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_is_warned", True))
                cleanup.callback(signal.signal, signal.SIGUSR1, signal.SIG_DFL)
            yield

    def remembering(self, start: Start) -> Start:
        """Make a requeued job go on with its search, though the files or `--new` say otherwise."""
        # A job may run several programs, and a program several searches.
        program = hashlib.sha256(repr(sys.argv).encode()).hexdigest()[:12]
        record = self._folder / f"{self._allocation.job}-{program}-{next(_searches)}"

        def start_once(client: Client) -> wire.Experiment:
            if self._allocation.restarts and record.exists():
                experiment = client.experiment(record.read_text())
                print_err(f"Going on with the search of SLURM job {self._allocation.job}.")
                is_over = experiment["state"] in wire.ENDED
                return experiment if is_over else client.resume(experiment["id"])
            experiment = start(client)
            self._folder.mkdir(exist_ok=True)
            record.write_text(experiment["id"])
            return experiment

        return start_once

    def check(self, experiment: wire.Experiment) -> None:
        """Raise `WallTimeWarning` once that has come."""
        if self._steps_at_start is None:
            self._steps_at_start = experiment["steps"]
        if self._is_warned:
            raise WallTimeWarning

    @property
    def seconds_to_save(self) -> float:
        left = self._allocation.seconds_left() - _STOPPING_SECONDS
        return min(left, _LONGEST_SAVE_SECONDS)

    def requeue(self, steps: int) -> None:
        """Queue the job again, which also ends it. `steps` is the experiment's total."""
        if self._allocation.restarts and steps == self._steps_at_start:
            print_err("No step was finished in this allocation, so ask for a longer --time.")
            return
        print_err(f"Requeuing SLURM job {self._allocation.job}, to go on in its next allocation.")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        slurm.command("scontrol", "requeue", self._allocation.job)
