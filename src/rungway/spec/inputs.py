"""The `inputs` block: paths, URLs and preparation steps."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Discriminator, Field, Tag

from rungway.spec.errors import Fault, suggest
from rungway.spec.fields import OneOrMore, Section
from rungway.spec.recipes import function_or

if TYPE_CHECKING:
    from rungway.spec.experiment import Spec


class PreparationStep(Section):
    """A function that computes a table, once for each set of values of its `params`."""

    function: Annotated[str, function_or()] = Field(description="module:function")
    params: Annotated[list[str], OneOrMore] = Field(
        default_factory=list, description="the parameters that it depends on"
    )


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.\- ]{0,99}", name):
        raise ValueError("an input's name is a plain file name, such as `data`")
    return name


Inputs = dict[
    Annotated[str, AfterValidator(_file_name)],
    Annotated[
        Annotated[str, Field(min_length=1), Tag("<path>")]
        | Annotated[PreparationStep, Tag("<step>")],
        Discriminator(
            lambda given: "<step>" if isinstance(given, dict | PreparationStep) else "<path>"
        ),
    ],
]


def input_faults(spec: "Spec") -> Iterator[Fault]:
    recipe = spec.trial.recipe
    for name, step in spec.preparation_steps.items():
        for parameter in step.params:
            if parameter not in spec.space:
                fix = suggest(parameter, spec.space)
                yield Fault(f"inputs.{name}.params", f"{parameter!r} is not a parameter; {fix}")
        for key, path in recipe.paths.items() if recipe and step.params else ():
            if path.partition("/")[0] == name and not spec.trial.reads_a_table:
                yield Fault(
                    f"trial.recipe.{key}",
                    f"is read once for all trials, so the step {name} can have no `params`",
                )
    for index, name in enumerate(getattr(spec.scheduler, "mutate", ())):
        if name in spec.preparation_parameters and spec.trial.reads_a_table:
            yield Fault(
                f"scheduler.mutate.{index}",
                f"changing {name} changes the table, which would not fit the checkpoint; remove it",
            )
