"""Every `parallel` block that might train a model as one process would."""

import itertools
from collections.abc import Iterator
from typing import Any

Block = dict[str, Any]

_DEGREES = ("data", "layer", "spatial", "tensor")
_MOST_MICROBATCHES = 64
_BOTH = (False, True)


def degrees(ranks: int) -> Iterator[Block]:
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    for layer, spatial, tensor in itertools.product(divisors, repeat=3):
        data, rest = divmod(ranks, layer * spatial * tensor)
        if not rest:
            named = zip(_DEGREES, (data, layer, spatial, tensor), strict=True)
            yield {name: degree for name, degree in named if degree > 1}


def family_of(block: Block) -> tuple[int, ...]:
    return tuple(block.get(name, 1) for name in _DEGREES)


def variations(block: Block, batch: int, may_use_microbatches: bool) -> Iterator[Block]:
    """gpipe is left out, as 1f1b takes its time in less memory; pipedream changes the numbers."""
    data, layer, spatial, _ = family_of(block)
    most = min(batch // data, _MOST_MICROBATCHES) if may_use_microbatches else 1
    for count in (2**bits for bits in range(max(most, 1).bit_length())):
        schedules: list[Block] = [{}]
        if layer > 1 and count > 1:
            schedules += [{"schedule": "interleaved"}, {"bidirectional": True}]
        for schedule, recomputes, shards in itertools.product(schedules, _BOTH, _BOTH):
            if not shards or data * spatial > 1 or "bidirectional" in schedule:
                flags = {"recompute": recomputes, "shard_optimizer": shards}
                yield (
                    block
                    | ({"microbatches": count} if count > 1 else {})
                    | schedule
                    | {name: True for name, is_set in flags.items() if is_set}
                )
