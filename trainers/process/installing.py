"""Installs the packages that a spec lists, beside the worker's own, once for each node and list."""

import fcntl
import hashlib
import importlib
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rungway.trainers.common.errors import LoadError


def use_packages(wanted: Sequence[str]) -> None:
    """Make the packages importable here and in commands, ahead of the worker's own."""
    own = _versions(metadata.distributions())
    if not (lacking := [text for text in wanted if not _is_met(Requirement(text), own)]):
        return
    identity = repr([sorted(lacking), sorted(own.items()), sys.version, sysconfig.get_platform()])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rungway/packages"
    cache.mkdir(parents=True, exist_ok=True)
    # By the ending of that name, a thread in these packages counts as a library's.
    folder = cache / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}-packages"
    with folder.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            _install(lacking, own, folder)
    sys.path.insert(0, str(folder))
    site.addsitedir(str(folder))
    importlib.invalidate_caches()
    for name, first in (("PYTHONPATH", folder), ("PATH", folder / "bin")):
        os.environ[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))


def _versions(found: Iterable[metadata.Distribution]) -> dict[str, str]:
    named = [each for each in found if each.metadata.get_all("Name")]
    return {canonicalize_name(each.name): each.version for each in reversed(named)}


def _is_met(wanted: Requirement, versions: Mapping[str, str]) -> bool:
    version = versions.get(canonicalize_name(wanted.name))
    if version is None or wanted.url or wanted.extras:
        return False
    return wanted.specifier.contains(version, prereleases=True)


def _install(wanted: Sequence[str], own: Mapping[str, str], folder: Path) -> None:
    """Install what is wanted, and of its dependencies those that the worker lacks or has too old.

    uv would otherwise fetch every dependency again, and torch is gigabytes.
    """
    if (uv := shutil.which("uv")) is None:
        raise LoadError("packages: the workers lack uv; install Rungway's `uv` extra there")
    reused = set(own) - {canonicalize_name(Requirement(text).name) for text in wanted}
    while not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft, excluded = Path(scratch, "draft"), Path(scratch, "excluded.txt")
            excluded.write_text("\n".join(sorted(reused)))
            install = [uv, "pip", "install", "--python", sys.executable, "--target", str(draft)]
            install += ["--excludes", str(excluded), "--color=never", "--", *wanted]
            done = subprocess.run(install, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise LoadError(f"packages: uv could not install them:\n{done.stderr.strip()}")
            if outdated := reused & _unmet(draft, own):
                reused -= outdated
            elif not folder.exists():  # Another node may share this folder, and have been quicker.
                draft.rename(folder)


def _unmet(draft: Path, own: Mapping[str, str]) -> set[str]:
    """Return the dependencies of new packages that the worker's versions do not meet."""
    new = metadata.distributions(path=[str(draft)])
    needs = [Requirement(text) for each in new for text in each.requires or ()]
    return {
        canonicalize_name(need.name)
        for need in needs
        if (need.marker is None or need.marker.evaluate({"extra": ""}))
        and not need.specifier.contains(own.get(canonicalize_name(need.name), "0"), True)
    }
