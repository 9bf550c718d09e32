"""A pack's main loop: members join, train one step in each round, and leave."""

import gc
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import torch

from rungway.common.checksums import DamagedCheckpoint
from rungway.common.protocol import Ending
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.function import corrupts_process
from rungway.trainers.packs.channel import PackChannel
from rungway.trainers.packs.checkpoint_cache import CheckpointCache
from rungway.trainers.packs.member import PackMember
from rungway.trainers.packs.member_job import MemberJob
from rungway.trainers.packs.sizing import RoundTimes

_Member = TypeVar("_Member", bound=PackMember)

_CACHE_SHARE = 0.15
_MOST_CACHED, _MOST_CACHED_FOR_A_GPU = 2**28, 2**30
_LEAST_WAIT_SECONDS = 0.25


class Pack(ABC, Generic[_Member]):
    def __init__(
        self, context: Context, channel: PackChannel, memory: float, is_on_gpu: bool
    ) -> None:
        """`memory` is what the members may take between them."""
        self._context = context
        self._channel = channel
        cached = _CACHE_SHARE * memory
        most = _MOST_CACHED_FOR_A_GPU if is_on_gpu else _MOST_CACHED
        self._checkpoint_cache = CheckpointCache(min(cached, most))
        self._memory = memory - (0 if is_on_gpu else 2 * cached)
        self._ceiling = math.inf
        self._members: list[_Member] = []
        self._times: RoundTimes | None = channel.times

    @abstractmethod
    def _new_member(self, member_job: MemberJob) -> _Member: ...

    @abstractmethod
    def _round(self) -> None:
        """Train each member through its step."""

    def _after_building(self, member: _Member | None) -> None:
        """Look at a member that is about to join. It is None if building it has failed."""

    def run(self) -> None:
        """Train jobs until the worker is no longer needed, or should continue unpacked."""
        self._channel.exchange(_LEAST_WAIT_SECONDS)
        while self._members or self._wait_for_jobs():
            arrivals = self._channel.arrivals()
            before, began = len(self._members) + len(arrivals), time.perf_counter()
            for member_job in arrivals:
                self._admit(member_job)
            self._round()
            if self._times and self._members:
                self._times.note(len(self._members), time.perf_counter() - began)
            self._let_go()
            if len(self._members) < before:
                # A round with a few empty rows costs less than waiting for them to be filled.
                timeout = max(time.perf_counter() - began, _LEAST_WAIT_SECONDS)
                self._channel.exchange(timeout if len(self._members) < 0.75 * before else 0)

    def _let_go(self) -> None:
        for member in self._members:
            if member.is_over:
                member.close()
        self._members = [member for member in self._members if not member.is_over]

    def _wait_for_jobs(self) -> bool:
        self._channel.client.meter.idle()
        has_jobs = self._channel.wait_for_jobs()
        self._channel.client.meter.begin()
        return has_jobs

    def _admit(self, member_job: MemberJob) -> None:
        if member_job.order or len(self._members) >= self._channel.size:
            member_job.end(None, Ending(outcome="interrupted"))
            return
        began, member = time.perf_counter(), self._new_member(member_job)
        try:
            member.prepare()
        except DamagedCheckpoint as damage:
            member.start_earlier(damage)
        except (Exception, SystemExit) as error:
            self._handle_error([member], error)
            self._after_building(None)
        else:
            self._after_building(member)
            self._members.append(member)
            if sum(each.bytes for each in self._members) + member.bytes > self._memory:
                self._limit(len(self._members), "as memory holds no more")
        member_job.add_output(self._channel.client.output.take(final=True))
        self._charge([member_job], time.perf_counter() - began)

    def _charge(self, member_jobs: list[MemberJob], seconds: float) -> None:
        """Divide the usage since the last call among these jobs, and peaks among all members."""
        used = self._channel.client.meter.take_usage() | {"seconds": seconds}
        held = len(self._members) or 1
        share = {n: used[n] / (held if n.startswith("peak_") else len(member_jobs)) for n in used}
        for member_job in member_jobs:
            member_job.charge(share)

    def _obey_orders(self) -> None:
        """Give back the members that must leave.

        This runs between work units, so that a pause need not wait for a whole round.
        """
        staying = [member for member in self._members if not member.is_over]
        for place, member in enumerate(staying):
            if member.member_job.order or place >= self._channel.size:
                member.hand_back(is_whole=True)

    def _set_status(self, size: str) -> None:
        self._channel.client.packing = size

    def _limit(self, size: int, why: str) -> None:
        self._ceiling = min(self._ceiling, size)
        if size < self._channel.size:
            self._channel.size = size if size > 1 else 0
            self._set_status(
                f"up to {size} trials on a worker, {why}" if size > 1 else f"off, {why}"
            )

    def _handle_error(self, members: Sequence[_Member], error: BaseException) -> None:
        """Fail a trial that raised an error alone, unless the pack has run out of memory."""
        if is_out_of_memory(error):
            self._limit(len(self._members) // 2, "as more ran out of memory")
            self._give_back(members, error)
        elif corrupts_process(error):
            raise error  # The service then runs these trials apart, to find the faulty one.
        else:
            members[0].fail(error, more=True)

    def _give_back(self, members: Sequence[_Member], error: BaseException) -> None:
        """Give back members whose step has failed. They continue from their last checkpoints."""
        for member in members:
            member.hand_back(is_whole=False)
        self._free_unused()
        error.__traceback__ = None  # Its frames hold the memory.
        self._checkpoint_cache.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def _free_unused(self) -> None:
        """Free what only the members that have left were using."""
