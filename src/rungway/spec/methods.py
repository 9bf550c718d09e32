"""The `scheduler` and `sampler` blocks."""

from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import entry_points
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationInfo, field_validator

from rungway.common import size_limits
from rungway.spec.errors import Fault, suggest
from rungway.spec.fields import Count, Integer, Number, Section
from rungway.spec.space import Parameter
from rungway.spec.trial import TrialSpec

SCHEDULER_PLUGINS = "rungway.schedulers"
SAMPLER_PLUGINS = "rungway.samplers"
BLIND_SAMPLERS = ("random", "grid", "qmc")
SAMPLERS = ("auto", "forest", "random", "grid", "qmc", "tpe", "gp", "cmaes", "nsga2", "kde")
STORED = "stored"
"""The validation context of a spec that was accepted before, perhaps with other packages."""

_Fraction = Annotated[Number, Field(ge=0, le=1)]
_Names = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class _Halving(Section):
    min_steps: Count = 1
    eta: Annotated[Integer, Field(ge=2)] = 3


class AshaSpec(_Halving):
    name: Literal["asha"] = "asha"
    pause: bool | None = None
    startup_trials: Count | None = None


class HyperbandSpec(_Halving):
    name: Literal["hyperband", "bohb"]
    brackets: Count | None = None


class FullSpec(Section):
    name: Literal["full"]


class PopulationSpec(Section):
    population: Annotated[Integer, Field(ge=2, le=size_limits.POPULATION)] = Field(
        description="how many members train side by side, such as 8"
    )
    interval: Count = Field(description="the steps between two comparisons of the members")
    mutate: _Names = Field(description="the parameters that may change in mid-training, like [lr]")
    truncation: Annotated[Number, Field(gt=0, le=0.5)] = 0.2


class PerturbingSpec(PopulationSpec):
    perturbation: Annotated[Number, Field(ge=0, lt=1)] = 0.2
    resampling: _Fraction = 0.25


class PbtSpec(PerturbingSpec):
    name: Literal["pbt"]


class LeagueSpec(PerturbingSpec):
    name: Literal["league"]
    exploiters: Annotated[Integer, Field(ge=0)] = Field(
        1, description="how many of the population train only to beat the main agents"
    )
    snapshots: Count = Field(100, description="how many frozen agents are kept as opponents")


class Pb2Spec(PopulationSpec):
    name: Literal["pb2"]


def _check_name(
    name: object, built_in: tuple[str, ...], group: str, info: ValidationInfo
) -> object:
    if name in built_in or info.context == STORED:
        return name
    known = [*built_in, *sorted(entry_points(group=group).names)]
    if name not in known:
        raise ValueError(
            f"{name!r} is not built in, nor an installed plugin; {suggest(name, known)}"
        )
    return name


class PluginSpec(Section):
    name: str
    options: dict[str, Any] = Field(default_factory=dict)

    @field_validator("name", mode="before")
    @classmethod
    def _is_installed(cls, name: object, info: ValidationInfo) -> object:
        return _check_name(name, tuple(_SCHEDULERS), SCHEDULER_PLUGINS, info)


class SamplerSpec(Section):
    name: str = Field(default="auto", description=f"{', '.join(SAMPLERS)}, or a plugin")
    options: dict[str, Any] | None = None
    startup_trials: Annotated[Integer, Field(ge=0)] | None = None

    @field_validator("name", mode="before")
    @classmethod
    def _is_installed(cls, name: object, info: ValidationInfo) -> object:
        return _check_name(name, SAMPLERS, SAMPLER_PLUGINS, info)


_SCHEDULERS: dict[str, type[Section]] = {
    "asha": AshaSpec,
    "full": FullSpec,
    "hyperband": HyperbandSpec,
    "bohb": HyperbandSpec,
    "pbt": PbtSpec,
    "pb2": Pb2Spec,
    "league": LeagueSpec,
}
for _section in (_SCHEDULERS | {"": PluginSpec}).values():
    _section.key_owners = {
        key: ", ".join(name for name, other in _SCHEDULERS.items() if key in other.model_fields)
        for owner in _SCHEDULERS.values()
        for key in owner.model_fields
    }


def _tag(block: object) -> str:
    name = block.get("name") if isinstance(block, dict) else getattr(block, "name", None)
    return f"<{_SCHEDULERS.get(str(name or 'asha'), PluginSpec).__name__}>"


