"""The trial that checks one node. It loads no torch itself, as that may be what is broken."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from rungway.common import doctor
from rungway.common.doctor import failed, passed, skipped
from rungway.trainers.doctor.isolation import CallFailed, Isolation
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.kinds.loading import resolve
from rungway.wire import Check

_TORCH_FIX = "install torch again in the workers' environment: pip install --force-reinstall torch"
_DRIVER_FIX = "run nvidia-smi on this node, and reboot or reinstall the driver if that fails too"
_DEVICE_FIX = (
    "look for other processes and for errors in nvidia-smi, and for Xid lines in dmesg; leave a "
    "faulty GPU out of CUDA_VISIBLE_DEVICES where Ray starts"
)
_COMPILER_FIX = (
    "install a C compiler and Python's headers, as with `apt-get install gcc python3-dev`; "
    "CC names another compiler"
)
_TRITON_FIX = (
    "install the Triton that this torch asks for, with `pip install torch`, and make sure that "
    "`ldconfig -p` lists libcuda.so.1; until then, leave `compile` off"
)
_MEMORY_FIX = (
    "give /dev/shm 2 GB or more: --shm-size for Docker, SHM_SIZE for the compose files, or an "
    "emptyDir with `medium: Memory` on Kubernetes"
)
_PAUSE_FIX = f"use `scheduler: {{name: asha, pause: false}}` for now; {doctor.DEFECT_FIX}"
_PACK_FIX = f"set `pack: false` for now; {doctor.DEFECT_FIX}"


def _call(function: str, *arguments: object) -> Any:
    return resolve(f"rungway.trainers.doctor.{function}")(*arguments)


class NodeChecks:
    """Runs a node's checks in order, and skips those that build on one that did not pass.

    A function returns the detail of a pass, or a whole check with a fix of its own, or raises.
    `call` runs it, normally in a child process.
    """

    def __init__(self, trial: RunningTrial, call: Callable[..., Any]) -> None:
        self.curve: doctor.Curve = []
        self._trial = trial
        self._call = call
        self._devices = _visible_devices(int(trial.gpus))
        self.is_mig = any(device.startswith("MIG-") for device in self._devices)
        self._statuses: dict[str, str] = {}

    def __iter__(self) -> Iterator[Check]:
        for check in self._checks():
            self._statuses[check["name"]] = check["status"]
            yield check

    def _has_passed(self, name: str) -> bool:
        return self._statuses[name] == "passed"

    def _run(
        self, name: str, fix: str, needs: list[str], function: str, *arguments: object
    ) -> Check:
        if lack := next((each for each in needs if not self._has_passed(each)), None):
            return skipped(name, f"it needs the check `{lack}` to pass")
        try:
            found = self._call(_call, function, *arguments)
        except CallFailed as error:
            return failed(name, str(error), fix)
        if name == doctor.PLAIN_TRIAL:
            self.curve, found = found, f"a small LeNet trained on {self._trial.device}"
        check: Check = passed(name, found) if isinstance(found, str) else found
        has_no_fix = check["status"] == "failed" and not check["fix"]
        return check | {"name": name, "fix": fix if has_no_fix else check["fix"]}

    def _checks(self) -> Iterator[Check]:
        trial, params, run = self._trial, self._trial.params, self._run
        gpus = 1 if self.is_mig else len(self._devices)  # A process sees only its first slice.
        yield run(doctor.TORCH, _TORCH_FIX, [], "host:check_torch", gpus)
        yield run(doctor.DRIVER, _DRIVER_FIX, [doctor.TORCH], "devices:check_driver", gpus)
        devices = [f"device {device}" for device in self._devices]
        for index, (name, device) in enumerate(zip(devices, self._devices, strict=True)):
            how = ("check_device", index) if index < gpus else ("check_slice", device)
            yield run(name, _DEVICE_FIX, [doctor.DRIVER], f"devices:{how[0]}", how[1])
        yield run("compiler", _COMPILER_FIX, [], "host:check_compiler")
        if gpus:
            yield run("triton", _TRITON_FIX, [devices[0], "compiler"], "devices:check_triton")
        else:
            yield from (skipped(name, "this node has no GPU") for name in ("devices", "triton"))
        yield run("shared memory", _MEMORY_FIX, [], "host:check_shared_memory")
        if params["has_storage"]:
            place = (params["storage"], params["folder"], params["node"])
            yield run(doctor.STORAGE, doctor.STORAGE_FIX, [], "storage:check_node", *place)
        else:
            yield skipped(doctor.STORAGE, "the service itself cannot use the storage")
        needs, job = [doctor.TORCH, *devices[:1]], (trial.device, trial.seed, trial.data_seed)
        yield run(doctor.PLAIN_TRIAL, doctor.DEFECT_FIX, needs, "training:train_plainly", *job)
        yield run("paused trial", _PAUSE_FIX, [doctor.PLAIN_TRIAL], "training:check_pause", *job)
        storage = params["storage"] if self._has_passed(doctor.STORAGE) else None
        sound = [index for index, name in enumerate(devices[:gpus]) if self._has_passed(name)]
        yield run("pack", _PACK_FIX, needs, "training:check_packs", sound, storage)


def _visible_devices(gpus: int) -> list[str]:
    """Name the devices by the node's own numbers, which nvidia-smi shows."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible if len(visible) == gpus and all(visible) else list(map(str, range(gpus)))


def main(trial: RunningTrial) -> None:
    """Note one check in each step, so that the service has it whatever happens to the next."""
    with contextlib.closing(Isolation()) as isolation:
        node = NodeChecks(trial, isolation.call)
        checks = iter(node)
        trial.note({doctor.IS_MIG: node.is_mig})
        for step in trial.steps():
            trial.report(checks=step)
            if (check := next(checks, None)) is None:
                break
            trial.note({check["name"]: {**check, "step": step}, doctor.CURVE: node.curve})
