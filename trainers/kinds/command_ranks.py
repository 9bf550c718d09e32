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
from rungway.trainers.channel.retrying_client import abort
from rungway.trainers.checkpoints.files import TrialFiles
from rungway.trainers.common import device_errors, failures
from rungway.trainers.gang.saving import PooledFolder
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.command_process import CommandProcess
from rungway.trainers.kinds.sweep_script import sweep_variables
from rungway.trainers.process.import_path import python_path_of


class RankedProgram:
    """This rank's process of a command. Rank 0 tells the other ranks when to stop or finish."""

    def __init__(self, context: Context, job: Job, last_step: int, files: TrialFiles) -> None:
        self.folder = files.checkpoint_dir
        self._rank_group, self._job, self._files = context.rank_group, job, files
        self._is_settled = False
        variables = {
            "PARAMS": json.dumps(job["params"]),
            "TRIAL_NUMBER": job["trial"],
            "SEED": job["seed"],
            "DATA_SEED": job["data_seed"],
            "MAX_STEPS": context.spec.max_steps,
            "START_STEP": job["start_step"],
            "STOP_STEP": last_step,
            "CHECKPOINT_DIR": self.folder,
        }
        env = os.environ | {f"RUNGWAY_{name}": str(value) for name, value in variables.items()}
        if self._rank_group.size > 1:
            self._pooled = PooledFolder(self.folder)
            env["MASTER_PORT"] = str(
                self._rank_group.broadcast(_free_port() if self._rank_group.rank == 0 else 0)
            )
        built_in = (str(self.folder), context.spec.max_steps, job["seed"])
        own = {n: v for n, v in zip(BUILT_IN, built_in, strict=True) if n not in context.spec.space}
        command = fill(context.spec.trial.command, own | job["params"])
        env |= python_path_of(files.working_folder, env)
        if context.spec.trial.wandb:
            env |= sweep_variables(context.spec, job["params"], context.scratch, env)
        self._process = CommandProcess(command, env | {"PYTHONUNBUFFERED": "1"})

    def lines(self) -> Iterator[str]:
        """Yield its output until it exits.

        In a gang, a program that is killed or freezes counts as a worker failure.
        """
        running_at = time.monotonic()
        for line in self._process.lines():
            yield line
            if self._rank_group.size == 1 or not self._process.is_stopped:
                running_at = time.monotonic()
            elif time.monotonic() - running_at > self._job["lease_seconds"]:
                abort("its program was frozen past the lease")
        if self._rank_group.size > 1 and self._process.exit_code == -signal.SIGKILL:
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
        ending = Ending(outcome="failed", error=f"{self.tail}\n{reason}")
        gpus = self._job["resources"]["gpus"]
        if (facts := device_errors.out_of_memory_facts(self.tail, gpus)) is not None:
            ending["out_of_memory"] = facts
        return ending

    def finish(self) -> None:
        """Wait for the other ranks and collect their files.

        Rank 0 calls this once its own program has succeeded.
        """
        if self._rank_group.size > 1:
            self._is_settled = self._rank_group.broadcast(True)
            self._pooled.pool(self._rank_group)

    def stop(self) -> None:
        # Tell the other ranks first, or they would take this process's exit for a fault.
        if not self._is_settled:
            self._is_settled = True
            self._rank_group.broadcast(False)
        self._process.stop()

    def run_as_follower(self) -> None:
        """Run the program on a rank other than 0, until it exits or rank 0 stops it."""
        rank_group, may_finish = self._rank_group, None
        for _ in self.lines():
            if may_finish is None and rank_group.has_message():
                may_finish = rank_group.broadcast(False)
            if may_finish is False:
                break
        # A program may fail because a peer was stopped, so wait briefly for rank 0's message.
        if may_finish is None and self.failure and rank_group.has_message(0.2):
            may_finish = rank_group.broadcast(False)
        if (ending := self.failure) and may_finish is not False:
            rank_group.fail(self._job["trial"], ending, is_early=False)
            while rank_group.broadcast(
                False
            ):  # Rank 0 ends the gang, unless the job has ended already.
                pass
        elif may_finish or (may_finish is None and rank_group.broadcast(False)):
            self._pooled.pool(rank_group)
        self._process.stop()


def _free_port() -> int:
    with socket.create_server((os.environ["MASTER_ADDR"], 0)) as probe:
        return int(probe.getsockname()[1])
