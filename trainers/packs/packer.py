"""Deciding whether a worker packs its recipe's trials, and how many."""

import torch

from rungway.common.protocol import Job
from rungway.trainers.channel.job_channel import JobChannel
from rungway.trainers.kinds.base import Context, Runner
from rungway.trainers.kinds.function import FunctionRunner, RunningTrial
from rungway.trainers.packs.channel import PackChannel
from rungway.trainers.packs.fusability import fusability_of
from rungway.trainers.packs.pack import Pack
from rungway.trainers.packs.sizing import WORTHWHILE_GAIN, PackSizer, free_memory, longest_round
from rungway.trainers.packs.speed import Speed
from rungway.trainers.packs.stacks import StackPool
from rungway.trainers.recipes.supervised.training import SupervisedTrainer, TrainingSetup

# Graphs and streams have never been run. `make gpu` runs their tests.
AUTO_PACKS_ON_A_GPU = False


class Packer:
    def __init__(self, context: Context, runner: Runner, channel: JobChannel) -> None:
        assert isinstance(runner, FunctionRunner) and isinstance(runner.function, SupervisedTrainer)
        self._context = context
        self._trainer = runner.function
        self._channel = channel
        self._setting = context.spec.pack
        self._stacks: StackPool | None = None
        self._largest_quota = 1  # the largest pack quota that it has considered
        self._speed: Speed | None = None
        self._size: int | None = None  # until the first model has been looked at

    def take_over(self, job: Job) -> bool:
        """Train this job in a pack if that pays, and return whether it did.

        The pack also trains all later jobs, for as long as packing pays.
        """
        quota = job.get("room", 1)
        if quota <= self._largest_quota:
            return False
        self._largest_quota = quota
        if self._size is None:
            with self._context.outside_steps():
                self._decide(job)
        if not (self._size and self._size > 1 and self._stacks):
            return False
        sizer = None
        if speed := self._speed:
            size = min(self._size, quota)
            if speed.gain(size) < WORTHWHILE_GAIN:
                self._set_status(
                    f"off, as fusing {size} trials gains too little ({speed.gain(size):.1f} times)"
                )
                return False
            sizer = PackSizer(speed, longest_round(self._context.spec))
            gain = f"{speed.gain(size):.1f} times as fast as one by one"
            self._set_status(f"up to {size} trials fused on a worker, which measured {gain}")
        with self._channel.lend_client() as client:
            channel = PackChannel(client, job, self._size)
            Pack(self._context, self._trainer, channel, self._stacks, sizer).run()
        self._size, self._stacks = 1, None
        return True

    def _set_status(self, packing: str) -> None:
        self._channel.client.packing = packing

    def _decide(self, job: Job) -> None:
        trial = RunningTrial(self._context, job)
        if self._setting == "auto" and trial.device == "cuda" and not AUTO_PACKS_ON_A_GPU:
            self._size = 1
            self._set_status(
                "off, as packs have never been run on a GPU; to try them, set `pack: 64`"
            )
            return
        try:
            setup = self._trainer.preview(trial)
        except (Exception, SystemExit):
            self._largest_quota = 1
            return  # The job raises the same error, and fails with it.
        self._size = self._size_for(setup, torch.device(trial.device))

    def _size_for(self, setup: TrainingSetup, device: torch.device) -> int:
        spec, is_auto = self._context.spec, self._setting == "auto"
        self._stacks = StackPool(device, free_memory(spec.resources), measures=is_auto)
        fusability = fusability_of(setup, on_a_copy=True)
        entry = None if fusability.refusal else self._stacks.examine(setup, fusability)
        refusal = entry.refusal if entry else fusability.refusal
        if refusal and (is_auto or device.type == "cpu"):
            self._set_status(f"off: the model cannot be fused, as {refusal}")
            return 1
        if not (entry and entry.speed):
            self._set_status(
                f"up to {self._setting} trials on a worker, fused where their shapes agree"
            )
            return int(self._setting)
        self._speed = speed = entry.speed
        in_time = [
            n
            for n, gain in speed.gains.items()
            if n * speed.epoch_seconds / gain <= longest_round(spec)
        ]
        size = speed.best_size(max(in_time, default=1))
        if speed.gain(size) >= WORTHWHILE_GAIN:
            return size
        if not speed.gains:
            self._set_status(
                f"off, as one trial keeps the CPU busy, at {speed.batch_seconds:.2g} s a batch"
            )
        elif (best := max(speed.gains.values())) < WORTHWHILE_GAIN:
            self._set_status(
                f"off, as fusing measured at best {best:.1f} times the speed of one by one"
            )
        else:
            self._set_status("off, as a step of a whole pack would take too long")
        return 1
