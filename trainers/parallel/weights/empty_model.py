"""A model that was built on the meta device: what it lacks, and where each value comes from."""

import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.checkpoints.huggingface_files import is_pretrained_model
from rungway.trainers.checkpoints.shards import LazyTensor, Region
from rungway.trainers.parallel.distributed import (
    all_agree,
    broadcast_from_rank_zero,
    own_rank,
    world_size,
)
from rungway.trainers.parallel.tracing.skeleton import absent, is_absent
from rungway.trainers.parallel.weights import files
from rungway.trainers.parallel.weights.initialization import Initialization, NoValues

Source = str | os.PathLike[str]


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _pretrained_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost Hugging Face models, each with the prefix of its names."""
    if is_pretrained_model(module):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _pretrained_models(child, f"{prefix}{name}.")


def _restore_ties(model: nn.Module) -> None:
    """accelerate's init_empty_weights makes a new Parameter of the same storage for each tie."""
    first: dict[object, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight.is_meta:
                storage = weight.untyped_storage()._cdata
                key = storage, weight.storage_offset(), weight.shape, weight.stride()
                module._parameters[name] = first.setdefault(key, weight)


def _refuse_plain_tensors(model: nn.Module) -> None:
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta and value.is_leaf:
                raise NoValues(
                    f"{f'{path}.{name}'.lstrip('.')} was built without memory, and is neither a "
                    "parameter nor a buffer; register it as a buffer, or give it device='cpu'"
                )


class EmptyModel:
    """The tensors of a model that are still to get their values.

    Until the model is split, those weights are absent. Nothing is read before `sources`.
    """

    def __init__(self, model: nn.Module, device: torch.device, source: Source | None) -> None:
        """With a `source`, it is also read for the weights that have memory."""
        if not isinstance(source, str | os.PathLike | None):
            raise TypeError(f"`weights` is a file, a folder or a hub id, not {source!r:.60}")
        self._model, self._source = model, source
        self._seed = 0
        self._initialization: Initialization | None = None
        _restore_ties(model)
        self._names: dict[Tensor, list[str]] = {}
        for name, tensor in _tensors(model):
            self._names.setdefault(tensor, []).append(name)
        self._empty = {tensor for tensor in self._names if tensor.is_meta}
        # A tied weight is written through each of its modules, and transformers has its own rules.
        known = {t for _, inner in _pretrained_models(model) for _, t in _tensors(inner)}
        self._writes = {t: t._version for t in self._empty - known if len(self._names[t]) == 1}
        self.lacks_memory = bool(self._empty)
        if world_size() > 1 and not all_agree(len(self._empty)):
            raise ValueError(
                "only some ranks built the model without memory; build it in the same way on all"
            )
        if self.lacks_memory:
            _refuse_plain_tensors(model)
            self._seed = broadcast_from_rank_zero(zlib.crc32(torch.get_rng_state().numpy().data))
        for tensor in self._empty:
            # `.data` cannot leave the meta device, and swap_tensors refuses an RNN's weights.
            stand_in = absent(tensor.shape, tensor.dtype, device)
            stand_in = stand_in if isinstance(tensor, nn.Parameter) else stand_in.contiguous()
            torch._C._swap_tensor_impl(tensor, stand_in.requires_grad_(tensor.requires_grad))

    def sources(self, is_resumed: bool) -> files.Tensors:
        """Return by name the values, not yet read, of every tensor that is to get some.

        A resumed model needs only the buffers that no checkpoint has. Call it before the split.
        """
        if not (self._empty or self._source):
            return {}
        state = self._model.state_dict()
        found, pretrained = ({}, {}) if is_resumed else self._stored()
        sources: files.Tensors = {}
        for tensor, names in self._names.items():
            is_in_state = any(name in state for name in names)
            if key := next((name for name in names if name in found), None):
                if found[key].shape != tensor.shape:
                    raise ValueError(
                        f"the model's {key} has the shape {tuple(tensor.shape)}, but the stored "
                        f"one has {tuple(found[key].shape)}"
                    )
                if tensor in self._empty or self._source:
                    sources |= dict.fromkeys(names, found[key])
            elif not (is_in_state and is_resumed):
                if is_in_state and (tensor in self._empty or self._source):
                    self._require_new(names[0], pretrained)
                if tensor in self._empty:
                    self._initialization = self._initialization or Initialization(
                        self._model, self._seed
                    )
                    lazy = self._initialization.lazy(names[0], tensor, self._writes.get(tensor, 0))
                    sources |= dict.fromkeys(names, lazy)
        return sources

    def _stored(self) -> tuple[files.Tensors, dict[str, tuple[Any, Source]]]:
        """Return the stored tensors, and by prefix the Hugging Face models that they are for."""
        given = {} if self._source is None else files.open_weights(self._source)
        inner = dict(_pretrained_models(self._model))
        names = self._model.state_dict().keys()
        if given and (not inner or ("" not in inner and any(key in names for key in given))):
            return given, {}
        if given and len(inner) > 1:
            raise ValueError(
                f"{self._source} has none of this model's names, and the model has {len(inner)} "
                "Hugging Face models inside; load each with from_pretrained(device_map='meta')"
            )
        found: files.Tensors = {}
        pretrained = {}
        for prefix, model in inner.items():
            source, stored = self._source, given
            # Only from_pretrained sets this. A configuration alone also has a name_or_path.
            is_loaded = "_weight_conversions" in vars(model) and model.name_or_path
            if not given and is_loaded and any(t in self._empty for _, t in _tensors(model)):
                source = model.name_or_path
                stored = files.open_weights(source, getattr(model.config, "_commit_hash", None))
            if source:
                pretrained[prefix] = model, source
                found |= {prefix + k: v for k, v in files.as_pretrained(model, stored).items()}
        return found, pretrained

    def _require_new(self, name: str, pretrained: Mapping[str, tuple[Any, Source]]) -> None:
        """Refuse to initialize a weight that the files should have had."""
        source = None if pretrained else self._source
        for prefix, (model, own) in pretrained.items():
            if name.startswith(prefix) and not files.may_be_new(model, name.removeprefix(prefix)):
                source = own
        parts = name.split(".")
        owners = (self._model.get_submodule(".".join(parts[:n])) for n in range(len(parts)))
        pairs = zip(owners, parts, strict=True)
        is_adapter = any(part in getattr(m, "adapter_layer_names", ()) for m, part in pairs)
        if source and not is_adapter:
            raise NoValues(f"{source} has no weights for the model's {name}")
        if pretrained and not (is_adapter or own_rank()):
            print(f"{name} is not among the pretrained weights, so it is newly initialized")


def fill(
    model: nn.Module, values: Mapping[str, Tensor | LazyTensor], absent_too: bool
) -> files.Tensors:
    """Copy values into a model that is not split, and return those of the weights left absent."""
    filled, left = set(), {}
    for name, tensor in _tensors(model):
        if name not in values or tensor in filled:
            continue
        if values[name].shape != tensor.shape:
            raise ValueError(f"the checkpoint is of another model: {name} has another shape")
        if isinstance(tensor, nn.Parameter) and is_absent(tensor):
            if not absent_too:
                left[name] = values[name]
                continue
            tensor.data = tensor.data.contiguous()
        filled.add(Region.all_of(tensor.shape).copy(values[name], tensor))
    return left
