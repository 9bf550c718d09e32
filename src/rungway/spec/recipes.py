"""The `recipe` block, and what the rest of the spec needs to know of each kind of recipe."""

import re
from abc import abstractmethod
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from rungway.common.recipe_kinds import RECIPE_KINDS, SUPERVISED, RecipeKind, recipe_kind_of
from rungway.common.usage import INFERENCE_METRICS
from rungway.spec.errors import suggest
from rungway.spec.fields import Count, Number, OneOrMore, Section, Text, one_of

OPTIMIZERS = ("sgd", "adam", "adamw", "rmsprop", "adagrad")
LR_SCHEDULES = ("constant", "cosine", "linear", "step")
_OPTIMIZING = (
    *("optimizer", "lr", "momentum", "weight_decay"),
    *("clip_norm", "lr_schedule", "warmup_steps"),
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
    "table": (),
}
LOSSES = ("cross_entropy", "mse", "l1")
POLICY_PARAMETERS = {"mlp": ("width", "depth", "activation"), "cnn": ("width",)}
_ACTING = ("discount", "reward_scale", "envs", "unroll")
_REPLAYING = (
    *("n_steps", "batch_size", "samples_per_insert", "replay_size", "min_replay_size"),
    *("priority_exponent", "importance_exponent", "target_period", "epsilon", "epsilon_alpha"),
)


def function_or(*built_in: str) -> AfterValidator:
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


_Augmentation = Annotated[Literal["flip", "crop"], one_of("flip", "crop")]
_Column = Annotated[Text, Field(min_length=1)]
_Columns = Annotated[list[_Column], OneOrMore]
_Precision = Literal["float32", "tf32", "bfloat16", "float16", "float64"]


class RecipeBase(Section):
    name: str

    @property
    def kind(self) -> RecipeKind:
        return RECIPE_KINDS[self.name]

    @property
    def is_game(self) -> bool:
        """Whether its trials play against opponents, as in a league."""
        return False

    @property
    def has_cpu_actors(self) -> bool:
        """Whether all its ranks but the first do without a GPU."""
        return False

    @property
    def paths(self) -> dict[str, str]:
        """The keys that name a file or a folder, with their values."""
        return {}

    @property
    @abstractmethod
    def functions(self) -> list[str]:
        """The user's functions that it names, each as module:function."""

    @property
    @abstractmethod
    def parameters(self) -> tuple[str, ...]:
        """The parameters that its built-in parts read."""

    @property
    @abstractmethod
    def shaping(self) -> set[str]:
        """The parameters that a checkpoint is tied to."""

    @property
    @abstractmethod
    def reported_metrics(self) -> list[str] | None:
        """All the metrics that it can report, or None if a function of the user's names some."""


