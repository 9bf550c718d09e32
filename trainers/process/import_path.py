"""The folders of the user's project that Python imports from."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

_PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")


def _entries(folder: Path, env: Mapping[str, str]) -> list[str]:
    """List the entries of PYTHONPATH, relative to the project, and then its `src/` folder."""
    given = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    entries = [os.path.normpath(folder / entry) for entry in given]
    if _has_source_layout(folder):
        entries.append(str(folder / "src"))
    return list(dict.fromkeys(entries))


def _has_source_layout(folder: Path) -> bool:
    source = folder / "src"
    if not source.is_dir() or (source / "__init__.py").exists():
        return False
    # Code that says `from src.datasets import ...` must still get the library of that name.
    names = {path.stem for path in source.iterdir() if path.is_dir() or path.suffix == ".py"}
    elsewhere = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(source)]
    hidden = {name for name in names - {"__pycache__"} if PathFinder.find_spec(name, elsewhere)}
    if not hidden:
        return True
    # A project that was installed from this same source shadows only itself.
    return len(hidden) == 1 and any(
        (folder / file).is_file() and _declares(folder / file, *hidden) for file in _PACKAGING
    )


def _declares(file: Path, package: str) -> bool:
    name = re.escape(package).replace("_", "[-_.]")
    return bool(re.search(rf"\bname\s*=\s*['\"]?{name}\b", file.read_text(errors="replace"), re.I))


def python_path_of(folder: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Return the PYTHONPATH variable for a command that runs in this folder, if it needs one."""
    entries = _entries(folder, env)
    return {"PYTHONPATH": os.pathsep.join(entries)} if entries else {}


def add_packages(packages: Sequence[str]) -> None:
    """Install a spec's `packages` if necessary, and put them at the front of `sys.path`."""
    if packages:
        from rungway.trainers.process.installing import use_packages  # Few specs have any.

        use_packages(packages)


def add_to_import_path(folder: Path) -> None:
    """Put the project's folders at the front of `sys.path`.

    Python has already resolved the relative entries of PYTHONPATH, but against another folder.
    """
    own = [entry for entry in _entries(folder, os.environ) if entry not in sys.path]
    sys.path[:0] = dict.fromkeys([str(folder), *own])
