"""The `trial` block: a function, a command or a recipe."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rungway import caps
from rungway.spec.errors import Fault, suggest
from rungway.spec.fields import OneOrMore, Section, Text, one_of
from rungway.spec.space import ChoiceParameter, Parameter
from rungway.templates import CHECKPOINT_DIR, placeholders

OPTIMIZERS = ("sgd", "adam", "adamw", "rmsprop", "adagrad")
LR_SCHEDULES = ("constant", "cosine", "linear", "step")
TRAINER_PARAMETERS = (
    *("optimizer", "lr", "momentum", "weight_decay", "batch_size"),
    *("clip_norm", "lr_schedule", "warmup_steps", "loader_workers"),
)
MODEL_PARAMETERS = {
    "mlp": ("width", "depth", "dropout", "activation"),
    "lenet": ("width", "dropout"),
    "resnet": ("width", "depth"),
    "alexnet": ("width", "dropout"),
    "transformer": ("width", "depth", "heads", "dropout", "tie_weights"),
    "lstm": ("width", "depth", "dropout"),
}
IMAGE_MODELS = ("lenet", "resnet", "alexnet")
LANGUAGE_MODELS = ("transformer", "lstm")
DATA_PARAMETERS = {
    "digits": (),
    "fashion-mnist": (),
    "image-folder": ("image_size",),
    "text": ("context",),
}
_WORDS = {"optimizer", "lr_schedule", "activation"}
LOSSES = ("cross_entropy", "mse", "l1")


def _function_or(*built_in: str) -> AfterValidator:
    def check(name: str) -> str:
        module, _, function = name.partition(":")
        if name in built_in:
            return name
        if module.endswith(".py") or "/" in module:
            dotted = module.removeprefix("./").removesuffix(".py").replace("/", ".")
            raise ValueError(f'name a module, not a file: "{dotted}:{function or "main"}"')
        if built_in and ":" not in name:
            raise ValueError(
                f"{name!r} is not built in, nor module:function; {suggest(name, built_in)}"
            )
        if not re.fullmatch(r"[\w.\-]+:[\w.]+", name):
            raise ValueError(f'must be module:function, such as "train:main"; got {name!r}')
        return name

    return AfterValidator(check)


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
        Annotated[str, Field(min_length=1, max_length=caps.METRIC_NAME_LENGTH)],
        Annotated[
            str,
            Field(min_length=1, max_length=caps.PATTERN_LENGTH),
            AfterValidator(_regular_expression),
        ],
    ],
    Field(min_length=1, max_length=caps.METRICS_PER_TRIAL),
]


_Augmentation = Annotated[Literal["flip", "crop"], one_of("flip", "crop")]


class Recipe(Section):
    model: Annotated[str, _function_or(*MODEL_PARAMETERS)] = Field(
        description=f"{', '.join(MODEL_PARAMETERS)} or module:function"
    )
    data: Annotated[str, _function_or(*DATA_PARAMETERS)] = Field(
        description=f"{', '.join(DATA_PARAMETERS)} or module:function"
    )
    data_dir: str | None = None
    data_file: str | None = None
    loss: Annotated[str, _function_or(*LOSSES)] = "cross_entropy"
    precision: Annotated[
        Literal["float32", "bfloat16", "float64"], one_of("float32", "bfloat16", "float64")
    ] = "float32"
    augment: Annotated[list[_Augmentation], OneOrMore] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.data_dir is not None and self.data not in ("fashion-mnist", "image-folder"):
            raise ValueError(
                "only fashion-mnist and image-folder read `data_dir`; text has `data_file`, and "
                "other data comes through `inputs`"
            )
        if self.data == "image-folder" and self.data_dir is None:
            raise ValueError("image-folder needs `data_dir`, with a folder in it for each class")
        if (self.data == "text") != (self.data_file is not None):
            raise ValueError("`data: text` and `data_file`, the text's path, go together")
        if self.augment and self.data == "text":
            raise ValueError("`augment` is for images, not text")
        is_language = self.model in LANGUAGE_MODELS
        if ":" not in self.model + self.data and is_language != (self.data == "text"):
            raise ValueError(
                f"{self.model} does not fit {self.data}; only a language model reads text"
            )
        return self


class TrialSpec(Section):
    function: Annotated[str, _function_or()] | None = None
    command: Annotated[list[Text], Field(min_length=1), BeforeValidator(_not_one_string)] | None = (
        None
    )
    resumable: bool = False
    metrics: _Patterns | None = None
    recipe: Recipe | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(kind is not None for kind in (self.function, self.command, self.recipe)) != 1:
            raise ValueError("needs exactly one of `function`, `command` and `recipe`")
        if self.resumable and self.command is None:
            raise ValueError("`resumable` goes with `command`; other trials resume without it")
        if self.metrics and self.command is None:
            raise ValueError("`metrics` reads a command's output; other trials report their own")
        return self

    @property
    def can_pause(self) -> bool:
        return self.command is None or self.resumable

    @property
    def is_built_in(self) -> bool:
        """Whether it runs none of the user's code."""
        recipe = self.recipe
        return recipe is not None and ":" not in recipe.model + recipe.data + recipe.loss


def _read_by(recipe: Recipe) -> tuple[str, ...]:
    return TRAINER_PARAMETERS + MODEL_PARAMETERS[recipe.model] + DATA_PARAMETERS[recipe.data]


def trial_faults(trial: TrialSpec, space: Mapping[str, Parameter]) -> Iterator[Fault]:
    for index, argument in enumerate(trial.command or []):
        field = f"trial.command.{index}"
        for name in placeholders(argument):
            if name == CHECKPOINT_DIR and name not in space:
                continue
            if name not in space:
                mend = f"{suggest(name, space)} (write {{{{{name}}}}} for plain braces)"
                yield Fault(field, f"{{{name}}} is not a parameter; {mend}")
            elif space[name].when and argument == f"{{{name}}}":
                yield Fault(
                    field,
                    f"{name} has a `when`, so this argument can vanish and strand its flag; "
                    f'join them: "--{name}={{{name}}}"',
                )
    if trial.recipe and trial.is_built_in:
        for key in sorted((space.keys() & _read_by(trial.recipe)) - _WORDS):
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


def unread_parameters(trial: TrialSpec, space: Mapping[str, Parameter]) -> Iterator[str]:
    """Warnings for parameters that a wholly built-in recipe would search in vain."""
    if trial.recipe and trial.is_built_in:
        read = _read_by(trial.recipe)
        for name in space:
            if name not in read:
                yield f"space.{name}: this recipe never reads it; {suggest(name, read)}"