class Recipe(RecipeBase):
    # Stored specs have no name for this kind, and dumping one would change their fingerprints.
    name: Literal["supervised"] = Field("supervised", exclude=True)
    model: Annotated[str, function_or(*MODEL_PARAMETERS)] = Field(
        description=f"{', '.join(MODEL_PARAMETERS)} or module:function"
    )
    data: Annotated[str, function_or(*DATA_PARAMETERS)] = Field(
        description=f"{', '.join(DATA_PARAMETERS)} or module:function"
    )
    data_dir: str | None = None
    data_file: str | None = None
    loss: Annotated[str, function_or(*LOSSES, "auto")] = "cross_entropy"
    precision: Annotated[_Precision, one_of(*get_args(_Precision))] = "float32"
    augment: Annotated[list[_Augmentation], OneOrMore] | None = None
    # These default to None, which is not dumped, so that stored specs keep their fingerprints.
    channels_last: bool | None = Field(None, description="store images with their channels last")
    fused_optimizer: bool | None = Field(None, description="use the optimizer's fused kernel")
    compile: bool | None = Field(None, description="run the model through torch.compile")
    cudnn_benchmark: bool | None = Field(None, description="let cuDNN time its convolutions")
    collate: Annotated[str, function_or()] | None = Field(
        None, description="module:function, which makes a batch of a list of items"
    )
    metrics: Annotated[str, function_or()] | None = Field(
        None, description="module:function, of the validation set's outputs and targets"
    )
    class_dim: Literal[1, -1] | None = Field(None, description="the logits' dimension of classes")
    target: _Column | None = Field(None, description="the column of a table to predict")
    validation_file: str | None = Field(None, description="by default, a fifth of the table's rows")
    ignore: _Columns | None = Field(None, description="columns that the model does not get")
    categorical: _Columns | None = Field(None, description="columns whose numbers are categories")

    @model_validator(mode="before")
    @classmethod
    def _leave_a_tables_loss_to_its_target(cls, block: object) -> object:
        if isinstance(block, dict) and block.get("data") == "table" and block.get("loss") is None:
            return block | {"loss": "auto"}
        return block

    @model_validator(mode="after")
    def _check_table(self) -> Self:
        if self.data != "table":
            own = ("target", "validation_file", "ignore", "categorical")
            if keys := [key for key in own if getattr(self, key)] + ["loss: auto"] * (
                self.loss == "auto"
            ):
                raise ValueError(f"`{keys[0]}` goes with `data: table`")
        elif not (self.data_file and self.target):
            raise ValueError("`data: table` needs `data_file`, and `target`, the column to predict")
        elif self.target in (self.ignore or ()):
            raise ValueError("the target cannot be under `ignore`; the model never gets it anyway")
        elif self.model in (*IMAGE_MODELS, *LANGUAGE_MODELS) or self.augment:
            raise ValueError("a table takes `mlp` or a model of your own, and no `augment`")
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.data_dir is not None and self.data not in ("fashion-mnist", "image-folder"):
            raise ValueError(
                "only fashion-mnist and image-folder read `data_dir`; text and table have "
                "`data_file`, and "
                "other data comes through `inputs`"
            )
        if self.data == "image-folder" and self.data_dir is None:
            raise ValueError("image-folder needs `data_dir`, with a folder in it for each class")
        if self.data != "table" and (self.data == "text") != (self.data_file is not None):
            raise ValueError("`data: text` or `data: table` and `data_file`, the path, go together")
        if self.augment and self.data == "text":
            raise ValueError("`augment` is for images, not text")
        if self.collate and ":" not in self.data:
            raise ValueError("`collate` is for your own `data`, as module:function")
        if self.class_dim and ":" not in self.model:
            raise ValueError("`class_dim` is for your own `model`, as module:function")
        is_language = self.model in LANGUAGE_MODELS
        if ":" not in self.model + self.data and is_language != (self.data == "text"):
            raise ValueError(
                f"{self.model} does not fit {self.data}; only a language model reads text"
            )
        return self

    @property
    def paths(self) -> dict[str, str]:
        named = {"data_dir": self.data_dir, "data_file": self.data_file}
        named["validation_file"] = self.validation_file
        return {key: path for key, path in named.items() if path is not None}

    @property
    def functions(self) -> list[str]:
        named = (self.model, self.data, self.loss, self.collate, self.metrics)
        return [name for name in named if name and ":" in name]

    @property
    def parameters(self) -> tuple[str, ...]:
        of_parts = MODEL_PARAMETERS.get(self.model, ()) + DATA_PARAMETERS.get(self.data, ())
        return (*_OPTIMIZING, "batch_size", "loader_workers", *of_parts)

    @property
    def shaping(self) -> set[str]:
        sizes = {"width", "depth", "heads", "tie_weights", *DATA_PARAMETERS.get(self.data, ())}
        is_built_in = self.model in MODEL_PARAMETERS
        return {"optimizer"} | sizes.intersection(self.parameters if is_built_in else ())

    @property
    def reported_metrics(self) -> list[str] | None:
        accuracy = ["val_accuracy"] * (self.loss not in ("mse", "l1"))
        return None if self.metrics else ["train_loss", "val_loss", *accuracy, *INFERENCE_METRICS]


def _id_or_function(name: str) -> str:
    if name.partition(":")[0].endswith(".py"):
        raise ValueError('name a module, not a file, as in "envs:make"')
    return name.strip()


_EnvironmentName = Annotated[
    str, Field(min_length=1, max_length=200), AfterValidator(_id_or_function)
]


class _AgentRecipe(RecipeBase):
    env: _EnvironmentName | None = Field(None, description="a Gymnasium id, or module:function")
    policy: Annotated[str, function_or(*POLICY_PARAMETERS)] = "mlp"
    frames: Count = Field(10_000, description="the frames of one step, over all actors")
    episodes: Annotated[Count, Field(le=10_000)] = Field(
        16, description="how many are played to test the agent, after each step"
    )
    central_inference: bool | None = Field(
        None, description="rank 0 chooses all actions, and the other ranks only step environments"
    )

    @property
    def has_cpu_actors(self) -> bool:
        return bool(self.central_inference)

    @property
    def functions(self) -> list[str]:
        """The user's functions, and ids such as module:Name-v0, whose module may be the user's."""
        return [name for name in (self.env, self.policy) if name and ":" in name]

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*_OPTIMIZING, *_ACTING, *POLICY_PARAMETERS.get(self.policy, ()))

    @property
    def shaping(self) -> set[str]:
        return {"optimizer", *POLICY_PARAMETERS.get(self.policy, ())}

    @property
    def reported_metrics(self) -> list[str]:
        return ["return", "frames", "frames_per_second", "policy_lag"]


