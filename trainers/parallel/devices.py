"""Getting tensors to a device without making the host wait for it."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from rungway.trainers.parallel.batches import Batch, map_tensors

Pair = tuple[Tensor, Tensor]
BATCHES_AHEAD = 4
# These take tensors on two devices on purpose.
_ACROSS_DEVICES = ("to", "type_as", "copy_", "tensor_split", "_pack_padded_sequence")
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


def _pinned(tensor: Tensor) -> Tensor:
    return tensor.contiguous().pin_memory() if tensor.device.type == "cpu" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. The copy to a GPU goes through pinned memory, so it is queued."""
    if device.type != "cuda":
        return tensor.to(device)
    return _pinned(tensor).to(device, non_blocking=True)


def upload_batch(batch: Batch, device: torch.device) -> Batch:
    return map_tensors(lambda tensor: upload(tensor, device), batch)


def read_ahead(
    load: Callable[[Tensor], Batch], parts: Iterable[Tensor], device: torch.device
) -> Generator[Batch, None, None]:
    """Yield what `load` gives for each part on a GPU, while a thread loads and pins the next ones.

    `load` must draw no random numbers, since the thread shares the generators with the model.
    """
    index = torch.cuda.current_device() if device.index is None else device.index

    def stage(part: Tensor) -> Batch:
        return map_tensors(_pinned, load(part))

    # Pinning from a new thread would otherwise open a context on GPU 0.
    with ThreadPoolExecutor(1, "read-ahead", torch.cuda.set_device, (index,)) as reader:
        staged: deque[Future[Batch]] = deque()
        for part in parts:
            staged.append(reader.submit(stage, part))
            if len(staged) > BATCHES_AHEAD:
                yield upload_batch(staged.popleft().result(), device)
        while staged:
            yield upload_batch(staged.popleft().result(), device)


def to_channels_last(model: nn.Module) -> None:
    """Reorder the memory of a model's 4-D weights. `Module.to` would fail on any 5-D one."""
    for weight in model.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.to(memory_format=torch.channels_last)


class FollowDevice(TorchFunctionMode):
    """Copies a tensor to `device` when an operation would mix it with one that is there.

    This reaches tensors that `Module.to` cannot: those in closures, partials and global variables.
    A tensor is copied once, unless it changes. Beside float64, a float32 tensor is widened too.
    """

    def __init__(self, device: torch.device, copies: WeakTensorKeyDictionary | None = None) -> None:
        super().__init__()
        self._device = device
        self._copies = WeakTensorKeyDictionary() if copies is None else copies

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        there = [tensor for tensor in tensors if tensor.device.type == self._device.type]
        if len(tensors) < 2 or not there or name in _ACROSS_DEVICES:
            return func(*args, **kwargs)
        widens = any(tensor.dtype == torch.float64 and tensor.ndim for tensor in there)
        # A write to a copy would be lost, so leave it to torch to refuse that.
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        written = tree_leaves([args[:1] if writes else (), kwargs.get("out")])

        def follow(tensor: Tensor) -> Tensor:
            if not tensor.ndim or any(tensor is each for each in written):
                return tensor
            is_narrow = widens and tensor.dtype == torch.float32
            return self._copy(tensor, torch.float64 if is_narrow else tensor.dtype)

        args, kwargs = tree_map_only(Tensor, follow, (args, kwargs))
        return func(*args, **kwargs)

    def _copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.device.type == self._device.type and tensor.dtype == dtype:
            return tensor
        if tensor.requires_grad or tensor.is_inference():
            return tensor.to(self._device, dtype)
        key = (tensor._version, self._device, dtype)
        if tensor not in self._copies or self._copies[tensor][0] != key:
            self._copies[tensor] = key, upload(tensor, self._device).to(dtype)
        copy: Tensor = self._copies[tensor][1]
        return copy
