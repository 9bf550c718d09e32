"""Energy counters, and dividing what they count among the workers that share them."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rungway.common.protocol import Launch
from rungway.trainers.worker.register import register

_POWERCAP = "/sys/class/powercap"


class Counter(NamedTuple):
    name: str
    read: Callable[[], int]
    joules: float  # of one count
    period: int  # after which it starts again from 0
    share: float  # that this worker holds of the device


def _number_in(file: Path) -> int:
    return int(file.read_text())


def rapl_counters(folder: Path, cpus: float) -> list[Counter]:
    """The packages and their memory. Other zones are parts of these, or contain them."""
    counters = []
    try:
        for zone in sorted(folder.glob("intel-rapl:*")):
            if (zone / "name").read_text().startswith(("package", "dram")):
                read = partial(_number_in, zone / "energy_uj")
                period = _number_in(zone / "max_energy_range_uj")
                read()
                counters.append(Counter(zone.name, read, 1e-6, period, cpus))
    except (OSError, ValueError):  # By default, only root may read them.
        return []
    return counters


def nvml_counters(devices: str, gpus: float) -> list[Counter]:
    """`devices` as in CUDA_VISIBLE_DEVICES."""
    import pynvml

    def counter(device: str) -> Counter:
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
        return Counter(pynvml.nvmlDeviceGetUUID(handle), read, 1e-3, 2**64, min(gpus, 1))

    try:
        pynvml.nvmlInit()
        return list(map(counter, devices.split(",")))
    except (pynvml.NVMLError, OSError):
        return []


def counters_for(launch: Launch) -> list[Counter]:
    """None for a GPU that cannot be read, as the CPUs' part would pass for the whole."""
    resources = launch["spec"]["resources"]
    of_cpus = rapl_counters(Path(launch.get("powercap_dir", _POWERCAP)), resources["cpus"])
    if not resources["gpus"]:
        return of_cpus
    of_gpus = nvml_counters(launch.get("devices", ""), resources["gpus"])
    return of_gpus and of_gpus + of_cpus


class EnergyShare:
    """Whoever reads a counter credits its rise to all who are busy on that device, by their shares.

    So the parts add up to the whole, however the readings of the workers interleave.
    """

    def __init__(self, counters: list[Counter], folder: Path, pid: int | None = None) -> None:
        self._counters, self._folder = counters, folder
        self._pid = str(pid or os.getpid())

    def take(self, stays_busy: bool) -> float | None:
        """The joules since the last call, or None if they cannot be known."""
        if self._counters:
            try:
                with register(self._folder, "energy") as devices:
                    return sum(self._take(c, devices, stays_busy) for c in self._counters)
            except (OSError, ValueError):
                pass
        return None

    def _take(self, counter: Counter, devices: dict[str, Any], stays_busy: bool) -> float:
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