class ImpalaRecipe(_AgentRecipe):
    name: Literal["impala"] = "impala"
    game: _EnvironmentName | None = Field(None, description="a PettingZoo id, or module:function")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.env is None) == (self.game is None):
            raise ValueError(
                "needs exactly one of `env`, such as CartPole-v1, and `game`, for two players"
            )
        if self.game and self.central_inference:
            raise ValueError(
                "the actors of a `game` play its opponents themselves; remove `central_inference`"
            )
        return self

    @property
    def is_game(self) -> bool:
        return self.game is not None

    @property
    def functions(self) -> list[str]:
        return [*super().functions, *([self.game] if self.game and ":" in self.game else [])]

    @property
    def parameters(self) -> tuple[str, ...]:
        playing = ("blunders",) if self.game else ()
        return (*super().parameters, "entropy_weight", "value_weight", *playing)

    @property
    def reported_metrics(self) -> list[str]:
        return [*super().reported_metrics, "entropy", "value_loss"]


class ApexRecipe(_AgentRecipe):
    key_hints: ClassVar[dict[str, str]] = {
        "game": "the impala recipe",
        **{name: f"`{name}` under `space`" for name in (*_ACTING, *_REPLAYING)},
    }
    name: Literal["apex"] = "apex"
    env: _EnvironmentName = Field(description="a Gymnasium id, or module:function")

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*super().parameters, *_REPLAYING)

    @property
    def reported_metrics(self) -> list[str]:
        return [*super().reported_metrics, "td_loss", "q_value", "replay_ratio"]


_Name = Annotated[str, Field(min_length=1)]
_Field = Literal["text", "label", "prompt", "completion", "messages"]
_BasePrecision = Literal["float32", "tf32", "bfloat16", "float64"]
_ADAPTING = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets")


class FinetuneRecipe(RecipeBase):
    key_hints: ClassVar[dict[str, str]] = {
        "data_file": "`data`",
        "max_seq_length": "`max_length`",
        **{name: f"`{name}` under `space`" for name in (*_OPTIMIZING, *_ADAPTING, "batch_size")},
    }
    name: Literal["finetune"] = "finetune"
    model: _Name = Field(description="a Hugging Face hub id, or a folder")
    revision: Text | None = Field(None, description="the model's branch, tag or commit on the hub")
    data: _Name = Field(description="a JSON Lines, CSV or Parquet file")
    validation_data: _Name | None = Field(None, description="by default, rows of `data`")
    validation_rows: Count | None = Field(None, description="how many rows to validate on")
    columns: dict[Annotated[_Field, one_of(*get_args(_Field))], Text | None] | None = Field(
        None, description="the data's own names, such as {prompt: question, completion: answer}"
    )
    epochs: Annotated[Number, Field(gt=0, le=1_000_000)] = 1.0
    max_length: Annotated[Count, Field(ge=2)] | None = Field(None, description="in tokens")
    precision: Annotated[_BasePrecision, one_of(*get_args(_BasePrecision))] = "float32"
    metrics: Annotated[str, function_or()] | None = Field(
        None, description="module:function, of the model, its tokenizer and the validation rows"
    )

    @property
    def paths(self) -> dict[str, str]:
        is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.model)
        named = {"data": self.data, "validation_data": self.validation_data}
        return {k: v for k, v in named.items() if v} | ({} if is_hub_id else {"model": self.model})

    @property
    def functions(self) -> list[str]:
        return [self.metrics] if self.metrics else []

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*_OPTIMIZING, "batch_size", *_ADAPTING)

    @property
    def shaping(self) -> set[str]:
        return {"optimizer", "lora_rank", "lora_targets"}

    @property
    def reported_metrics(self) -> list[str] | None:
        return None if self.metrics else ["train_loss", "val_loss", "val_accuracy"]


class _RecipeName(Section):
    name: Annotated[str, one_of(*RECIPE_KINDS)] | None = None


def _check_name(block: object) -> object:
    """Refuse an unknown name by itself, since nothing says what the other keys should be."""
    if isinstance(block, dict):
        _RecipeName.model_validate({"name": block.get("name")})
    return block


def _kind_tag(block: object) -> str:
    if isinstance(block, RecipeBase):
        kind = block.kind
    elif isinstance(block, dict):
        kind = recipe_kind_of(block)
    else:  # It is an error, which the model of the kind that it names explains best.
        kind = RECIPE_KINDS.get(str(block), SUPERVISED)
    return f"<{kind.name}>"


RecipeBlock = Annotated[
    Annotated[Recipe, Tag("<supervised>")]
    | Annotated[ImpalaRecipe, Tag("<impala>")]
    | Annotated[ApexRecipe, Tag("<apex>")]
    | Annotated[FinetuneRecipe, Tag("<finetune>")],
    Discriminator(_kind_tag),
    BeforeValidator(_check_name),
]
