"""A text file as a language-modelling task: each byte of its UTF-8 predicts the next."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from rungway.trainers.common.errors import LoadError

_HELD_OUT = 0.1


def read_text(path: Path) -> Tensor:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LoadError(f"trial.recipe.data_file: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    if not text or "\0" in text:
        cause = "holds NUL characters, as UTF-16 does; save it as UTF-8" if text else "is empty"
        raise LoadError(f"{path} {cause}")
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def passages(text: Tensor, context: int) -> tuple[TensorDataset, TensorDataset]:
    """Split a text into training and validation passages.

    The end of the text validates, since a random split would put neighbours on both sides.
    """
    if not isinstance(context, int) or context < 1:
        raise ValueError(f"context must be a whole number of 1 or more, not {context!r}")
    cut = len(text) - int(len(text) * _HELD_OUT)
    if len(text) - cut <= context:
        needed = round((context + 1) / _HELD_OUT)
        raise ValueError(
            f"the text has {len(text)} bytes, but a context of {context} needs {needed}"
        )
    return _cut_up(text[:cut], context), _cut_up(text[cut:], context)


def _cut_up(text: Tensor, context: int) -> TensorDataset:
    rows = text.unfold(0, context + 1, context)
    dataset = TensorDataset(rows[:, :-1], rows[:, 1:])
    vars(dataset)["classes"] = range(256)
    return dataset
