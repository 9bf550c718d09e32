"""Seeded faults against the compose stack, while several kinds of search run on it."""

import contextlib
import json
import random
import shutil
import signal
import time
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from live import eventually
from specs import document
from stack import Stack

from rungway.wire import ENDED

LEASE_SECONDS, CHECKPOINT_SECONDS = 8, 1
SEARCHES = {
    "asha": {"scheduler": {"name": "asha", "min_steps": 3}},
    "bohb": {"scheduler": {"name": "bohb", "min_steps": 3}},
    "pbt": {
        "scheduler": {"name": "pbt", "population": 3, "interval": 9, "mutate": "x"},
        "limits": {},
    },
    "gang": {
        "scheduler": {"name": "asha", "min_steps": 9},
        "resources": {"ranks": 2},
        "limits": {"trials": 4},
    },
}
# The full run adds these. A pack trains a recipe, which writes no ledger.
HEAVY_SEARCHES = {
    "large": {
        "scheduler": {"name": "asha", "min_steps": 9},
        "space": {"x": {"type": "float", "low": 0, "high": 1}, "ballast": 34_000_000},
        "resources": {"cpus": 2},
    },
    "apply": {
        "scheduler": {"name": "asha", "min_steps": 9},
        "space": {
            "x": {"type": "float", "low": 0, "high": 1},
            "cpus": {"type": "choice", "values": [0.5, 1]},
        },
        "apply": ["cpus"],
    },
    "pack": {
        "trial": {"recipe": {"model": "mlp", "data": "digits"}},
        "metric": "val_loss",
        "space": {"lr": {"type": "float", "low": 0.001, "high": 0.01}},
        "pack": 4,
        "limits": {"trials": 27, "concurrent": 4},
    },
}
# Shorter waits than a deployment's, for Ray too, so that a fault takes seconds.
_HASTE = {
    "environment": {
        "RUNGWAY_LEASE_SECONDS": LEASE_SECONDS,
        "RUNGWAY_CHECKPOINT_SECONDS": CHECKPOINT_SECONDS,
        "RAY_health_check_period_ms": 1000,
        "RAY_health_check_timeout_ms": 3000,
        "RAY_gcs_rpc_server_reconnect_timeout_s": 15,
    }
}
_OVERRIDE = {
    "services": {
        **dict.fromkeys(("ray", "service", "standby"), _HASTE),
        "worker": _HASTE | {"volumes": ["ledger:/ledger"]},
    },
    "volumes": {"ledger": None},
}


class Window(NamedTuple):
    fault: str
    start: float
    end: float


