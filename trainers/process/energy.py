"""Energy counters, and dividing what they count among the workers that share them."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rungway.common.protocol import Launch
from rungway.trainers.common.spec import ResourcesView
from rungway.trainers.process.node_registry import node_registry

_POWERCAP = "/sys/class/powercap"


class EnergyCounter(NamedTuple):
    name: str
    read: Callable[[], int]
    joules: float  # per count
    period: int  # the count at which it wraps to 0
    share: float  # this worker's share of the device


def _number_in(file: Path) -> int:
    return int(file.read_text())


def rapl_counters(folder: Path, cpus: float) -> list[EnergyCounter]:
    """Return the RAPL counters of the CPU packages and their memory.

    The other zones overlap with these.
    """
    counters = []
    try:
        for zone in sorted(folder.glob("intel-rapl:*")):
            if (zone / "name").read_text().startswith(("package", "dram")):
                read = partial(_number_in, zone / "energy_uj")
                period = _number_in(zone / "max_energy_range_uj")
                read()
                counters.append(EnergyCounter(zone.name, read, 1e-6, period, cpus))
    except (OSError, ValueError):  # By default, only root may read them.
        return []
    return counters


def nvml_counters(devices: str, gpus: float) -> list[EnergyCounter]:
    """Return a counter for each GPU in `devices`, a list as in CUDA_VISIBLE_DEVICES."""
    import pynvml

    def counter(device: str) -> EnergyCounter:
        if device.isdecimal():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(device))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(device)

        def read() -> int:
            try:
                return int(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle))
            except pynvml.NVMLError as error:
                raise OSError(str(error)) from None

        read()
        return EnergyCounter(pynvml.nvmlDeviceGetUUID(handle), read, 1e-3, 2**64, min(gpus, 1))

    try:
        pynvml.nvmlInit()
        return list(map(counter, devices.split(",")))
    except (pynvml.NVMLError, OSError):
        return []


def counters_for(launch: Launch, resources: ResourcesView) -> list[EnergyCounter]:
    """Return the counters of a worker's devices.

    There are none if its GPU cannot be read, since the CPUs' energy would pass for the total.
    """
    of_cpus = rapl_counters(Path(launch.get("powercap_dir", _POWERCAP)), resources.cpus)
    if not resources.gpus:
        return of_cpus
    of_gpus = nvml_counters(launch.get("devices", ""), resources.gpus)
    return of_gpus and of_gpus + of_cpus


class EnergyShare:
    """One worker's share of the energy that its devices use.

    Whoever reads a counter credits its rise to all who are busy on that device, by their shares. So
    the parts add up to the total, however the workers' readings interleave.
    """

    def __init__(self, counters: list[EnergyCounter], folder: Path, pid: int | None = None) -> None:
        self._counters, self._folder = counters, folder
        self._pid = str(pid or os.getpid())

    def take(self, stays_busy: bool) -> float | None:
        """Return the joules since the last call, or None if they cannot be measured."""
        if self._counters:
            try:
                with node_registry(self._folder, "energy") as devices:
                    return sum(self._take(c, devices, stays_busy) for c in self._counters)
            except (OSError, ValueError):
                pass
        return None

    def _take(self, counter: EnergyCounter, devices: dict[str, Any], stays_busy: bool) -> float:
        count = counter.read()
        device = devices.setdefault(counter.name, {"count": count, "holders": {}})
        holders = {pid: held for pid, held in device["holders"].items() if _is_alive(int(pid))}
        joules = (count - device["count"]) % counter.period * counter.joules
        shares = sum(held["share"] for held in holders.values())
        for held in holders.values():
            held["joules"] += joules * held["share"] / shares
        own: float = holders.pop(self._pid, {"joules": 0.0})["joules"]
        if stays_busy:
            holders[self._pid] = {"share": counter.share, "joules": 0.0}
        device.update(count=count, holders=holders)
        return own


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(OSError):
        os.kill(pid, 0)
        return True
    return False
