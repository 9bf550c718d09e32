"""What the tests of collectives run on each rank."""

import os
import signal

import splitting
import torch
import torch.distributed as dist

from rungway.trainers.parallel.collectives.methods import ALGORITHMS, COLLECTIVES, GLOO, Method
from rungway.trainers.parallel.distributed import use_profiles, world_group


def message_of(rank, length):
    """Return values of many magnitudes, so that the order of a sum shows in its result."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(length, generator=generator) * 10 ** torch.randn(length, generator=generator)


def by_every_method(lengths):
    group, rank, results = world_group(), dist.get_rank(), {}
    for collective in COLLECTIVES:
        methods = [Method(name, size) for name in ALGORITHMS[collective] for size in (64, 2**20)]
        for method in [GLOO, *methods]:
            for length in lengths:
                message = message_of(rank, length)
                if length % 2 and method != GLOO:
                    message = torch.stack([message, message], 1)[:, 0]  # not contiguous
                group.run(collective, method, message, root=length % group.group.size())
                results[collective, method, length] = message.clone()
    return results


def after_a_kill(victim):
    """The victim hands its sockets to a child, which is killed in its place."""
    memory = world_group().memory
    if dist.get_rank() == victim:
        if not (child := os.fork()):
            signal.pause()
        for peer in memory._peers:
            peer.close()
        os.kill(child, signal.SIGKILL)
        return None
    try:
        memory.all_reduce(Method("shared", 64), torch.ones(4))
    except RuntimeError as error:
        return str(error)
    return "it returned"


def train_by(case, small, large):
    """Train a case under a profile of two methods. Return the result and the methods that ran."""
    methods = {collective: [small, large] for collective in COLLECTIVES}
    rows = [{"ranks": n, "methods": methods, "seconds": [1, 1]} for n in (2, 3, 4)]
    use_profiles({"host": {"sizes": [64, 256], "rows": rows, "link": [(1, 1)]}})
    kind, used = type(world_group()), set()
    run = kind.run
    kind.run = lambda self, c, method, *rest: used.add(str(method)) or run(self, c, method, *rest)
    return splitting.train_split(case, 2, None), used
