"""The whole spec: its model, and parsing, amending and fingerprinting it."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from rungway.common import size_limits
from rungway.common.goals import Goals
from rungway.common.usage import INFERENCE_METRICS, TIMINGS, USAGE_METRICS, derived, measured
from rungway.spec.checks import spec_faults
from rungway.spec.configurations import Space, try_first_faults
from rungway.spec.errors import Fault, SpecError
from rungway.spec.fields import (
    Bytes,
    Count,
    Integer,
    Number,
    OneOrMore,
    Seconds,
    Section,
    Text,
    one_of,
)
from rungway.spec.goals import (
    Constraints,
    Measures,
    Mode,
    Objectives,
    ToleranceText,
    goal_warnings,
    with_first_objective,
)
from rungway.spec.gpu_use import gpu_warnings
from rungway.spec.inputs import Inputs, PreparationStep
from rungway.spec.methods import (
    BLIND_SAMPLERS,
    STORED,
    AshaSpec,
    PopulationSpec,
    SamplerBlock,
    SamplerSpec,
    SchedulerBlock,
    adaptive_parts,
    scheduler_warnings,
)
from rungway.spec.parallel import ParallelBlock, ParallelSpec, layout_faults
from rungway.spec.recipes import Recipe
from rungway.spec.resources import APPLICABLE, AppliedParams, Resources
from rungway.spec.rules import ForbidRule
from rungway.spec.space import Entry, Parameter, as_parameter
from rungway.spec.trial import TrialSpec, command_warnings, unread_parameters

_SectionT = TypeVar("_SectionT", bound=Section)


class Limits(Section):
    """When the search ends, and what its trials may use."""

    trials: Count | None = None
    steps: Count | None = None
    time: Seconds | None = None
    timeout: Seconds | None = None
    concurrent: Count | None = None
    trial_time: Seconds | None = None
    retries: Annotated[Integer, Field(ge=0)] = 2
    failures: Count | None = None
    checkpoint_bytes: Bytes | None = None
    cost: Annotated[Number, Field(gt=0)] | None = None

    @property
    def max_concurrent(self) -> int:
        return self.concurrent or 10**6

    def per_repeat(self, repeats: int) -> "Limits":
        """Return the limits with the totals of trials and steps divided among the repeats."""
        totals = {"trials": self.trials, "steps": self.steps}
        return self.model_copy(update={k: v // repeats for k, v in totals.items() if v})


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("a variable's name holds letters, digits and _, and starts with no digit")
    if name.startswith("RUNGWAY_") or name == "CUDA_VISIBLE_DEVICES":
        raise ValueError(f"{name} is set by Rungway; remove it")
    return name


def _output_pattern(pattern: str) -> str:
    from pathspec import GitIgnoreSpec

    if pattern.startswith(("/", "~")) or "://" in pattern or ".." in pattern.split("/"):
        raise ValueError("must lie in the trial's working folder, such as runs/ or '*.pt'")
    if not pattern.strip() or pattern.startswith("#") or "\\" in pattern or "\n" in pattern:
        raise ValueError("must name files, with / between folders, such as runs/ or '*.pt'")
    GitIgnoreSpec.from_lines([pattern])  # It raises a ValueError of its own.
    return pattern


def _requirement(text: str) -> str:
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError("must name a package, as in timm, timm==1.0.15 or name @ URL") from None
    return text


def _digest(code: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", code):
        raise ValueError("must be the id that POST /code returned")
    return code


_Variable = Annotated[str, AfterValidator(_variable)]
_Rules = Annotated[
    list[Annotated[str, Field(max_length=size_limits.RULE_LENGTH)]],
    Field(max_length=size_limits.RULES),
    OneOrMore,
]
# These are stored only when set, so that specs older than these keys keep their fingerprints.
_SPARSE_KEYS = (
    *("try_first", "forbid", "repeats", "warm_start", "priority", "weight", "pack"),
    *("constraints", "measure", "apply", "outputs", "extended_from", "trackers", "duplicates"),
    "packages",
)
TRACKERS = ("tensorboard", "mlflow", "wandb")
_Trackers = Annotated[
    list[Annotated[str, one_of(*TRACKERS)]], Field(max_length=len(TRACKERS)), OneOrMore
]
_Code = Annotated[str, AfterValidator(_digest)]
_Name = Annotated[Text, Field(min_length=1, max_length=200)]
_Priority = Annotated[Integer, Field(ge=-1_000_000, le=1_000_000)]
_Weight = Annotated[Number, Field(ge=0.001, le=1_000_000)]


def _pack_setting(given: Any) -> Any:
    is_count = type(given) is int and 1 <= given <= size_limits.PACK
    if not (is_count or given is False or given == "auto"):
        raise ValueError(
            f"must be auto, false, or the most trials at once, from 1 to {size_limits.PACK}; "
            f"got {repr(given)[:60]}"
        )
    return given


_Pack = Annotated[
    Literal["auto", False] | Annotated[int, Field(ge=1, le=size_limits.PACK)],
    BeforeValidator(_pack_setting),
]


class Spec(Section):
    """An experiment, as docs/reference/spec.md describes it."""

    key_hints: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("n_trials", "num_samples", "trials"), "`limits: {trials: N}`"),
        "direction": "`mode: min` or `mode: max`",
        "directions": "`objectives: {val_accuracy: max, cost: min}`",
        "timeout": "`limits: {time: 30m}`",
        "parameters": "`space`; `rungway import` converts the sweeps of other tools",
    }
    name: _Name = "experiment"
    metric: str = Field(
        description="the reported metric to optimise, such as val_loss",
        min_length=1,
        max_length=size_limits.METRIC_NAME_LENGTH,
    )
    mode: Mode = "min"
    objectives: Objectives | None = None
    constraints: Constraints = Field(default_factory=dict)
    tolerance: ToleranceText | None = None
    measure: Measures = Field(default_factory=list)
    max_steps: Annotated[Count, Field(le=size_limits.STEPS)] = Field(
        description="the steps (often epochs) of a full training"
    )
    extended_from: Annotated[list[Count], Field(max_length=size_limits.EXTENSIONS)] = Field(
        default_factory=list
    )
    space: dict[str, Entry] = Field(
        description="the parameters to search", max_length=size_limits.PARAMETERS
    )
    trial: TrialSpec = Field(description="a `function`, a `command` or a `recipe`")
    limits: Limits = Field(default_factory=Limits)
    scheduler: SchedulerBlock = Field(default_factory=AshaSpec)
    sampler: SamplerBlock = Field(default_factory=SamplerSpec)
    # `parse_spec` fills it in. A spec that was stored without it keeps its sampler and its cuts.
    adaptive: (
        Annotated[list[Annotated[str, one_of("sampler", "cuts")]], Field(max_length=2), OneOrMore]
        | None
    ) = None
    resources: Resources = Field(default_factory=Resources)
    apply: Annotated[
        list[Annotated[str, one_of(*APPLICABLE)]], Field(max_length=len(APPLICABLE)), OneOrMore
    ] = Field(default_factory=list)
    parallel: ParallelBlock | None = None
    pack: _Pack = "auto"
    priority: _Priority = 0
    weight: _Weight = 1.0
    seed: Integer = 0
    env: dict[_Variable, Text] = Field(default_factory=dict)
    secrets: list[_Variable] = Field(default_factory=list)
    inputs: Inputs = Field(default_factory=dict)
    outputs: Annotated[
        list[Annotated[Text, Field(max_length=200), AfterValidator(_output_pattern)]],
        Field(max_length=size_limits.OUTPUT_PATTERNS),
        OneOrMore,
    ] = Field(default_factory=list, description="files of the working folder to keep, like runs/")
    packages: Annotated[
        list[Annotated[Text, Field(max_length=500), AfterValidator(_requirement)]],
        Field(max_length=size_limits.PACKAGES),
        OneOrMore,
    ] = Field(default_factory=list, description="Python packages that the workers lack")
    keep_best: bool = False
    try_first: Annotated[
        list[dict[str, Any]], Field(max_length=size_limits.TRY_FIRST), OneOrMore
    ] = Field(default_factory=list)
    duplicates: bool = False
    forbid: _Rules = Field(default_factory=list)
    repeats: Annotated[Count, Field(le=size_limits.REPEATS)] = 1
    finals: Annotated[Integer, Field(ge=3, le=size_limits.FINALS)] | None = None
    warm_start: Annotated[list[Text], Field(max_length=size_limits.WARM_STARTS), OneOrMore] = Field(
        default_factory=list
    )
    trackers: _Trackers = Field(default_factory=list)
    code: _Code | None = None

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {name: as_parameter(entry) for name, entry in self.space.items()}

    @cached_property
    def configurations(self) -> Space:
        return Space(self.parameters, [ForbidRule(text, self.parameters) for text in self.forbid])

    @cached_property
    def goals(self) -> Goals:
        return Goals.of(self.as_json())

    @property
    def preparation_steps(self) -> dict[str, PreparationStep]:
        return {name: each for name, each in self.inputs.items() if not isinstance(each, str)}

    @property
    def preparation_parameters(self) -> set[str]:
        """The parameters that the preparation steps declare."""
        return {name for step in self.preparation_steps.values() for name in step.params}

    def measures(self, among: tuple[str, ...]) -> list[str]:
        """Return those of `among` that Rungway must measure at every step."""
        return measured(self.as_json(), among)

    @cached_property
    def accounted(self) -> list[str]:
        """The usage metrics, such as `cost`, that are stored with every step."""
        return self.measures(USAGE_METRICS)

    @cached_property
    def derived(self) -> tuple[str, ...]:
        return derived(self.as_json())

    def applied_params(self, params: Mapping[str, Any]) -> AppliedParams:
        """Return a configuration's values of the parameters that `apply` names."""
        return {name: params[name] for name in self.apply if name in params}

    def with_applied(self, applied: AppliedParams) -> "Spec":
        """Return the spec with these values applied, and the resources its workers really hold."""
        trial, resources = self.trial, self.resources.with_applied(applied)
        if trial.supervised and "precision" in applied:
            changed = trial.supervised.model_dump() | {"precision": applied["precision"]}
            trial = trial.model_copy(update={"recipe": Recipe.model_validate(changed)})
        has_cpu_actors = bool(trial.recipe and trial.recipe.has_cpu_actors)
        held = resources.held(bool(self.measures(TIMINGS)), has_cpu_actors)
        return self.model_copy(update={"trial": trial, "resources": held})

    @cached_property
    def why_not_packed(self) -> str | None:
        """Why this spec's trials cannot be packed, or None if they can."""
        if not self.trial.recipe:
            return "only a recipe's trials can be packed"
        if (kind := self.trial.recipe_kind) and not kind.packer:
            return f"the {kind.name} recipe cannot be packed"
        if self.resources.world_sizes[0] > 1 or isinstance(self.parallel, ParallelSpec):
            return "a model that is split over ranks cannot be packed"
        if self.resources.fresh_process:
            return "resources.fresh_process gives each job a process of its own"
        if self.outputs:
            return "the trials of a pack share a working folder, and so could not keep `outputs`"
        if self.preparation_parameters:
            return "the trials of a pack share a working folder, and so one variant of `inputs`"
        if self.limits.trial_time:
            return "limits.trial_time cannot tell which trial of a pack hangs"
        if self.apply:
            return "under `apply`, trials need workers of their own"
        if self.resources.exclusive or self.measures((*TIMINGS, *INFERENCE_METRICS)):
            return "each trial is measured on its own"
        return None

    @property
    def max_pack_size(self) -> int:
        """The most trials that one worker may train at once."""
        if self.why_not_packed:
            return 1
        return size_limits.PACK if self.pack == "auto" else max(self.pack, 1)

    @property
    def is_population(self) -> bool:
        """Whether the scheduler trains a population: PBT, PB2 or a league."""
        return isinstance(self.scheduler, PopulationSpec)

    @property
    def is_open_ended(self) -> bool:
        """Whether trials have no fixed length, and train until their code ends."""
        return self.max_steps == size_limits.STEPS

    @property
    def planned_steps(self) -> int:
        """`max_steps` as the search began."""
        return (*self.extended_from, self.max_steps)[0]

    @property
    def most_configurations(self) -> int | None:
        """How many configurations the search can open, if its space sets a bound on that."""
        return None if self.allows_duplicates else self.configurations.size()

    @property
    def allows_duplicates(self) -> bool:
        return self.duplicates or bool(self.trial.objective and self.sampler.name != "grid")

    @property
    def adapts_its_sampler(self) -> bool:
        """Whether `auto` may choose `gp`, and lets the forest doubt the early rungs."""
        return self.sampler.name == "auto" and "sampler" in (self.adaptive or ())

    @property
    def adapts_its_cuts(self) -> bool:
        """Whether ASHA promotes more trials while its early rungs predict poorly."""
        block = self.scheduler
        has_defaults = isinstance(block, AshaSpec) and block == AshaSpec(pause=block.pause)
        return has_defaults and "cuts" in (self.adaptive or ())

    @property
    def needs_optunas_gp(self) -> bool:
        """Whether the sampler is `gp` with a Pareto front to model, which only Optuna's can do."""
        return self.sampler.name == "gp" and len(self.goals.objectives) > 1 and not self.tolerance

    @property
    def plans_its_layout(self) -> bool:
        """Whether the planner chooses the layout, as under `parallel: auto`."""
        is_implied = self.parallel is None and self.resources.world_sizes[-1] > 1
        kind = self.trial.recipe_kind
        return self.parallel == "auto" or (is_implied and bool(kind and kind.takes_layouts))

    def on_ranks(self, ranks: int) -> dict[str, Any]:
        """Return the spec's JSON form as a worker with this world size gets it."""
        document = self.as_json()
        document["resources"]["ranks"] = ranks
        return document | ({"parallel": "auto"} if self.plans_its_layout else {})

    def as_json(self) -> dict[str, Any]:
        """Return the JSON form, with defaults filled in so that new defaults cannot change it."""
        document = self.model_dump(mode="json", exclude_none=True)
        for key in _SPARSE_KEYS:
            if document[key] == Spec.model_fields[key].get_default(call_default_factory=True):
                del document[key]
        return document

    def warnings(self) -> list[str]:
        """Return the warnings about what is valid, but probably a mistake."""
        used = {*self.apply, *self.preparation_parameters}
        searched = {name: each for name, each in self.parameters.items() if name not in used}
        found = list(unread_parameters(self.trial, searched))
        found += command_warnings(self.trial, self.parameters)
        found += scheduler_warnings(self.scheduler, self.trial)
        found += self.parallel.warnings() if isinstance(self.parallel, ParallelSpec) else []
        found += gpu_warnings(self)
        if self.limits.steps and self.limits.steps < self.max_steps * self.repeats:
            needed = "max_steps" + " times repeats" * (self.repeats > 1)
            found.append(f"limits.steps is below {needed}, so no trial can be fully trained")
        if (trials := self.limits.trials) and trials % self.repeats:
            whole = trials - trials % self.repeats
            found.append(f"limits.trials counts every repeat, so only {whole} trials will run")
        if trials and trials // self.repeats < len(self.try_first):
            found.append("limits.trials is too low for all of try_first")
        if self.warm_start and self.sampler.name in BLIND_SAMPLERS:
            found.append(
                f"warm_start has no effect: the {self.sampler.name} sampler does not learn"
            )
        if not any(isinstance(entry, Parameter) for entry in self.space.values()):
            found += [
                f"space.{name} is one constant, a list; to search, write {{type: choice, values: "
                "[...]} or {type: float, low: ..., high: ...}"
                for name, entry in self.space.items()
                if isinstance(entry, list)
            ][:3]
        return [*found, *goal_warnings(self.as_json())]


