"""Notices that trials in one folder save their models under one name, and so may swap them."""

import contextlib
import glob
import itertools
import os
import re

# A name with a digit is taken to hold its trial's number.
_MODEL_FILE = re.compile(r"\D*\.(pt|pth|ckpt|pkl|h5|keras|joblib|safetensors|bin)")
_MOST_ENTRIES = 500  # A data set may lie in the folder.
_saved_before: set[str] = set()


def _model_files() -> dict[str, int]:
    paths = itertools.islice(itertools.chain(glob.iglob("*"), glob.iglob("*/*")), _MOST_ENTRIES)
    found = {}
    for path in filter(_MODEL_FILE.fullmatch, paths):
        with contextlib.suppress(OSError):
            found[path] = os.stat(path).st_mtime_ns
    return found


class SharedFiles:
    """Watches the working folder, and its direct subfolders, during one trial."""

    def __init__(self) -> None:
        self._before = _model_files()

    def saved_again(self) -> str | None:
        """Return a model file that has changed during this trial, and during an earlier one."""
        saved = {path for path, time in _model_files().items() if self._before.get(path) != time}
        again = min(saved & _saved_before, default=None)
        _saved_before.update(saved)
        return again
