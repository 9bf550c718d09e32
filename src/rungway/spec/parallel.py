"""A trial's ranks, and the `parallel` block: how its model is split over them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from rungway.common import size_limits
from rungway.spec.errors import Fault
from rungway.spec.fields import Count, Section, one_of
from rungway.spec.recipes import IMAGE_MODELS, Recipe
from rungway.spec.space import ChoiceParameter, Parameter
from rungway.spec.trial import TrialSpec

_Degree = Annotated[Count, Field(le=size_limits.RANKS)]
_APART = "under pipedream each stage updates on its own, so"


class StageSpec(Section):
    ranks: _Degree = 1
    split: Annotated[Literal["image", "batch"], one_of("image", "batch")] = "batch"


class ParallelSpec(Section):
    data: _Degree = 1
    layer: _Degree | None = None
    spatial: _Degree | None = None
    tensor: _Degree = 1
    stages: Annotated[list[StageSpec], Field(min_length=1, max_length=size_limits.RANKS)] | None = (
        None
    )
    microbatches: Annotated[Count, Field(le=size_limits.MICROBATCHES)] = 1
    schedule: Annotated[
        Literal["gpipe", "1f1b", "interleaved", "pipedream"],
        one_of("gpipe", "1f1b", "interleaved", "pipedream"),
    ] = "1f1b"
    chunks: Annotated[Count, Field(ge=2, le=64)] | None = None
    bidirectional: bool = False
    cuts: list[Count] | None = None
    tiles: Annotated[
        Literal["square", "vertical", "horizontal"], one_of("square", "vertical", "horizontal")
    ] = "square"
    halo: Annotated[Literal["layer", "fused"], one_of("layer", "fused")] = "layer"
    fused_layers: Annotated[Count, Field(ge=2, le=64)] | None = None
    recompute: bool = False
    shard_optimizer: bool = False
    # None is not dumped, so that stored specs keep their fingerprints.
    shard_weights: bool | None = None

    @property
    def listed_stages(self) -> list[StageSpec]:
        """The pipeline's stages, from `stages` or else from `layer` and `spatial`."""
        ranks = self.spatial or 1
        alike = StageSpec(ranks=ranks, split="image" if ranks > 1 else "batch")
        return self.stages or [alike] * (self.layer or 1)

    @property
    def ranks(self) -> int:
        return self.data * sum(stage.ranks for stage in self.listed_stages) * self.tensor

    @property
    def pieces(self) -> int:
        """The number of pieces that the model is cut into: the stages times their chunks."""
        chunks = (self.chunks or 2) if self.schedule == "interleaved" else 1
        return len(self.listed_stages) * chunks

    @property
    def splits_images(self) -> bool:
        return any(stage.split == "image" and stage.ranks > 1 for stage in self.listed_stages)

    def warnings(self) -> Iterator[str]:
        if self.pieces > 1 and self.microbatches == 1 and self.schedule != "pipedream":
            yield "parallel.microbatches is 1, so only one stage works at a time"


ParallelBlock = Annotated[
    Annotated[Literal["auto"], one_of("auto"), Tag("<auto>")]
    | Annotated[ParallelSpec, Tag("<degrees>")],
    Discriminator(lambda block: "<auto>" if isinstance(block, str) else "<degrees>"),
]


class RankRange(Section):
    min: _Degree = 1
    max: _Degree = Field(description="the most ranks that a trial may get")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}); swap them")
        return self


Ranks = Annotated[
    Annotated[_Degree, Tag("<count>")] | Annotated[RankRange, Tag("<range>")],
    Discriminator(lambda ranks: "<range>" if isinstance(ranks, dict | RankRange) else "<count>"),
]


