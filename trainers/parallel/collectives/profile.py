"""What tuning found on one kind of hardware, as it is stored and as it is looked up."""

import bisect
from typing import Literal, TypedDict

from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.collectives.methods import COLLECTIVES, GLOO, Collective, Method

Span = Literal["host", "network"]
Curve = list[tuple[int, float]]
"""Seconds by bytes, the smallest message first."""


class Row(TypedDict):
    """For one number of ranks. Its lists go by the profile's `sizes`."""

    ranks: int
    methods: dict[Collective, list[str]]
    seconds: list[float]  # of its all-reduces


class Profile(TypedDict):
    sizes: list[int]
    rows: list[Row]
    link: Curve  # of one message between two ranks


Table = dict[Collective, list[Method]]
"""By the bit length of a message's size in bytes."""

UNTUNED: Table = {collective: [GLOO] * 65 for collective in COLLECTIVES}


def profile_name(hardware: str, span: Span) -> tuple[str, str]:
    return "collectives", f"{hardware} {span}"


def stored_profiles(profiles: Profiles, hardware: str) -> dict[Span, Profile]:
    spans: tuple[Span, ...] = ("host", "network")
    found = {span: profiles.read(*profile_name(hardware, span)) for span in spans}
    return {span: profile for span, profile in found.items() if profile}


def row_for(profile: Profile | None, ranks: int) -> Row | None:
    return (
        next((row for row in profile["rows"] if row["ranks"] == ranks), None) if profile else None
    )


def table_for(profile: Profile | None, ranks: int) -> Table:
    """More ranks than were measured are left to gloo."""
    row = row_for(profile, ranks)
    if not (profile and row):
        return UNTUNED
    least = [1 << bits >> 1 for bits in range(65)]
    columns = [max(bisect.bisect_right(profile["sizes"], size) - 1, 0) for size in least]
    return {c: [Method.named(row["methods"][c][at]) for at in columns] for c in COLLECTIVES}


def read_off(curve: Curve, size: float) -> float:
    """Between two points on a straight line, and past the last in proportion."""
    at = bisect.bisect_left(curve, size, key=lambda point: point[0])
    if at in (0, len(curve)):
        return curve[0][1] if at == 0 else curve[-1][1] * size / curve[-1][0]
    (low, quick), (high, slow) = curve[at - 1 : at + 1]
    return quick + (slow - quick) * (size - low) / (high - low)
