"""Where a traced model can be cut, and which cuts balance its stages."""

import functools
import itertools
import math
from collections.abc import Sequence

from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.tracing.trace import Obstacle, Trace


def _obstacle(trace: Trace, position: int, regroups: bool) -> Obstacle | None:
    """Return why there can be no cut here. `regroups` says that samples change their rank."""
    if obstacle := trace.obstacle_at(position):
        return obstacle
    for number in trace.crossing(position) if regroups else ():
        activation = trace.activations[number]
        if not (activation.has_plain_samples or activation.is_shared):
            reason = "gives a tensor that cannot be divided by sample, as unlike stages need"
            line = trace.nodes[max(activation.producer, 0)].line
            return Obstacle(position - 1, position, reason, line, "")
    return None


def _gap(trace: Trace, cut: int) -> range:
    """Return the positions between the first `cut` blocks and the next one."""
    calls = trace.calls
    start = calls[cut - 1] + 1 if cut else 0
    return range(start, (calls[cut] if cut < len(calls) else len(trace.nodes)) + 1)


def position_of(trace: Trace, cut: int, layout: Layout) -> int | None:
    """Return the position after `cut` blocks at which the least crosses, if there is any."""
    free = (at for at in _gap(trace, cut) if not _obstacle(trace, at, layout.regroups))
    return min(
        free,
        key=lambda at: sum(trace.activations[number].size for number in trace.crossing(at)),
        default=None,
    )


def why_not(trace: Trace, cut: int, layout: Layout) -> str:
    """Say why there can be no cut after `cut` blocks."""
    obstacle = _obstacle(trace, _gap(trace, cut)[-1], layout.regroups)
    assert obstacle
    return f"the code at {obstacle.line or 'that place'} {obstacle.reason}"


def possible_cuts(trace: Trace, layout: Layout) -> dict[int, int]:
    """Return the position of each possible cut, by the number of blocks before it."""
    positions = {cut: position_of(trace, cut, layout) for cut in range(1, len(trace.calls))}
    return {cut: position for cut, position in positions.items() if position is not None}


def require_enough(trace: Trace, layout: Layout) -> None:
    """Raise `LayoutError` unless the model can be cut into the layout's chunks."""
    possible = possible_cuts(trace, layout)
    if len(possible) + 1 < layout.total_chunks:
        blocked = [cut for cut in range(1, len(trace.calls)) if cut not in possible]
        cause = why_not(trace, blocked[0], layout) if blocked else "it has no more blocks"
        raise LayoutError(
            f"the model can be cut into at most {len(possible) + 1} chunks, but this layout needs "
            f"{layout.total_chunks}: {cause}"
        )


def takes_an_image(trace: Trace, position: int) -> bool:
    return any(trace.activations[number].is_image for number in trace.crossing(position))


def balance(seconds: Sequence[float], trace: Trace, layout: Layout) -> tuple[int, ...]:
    """Return the cuts that minimize the time of the slowest chunk, given that of each block."""
    require_enough(trace, layout)
    elapsed = [0.0, *itertools.accumulate(seconds)]
    possible = possible_cuts(trace, layout)

    @functools.cache
    def best(chunk: int, start: int) -> tuple[float, float, tuple[int, ...]]:
        """Return the slowest chunk's time from here on, a sum of squares for ties, and the cuts."""
        stage, is_last = layout.stage_of(chunk), chunk == layout.total_chunks - 1
        options = [(math.inf, math.inf, ())]
        needs_an_image = layout.lists_stages and stage.splits_image and chunk
        if needs_an_image and not takes_an_image(trace, possible[start]):
            return options[0]
        for stop in [len(seconds)] if is_last else (cut for cut in possible if cut > start):
            own = (elapsed[stop] - elapsed[start]) / stage.ranks
            slowest, squares, cuts = (0, 0, ()) if is_last else best(chunk + 1, stop)
            options.append((max(own, slowest), own * own + squares, (stop, *cuts)))  # type: ignore[arg-type]
        return min(options)

    slowest, _, cuts = best(0, 0)
    if slowest == math.inf:
        raise LayoutError("too few blocks take an image for the stages that are to split one")
    return cuts[:-1]


def same_cut(cut: int, trace: Trace, other: Trace) -> int:
    """Find a cut of one trace in another of the same model, in which some blocks may not run."""

    def numbered(each: Trace) -> list[tuple[str, int]]:
        names = [each.nodes[at].name for at in each.calls]
        return [(name, names[:at].count(name)) for at, name in enumerate(names)]

    there = numbered(other)
    return next((there.index(call) for call in numbered(trace)[cut:] if call in there), len(there))
