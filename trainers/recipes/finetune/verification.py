"""Trying a base on a few tokens, to find whether its passes can be unpadded and shared."""

import numpy as np
import torch
from torch import Tensor

from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.memory import is_out_of_memory
from rungway.trainers.recipes.finetune.adapter import Adapter, Targets
from rungway.trainers.recipes.finetune.examples import Examples
from rungway.trainers.recipes.finetune.passes import AdaptedModel, MicroBatch

_LENGTHS = (4, 3, 3, 6)


@torch.no_grad()
def verified_model(targets: Targets, data: Examples) -> tuple[AdaptedModel, str | None]:
    """Return the model to train with, and why that one is padded, if it is."""
    padded = AdaptedModel(targets, unpads=False)
    examples = data.made_up(*_LENGTHS)
    sound, diverged = (_adapter(targets, padded.device, size) for size in (0.02, torch.nan))
    # The NaNs in the middle show any path between examples, however weak.
    batches = [
        MicroBatch(adapter, np.array(indices))
        for adapter, indices in ((sound, [0, 1]), (diverged, [2]), (sound, [3]))
    ]
    expected = padded.logits(examples, [MicroBatch(sound, np.array([0, 1, 3]))])[0]
    if not targets.classes:
        _require_causal(padded, sound, examples, expected)
    try:
        unpadded = AdaptedModel(targets, unpads=True)
        logits = unpadded.logits(examples, batches)[0]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return padded, f"{error}"[:200]
    first, _, last = torch.split(logits, [examples.count_labels(each.indices) for each in batches])
    if _agree(torch.cat([first, last]), expected):
        return unpadded, None
    return padded, "it computes something else on examples that are laid end to end"


def _adapter(targets: Targets, device: torch.device, size: float) -> Adapter:
    adapter = Adapter(targets, {"lora_rank": 1}, 0, device)
    for _, up in adapter.pairs.values():
        up.copy_(torch.arange(len(up))[:, None].sin() * size)
    return adapter


def _require_causal(model: AdaptedModel, adapter: Adapter, data: Examples, seen: Tensor) -> None:
    """Refuse a model that sees the tokens that it is to predict, as BERT does."""
    shorter = model.logits(data.made_up(2), [MicroBatch(adapter, np.array([0]))])[0]
    if not _agree(shorter, seen[:1]):
        raise LoadError(
            "trial.recipe.model: this model reads in both directions, so it can only classify; "
            "give each row a `label`, or use a causal language model"
        )


def _agree(found: Tensor, expected: Tensor) -> bool:
    is_coarse = found.dtype == torch.bfloat16 or torch.get_float32_matmul_precision() != "highest"
    error = (found.double() - expected.double()).norm() / expected.double().norm()
    return bool(error < (0.1 if is_coarse else 1e-4))
