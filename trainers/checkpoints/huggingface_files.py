"""The files that let `from_pretrained` load a downloaded checkpoint."""

import copy
import json
import sys
from collections.abc import Iterable
from typing import Any


def is_pretrained_model(module: Any) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def files_beside(model: Any, names: Iterable[str], file: str) -> dict[str, str]:
    """Return a Hugging Face model's configuration, and an index that finds its weights in `file`.

    With the index, a download needs no second copy of the weights.
    """
    if not is_pretrained_model(model):
        return {}
    config = copy.deepcopy(model.config)
    # FSDP gives a model a class of its own.
    kind = next(k for k in type(model).__mro__ if not k.__name__.startswith("FSDP"))
    config.architectures, config.dtype = [kind.__name__], model.dtype
    index = {"metadata": {}, "weight_map": dict.fromkeys(names, file)}
    files = {
        "config.json": config.to_json_string(),
        "pytorch_model.bin.index.json": json.dumps(index),
    }
    if generation := getattr(model, "generation_config", None):
        files["generation_config.json"] = generation.to_json_string()
    return files
