"""The files in a worker's folder through which it and its slot exchange data."""

import contextlib
import mmap
from pathlib import Path

CODE_FILE = "code.tar"
"""The experiment's code, if the slot has fetched it."""


class StepFile:
    """Holds the step that the worker is in. The slot can read it after the worker was killed."""

    _NAME, _SIZE = "step", 8

    def __init__(self, scratch: Path) -> None:
        with (scratch / self._NAME).open("w+b", buffering=0) as file:
            file.write(bytes(self._SIZE))
            self._memory = mmap.mmap(file.fileno(), self._SIZE)

    def write(self, step: int) -> None:
        self._memory[:] = step.to_bytes(self._SIZE)

    @classmethod
    def read(cls, scratch: Path) -> int:
        """Return the step that the worker was in, or 0 if it was in none."""
        with contextlib.suppress(OSError):
            return int.from_bytes((scratch / cls._NAME).read_bytes())
        return 0
