"""The `resources` block, and the parameters that take the place of its keys."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PrivateAttr

from rungway.common import size_limits
from rungway.spec.fields import Count, Number, Section, Text
from rungway.spec.parallel import RankRange, Ranks

APPLICABLE = ("threads", "cpus", "gpus", "ranks", "accelerator", "affinity", "precision")
AppliedParams = dict[str, Any]
"""A trial's values of the parameters that `apply` names. A worker's values never change."""


def _whole_above_one(amount: float) -> float:
    if amount > 1 and not amount.is_integer():
        raise ValueError("must be a whole number, or a fraction below 1")
    if 0 < amount < 0.01:
        raise ValueError("the smallest share is 0.01")
    return amount


def _affinity(text: str) -> str:
    text = text.replace(" ", "").lower()
    cores = r"\d{1,4}(-\d{1,4})?"
    if not re.fullmatch(rf"any|numa:\d{{1,4}}|{cores}(,{cores})*", text, re.ASCII):
        raise ValueError(
            f'must be cores such as "0-3,8", a node such as "numa:1", or any; got {text[:40]!r}'
        )
    return text


_Name = Annotated[Text, Field(min_length=1, max_length=100)]
_Share = Annotated[Number, Field(le=100_000), AfterValidator(_whole_above_one)]


class Resources(Section):
    ranks: Ranks = 1
    cpus: Annotated[Number, Field(ge=0.01, le=100_000)] = 1.0
    gpus: Annotated[_Share, Field(ge=0)] = 0.0
    fresh_process: bool = False
    threads: Annotated[Count, Field(le=100_000)] | None = None
    accelerator: _Name | None = None
    affinity: Annotated[Text, Field(max_length=1000), AfterValidator(_affinity)] | None = None
    exclusive: bool | None = None
    nodes: Annotated[list[_Name], Field(min_length=1, max_length=size_limits.RANKS)] | None = None
    _has_cpu_actors: bool = PrivateAttr(False)

    @property
    def has_cpu_actors(self) -> bool:
        """Whether only rank 0 holds the GPUs. It follows from the recipe, through `held`."""
        return self._has_cpu_actors

    def gpus_of(self, rank: int) -> float:
        return 0 if rank and self.has_cpu_actors else self.gpus

    @property
    def world_sizes(self) -> list[int]:
        """The world sizes that a trial may have: `min`, its doublings, and `max`."""
        if not isinstance(self.ranks, RankRange):
            return [self.ranks]
        least, most = self.ranks.min, self.ranks.max
        return sorted({min(least << bits, most) for bits in range(most.bit_length() + 1)})

    def with_applied(self, applied: Mapping[str, Any]) -> "Resources":
        """Return these resources with a trial's applied parameters in place of their keys."""
        own = {key: value for key, value in applied.items() if key in Resources.model_fields}
        return Resources.model_validate(self.model_dump() | own) if own else self

    def held(self, is_timed: bool, has_cpu_actors: bool = False) -> "Resources":
        """Return what a rank really holds, given `threads`, `accelerator` and `exclusive`."""
        cpus, gpus, accelerator = max(self.cpus, self.threads or 0), self.gpus, self.accelerator
        if accelerator and accelerator.lower() == "cpu":
            gpus, accelerator = 0, None
        elif accelerator:
            gpus = gpus or 1
        exclusive = (is_timed or None) if self.exclusive is None else self.exclusive
        if exclusive:
            cpus, gpus = math.ceil(cpus), math.ceil(gpus)
        amounts = {"cpus": float(cpus), "gpus": float(gpus)}
        held = self.model_copy(
            update=amounts | {"accelerator": accelerator, "exclusive": exclusive}
        )
        held._has_cpu_actors = has_cpu_actors and gpus > 0
        return held
