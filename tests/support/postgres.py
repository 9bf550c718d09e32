"""A throwaway PostgreSQL server, from the binaries that Debian's package installs."""

import contextlib
import glob
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import uuid

import pytest


def need(present, what):
    """CI installs everything, so there a missing part is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install {what} to run this test")


def free_port():
    """Below the range that the system hands out, so that it stays free; above Ray's workers'."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Postgres:
    def __init__(self):
        found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
        need(found[-1], "postgresql")
        self._bin = os.path.dirname(found[-1])
        self._folder = tempfile.mkdtemp(prefix="rungway-pg-", dir="/tmp")
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self._folder, self._user)
        self._port = free_port()
        self._run("initdb", "-U", "rungway", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
        self._start("start")

    def _run(self, program, *arguments):
        command = [f"{self._bin}/{program}", "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL)

    def _start(self, verb):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder}"
        self._run("pg_ctl", "-w", "-o", options, "-l", f"{self._folder}/log", verb)

    def restart(self):
        self._start("restart")

    def new_database(self):
        import psycopg  # A GPU host that runs only its own tests may lack libpq.

        server = f"postgresql://rungway@127.0.0.1:{self._port}"
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def close(self):
        self._run("pg_ctl", "-m", "immediate", "stop")
        shutil.rmtree(self._folder)
