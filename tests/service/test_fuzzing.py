"""Schemathesis against a real service of the test's own, on each database.

FUZZ_PHASES=coverage,fuzzing adds its boundary cases, which take minutes.
"""

import os
import subprocess
import sys
from pathlib import Path

from harness import FakeWorker
from specs import curve, spec

from rungway.common.settings import read_settings
from rungway.common.storage import open_storage
from rungway.service.server import Server, listen


def test_no_request_gives_a_server_error(database_url, tmp_path):
    settings = read_settings({"RUNGWAY_HOME": str(tmp_path), "RUNGWAY_DATABASE_URL": database_url})
    with Server(settings, "token", listen("127.0.0.1", 0)) as server:
        server.storage = open_storage(settings.storage_url)
        id, other = server.engine.create(spec()), server.engine.create(spec())
        worker = FakeWorker(server, id, curve)
        worker.ask(), worker.train()
        server.engine.command(id, "cancel")  # Else its events would never end.
        busy = FakeWorker(server, other, curve)
        busy.ask()
        # Made-up ids would stop at 404 or 401, so the routes are also given real ones.
        real = [
            ("^/api/v1/experiments/.*/", id, "token"),
            ("^/api/v1/experiments/.id.$", other, "token"),
            ("^/api/v1/trials/", f"{id}-0", "token"),
            ("^/api/v1/workers/", busy.id, busy.token),
        ]
        (tmp_path / "schemathesis.toml").write_text(
            'headers = { Authorization = "Bearer token" }\n'
            + "".join(
                f'[[operations]]\ninclude-path-regex = "{paths}"\n'
                f'parameters = {{ "path.id" = "{id}" }}\n'
                f'headers = {{ Authorization = "Bearer {token}" }}\n'
                for paths, id, token in real
            )
        )
        options = ["--checks=not_a_server_error", "--seed=1", "--no-color"]
        options += [
            "--max-examples=15",
            f"--phases={os.environ.get('FUZZ_PHASES', 'fuzzing')}",
            "--suppress-health-check=all",
        ]
        command = [Path(sys.executable).with_name("schemathesis"), "run", *options]
        run = subprocess.run(
            [*command, f"{server.url}/openapi.json"],
            cwd=tmp_path,
            env={},
            capture_output=True,
            text=True,
        )
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr
    print(run.stdout)
