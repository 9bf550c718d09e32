"""Choosing the code of a spec that was written in Python: only the user's own modules.

A notebook often lives in a home folder, or beside its data and its results, so its whole folder
would be too large to upload and would never be the same twice.
"""

import site
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path

from rungway.common.code_files import files_in

_STANDARD = [sysconfig.get_path(kind) for kind in ("stdlib", "scripts")]


def own_modules(base: Path, named: Collection[str], left_out: Collection[Path]) -> dict[str, Path]:
    """Return the modules beside the script or notebook, and those it imported from elsewhere."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    script_path = Path(script).resolve() if script and Path(script).is_file() else None
    near = [script_path.parent] if script_path and not _is_installed(script_path) else []
    wanted: dict[Path, set[str]] = {folder: set() for folder in near or [base]}
    for folder, names in wanted.items():
        names |= {path.name for path in folder.glob("*.py") if path != script_path}
        names |= {path.parent.name for path in folder.glob("*/__init__.py")}
    for folder in (base, *near):
        wanted.setdefault(folder, set()).update(named, (f"{name}.py" for name in named))
    for path in _imported():
        wanted.setdefault(path.parent, set()).add(path.name)
    files: dict[str, Path] = {}
    for folder, names in wanted.items():
        files = files_in(folder, left_out, only=names) | files
    return files


def _imported() -> Iterator[Path]:
    """Yield the paths of the imported top-level modules that are not installed packages."""
    roots = {Path(entry).resolve() for entry in sys.path}
    for name, module in list(sys.modules.items()):
        spec = None if "." in name else getattr(module, "__spec__", None)
        if spec is None or name in ("__main__", "__mp_main__", "rungway"):
            continue
        for location in map(
            str, spec.submodule_search_locations or [spec.origin] * spec.has_location
        ):
            path = Path(location).parent.resolve() / Path(location).name
            if path.parent in roots and not _is_installed(path):
                yield path


def _is_installed(path: Path) -> bool:
    libraries = [*site.getsitepackages(), site.getusersitepackages(), *_STANDARD]
    return any(path.is_relative_to(Path(folder).resolve()) for folder in libraries)