class Amendment(Section):
    """A change to an experiment. `limits` and `ranges` are merged in, and the rest replaced."""

    limits: Limits | None = None
    space: dict[str, Entry] | None = None
    forbid: _Rules | None = None
    priority: _Priority | None = None
    weight: _Weight | None = None
    resources: Resources | None = None
    parallel: ParallelBlock | None = None
    max_steps: Annotated[Count, Field(le=size_limits.STEPS)] | None = None
    code: _Code | None = None
    trial: TrialSpec | None = None
    name: _Name | None = None
    trackers: _Trackers | None = None
    ranges: dict[str, dict[Literal["low", "high"], Number]] | None = Field(
        default=None, description="new bounds for some parameters"
    )
    expected: dict[str, Any] | None = Field(
        default=None, description="parts of the spec; the change is refused unless they still hold"
    )


def parse_spec(document: Mapping[str, Any], needs_limits: bool = True) -> Spec:
    """Check a new spec and return its model. Raises SpecError."""
    spec = _validate(Spec, _with_optional_keys(with_first_objective(document)))
    if spec.adaptive is None:
        parts = adaptive_parts(spec.scheduler, spec.sampler)
        spec = spec.model_copy(update={"adaptive": parts or None})
    if spec.trial.supervised and spec.trial.is_built_in and document.get("apply") is None:
        # No user code could read these parameters, so they are applied by default.
        spec = spec.model_copy(update={"apply": [n for n in APPLICABLE if n in spec.space]})
    _refuse(fault for fault in spec_faults(spec) if needs_limits or fault.field != "limits")
    if spec.needs_optunas_gp and find_spec("torch") is None:
        fix = "needs torch where the service runs: pip install torch"
        raise SpecError(Fault("sampler.name", f"with several objectives, gp {fix}"))
    if not spec.trial.objective:  # Its parameters are not known yet.
        _refuse(try_first_faults(spec.configurations, spec.try_first, spec.duplicates))
    return spec


