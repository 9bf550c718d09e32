"""Deciding whether a worker packs the trials of a supervised recipe, and how many."""

import contextlib
from collections.abc import Callable

import torch

from rungway.common.protocol import Job
from rungway.trainers.channel.job_channel import JobChannel
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.kinds.base import Context, Runner
from rungway.trainers.kinds.function import FunctionRunner, RunningTrial
from rungway.trainers.packs import verification
from rungway.trainers.packs.channel import PackChannel
from rungway.trainers.packs.fusability import fusability_of, unsupported_setting
from rungway.trainers.packs.sizing import (
    WORTHWHILE_GAIN,
    PackSizer,
    RoundTimes,
    free_memory,
    longest_round,
)
from rungway.trainers.packs.speed import Speed, measure_alone
from rungway.trainers.packs.stack_pack import StackPack
from rungway.trainers.packs.stacks import StackPool
from rungway.trainers.recipes.supervised.training import SupervisedTrainer, TrainingSetup

_UNVERIFIED = (
    "off, so trials that could be fused use the GPU one at a time, and small ones leave most of it "
    "unused. Run `rungway doctor`: once it has seen packs give right numbers on this kind of "
    "device ({kind}), they are packed. To pack without that, set `pack: 64`"
)


class StackPacker:
    def __init__(self, context: Context, runner: Runner, channel: JobChannel) -> None:
        assert isinstance(runner, FunctionRunner) and isinstance(runner.function, SupervisedTrainer)
        self._context = context
        self._trainer = runner.function
        self._channel = channel
        self._setting = context.spec.pack
        self._stacks: StackPool | None = None
        self._largest_quota = 1  # the largest pack quota that it has considered
        self._speed: Speed | None = None
        self._times: RoundTimes | None = None
        self._size: int | None = None  # until the first model has been looked at
        self._awaits_doctor = False
        self._flags: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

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
        self._trainer.forget_wait()
        with self._channel.lend_client() as client, self._flags():
            channel = PackChannel(client, job, self._size, self._times)
            StackPack(self._context, self._trainer, channel, self._stacks, sizer).run()
        self._size, self._stacks = 1, None
        return True

    def _set_status(self, packing: str) -> None:
        self._channel.client.packing = packing

    def _decide(self, job: Job) -> None:
        trial = RunningTrial(self._context, job)
        device = torch.device(trial.device)
        is_allowed = (
            self._setting != "auto"
            or device.type != "cuda"
            or verification.is_recorded(self._context.profiles, device)
        )
        if is_allowed or not self._awaits_doctor:
            setup = None
            with contextlib.suppress(Exception, SystemExit):  # The job raises it again, and fails.
                setup = self._trainer.preview(trial)
            if setup:
                self._size = self._size_if_it_fits(setup, is_allowed)
        if self._size is None:
            self._largest_quota = 1  # so that the next job decides again
        elif self._size == 1:
            self._stacks = None

    def _size_if_it_fits(self, setup: TrainingSetup, is_allowed: bool) -> int | None:
        self._flags = setup.task.backend_flags
        try:
            with self._flags():
                return self._size_for(setup, is_allowed)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        self._set_status("off, as trying two trials together ran out of memory")
        return 1

    def _size_for(self, setup: TrainingSetup, is_allowed: bool) -> int | None:
        """Choose the pack's size, or return None if that must wait for `rungway doctor`."""
        spec, is_auto, device = self._context.spec, self._setting == "auto", setup.task.device
        if setting := unsupported_setting(setup, self._trainer.own_metrics is not None):
            self._set_status(f"off, as trials cannot be fused under the recipe's {setting}")
            return 1
        fusability = fusability_of(setup, on_a_copy=True)
        if not (is_allowed or fusability.refusal):
            self._awaits_doctor = True
            self._set_status(_UNVERIFIED.format(kind=verification.kind_of(device)))
            return None
        for batches in (setup.training, setup.validation):
            batches.source.on(device)  # What the data takes there is not free.
        self._stacks = StackPool(device, free_memory(spec.resources), measures=is_auto)
        entry = None if fusability.refusal else self._stacks.examine(setup, fusability)
        if refusal := entry.refusal if entry else fusability.refusal:
            if is_auto or device.type == "cpu":
                self._set_status(f"off: the model cannot be fused, as {refusal}")
                return 1
            held = f"up to {self._setting} trials side by side on a worker"
            self._set_status(f"{held}: the first model cannot be fused, as {refusal}")
            return int(self._setting)
        if spec.limits.time:
            alone = (entry and entry.speed) or measure_alone(setup)
            self._times = RoundTimes(alone.epoch_seconds, spec.max_steps)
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
