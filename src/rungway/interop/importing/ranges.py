"""Building the entries of a space from the distributions that several tools share."""

import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from rungway.interop.importing.builder import SpecBuilder
from rungway.interop.importing.reader import ConfigReader
from rungway.spec.space import same

Entry = dict[str, Any]

MOST_LISTED = 1000
_LOG_MULTIPLES = 24


def span(low: float, high: float, kind: str = "float", log: bool = False) -> Entry:
    return {"type": kind, "low": low, "high": high} | ({"log": True} if log else {})


def choice(values: Iterable[object]) -> Entry:
    return {"type": "choice", "values": list(values)}


def listed(builder: SpecBuilder, field: str, values: list[Any]) -> Entry:
    """Return a choice of the distinct values."""
    distinct: list[object] = []
    for value in values[: MOST_LISTED + 1]:
        if not any(same(value, known) for known in distinct):
            distinct.append(value)
    if len(values) > MOST_LISTED:
        return choice(values)  # Checking the spec names the limit.
    if len(distinct) < len(values):
        builder.note_change(field, "a value that is listed twice counts once")
    return choice(distinct)


def constant(value: object) -> object:
    return choice([value]) if isinstance(value, dict) else value


def power(source: ConfigReader, key: str, base: float, exponent: float) -> float:
    try:
        return tidy(math.pow(base, exponent))
    except OverflowError:
        source.reject(key, f"is an exponent here, and {base:.4g} to the {exponent} is too large")


def tidy(number: float) -> float:
    """Round off floating-point noise."""
    return float(f"{number:.12g}")


def multiples(low: float, high: float, q: float) -> Entry:
    """Return the range of the values that rounding to a multiple of `q` can give."""
    kind = "int" if float(q).is_integer() else "float"
    entry = span(nearest(low, q), nearest(high, q), kind)
    return entry if q == 1 else entry | {"step": int(q) if kind == "int" else q}


def nearest(value: float, q: float) -> float:
    step = Decimal(repr(q))
    multiple = round(Decimal(repr(value)) / step) * step
    return int(multiple) if float(q).is_integer() else float(multiple)


def log_multiples(builder: SpecBuilder, field: str, low: float, high: float, q: float) -> Entry:
    """Approximate a log-uniform range that is rounded to multiples of `q`."""
    if low <= 0 or high < low:
        return span(low, high, log=True)  # Checking the spec says what is wrong with it.
    if q == 1:
        if round(low) < 1:
            builder.note_change(field, "starts at 1, as a log scale has no 0")
        return span(max(round(low), 1), max(round(high), 1), "int", log=True)
    if not float(q).is_integer():
        builder.note_change(field, f"keeps its log scale, and is not rounded to multiples of {q}")
        return span(low, high, log=True)
    points = (low * (high / low) ** (k / (_LOG_MULTIPLES - 1)) for k in range(_LOG_MULTIPLES))
    values = sorted({nearest(point, q) for point in points})
    if values[-1] - values[0] < _LOG_MULTIPLES * q:
        every = range(int(values[0]), int(values[-1]) + 1, int(q))
        builder.note_change(field, f"is an even choice of all {len(every)} multiples of {q}")
        return choice(every)
    builder.note_change(
        field, f"is a choice of {len(values)} multiples of {q}, spread on a log scale"
    )
    return choice(values)


def normal(
    builder: SpecBuilder,
    source: ConfigReader,
    mean: float,
    sigma: float,
    log: bool,
    q: float | None,
) -> Entry:
    """Approximate a normal distribution by a range of two standard deviations around its mean."""
    builder.note_change(
        source.path, "is sampled uniformly, within two standard deviations of its mean"
    )
    low, high = tidy(mean - 2 * sigma), tidy(mean + 2 * sigma)
    if not log:
        return multiples(low, high, q) if q else span(low, high)
    low, high = (power(source, "mu", math.e, end) for end in (low, high))
    return log_multiples(builder, source.path, low, high, q) if q else span(low, high, log=True)
