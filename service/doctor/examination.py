"""One run of `rungway doctor`: which checks run on which nodes, and in what order."""

import contextlib
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rungway import wire
from rungway.common import doctor
from rungway.common.doctor import failed, passed, skipped
from rungway.common.storage import Storage
from rungway.service.doctor.experiments import Cancelled, ExperimentRunner, Outcome
from rungway.service.health import HealthMonitor

_log = logging.getLogger(__name__)

NODES_SECONDS = 60

_NODES_AT_ONCE = 64
_LEAST_CPUS = 0.01
_MOST_STEPS = 1000  # A check is a step, and the function returns after its last.
_WORKER_FIX = "install the same version of Rungway on every node, and let it reach the service"
_LAYOUT_FIX = f"mend any failure above first, and keep `resources.ranks` at 1; {doctor.DEFECT_FIX}"
_LINK_FIXES = {
    "nccl between devices": "set NCCL_DEBUG=INFO where the workers start, to see the cause. If "
    "NCCL_P2P_DISABLE=1 helps, turn off ACS or the IOMMU; in a container, raise --shm-size",
    "nccl between nodes": "open all TCP ports between the nodes, and set NCCL_SOCKET_IFNAME on "
    "each to the interface that joins them. NCCL_IB_DISABLE=1 rules InfiniBand out, and "
    "NCCL_DEBUG=INFO shows the cause",
    "gloo between ranks": "set GLOO_SOCKET_IFNAME to an interface on which the node reaches itself",
    "gloo between nodes": "open all TCP ports between the nodes, and set GLOO_SOCKET_IFNAME on "
    "each to the interface that joins them",
}


class _Room(NamedTuple):
    """The CPUs and the whole GPUs of a node that the checks may use."""

    node: str
    cpus: float
    gpus: int

    @classmethod
    def of(cls, node: wire.HeldNode) -> "_Room":
        """Take what no trial is using. If that is nothing, take it all, and so wait for it."""
        busy = [holder for holder in node["holders"] if holder["trial_ids"]]
        cpus = node["cpus"] - sum(holder["cpus"] for holder in busy)
        gpus = int(node["gpus"]) - len({device for holder in busy for device in holder["devices"]})
        is_roomy = cpus >= _LEAST_CPUS * max(gpus, 2)
        return cls(node["id"], cpus if is_roomy else node["cpus"], gpus or int(node["gpus"]))


def _resources(rooms: Sequence[_Room], ranks_each: int, gpus: float) -> dict[str, Any]:
    cpus = min(1, *(math.floor(100 * room.cpus / ranks_each) / 100 for room in rooms))
    nodes = [room.node for room in rooms]
    ranks = ranks_each * len(rooms)
    return {"nodes": nodes, "ranks": ranks, "cpus": max(cpus, _LEAST_CPUS), "gpus": gpus}


