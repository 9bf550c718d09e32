"""One forward and backward pass of the base, for the examples of one or more adapters."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rungway.trainers.data.models import sharing_weights
from rungway.trainers.parallel.counting import IGNORED
from rungway.trainers.parallel.devices import upload
from rungway.trainers.parallel.task import widened
from rungway.trainers.recipes.finetune.adapter import Adapter, Targets
from rungway.trainers.recipes.finetune.examples import Examples, Indices
from rungway.trainers.recipes.finetune.layers import AdaptedLayers, Route
from rungway.trainers.recipes.finetune.unpadding import Unpadding

# The loss works through the logits in pieces of so many values, which on a CPU stay in the cache.
_LOGITS_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}


class MicroBatch(NamedTuple):
    """Some examples of one adapter."""

    adapter: Adapter
    indices: Indices
    weight: float = 0
    """What each label counts for in the update's mean loss. It is 0 in validation."""
    dropout_seed: int | None = None


class AdaptedModel:
    """A copy of the base that shares its weights, and trains adapters that are not part of it."""

    def __init__(self, targets: Targets, unpads: bool) -> None:
        """Without `unpads`, a pass computes its padding too, and takes only one micro-batch."""
        self.unpads = unpads
        self._model = model = sharing_weights(targets.base)
        self.device: torch.device = model.device
        model.config.get_text_config().use_cache = False
        self._unpadding = unpadding = Unpadding(model) if unpads else None
        self._layers = AdaptedLayers(
            model, targets, lambda: unpadding is not None and unpadding.is_inside
        )
        self._labelled: Tensor | None = None
        if not targets.classes:
            model.get_output_embeddings().register_forward_pre_hook(self._only_labelled)

    def _only_labelled(self, head: nn.Module, args: tuple[Tensor]) -> Tensor:
        """Spare the prompts and the padding their logits, which cost a third of a small model."""
        assert self._labelled is not None
        return args[0].flatten(0, 1).index_select(0, self._labelled)[None]

    def logits(self, examples: Examples, batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        """Return a row of logits for each label of these micro-batches, and the labels."""
        batch = examples.batch(np.concatenate([each.indices for each in batches]))
        tokens, is_real, labels = batch["input_ids"], batch["attention_mask"], batch["labels"]
        if examples.classes is None:  # An example's last token predicts nothing.
            tokens, is_real, labels = tokens[:, :-1], is_real[:, 1:], labels[:, 1:].flatten()
            labelled = (labels != IGNORED).nonzero().flatten()
            labels, self._labelled = labels[labelled], upload(labelled, self.device)
        masks = torch.split(is_real, [len(each.indices) for each in batches])
        self._layers.routes = [
            Route(each.adapter, len(mask), int(mask.sum()), self._generator(each.dropout_seed))
            for each, mask in zip(batches, masks, strict=True)
        ]
        unpadding: Any = self._unpadding and self._unpadding.of(is_real, self.device)
        # No causal token sees the padding after it, and masking that could leave a window empty.
        is_seen = torch.ones_like(is_real) if examples.classes is None else is_real
        inputs = {"input_ids": tokens, "attention_mask": is_seen}
        try:
            with unpadding or contextlib.nullcontext():
                outputs = self._model(**{k: upload(v, self.device) for k, v in inputs.items()})
        finally:
            self._layers.routes = ()
        logits: Tensor = outputs.logits
        return logits.view(len(labels), logits.shape[-1]), upload(labels, self.device)

    def _generator(self, seed: int | None) -> torch.Generator | None:
        return None if seed is None else torch.Generator(self.device).manual_seed(seed)

    def run(self, examples: Examples, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Return each micro-batch's summed loss and number of hits, without waiting for them.

        Micro-batches with a `weight` add their gradients to their adapters'.
        """
        trains = bool(batches[0].weight)
        with torch.set_grad_enabled(trains):
            logits, labels = self.logits(examples, batches)
        counts = [examples.count_labels(each.indices) for each in batches]
        scores, sums = logits.detach(), []
        for each, own, wanted in zip(
            batches, torch.split(scores, counts), torch.split(labels, counts), strict=True
        ):
            is_hit = own.argmax(1) == wanted if examples.classes is not None else wanted[:0]
            loss = _cross_entropy(own, wanted, each.weight)
            sums.append(torch.stack([loss, is_hit.sum().to(loss.dtype)]))
        if trains:
            torch.autograd.backward(logits, scores)
        return sums


def _cross_entropy(logits: Tensor, labels: Tensor, weight: float) -> Tensor:
    """Return the summed loss. With a `weight`, overwrite the logits with their gradient.

    The logits are by far the largest tensor, and autograd would make three more like it.
    """
    rows, losses = max(_LOGITS_AT_ONCE[logits.device.type] // logits.shape[1], 1), []
    for own, wanted in zip(
        torch.split(logits, rows), torch.split(labels[:, None], rows), strict=True
    ):
        logs = widened(own).log_softmax(1)
        losses.append(right := logs.gather(1, wanted))
        if weight:
            torch.mul(logs.exp_().scatter_(1, wanted, right.expm1()), weight, out=own)
    return -torch.cat(losses).sum(dtype=torch.float64)
