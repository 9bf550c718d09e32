"""The environment variables that a trial sees, and masking its secrets in stored text."""

import math
import os
import sys
from collections.abc import Container, Iterable, Mapping
from typing import Any

from rungway.common.storage import OWN_BUCKET
from rungway.common.variables import is_inherited
from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.spec import ResourcesView, WorkerSpec

USER_HOME = "RUNGWAY_USER_HOME"
"""Holds the user's real HOME, since embedded Ray runs under another one."""

_STORAGE_PREFIXES = ("FSSPEC_", "AWS_", "GOOGLE_", "AZURE_", OWN_BUCKET)
_THREAD_COUNTS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"),
    "LOKY_MAX_CPU_COUNT",
)
# Otherwise glibc returns the activations' memory after each batch, and faults it in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
_SHORTEST_SECRET = 4  # Masking anything shorter would garble the output.


def trial_environment(
    spec: WorkerSpec, own: Mapping[str, str], storage_url: str = ""
) -> dict[str, str]:
    """Return the variables of a spec's trials, given those of this process."""
    named = (*spec.inputs.values(), *spec.trial.recipe.values())
    stores = [url for url in named if isinstance(url, str) and _is_a_store(url)]
    env = base_environment(spec.resources, own, next(iter(stores), storage_url), spec.secrets)
    if spec.trial.recipe:
        env |= _KEEP_FREED_MEMORY
    if 0 < spec.resources.gpus < 1:  # By default, these take most of a GPU as they start.
        env.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        env.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return env | dict(spec.env)


def base_environment(
    resources: ResourcesView,
    own: Mapping[str, str],
    storage_url: str,
    secrets: Container[str] = (),
) -> dict[str, str]:
    """Return the variables that any trial with these resources gets."""
    for_storage = _STORAGE_PREFIXES if _is_a_store(storage_url) else ()
    env = {
        name: value
        for name, value in own.items()
        if is_inherited(name) or name.startswith(for_storage) or name in secrets
    }
    if USER_HOME in own:
        env["HOME"] = own[USER_HOME]
    # `python` in a command is the worker's own, whether or not its environment was activated.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), own.get("PATH", os.defpath)])
    env["PYTHONHASHSEED"] = "0"
    threads = resources.threads or max(1, math.floor(resources.cpus))
    env |= dict.fromkeys(_THREAD_COUNTS, str(threads))
    if not resources.gpus:
        env["CUDA_VISIBLE_DEVICES"] = ""
    else:  # Ray and NVML number the GPUs this way, but CUDA would put the fastest first.
        env.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return env


def _is_a_store(url: str) -> bool:
    return "://" in url and not url.startswith(("file://", "http://", "https://"))


def require_secrets(spec: WorkerSpec) -> None:
    if missing := [name for name in spec.secrets if name not in os.environ]:
        raise LoadError(f"secrets: {', '.join(missing)} is not set where the workers run")


class Redactor:
    """Replaces the values of secrets in text with their names."""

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
        """Mask the secrets in every string of a JSON value."""
        if isinstance(value, dict):
            return {self(key): self.within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.within(item) for item in value]
        return self(value) if isinstance(value, str) else value
