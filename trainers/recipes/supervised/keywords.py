"""Batches that are dicts: what the model gets of them, and their loss."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rungway.trainers.parallel.batches import Batch
from rungway.trainers.parallel.task import LOSSES, Loss, logits_of, output_named


def separator_for(model: nn.Module) -> Callable[[Batch], Batch]:
    """Return what turns a dict into two: the keys that the model takes, and the others."""
    parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def separate(batch: Mapping[str, Any]) -> Batch:
        given = {key: value for key, value in batch.items() if takes_any or key in parameters}
        if not given:
            raise TypeError(
                f"a dict is given to the model as keyword arguments, but its `forward` takes "
                f"({', '.join(parameters)}) and the batch has the keys {list(batch)}"
            )
        return given, {key: value for key, value in batch.items() if key not in given}

    return separate


def rejoined(batch: Batch) -> dict[str, Any]:
    return {**batch[0], **batch[1]}


@dataclass(frozen=True)
class KeywordLoss(Loss):
    """The model's own loss, a built-in one of the logits and `labels`, or the user's."""

    shift: int | None = 0
    """How far each label lies after its logits: 1 for a causal model. None if it is not known."""

    @property
    def is_built_in(self) -> bool:
        return False

    def of_batch(self, outputs: Any, batch: Batch) -> Any:
        whole = rejoined(batch)
        if self.function not in LOSSES.values():
            return self(outputs, whole)
        if (own := self.models_own(outputs)) is not None:
            return own
        if "labels" not in whole:
            raise ValueError(
                f"the model returns no `loss`, and the batch has no `labels`, only {list(whole)}; "
                "rename its targets, or give the recipe a `loss` of your own"
            )
        return self(outputs, whole["labels"])

    def models_own(self, outputs: Any) -> Any:
        """Return the loss that the model computed, unless the spec names another."""
        if self.function is not nn.functional.cross_entropy:
            return None
        is_number = isinstance(outputs, Tensor) and not outputs.ndim
        return outputs if is_number else output_named(outputs, "loss")

    def hits_in(self, outputs: Any, batch: Batch) -> Tensor | None:
        logits, labels = logits_of(outputs), rejoined(batch).get("labels")
        if self.shift is None or logits is None or labels is None:
            return None
        return self.hits(*self.aligned(logits, labels))

    def aligned(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if not self.shift:
            return logits, labels
        time = 1 if self.class_dim == -1 else 2
        return logits.narrow(time, 0, logits.shape[time] - 1), labels[:, 1:]