def parallel_faults(
    block: ParallelBlock | None, ranks: Ranks, trial: TrialSpec, space: Mapping[str, Parameter]
) -> Iterator[Fault]:
    if isinstance(ranks, RankRange) and trial.command:
        yield Fault(
            "resources.ranks", "a command's ranks cannot change during a job; give one number"
        )
    if block and trial.command:
        yield Fault(
            "parallel",
            "a command splits its own model; pass the layout to rungway.parallelize in its code",
        )
        return
    if block and trial.recipe_kind and not trial.recipe_kind.takes_layouts:
        yield Fault(
            "parallel",
            f"{trial.recipe_kind.name} has one learner rank, and the others are actors; "
            "only set resources.ranks",
        )
        return
    if not isinstance(block, ParallelSpec):
        return
    if isinstance(ranks, RankRange):
        yield Fault(
            "parallel", "fixed degrees fit only one number of ranks; for a range, use `auto`"
        )
        return
    yield from layout_faults(block, ranks, "resources.ranks")
    if not trial.supervised:
        return
    if block.schedule == "pipedream" and _may_be_set(space, "clip_norm"):
        yield Fault("space.clip_norm", f"{_APART} there is no global norm; remove it, or use 1f1b")
    yield from settings_faults(block, trial.supervised)
    model = trial.supervised.model
    if block.splits_images and ":" not in model and model not in IMAGE_MODELS:
        field = "parallel.stages" if block.stages else "parallel.spatial"
        yield Fault(field, f"{model} has no convolutions to split into tiles; split the batch")


def layout_faults(block: ParallelSpec, ranks: int, source: str) -> Iterator[Fault]:
    """Yield the faults that a layout has for any model. `source` names what sets the ranks."""
    if block.stages and (block.layer or block.spatial):
        yield Fault("parallel.stages", "takes the place of `layer` and `spatial`; remove those")
        return
    if block.ranks != ranks:
        factors = "data x the stages' ranks" if block.stages else "data x layer x spatial"
        yield Fault(
            "parallel",
            f"{factors} x tensor is {block.ranks}, but {source} is {ranks}; make them equal",
        )
    yield from _pipeline_faults(block)
    if block.fused_layers and block.halo != "fused":
        yield Fault("parallel.fused_layers", "needs `halo: fused`; set that, or remove it")
    if block.shard_weights and block.data == 1:
        yield Fault(
            "parallel.shard_weights", "shards over the data ranks; raise `data`, or remove it"
        )
    elif block.shard_weights and block.schedule == "pipedream":
        yield Fault("parallel.shard_weights", "pipedream keeps copies of whole weights; use 1f1b")


def _may_be_set(space: Mapping[str, Parameter], name: str) -> bool:
    """Return whether the parameter exists, and can have a value other than null, false or 0."""
    parameter = space.get(name)
    values: Any = parameter.values if isinstance(parameter, ChoiceParameter) else [parameter]
    return any(values)


def settings_faults(block: ParallelSpec, recipe: Recipe) -> Iterator[Fault]:
    """Yield the recipe's settings that cannot be combined with the layout."""
    is_stale = block.schedule == "pipedream"
    if is_stale and recipe.precision == "float16":
        yield Fault(
            "trial.recipe.precision",
            "under pipedream each stage updates on its own, so they cannot share float16's loss "
            "scale; use bfloat16, or 1f1b",
        )
    uncompilable = {
        "tiles": block.splits_images,
        "`tensor`": block.tensor > 1,
        "`recompute`": block.recompute,
        "pipedream": is_stale,
    }
    if recipe.compile and (used := [name for name, is_used in uncompilable.items() if is_used]):
        yield Fault("trial.recipe.compile", f"cannot be combined with {used[0]}; remove either")


def _pipeline_faults(block: ParallelSpec) -> Iterator[Fault]:
    if len(block.listed_stages) == 1:
        if block.bidirectional:
            yield Fault("parallel.bidirectional", "mirrors the stages, so it needs two or more")
        if block.schedule == "interleaved":
            yield Fault("parallel.schedule", "interleaved needs two or more stages")
    if block.chunks and block.schedule != "interleaved":
        yield Fault("parallel.chunks", "needs `schedule: interleaved`; set that, or remove it")
    if block.cuts is not None:
        if len(block.cuts) != block.pieces - 1:
            yield Fault("parallel.cuts", f"{block.pieces} pieces need {block.pieces - 1} cuts")
        elif any(cut >= following for cut, following in itertools.pairwise(block.cuts)):
            yield Fault("parallel.cuts", "must rise: each is the number of blocks before it")
    if block.schedule == "pipedream" and block.bidirectional:
        yield Fault("parallel.bidirectional", f"{_APART} mirrored stages would diverge; use 1f1b")
