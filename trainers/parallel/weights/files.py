"""Opening files of weights without reading them, and matching their keys to a model's names."""

import copy
import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.checkpoints.shard_files import open_safetensors
from rungway.trainers.checkpoints.shards import LazyTensor, whole

Tensors = dict[str, Tensor | LazyTensor]

_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "model.pt"),
)
_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?")
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def open_weights(source: str | os.PathLike[str], revision: str | None = None) -> Tensors:
    """Return the tensors of a file, a Hugging Face folder or a model on the hub."""
    path = Path(source).expanduser()
    if path.is_file():
        return _open_file(path)
    is_file_name = path.suffix in (".safetensors", ".pt", ".pth", ".bin")
    if path.is_dir():
        fetch: Any = path.joinpath
    elif isinstance(source, str) and _HUB_ID.fullmatch(source) and not is_file_name:
        fetch = functools.partial(_from_hub, source, revision)
    else:
        raise FileNotFoundError(f"there is no file or folder of weights at {source}")
    for name in _FILES:
        if (file := fetch(name)) is None or not file.is_file():
            continue
        if file.suffix != ".json":
            return _open_file(file)
        shards = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
        files = [fetch(shard) or Path(source, shard) for shard in shards]
        return {key: tensor for each in files for key, tensor in _open_file(each).items()}
    raise FileNotFoundError(f"{source} has no weights: none of {', '.join(_FILES)} was found")


def _from_hub(repository: str, revision: str | None, name: str) -> Path | None:
    from transformers.utils.hub import cached_file

    found = cached_file(
        repository, name, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return Path(found) if found else None


def _open_file(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        return dict(open_safetensors(path))
    with path.open("rb") as file:
        can_be_mapped = file.read(2) == b"PK"
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=can_be_mapped)
    tensors: Tensors = (
        {k: v for k, v in state.items() if isinstance(v, Tensor)} if isinstance(state, dict) else {}
    )
    if not tensors:
        raise ValueError(
            f"{path} holds no state dict; write it with torch.save(model.state_dict())"
        )
    return tensors


def as_pretrained(model: Any, stored: Mapping[str, Tensor | LazyTensor]) -> Tensors:
    """Return the tensors under a Hugging Face model's names, as `from_pretrained` would."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    state = model.state_dict()
    own = {_PEFT_WRAPPERS.sub("", name): tensor for name, tensor in state.items()}
    # The conversions that loaded the model include the user's own `key_mapping`.
    rules = [*get_model_conversion_mapping(model)]
    known = [rule.source_patterns for rule in rules]
    used = getattr(model, "_weight_conversions", None) or ()
    rules[:0] = [rule for rule in used if rule.source_patterns not in known]
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: Tensors = {}
    inputs: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        prefix = model.base_model_prefix
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if pattern is None:
            found[name] = stored[key]
        else:
            inputs.setdefault(name, []).append((key, pattern))

    def convert(first: str, target: str, box: tuple[slice, ...]) -> Tensor:
        converter: Any = copy.deepcopy(by_pattern[inputs[first][0][1]])
        for key, pattern in inputs[first]:
            converter.add_tensor(first, key, pattern, functools.partial(whole, stored[key]))
        made = converter.convert(first, model=model, config=model.config)[target]
        tensor: Tensor = made[0] if isinstance(made, list) else made
        if tensor.shape != own[target].shape:
            raise ValueError(f"the stored {target} has another shape than the model's")
        return tensor[box].to(own[target].dtype)

    for first, ((_, pattern), *_) in inputs.items():
        targets = by_pattern[pattern].target_patterns
        for target in {first.replace(targets[0], each) for each in targets} & own.keys():
            read = functools.partial(convert, first, target)
            found[target] = LazyTensor(own[target].shape, own[target].dtype, read)
    return {name: found[key] for name in state if (key := _PEFT_WRAPPERS.sub("", name)) in found}


def may_be_new(model: Any, name: str) -> bool:
    """Whether a Hugging Face model's weight is one that pretrained weights often lack."""
    body: nn.Module = model.base_model
    prefix = next(path for path, module in model.named_modules() if module is body)
    patterns = ["pooler", "mask_token", *(model._keys_to_ignore_on_load_missing or ())]
    is_head = bool(prefix) and not name.startswith(f"{prefix}.")
    return is_head or any(re.search(pattern, name) for pattern in patterns)
