"""A small JSON file through which the workers of one node coordinate."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def node_registry(folder: Path, name: str) -> Iterator[dict[str, Any]]:
    """Lock the file and yield its content, to be changed in place."""
    path = folder / f"rungway-{name}-{os.getuid()}.json"
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            content: dict[str, Any] = {}
            with contextlib.suppress(ValueError):  # It is new, or its last writer was killed.
                content = json.load(file)
            yield content
            file.seek(0)
            file.write(json.dumps(content))
            file.truncate()
        finally:  # Closing would not unlock it if a data loader has been forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)
