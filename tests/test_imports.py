import subprocess
import sys
import tomllib
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("rungway", "torch ray pydantic numpy"),
        ("rungway.client", "torch ray pydantic numpy sqlalchemy fastapi"),
        ("rungway.result", "torch ray pydantic numpy pandas"),
        ("rungway.launch.run", "torch ray sqlalchemy fastapi"),
        ("rungway.cli.main", "torch ray pydantic sqlalchemy fastapi"),
        ("rungway.trainers.worker.main", "torch ray pydantic numpy"),
        ("rungway.service.server", "torch ray optuna"),
    ],
)
def test_heavy_libraries_stay_unloaded(module, heavy):
    code = f"import sys, {module}; print(*set(sys.argv[1:]) & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code, *heavy.split()]).strip() == b""


def test_the_wheel_has_every_package():
    root = Path(__file__).parent.parent
    build = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {name or "rungway": root / path for name, path in build["package-dir"].items()}
    folders["rungway"] /= "rungway"
    found = {
        ".".join([name, *file.parent.relative_to(folder).parts])
        for name, folder in folders.items()
        for file in folder.rglob("*.py")
    }
    assert found == set(build["packages"])
