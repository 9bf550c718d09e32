"""Finding a model's frozen weights, and leaving them out of the files that `torch.save` writes."""

import ctypes
import hashlib
import io
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from rungway.common import frozen_tensors, size_limits
from rungway.trainers.checkpoints.tracking import Handle

_SMALLEST_TENSOR = 16 * size_limits.KIB
_SMALLEST_TOTAL = size_limits.MIB  # Below this, self-contained files are worth more than the space.


class FrozenWeights:
    """The digests of the weights that do not train, as the trial's set-up made them.

    Only bytes that still have such a digest are shared. So a frozen tensor that changes after
    all, as an average or a teacher does, is stored like any other.
    """

    def __init__(self) -> None:
        self.digests: set[str] = set()
        self.sizes: set[int] = set()

    def add(self, handles: Iterable[Handle], optimizers: Iterable[Any]) -> None:
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        optimized = {id(weight) for group in groups for weight in group["params"]}
        tensors = [
            tensor
            for model in (handle.model for handle in handles if handle.model is not None)
            for tensor in (*model.parameters(), *model.buffers())
            if not tensor.requires_grad or (optimized and id(tensor) not in optimized)
        ]
        storages = {storage.data_ptr(): storage for storage in map(_storage, tensors) if storage}
        if sum(storage.nbytes() for storage in storages.values()) >= _SMALLEST_TOTAL:
            for storage in storages.values():
                on_host = storage.cpu()
                content = (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr())
                self.digests.add(hashlib.sha256(content).hexdigest())
                self.sizes.add(on_host.nbytes())


def _storage(tensor: Any) -> Any:
    """Return a tensor's storage, or None unless it is large and holds its values in one block."""
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.nbytes < _SMALLEST_TENSOR:
        return None
    return tensor.untyped_storage()


class SplittingWriter(io.RawIOBase):
    """A file for `torch.save` that diverts the frozen tensors to `share`.

    It relies on `torch.save` writing each tensor in one call.
    """

    def __init__(
        self, rest: IO[bytes], weights: FrozenWeights, share: Callable[[str, Any], bool]
    ) -> None:
        """`share` takes a digest and its bytes, and says whether they are now stored."""
        self.gaps: list[frozen_tensors.Gap] = []
        self._rest, self._weights, self._share = rest, weights, share

    def write(self, data: Any) -> int:
        if len(data) in self._weights.sizes:
            digest = hashlib.sha256(data).hexdigest()
            if digest in self._weights.digests and self._share(digest, data):
                self.gaps.append(frozen_tensors.Gap(self._rest.tell(), digest))
                return len(data)
        return self._rest.write(data)


class _Placeholder:
    def __init__(self, *location: str) -> None:
        self._location = location

    def __reduce__(self) -> tuple[Any, ...]:
        return frozen_tensors.load_whole, self._location


def move_to_parts(file: Path, index: object, storage_url: str, *checkpoint: str) -> None:
    """Move a file that lacks tensors into the parts folder, and leave a placeholder that loads it.

    `index` says where they are: it is a list of gaps, or an index of shards.
    """
    (parts := file.parent / frozen_tensors.PARTS).mkdir(exist_ok=True)
    file.rename(parts / file.name)
    (parts / f"{file.name}.json").write_text(json.dumps(index))
    sys.modules["torch"].save(_Placeholder(storage_url, *checkpoint, file.name), file)
