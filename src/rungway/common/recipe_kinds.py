"""The kinds of recipe, and what differs between them.

The spec's models and the workers both read this table, so it imports neither pydantic nor torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RecipeKind:
    name: str
    implied_by: tuple[str, ...]
    """The keys that select this kind in a `recipe` block that has no `name`."""
    trainer: str
    """Its trainer, as module:class. `Trainer(spec, data_cache)` is called like a trial function."""
    requires: tuple[str, ...]
    """The packages that its workers need."""
    preloads: Callable[[Mapping[str, Any]], list[str]]
    """Returns the modules that a worker imports before it is launched, given the `recipe` block."""
    packer: str | None = None
    """What trains many of its trials at once on one worker, as module:class, if anything can."""
    takes_layouts: bool = False
    """Whether `parallel` splits its model over ranks. If not, it uses the ranks in its own way."""
    inexact_resume: str | None = None
    """Why a resumed trial's numbers differ from a straight run's. None if they are the same."""


def _supervised_preloads(recipe: Mapping[str, Any]) -> list[str]:
    return ["rungway.trainers.packs.packer"] + ["sklearn.datasets"] * (recipe["data"] == "digits")


SUPERVISED = RecipeKind(
    name="supervised",
    implied_by=("data",),
    trainer="rungway.trainers.recipes.supervised.training:SupervisedTrainer",
    requires=("torch",),
    preloads=_supervised_preloads,
    packer="rungway.trainers.packs.packer:StackPacker",
    takes_layouts=True,
)
IMPALA = RecipeKind(
    name="impala",
    implied_by=("env", "game"),
    trainer="rungway.trainers.recipes.impala.training:ImpalaTrainer",
    requires=("torch", "gymnasium", "pettingzoo"),
    preloads=lambda recipe: ["rungway.trainers.recipes.impala.training"],
    inexact_resume="Episodes begin anew then",
)
APEX = RecipeKind(
    name="apex",
    implied_by=(),
    trainer="rungway.trainers.recipes.apex.training:ApexTrainer",
    requires=("torch", "gymnasium"),
    preloads=lambda recipe: ["rungway.trainers.recipes.apex.training"],
    inexact_resume="Episodes begin anew then",
)
FINETUNE = RecipeKind(
    name="finetune",
    implied_by=(),
    trainer="rungway.trainers.recipes.finetune.training:FinetuneTrainer",
    requires=("torch", "transformers", "peft", "pyarrow"),
    # transformers reads its variables as it loads, so it must wait for the spec's.
    preloads=lambda recipe: ["torch", "torch._dynamo"],
    packer="rungway.trainers.packs.adapters:AdapterPacker",
    takes_layouts=True,
)
RECIPE_KINDS = {kind.name: kind for kind in (SUPERVISED, IMPALA, APEX, FINETUNE)}


def recipe_kind_of(recipe: Mapping[str, Any]) -> RecipeKind:
    """Look up a `recipe` block's kind by its `name`, or by its other keys if it has none."""
    if (name := recipe.get("name")) is not None:
        return RECIPE_KINDS[name]
    implied = (kind for kind in RECIPE_KINDS.values() if recipe.keys() & kind.implied_by)
    return next(implied, SUPERVISED)
