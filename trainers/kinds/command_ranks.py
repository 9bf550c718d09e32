"""Starting a command's program, on one rank or on each of several."""

import json
import os
import signal
import socket
import time
from collections.abc import Iterator

from rungway.common.processes import describe_exit
from rungway.common.protocol import Ending, Job
from rungway.common.templates import BUILT_IN, fill
from rungway.trainers.checkpoints.files import TrialFiles
from rungway.trainers.common import failures
from rungway.trainers.gang.saving import PooledFolder
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.command_process import CommandProcess
from rungway.trainers.worker.import_path import python_path_of
from rungway.trainers.worker.retrying_client import abort


class RankedProgram:
    """This rank's process. Rank 0 tells the others when theirs are to stop, or to finish."""

    def __init__(self, context: Context, job: Job, last_step: int, files: TrialFiles) -> None:
        self.folder = files.checkpoint_dir
        self._crew, self._job, self._files = context.crew, job, files
        self._is_settled = False
        variables = {
            "PARAMS": json.dumps(job["params"]),
            "TRIAL_NUMBER": job["trial"],
            "SEED": job["seed"],
            "DATA_SEED": job["data_seed"],
            "MAX_STEPS": context.spec["max_steps"],
            "START_STEP": job["start_step"],
            "STOP_STEP": last_step,
            "CHECKPOINT_DIR": self.folder,
        }
        env = os.environ | {f"RUNGWAY_{name}": str(value) for name, value in variables.items()}
        if self._crew.size > 1:
            self._pooled = PooledFolder(self.folder)
            env["MASTER_PORT"] = str(self._crew.agree(_free_port() if self._crew.rank == 0 else 0))
        built_in = (str(self.folder), context.spec["max_steps"], job["seed"])
        own = {
            n: v for n, v in zip(BUILT_IN, built_in, strict=True) if n not in context.spec["space"]
        }
        command = fill(context.spec["trial"]["command"], own | job["params"])
        env |= python_path_of(files.working_folder, env)
        self._process = CommandProcess(command, env | {"PYTHONUNBUFFERED": "1"})

    def lines(self) -> Iterator[str]:
        """Its output until it exits. In a gang, a program that dies or freezes is a lost rank."""
        running_at = time.monotonic()
        for line in self._process.lines():
            yield line
            if self._crew.size == 1 or not self._process.is_stopped:
                running_at = time.monotonic()
            elif time.monotonic() - running_at > self._job["lease_seconds"]:
                abort("its program was frozen past the lease")
        if self._crew.size > 1 and self._process.exit_code == -signal.SIGKILL:
            abort("its program was killed")

    @property
    def tail(self) -> str:
        return self._process.tail

    @property
    def failure(self) -> Ending | None:
        if not (code := self._process.exit_code):
            return None
        cause = failures.reason_in(self.tail)
        cause = failures.with_advice(
            cause, str(self._files.working_folder), self._job["start_step"] > 0
        )
        reason = f"the command {describe_exit(code)}" + f", after printing: {cause}" * bool(cause)
        return Ending(outcome="failed", error=f"{self.tail}\n{reason}")

    def finish(self) -> None:
        """On rank 0, whose program has ended well: wait for the others, and take their files."""
        if self._crew.size > 1:
            self._is_settled = self._crew.agree(True)
            self._pooled.pool(self._crew)

    def stop(self) -> None:
        # The others hear first, or they would take the end of this process for a fault.
        if not self._is_settled:
            self._is_settled = True
            self._crew.agree(False)
        self._process.stop()

    def accompany(self) -> None:
        """All that a rank other than 0 does."""
        crew, may_finish = self._crew, None
        for _ in self.lines():
            if may_finish is None and crew.has_word():
                may_finish = crew.agree(False)
            if may_finish is False:
                break
        # A program may fail because a peer has been told to stop, so the word gets a moment.
        if may_finish is None and self.failure and crew.has_word(0.2):
            may_finish = crew.agree(False)
        if (ending := self.failure) and may_finish is not False:
            crew.fail(self._job["trial"], ending, is_early=False)
            while crew.agree(False):  # Rank 0 ends the gang, unless the job has ended already.
                pass
        elif may_finish or (may_finish is None and crew.agree(False)):
            self._pooled.pool(crew)
        self._process.stop()


def _free_port() -> int:
    with socket.create_server((os.environ["MASTER_ADDR"], 0)) as probe:
        return int(probe.getsockname()[1])
