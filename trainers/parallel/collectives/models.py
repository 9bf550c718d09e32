"""The Hockney, LogGP and PLogP models of a link, which predict the time of an algorithm."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rungway.trainers.parallel.collectives.algorithms import Round
from rungway.trainers.parallel.collectives.profile import TimingCurve, interpolate


class LinkTimings(NamedTuple):
    """The timings of messages between two ranks."""

    one_way: TimingCurve  # half a round trip
    gap: TimingCurve  # between messages that follow each other
    overhead: float  # of posting a small one
    adding: float  # per byte


class LinkModel(NamedTuple):
    """A cost model that has been fitted to a link."""

    parameters: str
    busy: Callable[[int], float]
    """The seconds for which a message of so many bytes occupies its sender or its receiver."""
    latency: float
    """The further seconds until the message arrives."""


def straight_line(curve: TimingCurve) -> tuple[float, float]:
    """Fit an intercept and a slope by relative error, so that large messages do not dominate."""
    sizes, seconds = np.array(curve).T
    slope, start = np.polyfit(sizes, seconds, 1, w=1 / seconds)
    return max(float(start), 0), max(float(slope), 0)


def fit_models(link: LinkTimings) -> dict[str, LinkModel]:
    alpha, beta = straight_line(link.one_way)
    gap, per_byte = straight_line(link.gap)
    first, overhead = link.one_way[0][1], link.overhead
    wire, beyond_gap = max(first - 2 * overhead, 0), max(first - link.gap[0][1], 0)
    turn = max(gap, overhead)
    return {
        "Hockney": LinkModel(
            f"alpha {alpha * 1e6:.0f} us, beta {beta * 1e9:.2f} ns/B",
            lambda size: alpha + beta * size,
            0,
        ),
        "LogGP": LinkModel(
            f"L {wire * 1e6:.0f} us, o {overhead * 1e6:.0f} us, g {gap * 1e6:.0f} us, "
            f"G {per_byte * 1e9:.2f} ns/B",
            lambda size: turn + per_byte * size,
            max(wire + 2 * overhead - turn, 0),
        ),
        "PLogP": LinkModel(
            f"L {beyond_gap * 1e6:.0f} us, g(m) from {len(link.gap)} sizes",
            lambda size: interpolate(link.gap, size),
            beyond_gap,
        ),
    }


def predict(model: LinkModel, adding: float, rounds: list[Round], ranks: int) -> float:
    """Predict the seconds for rounds whose ranges count bytes.

    A rank can send one message while it receives another.
    """
    clocks = [0.0] * ranks
    for transfers in rounds:
        sending, receiving, sums = list(clocks), list(clocks), [0.0] * ranks
        for source, target, span, adds in transfers:
            busy = model.busy(len(span))
            sending[source] += busy
            receiving[target] = max(sending[source] + model.latency, receiving[target] + busy)
            sums[target] += adding * len(span) * adds
        clocks = [max(s, r) + a for s, r, a in zip(sending, receiving, sums, strict=True)]
    return max(clocks)
