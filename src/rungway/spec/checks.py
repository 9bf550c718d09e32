"""The checks that involve several parts of a spec."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import ValidationError

from rungway.common import size_limits
from rungway.spec.configurations import rule_faults
from rungway.spec.errors import Fault
from rungway.spec.goals import goal_faults
from rungway.spec.inputs import input_faults
from rungway.spec.methods import SAMPLERS, PopulationSpec, scheduler_faults
from rungway.spec.parallel import ParallelSpec, RankRange, parallel_faults, settings_faults
from rungway.spec.resources import Resources
from rungway.spec.space import space_faults
from rungway.spec.trial import trial_faults

if TYPE_CHECKING:
    from rungway.spec.experiment import Spec


def spec_faults(spec: "Spec") -> Iterator[Fault]:
    # Checking the rules draws from the space, so it needs a space without faults.
    faults = list(space_faults(spec.parameters, bool(spec.trial.objective or spec.trial.external)))
    yield from faults or rule_faults(spec.parameters, spec.forbid)
    yield from _objective_faults(spec) if spec.trial.objective else ()
    yield from _external_faults(spec) if spec.trial.external else ()
    yield from trial_faults(spec.trial, spec.parameters)
    yield from scheduler_faults(spec.scheduler, spec.max_steps, spec.trial, spec.parameters)
    yield from input_faults(spec)
    yield from _budget_faults(spec)
    yield from _finals_faults(spec)
    yield from parallel_faults(spec.parallel, spec.resources.ranks, spec.trial, spec.parameters)
    if spec.pack != "auto" and spec.pack > 1 and spec.why_not_packed:
        yield Fault("pack", f"{spec.why_not_packed}; remove `pack`")
    if spec.sampler.name == "grid":
        for name, parameter in spec.parameters.items():
            if parameter.size is None:
                yield Fault(
                    f"space.{name}",
                    "is continuous, so a grid cannot list it; add `step`, or use a choice",
                )
    if spec.sampler.options and spec.sampler.name in SAMPLERS:
        yield Fault("sampler.options", "only a plugin takes options; remove them")
    lengths = [*spec.extended_from, spec.max_steps]
    if (
        lengths != sorted(set(lengths))
        or getattr(spec.scheduler, "min_steps", 1) > lengths[0] < spec.max_steps
    ):
        yield Fault("extended_from", "must list earlier, lower values of max_steps; remove it")
    if spec.keep_best and spec.trial.command:
        yield Fault("keep_best", "a command saves only where it stops; use a function or a recipe")
    yield from goal_faults(spec.as_json(), spec.trial)
    yield from _applied_faults(spec)
    for name in spec.secrets:
        if name in spec.env:
            yield Fault(f"env.{name}", "is also in `secrets`, and `env` is stored; remove it here")


def _objective_faults(spec: "Spec") -> Iterator[Fault]:
    unknown = "needs whole configurations, and an objective chooses its parameters as it runs"
    for key in ("forbid", "finals", "apply"):
        yield from [Fault(key, f"{unknown}; remove it")] * bool(getattr(spec, key))
    if spec.repeats > 1:
        yield Fault("repeats", f"{unknown}; remove it")
    if spec.scheduler.name not in ("asha", "full") or getattr(spec.scheduler, "pause", None):
        yield Fault("scheduler", "an objective cannot pause; use `full`, or `asha` without `pause`")
    if spec.resources.world_sizes[-1] > 1:
        yield Fault("resources.ranks", "an objective runs in one process; remove it")
    for name in ("steps", "cost") if spec.is_open_ended else ():
        if getattr(spec.limits, name):
            yield Fault(f"limits.{name}", "is planned by the length of a trial; add `max_steps`")


def _external_faults(spec: "Spec") -> Iterator[Fault]:
    named = ("apply", "parallel", "env", "secrets", "inputs", "outputs", "keep_best", "code")
    unused = [key for key in named if getattr(spec, key)]
    unused += ["resources"] * (spec.resources != Resources())
    unused += ["limits.cost"] * bool(spec.limits.cost) + ["measure"] * bool(spec.measure)
    for key in unused:
        yield Fault(key, "is about Rungway's workers, and external trials have none; remove it")
    for name in spec.accounted[:1] if not spec.measure else ():
        yield Fault("objectives", f"only Rungway's workers measure {name}; give yours another name")


def _applied_faults(spec: "Spec") -> Iterator[Fault]:
    if spec.apply and isinstance(spec.resources.ranks, RankRange):
        yield Fault("resources.ranks", "a range cannot be combined with `apply`; give one number")
    if "ranks" in spec.apply and isinstance(spec.parallel, ParallelSpec):
        yield Fault(
            "parallel", "fixed degrees fit only one number of ranks; to search ranks, use `auto`"
        )
    if "precision" in spec.apply and not spec.trial.supervised:
        yield Fault(
            "apply",
            "only a supervised recipe has a precision; other trials read it from their params",
        )
    for name in spec.apply:
        if (parameter := spec.parameters.get(name)) is None:
            yield Fault("apply", f"the space has no parameter {name}; add it, or remove it here")
        elif parameter.size is None or parameter.size > size_limits.APPLIED_VALUES:
            most = f"at most {size_limits.APPLIED_VALUES} values"
            yield Fault(
                f"space.{name}", f"is named in `apply`, so it must be a choice or an int, of {most}"
            )
        else:
            values = map(parameter.at, range(parameter.size))
            yield from itertools.islice(
                (f for v in values for f in _applied_value_faults(spec, name, v)), 1
            )


def _applied_value_faults(spec: "Spec", name: str, value: object) -> Iterator[Fault]:
    """Yield the faults of one value of a parameter that `apply` names."""
    if isinstance(value, dict):
        yield Fault(
            f"space.{name}", "is named in `apply`, so each value must be a number or a word"
        )
    try:
        recipe = spec.with_applied({name: value}).trial.supervised
    except ValidationError as error:
        yield Fault(f"space.{name}", error.errors()[0]["msg"])
        return
    if recipe and isinstance(spec.parallel, ParallelSpec):
        own = list(settings_faults(spec.parallel, spec.trial.supervised or recipe))
        for fault in settings_faults(spec.parallel, recipe):
            if fault not in own:
                yield Fault(f"space.{name}", fault.message)


def _budget_faults(spec: "Spec") -> Iterator[Fault]:
    limits, scheduler = spec.limits, spec.scheduler
    if isinstance(scheduler, PopulationSpec):
        if limits.trials:
            yield Fault(
                "limits.trials",
                "every clone counts as a trial; remove it, and set scheduler.population",
            )
        if spec.repeats > 1:
            yield Fault("repeats", f"{scheduler.name} ranks each member on its own; remove it")
        if len(spec.try_first) > scheduler.population:
            yield Fault("try_first", "has more entries than scheduler.population; drop some")
        return
    if spec.sampler.name != "grid" and not (
        limits.trials or limits.steps or limits.time or limits.timeout or limits.cost
    ):
        yield Fault("limits", "the search would never end; set `trials`, `steps`, `time` or `cost`")
    for name, limit in (("trials", limits.trials), ("steps", limits.steps)):
        if limit and limit < spec.repeats:
            yield Fault(
                f"limits.{name}", f"counts every repeat, so it must be {spec.repeats} or more"
            )


def _finals_faults(spec: "Spec") -> Iterator[Fault]:
    if not spec.finals:
        return
    if spec.is_population:
        yield Fault("finals", "a population's winner has no one configuration to repeat; remove it")
    if spec.repeats > 1:
        yield Fault("finals", "`repeats` already trains every configuration again; keep only one")
    if len(spec.objectives or ()) > 1:
        yield Fault("finals", "ranks by the mean of one metric; remove it, or use `constraints`")
    for name, each in (("trials", 1), ("steps", spec.max_steps)):
        needed = (spec.finals + 2) * each
        if (getattr(spec.limits, name) or needed) < needed:
            yield Fault(
                f"limits.{name}",
                f"includes the {spec.finals} trainings of `finals`, so it must be {needed} or more",
            )
