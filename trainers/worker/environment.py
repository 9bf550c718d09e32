"""The variables that a trial sees, and keeping its secrets out of what is stored."""

import math
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from rungway.common.variables import is_inherited
from rungway.trainers.common.errors import LoadError

USER_HOME = "RUNGWAY_USER_HOME"
"""Embedded Ray runs under another HOME; this holds the real one."""

_STORAGE_PREFIXES = ("FSSPEC_", "AWS_", "GOOGLE_", "AZURE_")
_THREAD_COUNTS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"),
    "LOKY_MAX_CPU_COUNT",
)
# Or glibc gives the activations back after each batch, and faults them in again for the next.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
_SHORTEST_SECRET = 4  # Masking anything shorter would garble the output.


def trial_environment(
    spec: Mapping[str, Any], own: Mapping[str, str], storage_url: str = ""
) -> dict[str, str]:
    is_remote = "://" in storage_url.removeprefix("file://")
    for_storage = _STORAGE_PREFIXES if is_remote else ()
    env = {
        name: value
        for name, value in own.items()
        if is_inherited(name) or name.startswith(for_storage) or name in spec["secrets"]
    }
    if USER_HOME in own:
        env["HOME"] = own[USER_HOME]
    # `python` in a command is the worker's own, whether or not its environment was activated.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), own.get("PATH", os.defpath)])
    env["PYTHONHASHSEED"] = "0"
    threads = spec["resources"].get("threads") or max(1, math.floor(spec["resources"]["cpus"]))
    env |= dict.fromkeys(_THREAD_COUNTS, str(threads))
    if not spec["resources"]["gpus"]:
        env["CUDA_VISIBLE_DEVICES"] = ""
    if "recipe" in spec["trial"]:
        env |= _KEEP_FREED_MEMORY
    return env | dict(spec["env"])


def require_secrets(spec: Mapping[str, Any]) -> None:
    if missing := [name for name in spec["secrets"] if name not in os.environ]:
        raise LoadError(f"secrets: {', '.join(missing)} is not set where the workers run")


class Redactor:
    def __init__(self, names: Iterable[str], env: Mapping[str, str]) -> None:
        pieces = {line: name for name in names for line in env.get(name, "").splitlines()}
        self.secrets = sorted(
            ((piece, name) for piece, name in pieces.items() if len(piece) >= _SHORTEST_SECRET),
            key=lambda secret: -len(secret[0]),
        )

    def __call__(self, text: str) -> str:
        for piece, name in self.secrets:
            text = text.replace(piece, f"[{name}]")
        return text

    def within(self, value: Any) -> Any:
        """Mask every text of a JSON value."""
        if isinstance(value, dict):
            return {self(key): self.within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.within(item) for item in value]
        return self(value) if isinstance(value, str) else value
