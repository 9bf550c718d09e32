"""Packs of the `finetune` recipe, whose adapters share the passes of one base."""

import contextlib
import math
import statistics
import time
from collections.abc import Mapping
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import Job
from rungway.trainers.channel.job_channel import JobChannel
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.kinds.base import Context, Runner
from rungway.trainers.kinds.function import FunctionRunner, RunningTrial, corrupts_process
from rungway.trainers.packs.adapter_costs import measure_costs
from rungway.trainers.packs.channel import PackChannel
from rungway.trainers.packs.checkpoint_cache import CheckpointCache
from rungway.trainers.packs.member import PackMember
from rungway.trainers.packs.member_job import MemberJob
from rungway.trainers.packs.pack import Pack
from rungway.trainers.packs.sizing import WORTHWHILE_GAIN, RoundTimes, free_memory, longest_round
from rungway.trainers.recipes.finetune.run import AdapterRun
from rungway.trainers.recipes.finetune.schedule import BATCH_SIZE
from rungway.trainers.recipes.finetune.training import FinetuneTrainer

_SHARE_FOR_ADAPTERS = 1 / 2  # The passes need the rest of the free memory.


class AdapterMember(PackMember):
    def __init__(
        self,
        context: Context,
        member_job: MemberJob,
        cache: CheckpointCache,
        times: RoundTimes | None,
        trainer: FinetuneTrainer,
    ) -> None:
        super().__init__(context, member_job, cache, times)
        self._recipe = trainer

    def _build(self) -> None:
        self.run = self._recipe.build(self)
        self.bytes = self.run.adapter.bytes
        self._recipe.track(self, self.run)


class AdapterPack(Pack[AdapterMember]):
    def __init__(
        self, context: Context, channel: PackChannel, memory: float, trainer: FinetuneTrainer
    ) -> None:
        super().__init__(context, channel, memory, trainer.device.type == "cuda")
        self._trainer = trainer

    def _new_member(self, member_job: MemberJob) -> AdapterMember:
        cache = self._checkpoint_cache
        return AdapterMember(self._context, member_job, cache, self._times, self._trainer)

    def _round(self) -> None:
        self._obey_orders()
        if not (members := [member for member in self._members if not member.is_over]):
            return
        began, trainer = time.perf_counter(), self._trainer
        results = self._train(members)
        self._charge([each.member_job for each in members], time.perf_counter() - began)
        for member, metrics in zip(members, results, strict=False):
            began = time.perf_counter()
            try:
                metrics = trainer.with_own_metrics(member, member.run.adapter.weights, metrics)
                member.member_job.add_output(self._channel.client.output.take(final=True))
                self._charge([member.member_job], time.perf_counter() - began)
                member.finish_step(metrics)
            except (Exception, SystemExit) as error:
                self._handle_error([member], error)
        self._channel.wait_for_backlog(members[0].member_job)

    def _train(self, members: list[AdapterMember]) -> list[dict[str, float]]:
        """Return each member's metrics, or none if the step has failed."""
        steps = {member.run: member.step for member in members}
        try:
            return self._trainer.shared.train_step(steps, self._trainer.validation(members[0]))
        except Exception as error:
            if len(members) == 1 or is_out_of_memory(error) or corrupts_process(error):
                self._handle_error(members, error)
            else:  # Only trials that train alone can show whose error it is.
                self._limit(0, f"as a shared pass failed ({error!r:.200})")
                self._give_back(members, error)
            return []


def _typical_batch_size(space: Mapping[str, Any]) -> float:
    entry = space.get("batch_size") or BATCH_SIZE
    if not isinstance(entry, Mapping):
        return float(entry)
    sizes = entry.get("values") or (entry["low"], entry["high"])
    return statistics.geometric_mean([max(size or BATCH_SIZE, 1) for size in sizes])


class AdapterPacker:
    """Decides whether a worker packs its adapters, and how many."""

    def __init__(self, context: Context, runner: Runner, channel: JobChannel) -> None:
        assert isinstance(runner, FunctionRunner) and isinstance(runner.function, FinetuneTrainer)
        self._context, self._channel, self._trainer = context, channel, runner.function
        self._size: int | None = None  # until the first adapter has been looked at
        self._memory = 0.0
        self._times: RoundTimes | None = None

    def take_over(self, job: Job) -> bool:
        """Train this job and the later ones in a pack if that pays, and return whether it did."""
        if job.get("room", 1) == 1:
            return False
        with self._trainer.backend_flags():
            if self._size is None:
                self._decide(job)
            if (self._size or 1) == 1:
                return False
            with self._channel.lend_client() as client:
                channel = PackChannel(client, job, self._size or 1, self._times)
                AdapterPack(self._context, channel, self._memory, self._trainer).run()
        self._size = 1
        return True

    def _decide(self, job: Job) -> None:
        trial, run = RunningTrial(self._context, job), None
        with contextlib.suppress(Exception):  # The job raises it again, and fails.
            run = self._trainer.build(trial)
        if run is None:
            return
        try:
            with self._context.outside_steps():
                self._size, status = self._size_for(run, len(self._trainer.validation(trial)))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._size, status = 1, "off, as trying a few trials together ran out of memory"
        self._channel.client.packing = status

    def _size_for(self, run: AdapterRun, validated: int) -> tuple[int, str]:
        """Return the pack's size, and the status that explains it."""
        spec, shared = self._context.spec, self._trainer.shared
        if shared.why_padded:
            return 1, f"off: adapters cannot share this model's passes, as {shared.why_padded}"
        self._memory = _SHARE_FOR_ADAPTERS * free_memory(spec.resources)
        size, length = _typical_batch_size(spec.space), float(shared.examples.lengths.mean())
        tokens, is_auto = size * length, spec.pack == "auto"
        if is_auto and 2 * tokens > shared.pass_tokens:
            return 1, f"off, as one trial's batch of about {tokens:,.0f} tokens fills a pass"
        chosen = f"up to {spec.pack} adapters on a worker's base"
        if not (is_auto or spec.limits.time):
            return int(spec.pack), chosen
        costs, updates = measure_costs(shared, run.adapter), run.schedule.examples_a_step / size

        def round_seconds(members: int) -> float:
            validating = members * validated * length * costs.a_token / 2
            return updates * costs.seconds(members, tokens) + validating

        if spec.limits.time:
            self._times = RoundTimes(round_seconds(1), spec.max_steps)
        if not is_auto:
            return int(spec.pack), chosen
        most = min(shared.pass_tokens / tokens, self._memory / run.adapter.bytes, size_limits.PACK)
        longest = longest_round(spec, math.inf)
        sizes = [n for n in range(2, int(most) + 1) if round_seconds(n) <= longest]
        if not sizes:
            cause = "memory holds no more" if most < 2 else "its steps would take too long"
            return 1, f"off, as {cause}"
        best = costs.best_size(tokens, sizes[-1])
        gain = f"{costs.gain(best, tokens):.1f} times as fast as one by one"
        if costs.gain(best, tokens) < WORTHWHILE_GAIN:
            return 1, f"off, as sharing the base's passes measured only {gain}"
        return best, f"up to {best} adapters on a worker's base, which measured {gain}"
