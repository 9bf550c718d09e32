"""Saving states as if they were on the host, and putting their tensors back on the devices.

`torch.save` copies each storage to the host, but labels it with its device, and `torch.load` then
needs that device. Here only the labels are changed. That reaches tensors inside any object, keeps
tied weights tied, and copies one storage at a time.

A device is recorded as its offset from the current one, since a rank may resume on another.
"""

import io
import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

Placement = dict[str, int]
"""For each storage of a file that was on a GPU, its key and that device's offset."""


def is_in_use() -> bool:
    """Whether this process has started to use a GPU."""
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def offset_of(index: int) -> int:
    cuda = sys.modules["torch"].cuda
    return int((index - cuda.current_device()) % cuda.device_count())


def device_at(offset: int) -> str:
    """Return the GPU at this offset from the current one, or the host if there is no GPU."""
    cuda = sys.modules["torch"].cuda
    if not cuda.is_available():
        return "cpu"
    return f"cuda:{(cuda.current_device() + offset) % cuda.device_count()}"


def _gpu_index(location: str) -> int | None:
    kind, _, index = location.partition(":")
    return int(index or 0) if kind == "cuda" else None


def _relabelled(record: Any, choose: Callable[[str, str], str]) -> Any:
    """Change the location in torch's record of a storage, given its key and its location."""
    if record is None or record[3] == "meta":
        return record
    return *record[:3], choose(record[2], record[3]), *record[4:]


def save(state: Any, file: Any) -> Placement:
    """Write a state with `torch.save`, so that a machine without a GPU can load it."""
    placement: Placement = {}
    sys.modules["torch"].save(state, file, pickle_module=_host_pickle(placement))
    return placement


class StateCopy:
    """A state as `torch.save` would write it, copied to the host's memory.

    It stands in for torch's archive, so it takes the time of one copy: checksums and writing come
    later, and run none of the user's code.
    """

    def __init__(self, state: Any) -> None:
        self._records: list[tuple[str, Any, int]] = []
        self._placement: Placement = {}
        serialization = sys.modules["torch"].serialization
        module = _host_pickle(self._placement)
        serialization._save(state, self, module, serialization.DEFAULT_PROTOCOL, False)

    def write_record(self, name: str, content: Any, size: int) -> None:
        # What was on a GPU has been copied already.
        is_live = name.startswith("data/") and name.removeprefix("data/") not in self._placement
        self._records.append((name, content.clone() if is_live else content, size))

    def save(self, file: Any) -> Placement:
        with sys.modules["torch"].serialization._open_zipfile_writer(file) as archive:
            for record in self._records:
                archive.write_record(*record)
        return self._placement


def _host_pickle(placement: Placement) -> Any:
    """Return a pickle module that labels all storages as the host's, and fills `placement`."""

    def on_host(key: str, location: str) -> str:
        if (index := _gpu_index(location)) is not None:
            placement[key] = offset_of(index)
        return "cpu"

    class Pickler(pickle.Pickler):
        def __init_subclass__(cls) -> None:  # torch's subclass is what writes the records.
            record: Any = cls.persistent_id
            cls.persistent_id = lambda *args: _relabelled(record(*args), on_host)  # type: ignore[method-assign]

    return types.SimpleNamespace(__name__="pickle", Pickler=Pickler)


def load(file: Path | IO[bytes], placement: Placement | None = None) -> Any:
    """Read a file of `torch.save` onto the host, or with a `placement`, to where it was."""
    import torch

    # The trial's own code wrote this file, so it may hold more than tensors.
    if placement is None or not torch.cuda.is_available():
        return torch.load(file, map_location="cpu", weights_only=False)

    def as_saved(key: str, location: str) -> str:
        offset = placement.get(key, _gpu_index(location))  # Older files name their devices.
        return "cpu" if offset is None else device_at(offset)

    class Unpickler(pickle.Unpickler):
        def load(self) -> Any:
            read = self.persistent_load
            self.persistent_load = lambda record: read(_relabelled(record, as_saved))  # type: ignore[method-assign]
            return super().load()

    module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.load(file, pickle_module=module, weights_only=False)


class _HostPickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        torch = sys.modules.get("torch")
        if not (torch and isinstance(thing, torch.Tensor) and thing.is_cuda):
            return NotImplemented
        return thing.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def dumps(value: Any) -> bytes:
    """Pickle a value with host copies of its tensors."""
    _HostPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def loads(content: bytes, onto_gpu: bool = False) -> Any:
    """Unpickle a value. Its GPU tensors go to the host, or with `onto_gpu` to the current GPU."""

    def load_storage(saved: bytes) -> Any:
        import torch

        def place(storage: Any, location: str) -> Any:
            is_wanted = onto_gpu and _gpu_index(location) is not None
            device = device_at(0) if is_wanted else "cpu"
            return torch.serialization.default_restore_location(storage, device)  # type: ignore[no-untyped-call]

        return torch.load(io.BytesIO(saved), map_location=place, weights_only=False)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_storage = (module, name) == ("torch.storage", "_load_from_bytes")
            return load_storage if is_storage else super().find_class(module, name)

    return Unpickler(io.BytesIO(content)).load()


def is_on_gpu(state: Any) -> bool:
    """Whether any tensor in a state is on a GPU."""
    if not is_in_use():
        return False
    torch, places = sys.modules["torch"], set()

    class Finder(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            if not isinstance(thing, torch.Tensor):
                return None
            places.add(thing.device.type)
            return 0

    Finder(io.BytesIO()).dump(state)
    return "cuda" in places
