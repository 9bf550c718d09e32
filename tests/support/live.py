"""Real `rungway` processes on a home of their own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid

import httpx
import psutil
from specs import document, example

from rungway.client import Client
from rungway.wire import ENDED


def eventually(probe, seconds=90, longest_pause=0.5):
    """The first true answer. The deadline only keeps a failure from hanging."""
    began = time.monotonic()
    while not (answer := probe()):
        waited = time.monotonic() - began
        assert waited < seconds, "it never happened"
        time.sleep(min(max(waited / 10, 0.05), longest_pause))  # Asking slows what it waits for.
    return answer


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Api:
    """Reads a service through `self.api`."""

    def get(self, path, **query):
        return self.api.get(path, params=query).raise_for_status().json()

    def experiment(self, id):
        return self.get(f"/experiments/{id}")

    def ended(self, id):
        eventually(lambda: self.experiment(id)["state"] in ENDED, 200)
        return self.experiment(id)

    def trials(self, id):
        return self.get(f"/experiments/{id}/trials", limit=1000)["items"]

    def leaders(self, id):
        return self.get(f"/experiments/{id}/leaderboard", limit=1000)["items"]

    def metrics(self, trial):
        return {
            item["step"]: item["metrics"] for item in self.get(f"/trials/{trial}/metrics")["items"]
        }

    def logs(self, trial):
        return self.api.get(f"/trials/{trial}/logs").raise_for_status().text


class Live(Api):
    def __init__(self, folder, **variables):
        self.folder = folder
        self.home = folder / "home"
        # Trials inherit XDG_ variables, so this marks every process that the test causes.
        self._mark = f"XDG_RUNGWAY_TEST_{uuid.uuid4().hex}"
        own = {k: v for k, v in os.environ.items() if not k.startswith(("RUNGWAY_", "RAY_"))}
        self.env = own | {"RUNGWAY_HOME": str(self.home), self._mark: "1"} | variables
        self._started = []
        self.api = None

    def project(self, code=None, files=None, **changes):
        """Writes a folder with a spec and its code. Returns the spec's path."""
        folder = self.folder / f"project-{uuid.uuid4().hex[:6]}"
        folder.mkdir()
        for name, text in ({"train.py": code} if code else {}).items() | (files or {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        (folder / "spec.yaml").write_text(json.dumps(document(**changes)))
        return folder / "spec.yaml"

    def example(self, name):
        """Copies the spec of an example that has no code, and returns its path."""
        path = self.folder / f"{name}.yaml"
        path.write_text(json.dumps(example(name)))
        return path

    def start(self, *arguments, **variables):
        process = subprocess.Popen(
            [sys.executable, "-m", "rungway", *map(str, arguments)],
            env=self.env | variables,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._started.append(process)
        return process

    def cli(self, *arguments, code=0, **variables):
        return self.outcome(self.start(*arguments, **variables), code)

    def outcome(self, process, code=0):
        out, err = process.communicate(timeout=480)
        assert process.returncode == code, out + err
        return subprocess.CompletedProcess(process.args, code, out, err)

    def serve(self):
        process = self.start("serve", "--port", "0")
        assert "serving at" in process.stdout.readline(), process.stderr.read()
        self.attach()
        return process

    def service(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.home / "service.json").read_text())
        return None

    def attach(self):
        url = eventually(self.service)["url"]
        token = (self.home / "token").read_text()
        self.api = httpx.Client(
            base_url=f"{url}/api/v1",
            headers={"Authorization": f"Bearer {token}"},
            trust_env=False,
            timeout=60,
        )

    def submit(self, *arguments, **options):
        with Client(self.service()["url"], (self.home / "token").read_text()) as client:
            return client.submit(self.project(*arguments, **options))["id"]

    def processes(self, containing="", named=None):
        """The live processes that this test caused."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if self._mark in process.environ() and containing in " ".join(process.cmdline()):
                    found += [process] * (named in (None, process.name()))
        return found

    def workers(self):
        """Those that have been launched; a spare one waits in the root folder."""
        found = []
        for process in self.processes("rungway.trainers.worker.main"):
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.cwd() != "/")
        return found

    def assert_nothing_runs(self):
        deadline = time.monotonic() + 90
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not [process.cmdline() for process in left]

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.send_signal(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=30)
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
