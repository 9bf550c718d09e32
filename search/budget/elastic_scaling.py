"""The rule for choosing a world size from a range, which the service and the simulator share."""

from collections.abc import Callable, Sequence


def choose_world_size(
    options: Sequence[int],
    current: int,
    fits: Callable[[int], bool],
    seconds_left: float,
    worthwhile_seconds: float,
) -> int:
    """Return the largest of the ascending `options` that fits, or else the smallest.

    Gangs shrink at once. They grow past `current` only if the longest job has `worthwhile_seconds`
    left, as a new gang takes time to start.
    """
    may_grow = seconds_left >= worthwhile_seconds
    allowed = (size for size in reversed(options[1:]) if may_grow or size <= current)
    return next(filter(fits, allowed), options[0])
