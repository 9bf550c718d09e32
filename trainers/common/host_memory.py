"""How much of the host's memory this process could still take."""

import contextlib
import re
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """Return the free bytes of the machine, or of the container if that has fewer."""
    import psutil  # Workers with small checkpoints never pay for this import.

    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # With no limit, the file says "max".
        used = re.findall(r"^(?:anon|shmem) (\d+)", (_CGROUP / "memory.stat").read_text(), re.M)
        available = min(available, int((_CGROUP / "memory.max").read_text()) - sum(map(int, used)))
    return available
