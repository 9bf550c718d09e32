"""Measurements that are kept in the storage, for all workers on the same kind of hardware."""

import contextlib
import functools
import hashlib
import json
import operator
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rungway.common.storage import PROFILES, Storage

_FORMAT = 1


@functools.cache
def hardware() -> str:
    names: list[str] = []
    with contextlib.suppress(FileNotFoundError):
        names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} CPUs"


class Profiles:
    """Reads and writes stored measurements. Without a storage, it finds and keeps nothing."""

    def __init__(
        self,
        storage: Storage | None = None,
        retry: Callable[[Callable[[], Any]], Any] = operator.call,
    ) -> None:
        self._storage = storage
        self._retry = retry

    def read(self, kind: str, subject: str) -> Any:
        """Return a stored measurement, or None if there is none that this release can read."""
        if storage := self._storage:
            with contextlib.suppress(FileNotFoundError, ValueError):
                stored = json.loads(self._retry(lambda: storage.read(_key(kind, subject))))
                return stored["findings"] if stored["format"] == _FORMAT else None
        return None

    def write(self, kind: str, subject: str, findings: object) -> None:
        if storage := self._storage:
            content = json.dumps({"format": _FORMAT, "subject": subject, "findings": findings})
            self._retry(lambda: storage.write(_key(kind, subject), content.encode()))


def _key(kind: str, subject: str) -> str:
    return f"{PROFILES}/{kind}/{hashlib.sha256(subject.encode()).hexdigest()[:24]}.json"
