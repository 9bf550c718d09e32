"""Lists the `parallel` blocks that might train a model exactly as one process would."""

import itertools
from collections.abc import Iterator
from typing import Any

ParallelBlock = dict[str, Any]

_DEGREES = ("data", "layer", "spatial", "tensor")
_MOST_MICROBATCHES = 64
_BOTH = (False, True)


def degrees(ranks: int) -> Iterator[ParallelBlock]:
    """Yield every way to factor the world size into the four degrees of parallelism."""
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    for layer, spatial, tensor in itertools.product(divisors, repeat=3):
        data, rest = divmod(ranks, layer * spatial * tensor)
        if not rest:
            named = zip(_DEGREES, (data, layer, spatial, tensor), strict=True)
            yield {name: degree for name, degree in named if degree > 1}


def family_of(parallel: ParallelBlock) -> tuple[int, ...]:
    """Return the degrees of data, pipeline, spatial and tensor parallelism."""
    return tuple(parallel.get(name, 1) for name in _DEGREES)


def variations(
    parallel: ParallelBlock, batch: int, may_use_microbatches: bool
) -> Iterator[ParallelBlock]:
    """Yield the micro-batch counts, schedules and memory options for one set of degrees.

    gpipe is left out because 1f1b is as fast in less memory, and pipedream because it changes the
    results.
    """
    data, layer, spatial, _ = family_of(parallel)
    most = min(batch // data, _MOST_MICROBATCHES) if may_use_microbatches else 1
    for count in (2**bits for bits in range(max(most, 1).bit_length())):
        schedules: list[ParallelBlock] = [{}]
        if layer > 1 and count > 1:
            schedules += [{"schedule": "interleaved"}, {"bidirectional": True}]
        for schedule, recomputes in itertools.product(schedules, _BOTH):
            shardings: list[ParallelBlock] = [{}]
            if data * spatial > 1 or "bidirectional" in schedule:
                shardings.append({"shard_optimizer": True})
            if data > 1 and not schedule:
                shardings.append({"shard_weights": True})
            for sharding in shardings:
                yield (
                    parallel
                    | ({"microbatches": count} if count > 1 else {})
                    | schedule
                    | ({"recompute": True} if recomputes else {})
                    | sharding
                )
