"""Parsing durations and sizes that are written with units, such as 1h30m or 20GiB."""

import re

_TERM = r"(\d+(?:\.\d+)?)\s*([a-z]*)\s*"
_SECONDS = {
    name: size
    for size, names in {
        1: ("", "s", "sec", "second", "seconds"),
        60: ("m", "min", "minute", "minutes"),
        3600: ("h", "hour", "hours"),
        86400: ("d", "day", "days"),
    }.items()
    for name in names
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_seconds(text: str) -> float:
    return _parse(text, _SECONDS, "90s, 30m or 1h30m")


def parse_bytes(text: str) -> float:
    return _parse(text, _BYTES, "500MB or 20GiB")


def _parse(given: str, units: dict[str, int], example: str) -> float:
    text = given.strip().lower()[:64]
    terms = re.findall(_TERM, text)
    lacks_unit = len(terms) > 1 and any(not unit for _, unit in terms)
    if re.sub(_TERM, "", text) or lacks_unit or any(unit not in units for _, unit in terms):
        raise ValueError(f"{given[:64]!r} is not understood; write it like {example}")
    return sum(float(amount) * units[unit] for amount, unit in terms)
