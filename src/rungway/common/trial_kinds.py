"""What kind of trial a stored spec has. Workers read it without the spec's models."""

from collections.abc import Mapping
from typing import Any, Literal

Kind = Literal["function", "command", "supervised", "impala"]


def kind_of(trial: Mapping[str, Any]) -> Kind:
    if "recipe" in trial:
        name: Kind = trial["recipe"].get("name", "supervised")
        return name
    return "command" if "command" in trial else "function"
