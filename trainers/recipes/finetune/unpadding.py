"""Running a transformer's blocks on the real tokens of a padded batch, laid end to end.

The embeddings and the head still see the padded batch, so every model finds its positions and pools
its outputs in its own way. Attention is the only part of a block that must tell the examples apart.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rungway.trainers.parallel.devices import upload

_ATTENTION = "rungway_unpadded"


class _Batch:
    """Moves one batch's tensors between (examples, positions, ...) and (1, tokens, ...)."""

    def __init__(self, is_real: Tensor, device: torch.device) -> None:
        lengths, self.shape = is_real.sum(1, keepdim=True), is_real.shape
        self.lengths: list[int] = lengths.flatten().tolist()
        real = is_real.flatten().nonzero().flatten()
        # Padding repeats the example's own last token, so that another's NaN cannot reach it.
        sources = lengths.cumsum(0) - lengths + torch.arange(self.shape[1]).minimum(lengths - 1)
        self._real, self._positions, self._sources, self.is_real = (
            upload(each, device)
            for each in (real, real % self.shape[1], sources.flatten(), is_real)
        )
        self._arguments: dict[int, tuple[Tensor, Tensor]] = {}

    def unpadded(self, values: Tensor) -> Tensor:
        places = self._real if len(values) == self.shape[0] else self._positions
        return values.flatten(0, 1).index_select(0, places)[None]

    def padded(self, values: Tensor) -> Tensor:
        return values[0].index_select(0, self._sources).view(*self.shape, *values.shape[2:])

    def argument(self, value: Any) -> Any:
        """Unpad what a block is given for each position, such as the rotary embeddings."""
        if type(value) is tuple:
            return tuple(map(self.argument, value))
        if not isinstance(value, Tensor) or value.ndim > 3:
            return value
        if value.shape[:2] not in (self.shape, (1, self.shape[1])):
            return value
        if id(value) not in self._arguments:  # Every block gets the same ones.
            self._arguments[id(value)] = value, self.unpadded(value)
        return self._arguments[id(value)][1]


_running: ContextVar[_Batch] = ContextVar("batch")


def _mask(**arguments: Any) -> Tensor | None:
    """Make the mask of one example without padding. It is None unless attention has a window."""
    arguments.update(batch_size=1, attention_mask=None)
    return sdpa_mask(**arguments)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **named: Any
) -> tuple[Tensor, None]:
    """Attend within each example. The tensors are (1, heads, tokens, features)."""
    batch, tensors = _running.get(), (query, key, value)
    if query.device.type == "cpu":
        outputs = []
        pieces = (torch.split(each, batch.lengths, 2) for each in tensors)
        for length, queries, keys, values in zip(batch.lengths, *pieces, strict=True):
            own = None if mask is None else mask[..., :length, :length]
            outputs.append(sdpa_attention_forward(module, queries, keys, values, own, **named)[0])
        return torch.cat(outputs, 1), None
    # On a GPU, a kernel for each example would take longer than the padding does.
    query, key, value = (batch.padded(each.transpose(1, 2)).transpose(1, 2) for each in tensors)
    is_causal = named.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        is_key = batch.is_real[:, None, None]
        mask = is_key if mask is None else mask & is_key
    return batch.unpadded(sdpa_attention_forward(module, query, key, value, mask, **named)[0]), None


AttentionInterface.register(_ATTENTION, _attend)
AttentionMaskInterface.register(_ATTENTION, _mask)


class Unpadding:
    """Hooks into a model's blocks. Whether the model still computes the same must be checked."""

    def __init__(self, model: Any) -> None:
        self.is_inside = False
        """Whether a block is running."""
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        if not lists or not model.is_backend_compatible():
            raise ValueError("its attention cannot be replaced")
        blocks = max(lists, key=lambda each: sum(map(torch.numel, each.parameters())))
        model.set_attn_implementation(_ATTENTION)
        for block in blocks:
            block.register_forward_pre_hook(self._enter, with_kwargs=True)
        blocks[-1].register_forward_hook(self._leave)

    @contextlib.contextmanager
    def of(self, is_real: Tensor, device: torch.device) -> Iterator[None]:
        """Wrap the forward pass of a batch. `is_real` is its attention mask, on the host."""
        token = _running.set(_Batch(is_real.bool(), device))
        try:
            yield
        finally:
            _running.reset(token)
            self.is_inside = False

    def _enter(self, block: nn.Module, args: Any, named: dict[str, Any]) -> tuple[Any, Any]:
        batch, (hidden, *others) = _running.get(), args
        hidden, self.is_inside = hidden if self.is_inside else batch.unpadded(hidden), True
        named = {name: batch.argument(value) for name, value in named.items()}
        return (hidden, *map(batch.argument, others)), named

    def _leave(self, block: nn.Module, args: Any, outputs: Any) -> Any:
        batch, self.is_inside = _running.get(), False
        if isinstance(outputs, tuple):
            return batch.padded(outputs[0]), *outputs[1:]
        return batch.padded(outputs)
