"""Means with their standard errors, and Markdown tables of them."""

import math
import statistics
from collections.abc import Iterable, Sequence


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    return statistics.fmean(values), statistics.stdev(values) / math.sqrt(len(values))


def figure(values: Sequence[float], digits: int = 0) -> str:
    mean, error = mean_and_error(values)
    return f"{mean:,.{digits}f} ± {error:,.{digits}f}"


def differences(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Seed by seed, for a paired standard error."""
    return [one - other for one, other in zip(ours, theirs, strict=True)]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |")
    for cells in rows:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
