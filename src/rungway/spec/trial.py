"""The `trial` block: a function, a command, a recipe, an Optuna objective, or external work."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rungway.common import size_limits
from rungway.common.recipe_kinds import RecipeKind
from rungway.common.templates import BUILT_IN, NAME, STYLES, placeholders
from rungway.spec.errors import Fault, suggest
from rungway.spec.fields import Section, Text
from rungway.spec.recipes import (
    LR_SCHEDULES,
    OPTIMIZERS,
    FinetuneRecipe,
    Recipe,
    RecipeBlock,
    function_or,
)
from rungway.spec.space import ChoiceParameter, Parameter

_WORDS = {"optimizer", "lr_schedule", "activation", "lora_targets"}


def _not_one_string(command: object) -> object:
    if isinstance(command, str):
        raise ValueError('must be a list, as no shell splits it: [python, train.py, "--lr={lr}"]')
    if isinstance(command, list) and any(isinstance(argument, dict) for argument in command):
        raise ValueError('YAML reads a bare {name} as a mapping; put it in quotes: "{name}"')
    return command


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"is not a regular expression ({error}); put \\ before a plain ( or ["
        ) from None
    if "\b" in pattern:
        raise ValueError('holds a backspace, as "\\b" is one in double quotes; use single quotes')
    return pattern


_Patterns = Annotated[
    dict[
        Annotated[str, Field(min_length=1, max_length=size_limits.METRIC_NAME_LENGTH)],
        Annotated[
            str,
            Field(min_length=1, max_length=size_limits.PATTERN_LENGTH),
            AfterValidator(_regular_expression),
        ],
    ],
    Field(min_length=1, max_length=size_limits.METRICS_PER_TRIAL),
]


class TrialSpec(Section):
    key_hints: ClassVar[dict[str, str]] = {"outputs": "`outputs` at the top of the spec"}
    function: Annotated[str, function_or()] | None = None
    command: Annotated[list[Text], Field(min_length=1), BeforeValidator(_not_one_string)] | None = (
        None
    )
    resumable: bool = False
    metrics: _Patterns | None = None
    step_numbers: Literal["printed"] | None = None
    recipe: RecipeBlock | None = None
    objective: Annotated[str, function_or()] | None = None
    external: Literal[True] | None = None
    wandb: Literal["flat", "nested"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_word(cls, block: object) -> object:
        return {"external": True} if block == "external" else block

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = (self.function, self.command, self.recipe, self.objective, self.external)
        if sum(kind is not None for kind in kinds) != 1:
            raise ValueError(
                "needs exactly one of `function`, `command`, `recipe`, `objective` and `external`"
            )
        if self.resumable and not (self.command or self.external):
            raise ValueError("`resumable` goes with `command`; other trials resume without it")
        if self.wandb and (self.metrics or self.resumable or not self.command):
            raise ValueError("`wandb` goes with a `command` that has no `metrics` or `resumable`")
        if self.metrics and self.command is None:
            raise ValueError("`metrics` reads a command's output; other trials report their own")
        if self.step_numbers and "step" not in (self.metrics or {}):
            raise ValueError(
                "`step_numbers: printed` needs a pattern for the number, as in "
                "`metrics: {val_loss: val loss, step: iteration}`"
            )
        return self

    @property
    def can_pause(self) -> bool:
        return self.resumable or bool(self.function or self.recipe)

    @property
    def is_built_in(self) -> bool:
        """Whether it runs none of the user's code."""
        return bool(self.external) or (self.recipe is not None and not self.recipe.functions)

    @property
    def is_game(self) -> bool:
        return self.recipe is not None and self.recipe.is_game

    @property
    def reads_a_table(self) -> bool:
        return self.supervised is not None and self.supervised.data == "table"

    @property
    def recipe_kind(self) -> RecipeKind | None:
        return self.recipe.kind if self.recipe else None

    @property
    def supervised(self) -> Recipe | None:
        """The recipe, if it is the supervised one."""
        return self.recipe if isinstance(self.recipe, Recipe) else None


def trial_faults(trial: TrialSpec, space: Mapping[str, Parameter]) -> Iterator[Fault]:
    for index, argument in enumerate(trial.command or []):
        for message in _argument_faults(argument, space):
            yield Fault(f"trial.command.{index}", message)
    for index, (flag, argument) in enumerate(itertools.pairwise(trial.command or []), start=1):
        for name, style in placeholders(argument):
            is_alone = argument in (f"{{{name}}}", f"{{{name}:{style}}}") and style != "flag"
            has_flag = re.fullmatch(r"--?[^\W\d][^={]*", flag)
            if is_alone and has_flag and name in space and space[name].when:
                yield Fault(
                    f"trial.command.{index}",
                    f"{name} has a `when`, so this argument can vanish and strand {flag}; "
                    f'join them: "{flag}={argument}". For a switch, write "{{{name}:flag}}"',
                )
    if trial.recipe and trial.is_built_in:
        for key in sorted((space.keys() & trial.recipe.parameters) - _WORDS):
            values = entry.values if isinstance(entry := space[key], ChoiceParameter) else []
            if text := next((value for value in values if isinstance(value, str)), None):
                yield Fault(
                    f"space.{key}",
                    f"{text!r} is text, which this recipe cannot use; remove its quotes",
                )
    for key, known in (("optimizer", OPTIMIZERS), ("lr_schedule", LR_SCHEDULES)):
        if trial.recipe and isinstance(parameter := space.get(key), ChoiceParameter):
            for name in parameter.values:
                if str(name).lower() not in known:
                    yield Fault(f"space.{key}", f"{name!r} is not known; {suggest(name, known)}")


def _argument_faults(argument: str, space: Mapping[str, Parameter]) -> Iterator[str]:
    found = placeholders(argument)
    if sum(style == "each" for _, style in found) > 1:
        yield "an argument can hold only one {name:each}"
    for name, style in found:
        if name not in space and name not in BUILT_IN:
            fix = f"{suggest(name, space)} (write {{{{{name}}}}} for plain braces)"
            yield f"{{{name}}} is not a parameter; {fix}"
        elif style in ("flag", "each"):
            parameter = space.get(name)
            values = parameter.values if isinstance(parameter, ChoiceParameter) else [0]
            kind, words = (bool, "true or false") if style == "flag" else (list, "a list")
            if not all(isinstance(value, kind) for value in values):
                yield f"{{{name}:{style}}} needs each value of {name} to be {words}"


def command_warnings(trial: TrialSpec, space: Mapping[str, Parameter]) -> Iterator[str]:
    """Yield warnings for braces that look like a placeholder but are passed on as they are."""
    for argument in trial.command or []:
        for name, style in re.findall(rf"(?<![${{])\{{({NAME}):([\w.%]+)\}}", argument):
            if name in space and style not in STYLES:
                yield (
                    f"trial.command: {{{name}:{style}}} is passed on as it is; write {{{name}}}, "
                    f"or after the colon one of {', '.join(STYLES)}"
                )


def unread_parameters(trial: TrialSpec, space: Mapping[str, Parameter]) -> Iterator[str]:
    """Yield warnings for parameters that a wholly built-in recipe never reads."""
    # The `metrics` function of a fine-tuning is not given the parameters either.
    if trial.recipe and (trial.is_built_in or isinstance(trial.recipe, FinetuneRecipe)):
        read = trial.recipe.parameters
        for name in space:
            if name not in read:
                yield f"space.{name}: this recipe never reads it; {suggest(name, read)}"