class Chaos:
    def __init__(self, seed, is_heavy=False):
        cpus, self._searches = ("5", SEARCHES | HEAVY_SEARCHES) if is_heavy else ("3", SEARCHES)
        self.stack = Stack("docker-compose.standby.yml", _OVERRIDE, WORKERS="2", WORKER_CPUS=cpus)
        self.damaged = set()  # the ids of the trials whose checkpoints were damaged
        self.luck = random.Random(seed)
        self.experiments = {}  # by the name that their trials write in the ledger
        self.windows = []
        self.seen = {}  # (trial id, step): metrics, as the service showed them along the way
        self._running = {}
        self._entries, self._read = [], 0

    def close(self):
        self.stack.close()

    def ledger(self):
        with (
            contextlib.suppress(FileNotFoundError),
            (self.stack.folder / "ledger/entries").open("rb") as file,
        ):
            file.seek(self._read)
            for line in (line for line in file if line.endswith(b"\n")):
                self._entries.append(json.loads(line))
                self._read += len(line)
        return self._entries

    def submit(self, kind, **changes):
        name, folder = f"{kind}{len(self.experiments)}", self.stack.folder / "project"
        folder.mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("chaos_trial.py"), folder / "train.py")
        spec = document(max_steps=27, env={"SEARCH": name}, seed=len(self.experiments), name=name)
        spec |= self._searches[kind] | changes
        spec["limits"] = spec["limits"] | {"retries": 100}
        (folder / "spec.yaml").write_text(json.dumps(spec))
        self.experiments[name] = self.stack.cli("submit", folder / "spec.yaml").strip()
        return self.experiments[name]

    def _progress(self):
        """Each running search's steps. It also notes what the service shows of running trials."""
        with contextlib.suppress(httpx.HTTPError):
            found = {id: self.stack.experiment(id) for id in self._running.values()}
            for id in found:
                for trial in self.stack.get(f"/experiments/{id}/trials", state="running")["items"]:
                    for step, metrics in self.stack.metrics(trial["id"]).items():
                        self.seen.setdefault((trial["id"], step), metrics)
            return found
        return None

    def _settle(self):
        """Until every search has stored another step, or has ended."""
        before = eventually(self._progress, 180)

        def have_all_moved():
            time.sleep(0.5)
            now = self._progress()
            return now and all(
                e["steps"] > before[id]["steps"] or e["state"] in ENDED for id, e in now.items()
            )

        eventually(have_all_moved, 180)

    def keep_busy(self):
        states = eventually(self._progress, 180) if self._running else {}
        for kind in self._searches:
            if kind not in self._running or states[self._running[kind]]["state"] in ENDED:
                self._running[kind] = self.submit(kind)

    def strike(self, fault):
        self.keep_busy()
        if not self.windows:
            self._settle()
        time.sleep(self.luck.random())
        start = time.time()
        getattr(self, fault)()
        if not fault.endswith(("worker", "checkpoint")):  # The next fault may overlap those.
            self._settle()
        self.windows.append(Window(fault, start, time.time()))

    def _next_to_write(self, kind, search, seconds):
        """The process behind a fresh entry of the ledger."""
        since = len(self.ledger())

        def find():
            nonlocal since
            fresh, since = self.ledger()[since:], len(self._entries)
            for entry in (e for e in fresh if e["kind"] == kind and e["search"].startswith(search)):
                for process in self.stack.containers[entry["host"]].processes("worker.main"):
                    with contextlib.suppress(OSError):
                        status = Path(f"/proc/{process.pid}/status").read_text()
                        if status.partition("NSpid:")[2].split()[1] == str(entry["pid"]):
                            return process
            return None

        return eventually(find, seconds, longest_pause=0.05)

    def _hit_a_worker(self, kind, blow, delay=0.0):
        states = eventually(self._progress, 180)
        training = [k for k, id in self._running.items() if states[id]["counts"]["running"]]
        training = [kind for kind in training if kind != "pack"]
        try:
            victim = self._next_to_write(kind, self.luck.choice(training or [""]), 5)
        except AssertionError:  # That search has just ended, or waits for a worker.
            self.keep_busy()
            victim = self._next_to_write(kind, "", 120)
        time.sleep(delay)
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(blow)

    def _node(self):
        return self.stack.containers[self.luck.choice(["worker1", "worker2"])]

    def _active(self):
        return self.stack.containers[eventually(self.stack.ready, 120)[0]]

    def _cut(self, container):
        """For less than a lease, or for more."""
        container.plug(False)
        time.sleep(self.luck.choice([0.3, 2]) * LEASE_SECONDS)
        container.plug(True)

    # The faults

    def kill_worker(self):
        self._hit_a_worker("step", signal.SIGKILL)

    def freeze_worker(self):
        self._hit_a_worker("step", signal.SIGSTOP)

    def kill_in_checkpoint(self):
        """While it is written, while it is uploaded, or before it is reported."""
        self._hit_a_worker("saving", signal.SIGKILL, self.luck.uniform(0, 0.06))

    def kill_pack_worker(self):
        for node in ("worker1", "worker2"):
            for process in self.stack.containers[node].processes("worker.main torch"):
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def damage_checkpoint(self):
        """Cut a file short in each checkpoint that waits at a rung of the ASHA search."""
        paused = []
        with contextlib.suppress(httpx.HTTPError):
            records = self.stack.get(f"/experiments/{self._running['asha']}/records")["items"]
            paused = [each for each in records if each["state"] == "paused"]
        self.damaged.update(each["id"] for each in paused)
        keys = [each["checkpoint_url"].removeprefix("s3://rungway/") for each in paused]
        self.in_storage(
            f"[storage.write(k + '/state.pkl', b'cut') for k in {keys} if storage.exists(k)]"
        )

    def in_storage(self, code):
        """Run code that has the `storage`, and return what it printed."""
        opening = (
            "from rungway.common.storage import open_storage as o; storage = o('s3://rungway')"
        )
        return self.stack.containers["service"].execute("python", "-c", f"{opening}; {code}").stdout

    def slow_storage(self):
        """It takes two leases to answer, without ever refusing."""
        server = self.stack.containers["storage"].processes("weed server")[-1]
        server.suspend()
        time.sleep(2 * LEASE_SECONDS)
        server.resume()

    def kill_service(self):
        self._active().kill()

    def freeze_service(self):
        frozen = self._active()
        process = frozen.processes("rungway serve")[1]
        process.suspend()
        eventually(lambda: set(self.stack.ready()) - {frozen.name}, 180)
        process.resume()

    def kill_node(self):
        self._node().kill()

    def kill_head(self):
        before = self._node_ids()
        self.stack.containers["ray"].kill()
        eventually(lambda: len(self._node_ids() - before) == 2, 180)

    def _node_ids(self):
        return {node["id"] for node in self.stack.get("/cluster")["nodes"] if node["cpus"]}

    def restart_postgres(self):
        postgres = self.stack.containers["postgres"]
        postgres.kill() if self.luck.random() < 0.5 else postgres.processes()[1].send_signal(
            signal.SIGINT
        )
        time.sleep(1)

    def cut_node(self):
        self._cut(self._node())

    def cut_service(self):
        self._cut(self._active())

    def cut_postgres(self):
        self._cut(self.stack.containers["postgres"])

    def cut_storage(self):
        self._cut(self.stack.containers["storage"])