def _expand_name(default: str) -> Callable[[object], object]:
    """Return a validator that expands a bare name to a block, and fills in a missing name."""

    def expand(block: object) -> object:
        if isinstance(block, dict) and block.get("name") is None:
            return block | {"name": default}
        return {"name": block} if isinstance(block, str) else block

    return expand


SchedulerBlock = Annotated[
    Annotated[AshaSpec, Tag("<AshaSpec>")]
    | Annotated[FullSpec, Tag("<FullSpec>")]
    | Annotated[HyperbandSpec, Tag("<HyperbandSpec>")]
    | Annotated[PbtSpec, Tag("<PbtSpec>")]
    | Annotated[Pb2Spec, Tag("<Pb2Spec>")]
    | Annotated[LeagueSpec, Tag("<LeagueSpec>")]
    | Annotated[PluginSpec, Tag("<PluginSpec>")],
    Discriminator(_tag),
    BeforeValidator(_expand_name("asha")),
]
SamplerBlock = Annotated[SamplerSpec, BeforeValidator(_expand_name("auto"))]


def adaptive_parts(scheduler: SchedulerBlock, sampler: SamplerSpec) -> list[str]:
    """Return what a new spec leaves to the search: the parts that the user has not chosen."""
    leaves_cuts = isinstance(scheduler, AshaSpec) and not (
        scheduler.model_fields_set & {"eta", "min_steps"}
    )
    return ["sampler"] * (sampler.name == "auto") + ["cuts"] * leaves_cuts


def scheduler_faults(
    block: SchedulerBlock, max_steps: int, trial: TrialSpec, space: Mapping[str, Parameter]
) -> Iterator[Fault]:
    if isinstance(block, _Halving) and block.min_steps > max_steps:
        yield Fault("scheduler.min_steps", f"is above max_steps ({max_steps}); lower it")
    if isinstance(block, AshaSpec) and block.pause and not trial.can_pause:
        yield Fault("scheduler.pause", "this command cannot pause; set `trial.resumable: true`")
    if isinstance(block, AshaSpec) and block.startup_trials:
        pauses = trial.can_pause if block.pause is None else block.pause
        yield from [Fault("scheduler.startup_trials", "needs `pause: false`")] * pauses
    if not isinstance(block, PopulationSpec):
        return
    if isinstance(block, LeagueSpec):
        yield from _league_faults(block, max_steps, trial)
    elif not trial.can_pause:
        yield Fault(
            "trial.resumable",
            f"{block.name} copies checkpoints, so the command must save and resume; set it to true",
        )
    if block.interval >= max_steps:
        yield Fault(
            "scheduler.interval",
            f"must be below max_steps ({max_steps}), or members are never compared",
        )
    shaping = trial.recipe.shaping if trial.recipe else set()
    for index, name in enumerate(block.mutate):
        field = f"scheduler.mutate.{index}"
        if name not in space:
            yield Fault(field, f"{name!r} is not a parameter; {suggest(name, space)}")
        elif space[name].size == 1:
            yield Fault(field, f"{name} is a constant; give it a range, or remove it here")
        elif name in shaping:
            yield Fault(field, f"changing {name} would not fit the checkpoint; remove it here")


def _league_faults(block: LeagueSpec, max_steps: int, trial: TrialSpec) -> Iterator[Fault]:
    if not (trial.function or trial.is_game):
        yield Fault("trial", "a league needs a function, or the impala recipe with a `game`")
    if block.population - block.exploiters < 2:
        yield Fault("scheduler.exploiters", "must leave two main agents; raise the population")
    if block.snapshots < block.population:
        yield Fault("scheduler.snapshots", "must be at least scheduler.population")
    if (made := block.population * -(-max_steps // block.interval)) > size_limits.SNAPSHOTS:
        yield Fault(
            "scheduler.interval",
            f"the league would rate {made:,} snapshots, and its limit is "
            f"{size_limits.SNAPSHOTS:,}; "
            "raise the interval",
        )


def scheduler_warnings(block: SchedulerBlock, trial: TrialSpec) -> Iterator[str]:
    if trial.is_game and not isinstance(block, LeagueSpec):
        yield "each agent plays only itself, so returns do not compare; use the league scheduler"
