"""The spec's goals: `objectives`, `constraints`, `tolerance` and `measure`."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rungway.common import size_limits
from rungway.common.goals import Goals, Tolerance
from rungway.common.usage import INFERENCE_METRICS, USAGE_METRICS, derived, measured
from rungway.spec.errors import Fault, suggest
from rungway.spec.fields import Number, OneOrMore, Section, one_of
from rungway.spec.trial import TrialSpec

_MEASURABLE = (*USAGE_METRICS, *INFERENCE_METRICS)
_RATING = {"rating": "max"}
_HIGHER_IS_BETTER = re.compile(
    r"(^|[_/])(accuracy|acc|auc|f1|throughput|return|frames_per_second)$"
)


class Bounds(Section):
    min: Number | None = None
    max: Number | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs `min`, `max` or both, as in {max: 5}")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) is above max ({self.max:g}); swap them")
        return self


def _mapping(example: str) -> BeforeValidator:
    def check(given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError(f"must be a mapping such as {example}; got {given!r:.60}")
        return given

    return BeforeValidator(check)


def _tolerance(given: object) -> object:
    Tolerance.read(given)
    return given


MetricName = Annotated[str, Field(min_length=1, max_length=size_limits.METRIC_NAME_LENGTH)]
Mode = Annotated[Literal["min", "max"], one_of("min", "max")]
Objectives = Annotated[
    dict[MetricName, Mode],
    Field(min_length=1, max_length=size_limits.OBJECTIVES),
    _mapping("{val_accuracy: max, cost: min}"),
]
Constraints = Annotated[
    dict[MetricName, Bounds],
    Field(max_length=size_limits.CONSTRAINTS),
    _mapping("{latency_ms: {max: 5}}"),
]
ToleranceText = Annotated[float | str, BeforeValidator(_tolerance)]
Measures = Annotated[
    list[Annotated[str, one_of(*_MEASURABLE)]], Field(max_length=len(_MEASURABLE)), OneOrMore
]


def with_first_objective(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in `metric` and `mode` from the first objective.

    They get valid values even if `objectives` is invalid, so that only that key is reported.
    """
    scheduler = document.get("scheduler")
    is_league = (scheduler.get("name") if isinstance(scheduler, dict) else scheduler) == "league"
    objectives = document.get("objectives")
    if is_league and objectives is None:
        objectives = _RATING
    if objectives is None:
        return document
    name, mode = next(iter(objectives.items() if isinstance(objectives, dict) else ()), ("", ""))
    first = {"metric": str(name)[: size_limits.METRIC_NAME_LENGTH] or "?", "mode": "min"}
    first |= {"mode": "max"} if mode == "max" else {}
    return {**document, **{k: v for k, v in first.items() if document.get(k) is None}}


def goal_faults(spec: Mapping[str, Any], trial: TrialSpec) -> Iterator[Fault]:
    goals = Goals.of(spec)
    if derived(spec):
        named = ("objectives", "constraints", "keep_best")
        unwanted = [key for key in named if spec.get(key)]
        unwanted += [
            key for key, own in (("metric", "rating"), ("mode", "max")) if spec[key] != own
        ]
        yield from (Fault(key, "a league ranks by rating alone; remove it") for key in unwanted[:1])
    if next(iter(goals.objectives.items())) != (spec["metric"], spec["mode"]):
        yield Fault("objectives", "takes the place of `metric` and `mode`; remove those")
    if goals.tolerance and len(goals.objectives) != 2:
        yield Fault(
            "tolerance",
            "trades the first objective for the second, so it needs exactly two objectives",
        )
    fields = {name: f"constraints.{name}" for name in goals.constraints}
    fields |= {n: f"objectives.{n}" if "objectives" in spec else "metric" for n in goals.objectives}
    supplied = measured(spec, USAGE_METRICS)
    if trial.recipe:
        own = trial.recipe.reported_metrics
        reported = [*(own or ()), *USAGE_METRICS, *derived(spec)]
        fields = dict.fromkeys(spec.get("measure", ()), "measure") | fields
        for name in () if own is None else fields.keys() - reported:
            yield Fault(fields[name], f"this recipe does not report it; {suggest(name, reported)}")
    elif only_recipes := set(spec.get("measure", ())) & set(INFERENCE_METRICS):
        yield Fault("measure", f"only a recipe measures {min(only_recipes)}; report it yourself")
    for name in fields if trial.metrics else ():
        if name not in {*supplied, *(trial.metrics or ())} - {"step"}:
            yield Fault("trial.metrics", f"has no pattern for the spec's metric, {name}; add one")


def goal_warnings(spec: Mapping[str, Any]) -> Iterator[str]:
    for name, mode in Goals.of(spec).objectives.items():
        if mode == "min" and _HIGHER_IS_BETTER.search(name):
            key = name if "objectives" in spec else "mode"
            yield f"mode is min, so the lowest {name} wins; you may want `{key}: max`"
