"""The errors of an invalid spec. Each names a field, and says how to fix it."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple


class Fault(NamedTuple):
    """One error in a spec: the field's dotted path, and what is wrong with it."""

    field: str
    message: str


class SpecError(ValueError):
    """The spec is not valid. `faults` has a (field, message) pair for each error."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__("\n".join(f"{field}: {message}" for field, message in faults))
        self.faults = faults


def suggest(word: object, known: Iterable[str]) -> str:
    """Suggest the nearest known word for an unknown one, or list the known words."""
    options = list(known)
    nearest = difflib.get_close_matches(str(word).strip().lower()[:100], options, n=1)
    if nearest:
        return f"did you mean '{nearest[0]}'?"
    return "use one of " + ", ".join(options) if options else "there are none"
