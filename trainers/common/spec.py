"""A typed view of the spec, as a worker needs it.

The service has validated the spec already. A worker gets it as JSON and does not import pydantic,
which would slow its start. The defaults here are for the keys that the JSON leaves out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rungway.common.goals import Goals
from rungway.common.recipe_kinds import RecipeKind, recipe_kind_of
from rungway.common.usage import INFERENCE_METRICS, USAGE_METRICS, derived, measured

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Block = TypeVar("_Block", bound="DataclassInstance")


def from_json(view: type[_Block], block: Mapping[str, Any], **overrides: Any) -> _Block:
    """Build a dataclass from the keys of a block that are its fields, and ignore the others."""
    known = {each.name: block[each.name] for each in fields(view) if each.name in block}
    return view(**known | overrides)


@dataclass(frozen=True)
class TrialView:
    """Exactly one of `function`, `command` and `recipe` is not empty."""

    function: str = ""
    command: Sequence[str] = ()
    recipe: Mapping[str, Any] = field(default_factory=dict)
    """Each kind of recipe has its own view of this."""
    resumable: bool = False
    metrics: Mapping[str, str] = field(default_factory=dict)
    """The patterns that find metrics in a command's output."""
    step_numbers: str | None = None
    objective: str = ""
    """If it is set, `function` names it too."""
    wandb: str | None = None

    @property
    def recipe_kind(self) -> RecipeKind | None:
        return recipe_kind_of(self.recipe) if self.recipe else None


@dataclass(frozen=True)
class ResourcesView:
    """All but `ranks` are for one rank."""

    ranks: int = 1
    cpus: float = 1
    gpus: float = 0
    threads: int | None = None
    affinity: str = "any"
    exclusive: bool = False
    fresh_process: bool = False


@dataclass(frozen=True)
class SchedulerView:
    min_steps: int | None = None
    interval: int = 1
    population: int | None = None

    @property
    def first_rung(self) -> int:
        """The number of steps after which a trial is first judged."""
        return self.min_steps or self.interval


@dataclass(frozen=True)
class LimitsView:
    time: float | None = None
    checkpoint_bytes: float | None = None
    concurrent: int | None = None


@dataclass(frozen=True)
class WorkerSpec:
    """The fields up to `parallel` have the names of the spec's keys, except `code_version`."""

    metric: str
    mode: str
    max_steps: int
    keep_best: bool
    trial: TrialView
    resources: ResourcesView
    scheduler: SchedulerView
    limits: LimitsView
    space: Mapping[str, Any]
    inputs: Mapping[str, str]
    """Those that are paths or URLs."""
    env: Mapping[str, str]
    secrets: Sequence[str]
    code: str | None = None
    packages: Sequence[str] = ()
    outputs: Sequence[str] = ()
    apply: Sequence[str] = ()
    repeats: int = 1
    extended_from: Sequence[int] = ()
    code_version: int = 1
    pack: int | str = "auto"
    parallel: Mapping[str, Any] | str | None = None

    preparation_steps: Mapping[str, Mapping[str, Any]] = field(kw_only=True)
    """The other inputs."""
    goals: Goals = field(kw_only=True)
    usage_metrics: Sequence[str] = field(kw_only=True)
    """The usage metrics that Rungway adds to every step."""
    inference_metrics: Sequence[str] = field(kw_only=True)
    """The metrics that a recipe is to measure on its model."""
    derived_metrics: Sequence[str] = field(kw_only=True)
    """The metrics that the scheduler computes, and that a trial cannot report."""
    supplied_metrics: frozenset[str] = field(kw_only=True)
    """The usage metrics and the derived metrics: those that a trial need not report."""

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Self:
        usage = measured(spec, USAGE_METRICS)
        trial = {"function": spec["trial"].get("objective", ""), **spec["trial"]}
        steps = {name: each for name, each in spec["inputs"].items() if isinstance(each, dict)}
        return from_json(
            cls,
            spec,
            trial=from_json(TrialView, trial),
            resources=from_json(ResourcesView, spec["resources"]),
            scheduler=from_json(SchedulerView, spec["scheduler"]),
            limits=from_json(LimitsView, spec["limits"]),
            inputs={name: each for name, each in spec["inputs"].items() if name not in steps},
            preparation_steps=steps,
            goals=Goals.of(spec),
            usage_metrics=usage,
            inference_metrics=measured(spec, INFERENCE_METRICS),
            derived_metrics=derived(spec),
            supplied_metrics=frozenset((*usage, *derived(spec))),
        )

    @property
    def planned_steps(self) -> int:
        """`max_steps` as the search began. A step keeps the length that this gave it."""
        return (*self.extended_from, self.max_steps)[0]

    @property
    def preparation_parameters(self) -> set[str]:
        return {name for step in self.preparation_steps.values() for name in step["params"]}

    def scope(self, experiment: str) -> str:
        """Return the name under which a node keeps what depends on the experiment's code."""
        return experiment if self.code_version == 1 else f"{experiment}v{self.code_version}"

    @property
    def is_population(self) -> bool:
        return self.scheduler.population is not None
