"""Loading a large model from a mapped file, so that its weights are never in memory twice."""

import ctypes
import mmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rungway.common import size_limits

_PIECE_BYTES = 8 * size_limits.MIB


def load(path: Path) -> Any:
    """Return a file's state, whose tensors are read when they are used."""
    return torch.load(path, map_location="cpu", weights_only=False, mmap=True)


def fill(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Copy a mapped state into the model, and return one that `load_state_dict` need only check."""
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own |= dict(model.named_buffers(remove_duplicate=False))
    for name, saved in state.items():
        is_copied = _is_plain(own.get(name)) and _is_plain(saved) and saved.is_contiguous()
        if is_copied and saved.ndim and own[name].shape == saved.shape:
            state[name] = own[name].detach()
            _copy_in_pieces(state[name], saved)
    return state


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_quantized)


def _copy_in_pieces(target: Tensor, mapped: Tensor) -> None:
    if target.is_contiguous():
        target, mapped = target.view(-1), mapped.view(-1)
    rows = max(_PIECE_BYTES * len(mapped) // max(mapped.nbytes, 1), 1)
    for into, piece in zip(torch.split(target, rows), torch.split(mapped, rows), strict=True):
        into.copy_(piece)
        _release(piece)


def _release(mapped: Tensor) -> None:
    """Take a tensor's pages out of this process. Using it again would read them again."""
    start = mapped.data_ptr() - mapped.data_ptr() % mmap.PAGESIZE
    length = mapped.data_ptr() + mapped.nbytes - start
    if mapped.nbytes:
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
