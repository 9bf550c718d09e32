"""The whole spec, and the checks that span its parts."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from rungway import caps
from rungway.spec.errors import Fault, SpecError, suggest
from rungway.spec.fields import (
    UNSUPPORTED,
    Bytes,
    Count,
    Integer,
    Number,
    Seconds,
    Section,
    Text,
    one_of,
)
from rungway.spec.space import Entry, Parameter, as_parameter, space_faults
from rungway.spec.trial import TrialSpec, trial_faults, unread_parameters

_SectionT = TypeVar("_SectionT", bound=Section)


class Limits(Section):
    reserved = ("cost",)
    trials: Count | None = None
    steps: Count | None = None
    time: Seconds | None = None
    concurrent: Count | None = None
    trial_time: Seconds | None = None
    retries: Annotated[Integer, Field(ge=0)] = 2
    failures: Count | None = None
    checkpoint_bytes: Bytes | None = None


class SchedulerSpec(Section):
    name: Annotated[
        Literal["asha", "full"],
        one_of("asha", "full", reserved=("hyperband", "bohb", "pbt", "pb2", "league")),
    ] = "asha"
    min_steps: Count = 1
    eta: Annotated[Integer, Field(ge=2)] = 3
    pause: bool | None = None


class SamplerSpec(Section):
    name: Annotated[
        Literal["auto", "random", "grid", "tpe"],
        one_of("auto", "random", "grid", "tpe", reserved=("qmc", "gp", "cmaes", "nsga2", "kde")),
    ] = "auto"


def _one_rank(ranks: int) -> int:
    if ranks != 1:
        raise ValueError(f"more than one rank {UNSUPPORTED}; use 1")
    return ranks


def _whole_above_one(amount: float) -> float:
    if amount > 1 and not amount.is_integer():
        raise ValueError("must be a whole number, or a fraction below 1")
    if 0 < amount < 0.01:
        raise ValueError("the smallest share is 0.01")
    return amount


_Share = Annotated[Number, Field(le=100_000), AfterValidator(_whole_above_one)]


class Resources(Section):
    ranks: Annotated[Count, AfterValidator(_one_rank)] = 1
    cpus: Annotated[Number, Field(ge=0.01, le=100_000)] = 1.0
    gpus: Annotated[_Share, Field(ge=0)] = 0.0
    fresh_process: bool = False


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name holds letters, digits and _, and starts with no digit")
    if name.startswith("RUNGWAY_") or name == "CUDA_VISIBLE_DEVICES":
        raise ValueError(f"{name} is set by Rungway; remove it")
    return name


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.\- ]{0,99}", name):
        raise ValueError("an input's name is a plain file name, such as `data`")
    return name


def _digest(code: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", code):
        raise ValueError("must be the id that POST /code returned")
    return code


_Variable = Annotated[str, AfterValidator(_variable)]
_ByName = BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)


class Spec(Section):
    """An experiment, as docs/spec.md describes it."""

    reserved = (
        *("try_first", "forbid", "repeats", "warm_start", "objectives", "constraints"),
        *("parallel", "pack", "priority", "weight"),
    )
    name: Annotated[Text, Field(min_length=1, max_length=200)] = "experiment"
    metric: str = Field(
        description="the reported metric to optimise, such as val_loss",
        min_length=1,
        max_length=caps.METRIC_NAME_LENGTH,
    )
    mode: Annotated[Literal["min", "max"], one_of("min", "max")] = "min"
    max_steps: Annotated[Count, Field(le=caps.STEPS)] = Field(
        description="the steps (often epochs) of a full training"
    )
    space: dict[str, Entry] = Field(
        description="the parameters to search", max_length=caps.PARAMETERS
    )
    trial: TrialSpec = Field(description="a `function`, a `command` or a `recipe`")
    limits: Limits = Field(default_factory=Limits)
    scheduler: Annotated[SchedulerSpec, _ByName] = Field(default_factory=SchedulerSpec)
    sampler: Annotated[SamplerSpec, _ByName] = Field(default_factory=SamplerSpec)
    resources: Resources = Field(default_factory=Resources)
    seed: Integer = 0
    env: dict[_Variable, Text] = Field(default_factory=dict)
    secrets: list[_Variable] = Field(default_factory=list)
    inputs: dict[
        Annotated[str, AfterValidator(_file_name)], Annotated[str, Field(min_length=1)]
    ] = Field(default_factory=dict)
    keep_best: bool = False
    code: Annotated[str, AfterValidator(_digest)] | None = None

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {name: as_parameter(entry) for name, entry in self.space.items()}

    def as_json(self) -> dict[str, Any]:
        """The spec with its defaults filled in, so that a later default cannot change it."""
        document = self.model_dump(mode="json", exclude_none=True)
        if self.scheduler.name == "full":
            document["scheduler"] = {"name": "full"}
        return document

    def warnings(self) -> list[str]:
        found = list(unread_parameters(self.trial, self.parameters))
        if self.limits.steps and self.limits.steps < self.max_steps:
            found.append("limits.steps is below max_steps, so no trial can be fully trained")
        if self.mode == "min" and re.search(r"(^|[_/])(accuracy|acc|auc|f1)$", self.metric):
            found.append(f"mode is min, so the lowest {self.metric} wins; you may want `mode: max`")
        return found


class Amendment(Section):
    """A change to an experiment: these limits replace theirs, and a space replaces the whole."""

    limits: Limits | None = None
    space: dict[str, Entry] | None = None


def parse_spec(document: Mapping[str, Any]) -> Spec:
    spec = _validate(Spec, document)
    if faults := list(_faults(spec)):
        raise SpecError(*faults)
    return spec


def amend(spec: Spec, document: Mapping[str, Any]) -> Spec:
    change = _validate(Amendment, document)
    amended = spec.as_json()
    if change.limits is not None:
        amended["limits"] |= document["limits"]
    if change.space is not None:
        amended["space"] = document["space"]
    return parse_spec(amended)


def fingerprint(spec: Spec) -> str:
    """Equal for specs that ask for the same work on the same code."""
    return hashlib.sha256(json.dumps(spec.as_json(), sort_keys=True).encode()).hexdigest()


def _validate(model: type[_SectionT], document: Mapping[str, Any]) -> _SectionT:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        faults = [Fault(_field(found["loc"]), found["msg"]) for found in error.errors()]
        raise SpecError(*faults[:50]) from None


def _field(location: tuple[int | str, ...]) -> str:
    tags = ("<float>", "<int>", "<choice>", "<constant>", "[key]")
    return ".".join(str(part) for part in location if part not in tags) or "spec"


def _faults(spec: Spec) -> Iterator[Fault]:
    yield from space_faults(spec.parameters)
    yield from trial_faults(spec.trial, spec.parameters)
    limits, scheduler, recipe = spec.limits, spec.scheduler, spec.trial.recipe
    if spec.sampler.name == "grid":
        for name, parameter in spec.parameters.items():
            if parameter.size is None:
                yield Fault(f"space.{name}", "a grid cannot list it; add `step`, or use a choice")
    elif not (limits.trials or limits.steps or limits.time):
        yield Fault("limits", "the search would never end; set `trials`, `steps` or `time`")
    if scheduler.min_steps > spec.max_steps:
        yield Fault("scheduler.min_steps", f"is above max_steps ({spec.max_steps}); lower it")
    if scheduler.name == "full":
        for key in sorted(scheduler.model_fields_set - {"name"}):
            yield Fault(f"scheduler.{key}", "belongs to asha; remove it, or change the name")
    if scheduler.pause and not spec.trial.can_pause:
        yield Fault("scheduler.pause", "this command cannot pause; set `trial.resumable: true`")
    if spec.keep_best and spec.trial.command:
        yield Fault("keep_best", "a command saves only where it stops; use a function or a recipe")
    if recipe:
        reported = ["train_loss", "val_loss"] + ["val_accuracy"] * (
            recipe.loss not in ("mse", "l1")
        )
        if spec.metric not in reported:
            yield Fault(
                "metric", f"this recipe does not report it; {suggest(spec.metric, reported)}"
            )
    for name in spec.secrets:
        if name in spec.env:
            yield Fault(f"env.{name}", "is also in `secrets`, and `env` is stored; remove it here")
