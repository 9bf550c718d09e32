"""One trial's LoRA adapter: its settings, its weights under PEFT's names, and its files."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rungway.trainers.checkpoints.store import SafetensorsState

CLASSES_FILE = "classes.json"
_PREFIX = "base_model.model."
_ALL = "all-linear"
_HEADS = ("classifier", "score", "pre_classifier")  # PEFT trains these whole.


def _matches(path: str, name: str) -> bool:
    return path == name or path.endswith(f".{name}")


class Targets:
    """The parts of a base model that an adapter can change."""

    def __init__(self, base: Any, classes: list[str], revision: str | None) -> None:
        self.base, self.classes, self.revision = base, classes, revision
        modules = dict(base.named_modules())
        # Weights that were made up at loading would differ at the next, unless they are saved.
        heads = {name.rpartition(".")[0] for name in base.new_weights}
        heads |= {path for path in modules if classes and any(_matches(path, n) for n in _HEADS)}
        self.heads = sorted(h for h in heads if not any(h.startswith(f"{o}.") for o in heads))
        self.layers: dict[str, nn.Linear | Conv1D] = {
            path: module
            for path, module in modules.items()
            if isinstance(module, nn.Linear | Conv1D)
            and module is not base.get_output_embeddings()
            and not any(f"{path}.".startswith(f"{head}.") for head in self.heads)
        }
        self._paths = list(modules)

    def select(self, given: object) -> list[str]:
        """Return the layers that a value of `lora_targets` names."""
        names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
        if names == [_ALL]:
            return list(self.layers)
        known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in self.layers))
        if not (names and isinstance(names, list)):
            raise ValueError(f"lora_targets must be {_ALL} or a list among {known}; got {given!r}")
        for name in names:
            if not any(_matches(path, str(name)) for path in self.layers):
                raise ValueError(f"lora_targets: this model has no layer {name!r}, but {known}")
        return [path for path in self.layers if any(_matches(path, str(name)) for name in names)]

    def short_names(self, layers: list[str]) -> list[str]:
        """Return the last part of each path, as other tools expect, unless that names more."""
        names = {path.rpartition(".")[2] for path in layers}
        named = [path for path in self._paths if path.rpartition(".")[2] in names]
        return sorted(names) if named == layers else layers


class Pair(NamedTuple):
    """The two matrices whose product, up @ down, is added to a layer's weight."""

    down: nn.Parameter
    up: nn.Parameter


def _number(params: Mapping[str, Any], name: str, default: float, below: float = math.inf) -> Any:
    value = default if params.get(name) is None else params[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < below:
        bound = f" and below {below}" if below < math.inf else ""
        raise ValueError(f"{name} must be a number of 0 or more{bound}, not {value!r}")
    return value


def whole_number(params: Mapping[str, Any], name: str, default: int) -> int:
    if (value := _number(params, name, default)) < 1 or value != int(value):
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return int(value)


class Adapter:
    """It is initialized as PEFT would, and keeps float32 even beside a base in bfloat16."""

    def __init__(
        self, targets: Targets, params: Mapping[str, Any], seed: int, device: torch.device
    ) -> None:
        self._targets = targets
        self.rank = whole_number(params, "lora_rank", 8)
        self._alpha: float = _number(params, "lora_alpha", 2 * self.rank)
        self.dropout: float = _number(params, "lora_dropout", 0.0, below=1)
        if not self._alpha:
            raise ValueError("lora_alpha must be above 0, or the adapter would have no effect")
        self.scale = self._alpha / self.rank
        dtype = torch.promote_types(targets.base.dtype, torch.float32)
        generator = torch.Generator().manual_seed(seed)

        def weight(values: Tensor) -> nn.Parameter:
            return nn.Parameter(values.detach().to(device, dtype, copy=True))

        self.pairs: dict[str, Pair] = {}
        self.weights: dict[str, nn.Parameter] = {}
        """All that trains, by its name in PEFT's file."""
        given = params.get("lora_targets")
        for path in targets.select(_ALL if given is None else given):
            layer = targets.layers[path]
            outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
            down = torch.empty(self.rank, inputs)
            nn.init.kaiming_uniform_(down, math.sqrt(5), generator=generator)
            pair = self.pairs[path] = Pair(weight(down), weight(torch.zeros(outputs, self.rank)))
            self.weights[f"{_PREFIX}{path}.lora_A.weight"] = pair.down
            self.weights[f"{_PREFIX}{path}.lora_B.weight"] = pair.up
        self.heads: dict[str, dict[str, nn.Parameter]] = {}
        for path in targets.heads:
            named = targets.base.get_submodule(path).named_parameters()
            head = self.heads[path] = {name: weight(values) for name, values in named}
            self.weights |= {f"{_PREFIX}{path}.{name}": each for name, each in head.items()}

    @property
    def bytes(self) -> int:
        """What training it takes: the weights, their gradients and two moments."""
        return 4 * sum(weight.nbytes for weight in self.weights.values())

    def config(self) -> peft.LoraConfig:
        targets, layers = self._targets, list(self.pairs)
        return peft.LoraConfig(
            task_type="SEQ_CLS" if targets.classes else "CAUSAL_LM",
            base_model_name_or_path=targets.base.name_or_path,
            revision=targets.revision,
            r=self.rank,
            lora_alpha=self._alpha,  # type: ignore[arg-type]
            lora_dropout=self.dropout,
            target_modules=targets.short_names(layers),
            fan_in_fan_out=isinstance(targets.layers[layers[0]], Conv1D),
            modules_to_save=list(targets.heads) or None,
        )

    def state_dict(self) -> SafetensorsState:
        return self.as_files({name: weight.detach() for name, weight in self.weights.items()})

    def as_files(self, weights: Mapping[str, Tensor]) -> SafetensorsState:
        """Return these values of its weights as the files that `PeftModel` loads."""
        config: Any = self.config()
        settings = config.to_dict() | {"inference_mode": True}
        beside = {"adapter_config.json": json.dumps(settings, indent=2, default=sorted)}
        if classes := self._targets.classes:
            beside[CLASSES_FILE] = json.dumps(classes)
        return SafetensorsState(weights, "adapter_model.safetensors", beside)

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        shapes = {name: weight.shape for name, weight in self.weights.items()}
        if shapes != {name: values.shape for name, values in state.items()}:
            raise ValueError("the checkpoint's adapter has another rank or other targets")
        for name, weight in self.weights.items():
            weight.copy_(state[name])

    @torch.no_grad()
    def convert_from(self, scale: float) -> None:
        """Keep the effect of weights that were trained under another scale."""
        for pair in self.pairs.values() if scale != self.scale else ():
            pair.up.mul_(scale / self.scale)

    def inside(self, base: Any) -> tuple[nn.Module, dict[str, str]]:
        """Wrap a copy of the base in a `PeftModel` that holds this adapter's own weights.

        The second result maps each weight's name in that model to its name in the file.
        """
        model = peft.get_peft_model(base, self.config())
        places: dict[nn.Parameter, str] = {}
        for path, pair in self.pairs.items():
            places[pair.down] = f"{_PREFIX}{path}.lora_A.default.weight"
            places[pair.up] = f"{_PREFIX}{path}.lora_B.default.weight"
        for path, head in self.heads.items():
            places |= {w: f"{_PREFIX}{path}.modules_to_save.default.{n}" for n, w in head.items()}
        for weight, place in places.items():
            owner, _, name = place.rpartition(".")
            setattr(model.get_submodule(owner), name, weight)
        return model, {places[weight]: name for name, weight in self.weights.items()}
