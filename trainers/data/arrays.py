"""A file format whose arrays are memory-mapped, so that all processes share one copy.

A file holds the arrays' bytes, then a pickle of the rest of the value, then that pickle's offset.
"""

import io
import mmap
import pickle
import sys
from typing import Any, BinaryIO

_ALIGNMENT = 64
_TAIL = 8


def is_array(value: Any) -> bool:
    """Return whether it is a tensor or a NumPy array that can be restored from its bytes alone."""
    if (torch := sys.modules.get("torch")) and value.__class__ is torch.Tensor:
        is_dense = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
        return is_dense and value.is_cpu and not value.requires_grad
    numpy = sys.modules.get("numpy")
    return bool(numpy and value.__class__ is numpy.ndarray and not value.dtype.hasobject)


class ArrayFile(pickle.Pickler):
    """Lays a value out for its file, so that `size` is known before anything is written."""

    def __init__(self, value: object) -> None:
        self._pickled = io.BytesIO()
        super().__init__(self._pickled, pickle.HIGHEST_PROTOCOL)
        self._arrays: dict[int, tuple[int, Any]] = {}
        self._end = 0
        self.dump(value)
        self.size = self._end + self._pickled.tell() + _TAIL

    def persistent_id(self, value: Any) -> object:
        if not (is_array(value) and value.nbytes):
            return None
        if id(value) not in self._arrays:
            self._arrays[id(value)] = self._end, value
            self._end += value.nbytes + -value.nbytes % _ALIGNMENT
        return self._arrays[id(value)][0], value.nbytes, value.dtype, tuple(value.shape)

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
    """Map the value in a file, copy-on-write. The arrays keep the file open, and so its lock."""
    return _Reader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)).load()
