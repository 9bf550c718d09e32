"""Failing a trial that starts the worker's own program again.

Launchers run the main module once more for each further device. That copy would get no job, and the
trial would wait for it until the collective timeout, in native code that no signal interrupts.
"""

import os
import sys
import threading
import time
from pathlib import Path

from rungway.common.protocol import Ending
from rungway.trainers.channel.job_channel import JobChannel
from rungway.trainers.gang.rank_group import RankGroup, wait_to_be_stopped

_VARIABLE = "RUNGWAY_RELAUNCH_FILE"
_POLL_SECONDS = 0.5
_REASON = (
    "the trial started the worker's program again, as a launcher does to train on several devices. "
    "Set resources.ranks to the number of processes, and Rungway starts them"
)


def stop_if_a_copy() -> None:
    """If a trial started this process, tell its worker, and never return."""
    if file := os.environ.get(_VARIABLE):
        print(_REASON, file=sys.stderr)
        Path(file).touch()
        wait_to_be_stopped()  # A launcher would answer an exit by killing the worker.


class RelaunchWatcher:
    """Ends the running job, and then this worker, once a copy of it has started."""

    def __init__(self, scratch: Path, channel: JobChannel | None, rank_group: RankGroup) -> None:
        self.trial: int | None = None
        """The trial that runs now, or None while the code is being imported."""
        self._channel, self._rank_group = channel, rank_group
        os.environ[_VARIABLE] = file = str(scratch / "relaunched")
        threading.Thread(target=self._watch, args=[file], daemon=True).start()

    def _watch(self, file: str) -> None:
        while not os.path.exists(file):
            time.sleep(_POLL_SECONDS)
        ending = Ending(outcome="failed", error=_REASON, reason=_REASON)
        if self._channel is None:
            if self.trial is not None:
                self._rank_group.fail(self.trial, ending, is_early=False)
            wait_to_be_stopped()
        if self.trial is None:
            self._channel.give_up(_REASON)
        else:
            self._channel.fail_job(self.trial, ending)
        os._exit(0)
