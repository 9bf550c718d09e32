"""A file whose arrays are mapped, not read, so that all processes share one copy in memory.

It holds the arrays' bytes, then a pickle of what surrounds them, then where that pickle starts.
"""

import io
import mmap
import pickle
import sys
from typing import Any, BinaryIO

_ALIGNMENT = 64
_TAIL = 8


def is_array(thing: Any) -> bool:
    """Whether its bytes alone bring it back."""
    if (torch := sys.modules.get("torch")) and thing.__class__ is torch.Tensor:
        is_dense = thing.layout == torch.strided and not (thing.is_quantized or thing.is_nested)
        return is_dense and thing.is_cpu and not thing.requires_grad
    numpy = sys.modules.get("numpy")
    return bool(numpy and thing.__class__ is numpy.ndarray and not thing.dtype.hasobject)


class Image(pickle.Pickler):
    """A value, laid out as its file will be."""

    def __init__(self, value: object) -> None:
        self._pickled = io.BytesIO()
        super().__init__(self._pickled, pickle.HIGHEST_PROTOCOL)
        self._arrays: dict[int, tuple[int, Any]] = {}
        self._end = 0
        self.dump(value)
        self.size = self._end + self._pickled.tell() + _TAIL

    def persistent_id(self, thing: Any) -> object:
        if not (is_array(thing) and thing.nbytes):
            return None
        if id(thing) not in self._arrays:
            self._arrays[id(thing)] = self._end, thing
            self._end += thing.nbytes + -thing.nbytes % _ALIGNMENT
        return self._arrays[id(thing)][0], thing.nbytes, thing.dtype, tuple(thing.shape)

    def write(self, file: BinaryIO) -> None:
        for offset, array in self._arrays.values():
            file.seek(offset)
            if hasattr(array, "numpy"):
                flat = array.contiguous().as_strided([array.numel()], [1])
                file.write(flat.view(sys.modules["torch"].uint8).numpy())
            else:
                file.write(array.ravel().view("uint8"))
        file.seek(self._end)
        file.write(self._pickled.getvalue() + self._end.to_bytes(_TAIL))


class _Reader(pickle.Unpickler):
    def __init__(self, mapped: mmap.mmap) -> None:
        super().__init__(io.BytesIO(mapped[int.from_bytes(mapped[-_TAIL:]) : -_TAIL]))
        self._mapped = mapped

    def persistent_load(self, place: Any) -> Any:
        import numpy

        offset, size, dtype, shape = place
        raw = numpy.frombuffer(self._mapped, numpy.uint8, size, offset)
        flat = raw if isinstance(dtype, numpy.dtype) else sys.modules["torch"].from_numpy(raw)
        return flat.view(dtype).reshape(shape)


def read(file: BinaryIO) -> Any:
    """A change to an array stays in this process. The arrays keep the file open, and its lock."""
    return _Reader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)).load()
