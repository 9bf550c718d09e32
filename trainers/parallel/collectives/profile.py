"""The stored result of tuning on one kind of hardware, and the look-up of methods in it."""

import bisect
from typing import Literal, TypedDict

from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.collectives.methods import COLLECTIVES, GLOO, Collective, Method

Locality = Literal["host", "network"]
TimingCurve = list[tuple[int, float]]
"""Pairs of a message size in bytes and its seconds, the smallest message first."""


class ProfileRow(TypedDict):
    """The choices for one group size. Its lists have an item for each of the profile's `sizes`."""

    ranks: int
    methods: dict[Collective, list[str]]
    seconds: list[float]  # of its all-reduces


class Profile(TypedDict):
    """The tuned methods for groups on one host or across a network. It is stored as JSON."""

    sizes: list[int]
    rows: list[ProfileRow]
    link: TimingCurve  # of one message between two ranks


MethodTable = dict[Collective, list[Method]]
"""For each collective, the methods indexed by the bit length of the message's size in bytes."""

UNTUNED: MethodTable = {collective: [GLOO] * 65 for collective in COLLECTIVES}


def profile_name(hardware: str, span: Locality) -> tuple[str, str]:
    return "collectives", f"{hardware} {span}"


def stored_profiles(profiles: Profiles, hardware: str) -> dict[Locality, Profile]:
    spans: tuple[Locality, ...] = ("host", "network")
    found = {span: profiles.read(*profile_name(hardware, span)) for span in spans}
    return {span: profile for span, profile in found.items() if profile}


def row_for(profile: Profile | None, ranks: int) -> ProfileRow | None:
    return (
        next((row for row in profile["rows"] if row["ranks"] == ranks), None) if profile else None
    )


def table_for(profile: Profile | None, ranks: int) -> MethodTable:
    """Return the methods for a group size. A size that was not tuned uses gloo's own."""
    row = row_for(profile, ranks)
    if not (profile and row):
        return UNTUNED
    least = [1 << bits >> 1 for bits in range(65)]
    columns = [max(bisect.bisect_right(profile["sizes"], size) - 1, 0) for size in least]
    return {c: [Method.named(row["methods"][c][at]) for at in columns] for c in COLLECTIVES}


def interpolate(curve: TimingCurve, size: float) -> float:
    """Interpolate the seconds for a size linearly. Past the last point, scale in proportion."""
    at = bisect.bisect_left(curve, size, key=lambda point: point[0])
    if at in (0, len(curve)):
        return curve[0][1] if at == 0 else curve[-1][1] * size / curve[-1][0]
    (low, fast), (high, slow) = curve[at - 1 : at + 1]
    return fast + (slow - fast) * (size - low) / (high - low)
