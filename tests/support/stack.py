"""Runs the compose files with no Docker engine.

Each container is a process tree with its own network, process ids and files, as a user that is not
root. This environment stands in for the project's image, and Debian's programs for PostgreSQL's.
"""

import contextlib
import ctypes
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import psutil
from live import Api, eventually

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join(
    [
        str(Path(sys.executable).parent),
        str(ROOT / ".tools/bin"),
        *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True),
        "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
    ]
)
_NOBODY = 65534
_CLONE_NEWNET = 0x40000000
# What the postgres image's entry point does with its two variables.
_POSTGRES = """
export PGDATA=/var/lib/postgresql/data
if [ ! -e $PGDATA/PG_VERSION ]; then
    echo "$POSTGRES_PASSWORD" > /tmp/password
    initdb -U "$POSTGRES_USER" --pwfile=/tmp/password -A scram-sha-256 -E UTF8 --no-sync
    echo 'host all all all scram-sha-256' >> $PGDATA/pg_hba.conf
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
fi
exec postgres -h '*' -k /tmp
"""


def lacking():
    """What must be installed first, if anything."""
    programs = ("docker-compose", "weed", "bwrap", "ip", "initdb")
    missing = [program for program in programs if not shutil.which(program, path=PATH)]
    return ", ".join(missing + ["root"] * bool(os.geteuid()))


def make_secrets(folder):
    subprocess.run(["make", "-s", "-f", ROOT / "Makefile", ".env"], cwd=folder, check=True)
    return folder / ".env"


def compose_config(env_file, *overrides, **variables):
    files = [f"--file={ROOT / name}" for name in ("docker-compose.yml", *overrides)]
    command = ["docker-compose", f"--env-file={env_file}", *files, "config", "--format=json"]
    made = subprocess.run(command, env={"PATH": PATH} | variables, capture_output=True, text=True)
    if made.returncode:
        raise ValueError(made.stderr)
    return json.loads(made.stdout)


def _run(command):
    subprocess.run(command.split(), env={"PATH": PATH}, check=True)


