"""How a bad spec is reported."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple


class Fault(NamedTuple):
    field: str
    message: str


class SpecError(ValueError):
    def __init__(self, *faults: Fault) -> None:
        super().__init__("\n".join(f"{field}: {message}" for field, message in faults))
        self.faults = faults


def suggest(word: object, known: Iterable[str]) -> str:
    """The mend for a word that is not among the known ones."""
    options = list(known)
    nearest = difflib.get_close_matches(str(word).strip().lower()[:100], options, n=1)
    if nearest:
        return f"did you mean '{nearest[0]}'?"
    return "use one of " + ", ".join(options) if options else "there are none"