def _with_optional_keys(document: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in the keys that another tool's code does not state beforehand."""
    trial = document.get("trial")
    optional: dict[str, Any] = {}
    if isinstance(trial, dict) and (trial.get("objective") or trial.get("wandb")):
        optional["max_steps"] = size_limits.STEPS
        optional |= {"metric": "value", "space": {}} if trial.get("objective") else {}
    return {**document, **{k: v for k, v in optional.items() if document.get(k) is None}}


def load_spec(stored: Mapping[str, Any]) -> Spec:
    """Load a spec that was accepted before, even if a plugin that it names is gone."""
    return Spec.model_validate(stored, context=STORED)


def parse_layout(block: object, ranks: int) -> dict[str, Any] | None:
    """Check a `parallel` block by itself, and return its JSON form, or None for `auto`."""
    layout = _validate(Amendment, {"parallel": block}).parallel
    if not isinstance(layout, ParallelSpec):
        return None
    _refuse(layout_faults(layout, ranks, "the number of processes"))
    return layout.model_dump(mode="json", exclude_none=True)


def _refuse(found: Iterable[Fault]) -> None:
    if faults := list(itertools.islice(found, 50)):
        raise SpecError(*faults)


def parse_amendment(document: Mapping[str, Any]) -> Amendment:
    """Check a change by itself, and return its model. Raises SpecError."""
    return _validate(Amendment, document)


def amend(spec: Spec, document: Mapping[str, Any]) -> Spec:
    """Return the spec with an `Amendment` applied. Raises SpecError."""
    change = parse_amendment(document)
    amended = spec.as_json()
    if change.limits is not None:
        amended["limits"] |= document["limits"]
    if change.resources is not None:
        amended.pop("parallel", None)  # It was made for the old ranks.
    if change.max_steps and change.max_steps != spec.max_steps:
        if change.max_steps < spec.max_steps:
            raise SpecError(Fault("max_steps", f"is {spec.max_steps}, and can only be raised"))
        amended["extended_from"] = [*spec.extended_from, spec.max_steps]
    if change.trial and _kind_of(change.trial) != _kind_of(spec.trial):
        kinds = f"cannot change its kind from {_kind_of(spec.trial)} to {_kind_of(change.trial)}"
        raise SpecError(Fault("trial", f"{kinds}; start a new search, with `warm_start`"))
    for key in Amendment.model_fields.keys() - {"limits", "ranges", "expected"}:
        if getattr(change, key) is not None:
            amended[key] = document[key]
    for name in change.ranges or ():
        if not isinstance(entry := amended["space"].get(name), dict) or "low" not in entry:
            raise SpecError(Fault(f"ranges.{name}", "is not a parameter with a range"))
        amended["space"] = amended["space"] | {name: entry | document["ranges"][name]}
    # `try_first` is not checked again: what a new space leaves out of it is skipped.
    spec = _validate(Spec, amended)
    _refuse(spec_faults(spec))
    return spec


def _kind_of(trial: TrialSpec) -> str:
    if trial.recipe_kind:
        return f"{trial.recipe_kind.name} recipe"
    if trial.objective or trial.external:
        return "objective" if trial.objective else "resumable " * trial.resumable + "external trial"
    return "function" if trial.function else "resumable " * trial.resumable + "command"


def fingerprint(spec: Spec) -> str:
    """Return a digest that is equal for specs that ask for the same work on the same code.

    It leaves out `adaptive`, so that a spec still matches what earlier releases stored for it.
    """
    left_out = ("priority", "weight", "trackers", "adaptive")
    work = {k: v for k, v in spec.as_json().items() if k not in left_out}
    return hashlib.sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()


def _validate(model: type[_SectionT], document: Mapping[str, Any]) -> _SectionT:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        faults = [Fault(_field(found["loc"]), found["msg"]) for found in error.errors()]
        raise SpecError(*faults[:50]) from None


def _field(location: tuple[int | str, ...]) -> str:
    parts = [str(part) for part in location]
    return ".".join(p for p in parts if not re.fullmatch(r"<\w+>|\[key\]", p)) or "spec"
