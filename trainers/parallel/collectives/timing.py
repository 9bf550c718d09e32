"""Times collectives and links. All ranks of a group call these, and get the same figures."""

import functools
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from rungway.common.size_limits import KIB, MIB
from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.collectives.methods import GLOO, Collective, Method
from rungway.trainers.parallel.collectives.models import LinkTimings

_SAMPLE_SECONDS = 0.008
_SAMPLES = 9
_FIRST_SAMPLES = 3
_OUTRUN = 1.7  # A method this much slower than the best gets only the first samples.
_LINK_SIZES = (64, KIB, 16 * KIB, 128 * KIB, MIB, 4 * MIB)
_BURST = 8  # messages in a row


class Timing(NamedTuple):
    """The quartiles of the seconds that one call takes."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        return cls(*statistics.quantiles(samples, method="inclusive"))


def slowest(communicator: Communicator, seconds: Sequence[float]) -> list[float]:
    """Return the maximum of each time over the group's ranks."""
    values = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX, communicator.group)
    return values.tolist()


def time_methods(
    communicator: Communicator,
    collective: Collective,
    methods: Sequence[Method],
    size: int,
    samples: int = _SAMPLES,
) -> dict[Method, Timing]:
    """Time the methods in turns, so that changes in the machine's speed affect all alike."""
    message, ranks = torch.zeros(size // 4), communicator.group.size()
    # A tiny all-reduce starts the ranks together. They leave gloo's barrier far apart.
    starter = Method("shared", KIB) if communicator.memory else Method("doubling")

    def sample(method: Method, calls: int) -> float:
        communicator.run("all_reduce", starter, message[:1])
        began = time.perf_counter()
        for call in range(calls):  # With one root, a broadcast would overlap the next.
            communicator.run(collective, method, message, root=call % ranks)
        return (time.perf_counter() - began) / calls

    warm = slowest(communicator, [sample(method, 1) for method in methods])
    calls = {m: 1 + int(_SAMPLE_SECONDS / s) for m, s in zip(methods, warm, strict=True)}
    found: dict[Method, list[float]] = {method: [] for method in methods}
    for turn in range(samples):
        if turn == _FIRST_SAMPLES:
            bar = _OUTRUN * min(map(statistics.median, found.values()))
            methods = [m for m in methods if m == GLOO or min(found[m]) < bar]
        seconds = slowest(communicator, [sample(method, calls[method]) for method in methods])
        for method, each in zip(methods, seconds, strict=True):
            found[method].append(each)
            calls[method] = 1 + int(_SAMPLE_SECONDS / statistics.median(found[method]))
    return {method: Timing.of(each) for method, each in found.items()}


def _median_seconds(work: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=_SAMPLES))


def time_link(pair: Communicator) -> LinkTimings:
    """Time round trips and bursts of messages between two ranks."""
    group, posting = pair.group, []

    def there_and_back(message: torch.Tensor, count: int, answer: int) -> None:
        if group.rank():
            for work in [group.recv([message], 0, 0) for _ in range(count)]:
                work.wait()
            group.send([message[:answer]], 0, 0).wait()
            return
        began = time.perf_counter()
        works = [group.send([message], 1, 0) for _ in range(count)]
        posting.append((time.perf_counter() - began) / count)
        for work in works:
            work.wait()
        group.recv([message[:answer]], 1, 0).wait()

    trips, bursts = [], []
    for size in _LINK_SIZES:
        message = torch.zeros(size // 4)
        trips.append(_median_seconds(functools.partial(there_and_back, message, 1, len(message))))
        bursts.append(_median_seconds(functools.partial(there_and_back, message, _BURST, 1)))
    adding = _median_seconds(functools.partial(message.add_, message.clone())) / message.nbytes
    overhead = statistics.median(posting[:_SAMPLES] or [0])
    overhead, adding, *seconds = slowest(pair, [overhead, adding, *trips, *bursts])
    trips, bursts = seconds[: len(trips)], seconds[len(trips) :]
    gaps = [max((burst - trips[0]) / _BURST, overhead) for burst in bursts]
    one_way = [(size, trip / 2) for size, trip in zip(_LINK_SIZES, trips, strict=True)]
    return LinkTimings(one_way, list(zip(_LINK_SIZES, gaps, strict=True)), overhead, adding)
