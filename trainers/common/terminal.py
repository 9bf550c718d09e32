"""Cleaning text that was written for a terminal."""

import re

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def without_colours(line: str) -> str:
    return _COLOURS.sub("", line)
