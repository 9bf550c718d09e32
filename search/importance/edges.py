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
        for is_low, gaps in ((True, columns[name]), (False, 1 - columns[name])):
            bound = parameter.low if is_low else parameter.high
            is_near = (gaps < _MARGIN) | [params.get(name) == bound for params in leaders]
            if (count := int(is_near.sum())) >= _MAJORITY * len(leaders):
                yield Edge(
                    parameter=name,
                    side="low" if is_low else "high",
                    bound=bound,
                    wider=_wider(parameter, is_low),
                    trials=count,
                    of=len(leaders),
                )


def _wider(parameter: FloatParameter | IntParameter, is_low: bool) -> float | None:
    """Return a bound that is half the range further out, or None if there is no room.

    A low bound stops at 0, and a high one at 0 or 1, since a size or a probability ends there.
    """
    low, high, step = parameter.low, parameter.high, parameter.step
    if low == 0 if is_low else high in (0, 1):
        return None
    if parameter.log:
        factor = math.sqrt(high / low)
        wider = low / factor if is_low else high * factor
    else:
        wider = low - (high - low) / 2 if is_low else high + (high - low) / 2
    if is_low and low > 0 and not parameter.log:
        wider = max(wider, low / 4)
    if not is_low and 0 < high < 1:
        wider = min(wider, 1 - (1 - high) / 4)
    if not is_low and high < 0:
        wider = min(wider, high / 4)
    if step:  # The values so far must stay on the grid.
        wider = round(low + step * round((wider - low) / step), 12)
    elif is_low == ((rounded := float(f"{wider:.3g}")) < (low if is_low else high)):
        wider = rounded
    wider = round(wider) if isinstance(parameter, IntParameter) else wider
    is_wider = wider < low if is_low else wider > high
    passes_an_end = low > 0 >= wider if is_low else any(high < end <= wider for end in (0, 1))
    return wider if is_wider and not passes_an_end else None
