"""Finds the ranges whose best trials lie at an end, and proposes wider ones."""

import math
from collections.abc import Iterator, Sequence

from rungway.search.samplers.unit_cube import UnitCube
from rungway.spec.configurations import Space
from rungway.spec.space import ChoiceParameter, FloatParameter, IntParameter
from rungway.wire import Edge, Params

_MARGIN = 0.1  # of the range
_MAJORITY = 2 / 3


def edges_of(space: Space, leaders: Sequence[Params], names: Sequence[str]) -> Iterator[Edge]:
    """Yield each of the named ranges at whose end most of the `leaders` lie."""
    cube = UnitCube(space)
    columns = dict(zip(cube.names, cube.encode(leaders).T, strict=True))
    for name in names:
        if isinstance(parameter := space.parameters[name], ChoiceParameter):
            continue
        margin = max(_MARGIN, 1 / (parameter.size or math.inf))
        for is_low, gaps in ((True, columns[name]), (False, 1 - columns[name])):
            if (count := int((gaps < margin).sum())) >= _MAJORITY * len(leaders):
                yield Edge(
                    parameter=name,
                    side="low" if is_low else "high",
                    bound=parameter.low if is_low else parameter.high,
                    wider=_wider(parameter, is_low),
                    trials=count,
                    of=len(leaders),
                )


def _wider(parameter: FloatParameter | IntParameter, is_low: bool) -> float | None:
    """Return a bound that is half the range further out, or None if there is no room.

    A positive bound stays positive and one below 1 stays below 1, as for a size or a probability.
    """
    low, high, step = parameter.low, parameter.high, parameter.step
    if parameter.log:
        factor = math.sqrt(high / low)
        wider = low / factor if is_low else high * factor
    else:
        wider = low - (high - low) / 2 if is_low else high + (high - low) / 2
    if is_low and low > 0 and not parameter.log:
        wider = max(wider, low / 4)
    if not is_low and 0 < high < 1:
        wider = min(wider, 1 - (1 - high) / 4)
    if step:  # The values so far must stay on the grid.
        wider = round(low + step * round((wider - low) / step), 12)
    elif is_low == ((rounded := float(f"{wider:.3g}")) < (low if is_low else high)):
        wider = rounded
    is_sound = (wider < low and (low <= 0 or wider > 0)) if is_low else wider > high
    return (int(wider) if isinstance(parameter, IntParameter) else wider) if is_sound else None
