"""Loading functions that were sent by value, from a script or a notebook."""

import linecache
import pickle
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rungway.trainers.common.errors import LoadError


def receive(module_file: str, python: tuple[int, int]) -> dict[str, Any]:
    """Unpickle the functions that were sent with a module.

    The uploaded module calls this, so stored experiments rely on its name and arguments.
    """
    if sys.version_info[:2] != python:
        raise LoadError(
            "the function was sent from Python {}.{}, and the workers run {}.{}; use theirs, or "
            "put it in a file and name it as module:function".format(*python, *sys.version_info)
        )
    functions, definitions, sources = pickle.loads(
        Path(module_file).with_suffix(".pkl").read_bytes()
    )
    # Checkpoints then name the script's classes as the script does, and load on both sides.
    script = ModuleType("__main__")
    vars(script).update(definitions, __replaced__=sys.modules["__main__"])
    sys.modules["__main__"] = script
    for name, lines in sources.items():  # For tracebacks: a notebook's cells are in no file.
        linecache.cache[name] = (0, None, lines, name)
    return dict(functions)
