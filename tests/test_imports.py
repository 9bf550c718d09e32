import subprocess
import sys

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