@contextlib.contextmanager
def own_network():
    """Moves this thread, and what it starts, to a namespace with a bridge and no way out."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            for command in ("link set lo up", "link add hub type bridge", "link set hub up"):
                _run(f"ip {command}")
            _run("ip address add 10.77.0.1/24 dev hub")
            yield
        finally:
            assert libc.setns(before.fileno(), _CLONE_NEWNET) == 0


def _folder(path):
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.chown(path, _NOBODY, _NOBODY)
    return path


class Container:
    def __init__(self, stack, name, service, number):
        self.name, self.service, self.address = name, service, f"10.77.0.{number}"
        self.disk = _folder(stack.folder / name)
        self.log = stack.folder / f"{name}.log"
        self._stack, self._cable = stack, f"cable{number}"
        self._process, self._is_wanted = None, False
        self.last_death = 0.0
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        _run(
            f"ip link add {self._cable} master hub up type veth peer eth0 netns {self._holder.pid}"
        )
        for command in (
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            _run(f"nsenter -t {self._holder.pid} -n ip {command}")
        self.env = {"PATH": PATH, "HOME": "/home/rungway", "LANG": "C.UTF-8"}
        _folder(self.disk / "tmp"), _folder(self.disk / "home")
        if "build" in service:
            self._do_as_the_image()
            # At Ray's own 15, whatever else runs here can starve a worker for minutes.
            self.env["RAY_worker_niceness"] = "5"
        self.env |= {k: v for k, v in service.get("environment", {}).items() if v is not None}

    def _do_as_the_image(self):
        dockerfile = (ROOT / "Dockerfile").read_text()
        self.env |= dict(re.findall(r"^ENV (\w+)=(\S+)$", dockerfile, re.MULTILINE))
        (command,) = re.findall(r"^RUN (echo .*)$", dockerfile, re.MULTILINE)
        subprocess.run(command, shell=True, cwd=self.disk / "home", check=True)
        # Either missing, and Ray would call out.
        assert self.env["RAY_USAGE_STATS_ENABLED"] == "0"
        assert (self.disk / "home/ray_bootstrap_config.yaml").read_text() == "{}\n"

    def _mounts(self):
        shared = [
            "/usr",
            "/bin",
            "/sbin",
            "/lib",
            "/lib64",
            "/etc",
            "/sys",
            sys.base_prefix,
            sys.prefix,
            ROOT,
        ]
        binds = [("--ro-bind-try", path, path) for path in shared]
        binds = [
            ("--bind", self.disk / "tmp", "/tmp"),
            ("--bind", self.disk / "home", "/home/rungway"),
            *binds,
        ]
        binds.append(("--ro-bind", self._stack.folder / "hosts", "/etc/hosts"))
        for volume in self.service.get("volumes", []):
            binds.append(
                ("--bind", _folder(self._stack.folder / volume["source"]), volume["target"])
            )
        for how, source, target in binds:
            for parent in reversed(Path(target).parents[:-1]):
                yield from ("--dir", parent)
            yield from (how, source, target)
        yield from ("--proc", "/proc", "--dev", "/dev", "--perms", "1777")
        yield from ("--size", self.service.get("shm_size", 2**26), "--tmpfs", "/dev/shm")

    def _as_user(self, command):
        return ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", *command]

    def _keep_running(self):
        command = [
            *("nsenter", "-t", self._holder.pid, "-n", "bwrap", "--die-with-parent"),
            *("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", self.name),
            *("--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"),
            *self._mounts(),
            *("--chdir", "/home/rungway"),
            *self._as_user(self.service.get("command") or ["sh", "-ec", _POSTGRES]),
        ]
        while self._is_wanted:
            with self.log.open("ab") as log:
                self._process = subprocess.Popen(
                    list(map(str, command)),
                    env=self.env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            self._process.wait()
            self.last_death = time.time() + 1  # Its processes outlive it by a moment.
            self._is_wanted &= self.service["restart"] == "unless-stopped"
            time.sleep(0.5)

    def start(self):
        self._is_wanted = True
        self._keeper = threading.Thread(target=self._keep_running, daemon=True)
        self._keeper.start()

    def kill(self):
        """Its restart policy brings it back."""
        if self._process:
            self._process.kill()

    def stop(self):
        was_wanted, self._is_wanted = self._is_wanted, False
        while was_wanted and self._keeper.is_alive():
            self.kill()
            self._keeper.join(0.1)

    def processes(self, containing=""):
        """The first is its init, and the second its command."""
        found = []
        with contextlib.suppress(psutil.Error, AttributeError):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    found += [process] * (containing in " ".join(process.cmdline()))
        return found

    def execute(self, *command):
        """As `docker compose exec`."""
        init = eventually(self.processes)[0]
        entering = ["nsenter", "-t", str(init.pid), "-m", "-u", "-i", "-n", "-p", "-r", "-w"]
        return subprocess.run(
            [*entering, *self._as_user(command)], env=self.env, capture_output=True, text=True
        )

    def wait_until_healthy(self):
        deadline = time.monotonic() + 120
        while (check := self.execute(*self.service["healthcheck"]["test"][1:])).returncode:
            assert time.monotonic() < deadline, f"{check}\n{self.log.read_text()[-3000:]}"
            time.sleep(1)

    def plug(self, is_in):
        _run(f"ip link set {self._cable} {'master hub' if is_in else 'nomaster'}")

    def close(self):
        self.stop()
        self._holder.communicate()


class Stack(Api):
    def __init__(self, *overrides, **variables):
        """An override is the name of a compose file, or a dict in place of one."""
        with contextlib.ExitStack() as cleanup:
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            files = list(overrides)
            for at, override in enumerate(overrides):
                if isinstance(override, dict):
                    files[at] = self.folder / f"override{at}.yml"
                    files[at].write_text(json.dumps(override))
            self.services = compose_config(make_secrets(self.folder), *files, **variables)[
                "services"
            ]
            self.token = self.services["service"]["environment"]["RUNGWAY_TOKEN"]
            cleanup.enter_context(own_network())
            self._cleanup, self.containers, self._clients = cleanup, {}, {}
            for name, service in self.services.items():
                for _ in range(service.get("deploy", {}).get("replicas", 1)):
                    self.add(name)
            self._bring_up()
            self._cleanup = cleanup.pop_all()

    def add(self, service):
        """A container that is not started yet."""
        count = sum(name.rstrip("0123456789") == service for name in self.containers)
        name = f"{service}{count + 1}" if "deploy" in self.services[service] else service
        made = Container(self, name, self.services[service], len(self.containers) + 2)
        self._cleanup.callback(made.close)
        self.containers[name] = made
        hosts = [f"{container.address} {name}\n" for name, container in self.containers.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))
        return made

    def _bring_up(self):
        for depends in (False, True):
            wave = [c for c in self.containers.values() if ("depends_on" in c.service) == depends]
            for container in wave:
                container.start()
            for container in wave:
                container.wait_until_healthy()

    def url_of(self, name):
        (port,) = self.containers[name].service["ports"]
        return f"http://{self.containers[name].address}:{port['target']}"

    @property
    def published(self):
        return [name for name, container in self.containers.items() if "ports" in container.service]

    def ready(self):
        """The services that say that they are."""
        found = []
        for name in self.published:
            with contextlib.suppress(httpx.TransportError):
                answer = self._client(name).get(f"{self.url_of(name)}/healthz?ready=1", timeout=1)
                found += [name] * (answer.status_code == 200)
        return found

    def _client(self, name):
        if name not in self._clients:
            self._clients[name] = httpx.Client(
                base_url=f"{self.url_of(name)}/api/v1",
                headers={"Authorization": f"Bearer {self.token}"},
                limits=httpx.Limits(max_keepalive_connections=0),
                trust_env=False,
                timeout=30,
            )
        return self._clients[name]

    @property
    def api(self):
        return self._client(eventually(self.ready, 120)[0])

    def cli(self, *arguments):
        """As a user on the host runs it."""
        env = {"PATH": PATH, "RUNGWAY_HOME": str(self.folder / "user"), "RUNGWAY_TOKEN": self.token}
        env["RUNGWAY_URL"] = ",".join(map(self.url_of, self.published))
        done = subprocess.run(["rungway", *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def close(self):
        for name in self.published:  # pytest shows this if the test failed.
            lines = self.containers[name].log.read_text().splitlines()[-60:]
            print(
                name,
                *(line[:400] for line in lines if "cluster has" not in line),
                sep="\n",
                file=sys.stderr,
            )
        self._cleanup.close()
