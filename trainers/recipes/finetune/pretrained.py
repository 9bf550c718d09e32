"""Loading a pretrained model and its tokenizer."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.models import auto

from rungway.trainers.common.errors import LoadError
from rungway.trainers.recipes.finetune.options import FinetuneOptions

_DEFAULT_LENGTH = 1024
_DTYPES = {"bfloat16": torch.bfloat16, "float64": torch.float64}
_NOISE = re.compile("dropout|pdrop|layerdrop|drop_path|jitter")


class Pretrained:
    """A model on the hub or in a folder. Its weights are read only by `load`."""

    def __init__(self, options: FinetuneOptions) -> None:
        is_folder = os.path.isdir(options.model)
        self.name = os.path.realpath(options.model) if is_folder else options.model
        self.revision = options.revision
        self.dtype = _DTYPES.get(options.precision, torch.float32)
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        if os.path.isabs(self.name) and not is_folder:
            raise LoadError(f"trial.recipe.model: the workers have no folder {self.name}")
        with self._explained():
            config = self._config()
            self.tokenizer: Any = auto.AutoTokenizer.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False
            )
        if config.is_encoder_decoder:
            raise self._refusal("is an encoder-decoder model; tune it from a function instead")
        if getattr(config, "quantization_config", None):
            raise self._refusal("is quantized; use its plain weights, or tune it from a function")
        if len(self.tokenizer) <= len(self.tokenizer.get_added_vocab()) + 1:
            raise self._refusal("has no tokenizer; save one beside it")
        if not self.tokenizer.is_fast:
            raise self._refusal("has no tokenizer.json, which says where each token stands")
        self.classes: list[str] = [str(name) for _, name in sorted(config.id2label.items())]
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
        if (options.max_length or 0) > positions:
            raise LoadError(
                f"trial.recipe.max_length: {self.name} takes {positions} tokens at most"
            )
        usual = min(positions, self.tokenizer.model_max_length, _DEFAULT_LENGTH)
        self.max_length: int = options.max_length or usual

    def _config(self) -> Any:
        return auto.AutoConfig.from_pretrained(
            self.name, revision=self.revision, trust_remote_code=False
        )

    def _refusal(self, cause: str) -> LoadError:
        return LoadError(f"trial.recipe.model: {self.name} {cause}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())[:400]
            advice = "A private or gated model needs `secrets: [HF_TOKEN]`"
            advice = "" if os.path.isabs(self.name) else f" {advice}"
            raise self._refusal(f"cannot be loaded: {cause}{advice}") from None

    def load(self, classes: list[str], padding: int) -> nn.Module:
        """Load it frozen and without dropout: as a classifier of `classes`, if there are any.

        The model's `new_weights` names the weights that the pretrained files lack.
        """
        config = self._config()
        for part in (config, config.get_text_config()):
            rates = [k for k, v in vars(part).items() if _NOISE.search(k) and isinstance(v, float)]
            part.update(dict.fromkeys(rates, 0.0))
            part.update({"output_router_logits": False} if "output_router_logits" in part else {})
        kind: Any = auto.AutoModelForCausalLM
        if classes:
            kind = auto.AutoModelForSequenceClassification
            config.update(classifier_settings(classes, padding))
        with self._explained():
            model, loading = kind.from_pretrained(
                self.name,
                revision=self.revision,
                config=config,
                dtype=self.dtype,
                trust_remote_code=False,
                ignore_mismatched_sizes=bool(classes),
                output_loading_info=True,
            )
        resized = {name for name, *_ in loading["mismatched_keys"]}
        model.new_weights = sorted({*loading["missing_keys"], *resized})
        if model.new_weights and not classes:
            raise self._refusal(f"is no causal language model: it lacks {model.new_weights[0]}")
        _fuse_activations(model)
        frozen: nn.Module = model.requires_grad_(False).eval()
        return frozen


def classifier_settings(classes: list[str], padding: int) -> dict[str, Any]:
    """Return what a model's configuration needs to classify padded batches."""
    return {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: number for number, name in enumerate(classes)},
        "problem_type": "single_label_classification",
        "pad_token_id": padding,
    }


def _fuse_activations(model: nn.Module) -> None:
    """Replace GPT-2's GELU, which takes eight operations, by torch's one for that formula."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(module, name, nn.GELU("tanh"))