class Examination:
    """Runs the checks in a thread, from the moment that it is made."""

    def __init__(self, runner: ExperimentRunner, storage: Storage, monitor: HealthMonitor) -> None:
        self._runner = runner
        self._storage = storage
        self._monitor = monitor
        self._folder = f"doctor/{secrets.token_hex(6)}"
        self._nodes: list[wire.Node] = []
        self._checks: dict[tuple[str | None, str], wire.Check] = {}
        self._is_over = self._is_cancelled = False
        self._thread = threading.Thread(target=self._run, name="doctor", daemon=True)
        self._thread.start()

    def diagnosis(self) -> wire.Diagnosis:
        is_over, checks = self._is_over, list(self._checks.values())
        found = wire.Diagnosis(state="running", nodes=self._nodes, checks=checks)
        if is_over and self._is_cancelled:
            found["state"] = "cancelled"
        elif is_over:
            found["state"] = "failed" if any(c["status"] == "failed" for c in checks) else "passed"
        return found

    def cancel(self) -> None:
        """Cancel the remaining checks, and wait until their experiments are deleted."""
        self._runner.cancelling.set()
        self._thread.join(10)  # A storage that hangs must not hold the caller too.

    def _add(self, check: wire.Check, node: str | None = None) -> None:
        self._checks[node, check["name"]] = check | {"node": node}

    def _lacks(self, node: str | None, *names: str) -> str | None:
        """Say which of these checks has not passed on a node, if any."""
        for name in names:
            if (check := self._checks.get((node, name))) is None or check["status"] != "passed":
                return f"it needs the check `{name}` to pass"
        return None

    def _run(self) -> None:
        try:
            self._guarded(None, self._examine)
        except Cancelled:
            self._is_cancelled = True
        finally:
            with contextlib.suppress(OSError):
                self._storage.delete(self._folder)
            self._is_over = True

    def _guarded(self, node: str | None, work: Callable[[], None]) -> None:
        try:
            work()
        except Cancelled:
            raise
        except Exception as error:
            _log.exception("the doctor's checks broke off")
            detail = f"the checks broke off: {type(error).__name__}: {error}"
            self._add(failed("service", detail, "read the service's log, and try again"), node)

    def _on_each(self, rooms: Sequence[_Room], work: Callable[[_Room], None]) -> None:
        with ThreadPoolExecutor(_NODES_AT_ONCE) as pool:
            list(pool.map(lambda room: self._guarded(room.node, lambda: work(room)), rooms))

    def _examine(self) -> None:
        self._runner.remove_leftovers()
        self._check_own_storage()
        if not (rooms := self._find_rooms()):
            return
        self._on_each(rooms, self._examine_node)
        writers = [room for room in rooms if not self._lacks(room.node, doctor.STORAGE)]
        if len(writers) > 1:
            self._on_each(writers, lambda room: self._check_shared_storage(room, writers))
        with_torch = [room for room in rooms if not self._lacks(room.node, doctor.TORCH)]
        with_gpus = [r for r in with_torch if r.gpus and not self._lacks(r.node, doctor.DRIVER)]
        for backend, able, needs in (("gloo", with_torch, "torch"), ("nccl", with_gpus, "a GPU")):
            name = f"{backend} between nodes"
            if len(able) > 1:
                self._add(self._link(name, _resources(able, 1, int(backend == "nccl"))))
            else:
                self._add(skipped(name, f"it needs two nodes with {needs} in working order"))

    def _check_own_storage(self) -> None:
        key, content = f"{self._folder}/{doctor.SERVICE}", doctor.sample_content(doctor.SERVICE)
        try:
            self._storage.write(f"{key}/sample", content)
            if self._storage.read(f"{key}/sample") != content:
                raise OSError("a file came back changed")
        except OSError as error:
            detail = f"the service cannot use {self._storage.url}: {error}"
            self._add(failed(doctor.STORAGE, detail, doctor.STORAGE_FIX))
        else:
            self._add(passed(doctor.STORAGE, f"the service writes and reads {self._storage.url}"))

    def _find_rooms(self) -> list[_Room]:
        deadline = time.monotonic() + NODES_SECONDS
        while True:
            overview = self._monitor.overview()
            if not overview.outage and any(node["cpus"] for node in overview.nodes):
                break
            if time.monotonic() > deadline:
                fix = "start Ray on the nodes, and check RAY_ADDRESS where the service runs"
                self._add(failed("nodes", overview.outage or "no node offers a CPU", fix))
                return []
            self._runner.sleep()
        self._nodes, rooms = list(overview.nodes), []
        for node in overview.as_json()["nodes"]:
            if not node["cpus"]:
                self._add(skipped("worker", "it offers no CPU, so it runs no trial"), node["id"])
                continue
            rooms.append(room := _Room.of(node))
            if held := int(node["gpus"]) - room.gpus:
                reason = f"trials are using {held} of its {node['gpus']:g} GPUs"
                self._add(skipped("busy devices", reason), room.node)
        return rooms

    def _run_function(
        self, function: str, resources: Mapping[str, Any], **params: object
    ) -> Outcome:
        trial = {"function": f"rungway.trainers.doctor.{function}"}
        space = {"storage": self._storage.url, "folder": self._folder, **params}
        rest = {"metric": "checks", "max_steps": _MOST_STEPS, "resources": resources}
        return self._runner.run({"trial": trial, "space": space, **rest})

    def _examine_node(self, room: _Room) -> None:
        node, has_storage = room.node, not self._lacks(None, doctor.STORAGE)
        resources = _resources([room], 1, room.gpus)
        outcome = self._run_function("node:main", resources, node=node, has_storage=has_storage)
        if outcome.error:
            self._add(outcome.failure("worker", _WORKER_FIX), node)
        else:
            self._add(passed("worker", "a worker started, and reached the service"), node)
        plain = outcome.notes.pop(doctor.CURVE, [])
        if outcome.notes.pop(doctor.IS_MIG, False):  # NCCL cannot join slices.
            room = room._replace(gpus=1)
        for check in sorted(outcome.notes.values(), key=lambda check: check["step"]):
            del check["step"]
            self._add(check, node)
        if not outcome.has_started:
            return
        if not self._lacks(node, doctor.STORAGE) and not self._sees_file_of(node):
            detail = f"the service does not see what this node wrote to {self._storage.url}"
            self._add(failed(doctor.STORAGE, detail, doctor.STORAGE_FIX), node)
        self._check_links_within(room)
        self._add(self._layout(room, plain), node)

    def _sees_file_of(self, node: str) -> bool:
        with contextlib.suppress(OSError):
            content = self._storage.read(f"{self._folder}/{node}/sample")
            return content == doctor.sample_content(node)
        return False

    def _check_shared_storage(self, room: _Room, writers: Sequence[_Room]) -> None:
        others = [other.node for other in writers if other is not room]
        outcome = self._run_function("storage:main", _resources([room], 1, 0), writers=others)
        self._add(_only_check(outcome, "storage between nodes", doctor.STORAGE_FIX), room.node)

    def _check_links_within(self, room: _Room) -> None:
        name, node = "nccl between devices", room.node
        lack = (
            self._lacks(node, doctor.DRIVER) if room.gpus > 1 else "it needs two whole, free GPUs"
        )
        if not lack:
            return self._add(self._link(name, _resources([room], room.gpus, 1)), node)
        self._add(skipped(name, lack), node)
        name = "gloo between ranks"
        if lack := self._lacks(node, doctor.TORCH):
            return self._add(skipped(name, lack), node)
        return self._add(self._link(name, _resources([room], 2, 0)), node)

    def _link(self, name: str, resources: Mapping[str, Any]) -> wire.Check:
        return _only_check(self._run_function("links:main", resources), name, _LINK_FIXES[name])

    def _layout(self, room: _Room, plain: doctor.Curve) -> wire.Check:
        """Train the plain trial again, as a pipeline of two stages. One GPU is shared by both."""
        name = "two-rank layout"
        link = "nccl between devices" if room.gpus > 1 else "gloo between ranks"
        if lack := self._lacks(room.node, doctor.PLAIN_TRIAL, doctor.STORAGE, link):
            return skipped(name, lack)
        resources = _resources([room], 2, min(room.gpus / 2, 1))
        split = {"resources": resources, "parallel": {"layer": 2, "microbatches": 2}}
        outcome = self._runner.run(doctor.training_spec() | split)
        if outcome.error:
            return outcome.failure(name, _LAYOUT_FIX)
        return doctor.compare(name, "a pipeline of two stages", outcome.curve, plain, _LAYOUT_FIX)


def _only_check(outcome: Outcome, name: str, fix: str) -> wire.Check:
    """Return the finding of a function that raises if its check fails, and else notes it."""
    if outcome.error:
        return outcome.failure(name, fix)
    check: wire.Check = outcome.notes["check"]
    return check | {"name": name}
