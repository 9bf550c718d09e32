"""The process that drives Ray: commands come on standard input, and notices go to its output."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import psutil
import ray
from ray._private.node import Node
from ray._private.thirdparty import pynvml
from ray.autoscaler.sdk import request_resources

from rungway import wire
from rungway.common import size_limits
from rungway.common.slurm import allocation_in, given_on_this_node
from rungway.service.cluster.messages import Command, Down, Nodes, Notice, Want
from rungway.service.cluster.mig import expose_slices
from rungway.service.cluster.slots import ACCELERATOR, Slots, bundle
from rungway.service.cluster.slurm_nodes import start_nodes

_POLL_SECONDS = 1.0
_JOIN_SECONDS = 60
_OBJECT_STORE_BYTES = 80 * size_limits.MIB  # Nothing is put there; this is about Ray's least.


def _leave_out_helpers() -> None:
    """Keep Ray from starting its autoscaler, log forwarder and dashboard, which take seconds.

    `ray.init` has no switch for them. If Ray renames these methods, they merely start again.
    """
    for name in ("start_monitor", "start_log_monitor", "start_api_server"):
        setattr(Node, name, lambda *arguments, **options: None)


def _join(address: str) -> None:
    """Start the Ray node that a driver needs beside it. It offers nothing, and ends with it."""
    options = ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--address={address}"]
    subprocess.run([*start, *options], stdin=subprocess.DEVNULL, check=True)


def _node_of(node: dict[str, Any]) -> wire.Node:
    resources = node["Resources"]
    described = wire.Node(
        id=node["NodeID"],
        address=node["NodeManagerAddress"],
        cpus=resources.get("CPU", 0),
        gpus=resources.get("GPU", 0),
    )
    for name in resources:
        if name.startswith(ACCELERATOR):
            described["accelerator"] = name.removeprefix(ACCELERATOR)
    return described


class Driver:
    def __init__(self) -> None:
        self._notices = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # Whatever Ray prints goes to the log.
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._address = os.environ.get("RAY_ADDRESS")
        self._slots = Slots(self._notify, self._tasks.put)
        self._want: Want | None = None  # not yet passed on
        self._ray_processes: list[psutil.Process] = []
        self._nodes: list[wire.Node] | None = None

    def run(self, folder: str) -> NoReturn:
        try:
            self._connect(folder)
        except Exception as error:
            self._quit(f"{type(error).__name__}: {error}")
        self._poll_nodes()
        threading.Thread(target=self._read_commands, daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()
        while True:
            self._tasks.get()()
            self._slots.balance()

    def _connect(self, folder: str) -> None:
        if self._address:
            if "--join" in sys.argv:
                _join(self._address)
            ray.init(self._address, namespace="rungway", log_to_driver=False)
            return
        _leave_out_helpers()
        allocation = allocation_in(os.environ) if "--slurm" in sys.argv else None
        offered: dict[str, Any] = {"num_gpus": expose_slices(os.environ, pynvml)}
        if allocation and allocation.needs_srun:
            offered = {"num_cpus": 0, "num_gpus": 0, "_node_ip_address": allocation.own_address()}
        elif allocation:
            offered = dict(
                zip(("num_cpus", "num_gpus"), given_on_this_node(os.environ), strict=True)
            )
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=folder,
            **offered,
        )
        children = psutil.Process().children()
        self._ray_processes = [
            child for child in children if child.name() in ("gcs_server", "raylet")
        ]
        if allocation and allocation.needs_srun:
            self._spread(allocation.nodes, ray.get_runtime_context().gcs_address, folder)

    def _spread(self, count: int, head: str, folder: str) -> None:
        """Start the allocation's nodes, and wait for them. Any that is late joins later."""
        step = start_nodes(count, head, folder, _OBJECT_STORE_BYTES)
        self._ray_processes.append(psutil.Process(step.pid))
        deadline = time.monotonic() + _JOIN_SECONDS
        while len(ray.nodes()) <= count and time.monotonic() < deadline:  # type: ignore[no-untyped-call]
            if step.poll() is not None:
                raise RuntimeError(f"srun could not start the nodes, and exited with {step.poll()}")
            time.sleep(0.2)

    def _read_commands(self) -> None:
        for line in sys.stdin:
            self._tasks.put(partial(self._execute, json.loads(line)))
        self._tasks.put(self._leave)

    def _execute(self, command: Command) -> None:
        if command["kind"] == "adopt":
            self._slots.adopt(command["deployment"])
        elif command["kind"] == "start":
            self._slots.start(command)
        elif command["kind"] == "warm up":
            self._slots.warm_up(self._nodes[0]["id"] if self._nodes else "", command["storage_url"])
        elif command["kind"] == "stop":
            self._slots.stop(command["worker"])
        else:
            self._want = command

    def _leave(self) -> NoReturn:
        if self._address:
            self._slots.close()
            ray.shutdown()
        os._exit(0)

    def _watch(self) -> None:
        # Ray takes a minute to notice that its head is dead, and blocks its callers meanwhile.
        while True:
            for _ in range(5):
                time.sleep(_POLL_SECONDS / 5)
                self._check_ray_processes()
            self._tasks.put(self._poll_nodes)

    def _check_ray_processes(self) -> None:
        for process in self._ray_processes:
            try:
                if process.status() != psutil.STATUS_ZOMBIE:
                    continue
            except psutil.NoSuchProcess:
                pass
            self._quit("one of its processes died")

    def _poll_nodes(self) -> None:
        nodes = [_node_of(n) for n in ray.nodes() if n["Alive"]]  # type: ignore[no-untyped-call]
        nodes.sort(key=lambda node: node["id"])
        if want := self._want:
            self._want = None
            request_resources(
                bundles=[bundle(s) for s, count in want["ranks"] for _ in range(count)]
            )
        if self._ray_processes and not nodes:
            self._quit("its node died")
        if nodes != self._nodes:
            self._nodes = nodes
            self._notify(Nodes(kind="nodes", nodes=nodes))

    def _notify(self, notice: Notice) -> None:
        self._check_ray_processes()  # A worker that died with Ray is not to be blamed for it.
        self._write(notice)

    def _write(self, notice: Notice) -> None:
        self._notices.write(json.dumps(notice) + "\n")
        self._notices.flush()

    def _quit(self, cause: str) -> NoReturn:
        self._write(Down(kind="down", cause=cause))
        os._exit(1)


if __name__ == "__main__":
    Driver().run(sys.argv[1])
