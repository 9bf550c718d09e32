"""Finds the versions of Python and of the packages that most affect a trial's numbers."""

import contextlib
import platform
from importlib import metadata

_MAIN = (
    *("rungway", "torch", "numpy", "transformers", "peft", "lightning", "pytorch-lightning"),
    *("scikit-learn", "xgboost", "lightgbm", "jax", "tensorflow", "gymnasium"),
)


def package_versions() -> dict[str, str]:
    """Return the version of each that is installed, without importing it."""
    versions = {"python": platform.python_version()}
    for name in _MAIN:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
