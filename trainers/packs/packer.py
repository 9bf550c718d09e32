"""Decides whether a worker packs its recipe's trials, and how many."""

import torch

from rungway.common.protocol import Job
from rungway.trainers.kinds.base import Context, Runner
from rungway.trainers.kinds.function import FunctionRunner, RunningTrial
from rungway.trainers.packs.kinds import fit_of
from rungway.trainers.packs.pack import Pack
from rungway.trainers.packs.sizing import WORTHWHILE_GAIN, Review, free_memory, longest_round
from rungway.trainers.packs.speed import Speed
from rungway.trainers.packs.stacks import Stacks
from rungway.trainers.recipes.supervised.training import Materials, RecipeTrainer
from rungway.trainers.worker.job_channel import JobChannel
from rungway.trainers.worker.pack_channel import PackChannel

# Graphs and streams have never been run. `make gpu` runs their tests.
AUTO_PACKS_ON_A_GPU = False


class Packer:
    def __init__(self, context: Context, runner: Runner, link: JobChannel) -> None:
        assert isinstance(runner, FunctionRunner) and isinstance(runner.function, RecipeTrainer)
        self._context = context
        self._trainer = runner.function
        self._link = link
        self._setting = context.spec.get("pack", "auto")
        self._stacks: Stacks | None = None
        self._widest_room = 1  # in which it has chosen not to pack
        self._speed: Speed | None = None
        self._size: int | None = None  # until the first model has been looked at

    def take_over(self, job: Job) -> bool:
        """Says whether it trained this job, and all that came after it while packing paid."""
        room = job.get("room", 1)
        if room <= self._widest_room:
            return False
        self._widest_room = room
        if self._size is None:
            with self._context.aside():
                self._decide(job)
        if not (self._size and self._size > 1 and self._stacks):
            return False
        review = None
        if speed := self._speed:
            size = min(self._size, room)
            if speed.gain(size) < WORTHWHILE_GAIN:
                self._say(
                    f"off, as fusing {size} trials gains too little ({speed.gain(size):.1f} times)"
                )
                return False
            review = Review(speed, longest_round(self._context.spec))
            gain = f"{speed.gain(size):.1f} times as fast as one by one"
            self._say(f"up to {size} trials fused on a worker, which measured {gain}")
        with self._link.lent() as caller:
            link = PackChannel(caller, job, self._size)
            Pack(self._context, self._trainer, link, self._stacks, review).run()
        self._size, self._stacks = 1, None
        return True

    def _say(self, packing: str) -> None:
        self._link.caller.packing = packing

    def _decide(self, job: Job) -> None:
        trial = RunningTrial(self._context, job)
        if self._setting == "auto" and trial.device == "cuda" and not AUTO_PACKS_ON_A_GPU:
            self._size = 1
            self._say("off, as packs have never been run on a GPU; to try them, set `pack: 64`")
            return
        try:
            materials = self._trainer.preview(trial)
        except (Exception, SystemExit):
            self._widest_room = 1
            return  # The job meets it again, and fails with it.
        self._size = self._size_for(materials, torch.device(trial.device))

    def _size_for(self, materials: Materials, device: torch.device) -> int:
        spec, is_auto = self._context.spec, self._setting == "auto"
        self._stacks = Stacks(device, free_memory(spec["resources"]), measures=is_auto)
        fit = fit_of(materials, on_a_copy=True)
        kind = None if fit.refusal else self._stacks.study(materials, fit)
        refusal = kind.refusal if kind else fit.refusal
        if refusal and (is_auto or device.type == "cpu"):
            self._say(f"off: the model cannot be fused, as {refusal}")
            return 1
        if not (kind and kind.speed):
            self._say(f"up to {self._setting} trials on a worker, fused where their shapes agree")
            return int(self._setting)
        self._speed = speed = kind.speed
        in_time = [
            n
            for n, gain in speed.gains.items()
            if n * speed.epoch_seconds / gain <= longest_round(spec)
        ]
        size = speed.best_size(max(in_time, default=1))
        if speed.gain(size) >= WORTHWHILE_GAIN:
            return size
        if not speed.gains:
            self._say(
                f"off, as one trial keeps the CPU busy, at {speed.batch_seconds:.2g} s a batch"
            )
        elif (best := max(speed.gains.values())) < WORTHWHILE_GAIN:
            self._say(f"off, as fusing measured at best {best:.1f} times the speed of one by one")
        else:
            self._say("off, as a step of a whole pack would take too long")
        return 1
