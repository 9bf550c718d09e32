"""Records each rank's calls to torch.distributed, and replays them under NCCL's rules of order.

gloo matches messages whenever they come, so it forgives orders that hang NCCL. The rules are:

- A rank has one queue for each group, whose operations run one at a time, in order.
- An operation starts once the computation that was queued before it has ended.
- A send ends only together with its receive, and a collective only on all its ranks at once.
- A wait holds back the rank's later computation, and with it the rank's later operations.
- All ranks of a group take part in its first operation.
"""

import contextlib
import itertools
from collections import defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist

from rungway.trainers.parallel.chunk import ModelChunk

PASS_TIMES = {"forward": 1, "backward": 2}


class DeadlockError(AssertionError):
    pass


class MismatchError(AssertionError):
    pass


class Group(NamedTuple):
    name: str
    ranks: tuple[int, ...]
    on_device: bool  # If not, gloo runs it between the hosts, which are ahead of their devices.


class Transfer(NamedTuple):
    sender: int
    receiver: int
    content: tuple


class Post(NamedTuple):
    """A collective, or a batch of sends and receives."""

    number: int
    group: Group
    collective: tuple | None = None
    transfers: tuple[Transfer, ...] = ()


class Wait(NamedTuple):
    number: int


class Compute(NamedTuple):
    time: float


def _content(tensor):
    return tuple(tensor.shape), str(tensor.dtype)


@contextlib.contextmanager
def recording():
    """Yield the list of this rank's calls. They still run, over gloo, which is named as NCCL."""
    calls, numbers, rank = [], itertools.count(), dist.get_rank()

    def post(group, tensor, works, **what):
        group, number = group or dist.group.WORLD, next(numbers)
        ranks = tuple(dist.get_process_group_ranks(group))
        calls.append(Post(number, Group(group.group_name, ranks, tensor.is_cuda), **what))

        def wait():
            calls.append(Wait(number))
            for work in works:
                work.wait()

        return SimpleNamespace(wait=wait)

    def collective(name, real):
        def call(tensor, group=None, async_op=False, **options):
            works = [real(tensor, group=group, async_op=True, **options)]
            work = post(group, tensor, works, collective=(name, *_content(tensor), repr(options)))
            return work if async_op else work.wait()

        return call

    def batch(operations, real=dist.batch_isend_irecv):
        transfers = tuple(
            Transfer(*(rank, o.peer)[:: 1 if o.op is dist.isend else -1], _content(o.tensor))
            for o in operations
        )
        first = operations[0]
        return [post(first.group, first.tensor, real(operations), transfers=transfers)]

    def computing(name, real):
        def call(*arguments):
            """Spread the time of a pass evenly around the calls that it makes."""
            start = len(calls)
            result = real(*arguments)
            inner = calls[start:]
            step = Compute(PASS_TIMES[name] / (1 + sum(isinstance(c, Post) for c in inner)))
            del calls[start:]
            for each in inner:
                calls.extend([step, each] if isinstance(each, Post) else [each])
            calls.append(step)
            return result

        return call

    collectives = {n: collective(n, getattr(dist, n)) for n in ("all_reduce", "broadcast")}
    passes = {name: computing(name, getattr(ModelChunk, name)) for name in PASS_TIMES}
    with (
        mock.patch.multiple(dist, batch_isend_irecv=batch, **collectives),
        mock.patch.object(dist, "get_backend", lambda group=None: "cpu:gloo,cuda:nccl"),
        mock.patch.multiple(ModelChunk, **passes),
    ):
        yield calls


@dataclass
class _Operation:
    post: Post
    time: float  # the earliest at which it can end
    unmatched: list[Transfer]


class _Replay:
    def __init__(self, recordings, blocking):
        self.programs = [deque(calls) for calls in recordings]
        self.clocks = [0.0] * len(recordings)
        self.queues = defaultdict(deque)  # by rank and group
        self.free_at = defaultdict(float)  # likewise
        self.ended = {}  # by rank and number
        self.blocking = blocking

    def advance_rank(self, rank):
        program = self.programs[rank]
        moved = False
        while program:
            call = program[0]
            if isinstance(call, Wait) and (rank, call.number) not in self.ended:
                break
            program.popleft()
            moved = True
            if isinstance(call, Compute):
                self.clocks[rank] += call.time
            elif isinstance(call, Wait):
                self.clocks[rank] = max(self.clocks[rank], self.ended[rank, call.number])
            else:
                self.enqueue(rank, call)
        return moved

    def enqueue(self, rank, post):
        if post.group.on_device and not post.collective and (rank, post.group) not in self.queues:
            raise MismatchError(f"rank {rank} starts a group without its other ranks: {post}")
        ready = self.clocks[rank] if post.group.on_device else 0
        self.queues[rank, post.group].append(_Operation(post, ready, list(post.transfers)))
        if self.blocking:
            self.programs[rank].appendleft(Wait(post.number))

    def head(self, rank, group):
        if not (queue := self.queues.get((rank, group))):
            return None
        queue[0].time = max(queue[0].time, self.free_at[rank, group])
        return queue[0]

    def end(self, rank, group, time):
        operation = self.queues[rank, group].popleft()
        self.ended[rank, operation.post.number] = self.free_at[rank, group] = time

    def advance_queue(self, rank, group):
        if not (own := self.head(rank, group)):
            return False
        if own.post.collective:
            return self.run_collective(group)
        moved = any([self.deliver(own, rank, peer) for peer in group.ranks if peer != rank])  # noqa: C419 (no short circuit)
        if not own.unmatched:
            self.end(rank, group, own.time)
        return moved or not own.unmatched

    def run_collective(self, group):
        heads = [self.head(rank, group) for rank in group.ranks]
        if not all(head and head.post.collective for head in heads):
            return False
        if len(found := {head.post.collective for head in heads}) > 1:
            raise MismatchError(f"the ranks of {group} disagree on a collective: {found}")
        time = max(head.time for head in heads)
        for rank in group.ranks:
            self.end(rank, group, time)
        return True

    def deliver(self, own, rank, peer):
        """Match the first message from `rank` to `peer`, if both have reached it."""
        if not (other := self.head(peer, own.post.group)):
            return False
        sent, expected = (
            next((t for t in side.unmatched if t[:2] == (rank, peer)), None)
            for side in (own, other)
        )
        if not (sent and expected):
            return False
        if sent != expected:
            raise MismatchError(f"{sent} meets a receive for {expected}")
        own.unmatched.remove(sent)
        other.unmatched.remove(sent)
        own.time = other.time = max(own.time, other.time)
        return True


def replay(recordings, blocking=False):
    """Return the share of their time that the ranks idle, if messages themselves take none.

    With `blocking`, each operation is waited for at once. NCCL does that when two ranks first
    exchange a message, and CUDA may do it at any time, since it need not overlap streams.
    """
    state, moved = _Replay(recordings, blocking), True
    while moved:
        moved = sum(map(state.advance_rank, range(len(recordings))))
        moved += sum(state.advance_queue(*key) for key in list(state.queues))
    if stuck := [f"rank {key[0]}: {queue[0].post}" for key, queue in state.queues.items() if queue]:
        raise DeadlockError("\n".join(["these operations never end:", *stuck]))
    busy = sum(call.time for calls in recordings for call in calls if isinstance(call, Compute))
    return 1 - busy / (len(recordings) * max(state.clocks)) if busy else 0
