"""Measuring the CPU time, memory and energy that a worker's processes use."""

import contextlib
import os
import resource
import sys
import threading
import time
from typing import Any

from rungway.common import size_limits
from rungway.common.usage import sum_usage
from rungway.trainers.process.energy import EnergyShare
from rungway.wire import Usage

_RESCAN_SECONDS = 0.25
_RSS_UNIT = 1 if sys.platform == "darwin" else size_limits.KIB


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:  # macOS has no waitid before Python 3.13.
        pass
    return True


def _own_peak() -> float:
    """Return this process's peak memory.

    On Linux it is the peak since the job began, and elsewhere since the process began.
    """
    with contextlib.suppress(OSError, IndexError):
        with open("/proc/self/status", "rb", 0) as file:
            status = file.read(8 * size_limits.KIB)
        return int(status.partition(b"VmHWM:")[2].split(None, 1)[0]) * size_limits.KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def started_cuda() -> Any:
    """Return `torch.cuda` if this process has started CUDA, and otherwise None."""
    cuda = sys.modules.get("torch.cuda")
    # Another thread may be in the middle of importing it.
    is_whole = hasattr(cuda, "is_initialized") and hasattr(cuda, "max_memory_allocated")
    return cuda if cuda and is_whole and cuda.is_initialized() else None


class _Descendants:
    """Measures the child processes.

    The kernel counts those that have been waited for, and the living ones are scanned.
    """

    def __init__(self) -> None:
        self._known: list[Any] = []
        self._rescan_at = 0.0
        self._largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss

    def read(self) -> tuple[float, float]:
        """Return their CPU seconds so far, and their bytes in memory."""
        ended = resource.getrusage(resource.RUSAGE_CHILDREN)
        seconds, memory = self._living() if has_children() else (0, 0)
        if ended.ru_maxrss > self._largest:
            self._largest, memory = ended.ru_maxrss, max(memory, ended.ru_maxrss * _RSS_UNIT)
        return ended.ru_utime + ended.ru_stime + seconds, memory

    def _living(self) -> tuple[float, float]:
        import psutil  # A worker without children never pays for this import.

        if (began := time.monotonic()) >= self._rescan_at:
            self._known = psutil.Process().children(recursive=True)
            # A scan reads every process of the node, so it gets at most a hundredth of the time.
            self._rescan_at = began + max(_RESCAN_SECONDS, 100 * (time.monotonic() - began))
        seconds, memory = 0.0, 0.0
        for process in self._known:
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
        return seconds, memory


class Meter:
    """Measures a worker's usage.

    It is thread-safe, and CPU time between `idle` and `begin` counts as overhead.
    """

    def __init__(self, energy: EnergyShare) -> None:
        self.is_running = False
        self._energy = energy
        self._descendants = _Descendants()
        self._lock = threading.Lock()
        self._own_seconds = self._their_seconds = 0.0
        self._overhead = 0.0
        self._of_ranks: list[Usage] = []
        self._on_gpu: int | None = None  # the trial whose tensors the GPUs hold
        self._reads_gpu = True

    def begin(self, trial: int | None = None) -> None:
        """Start a job.

        Unless the worker was idle, what it used since the last reading counts for this job.
        """
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", 0) as peaks:
            peaks.write(b"5")
        # A job begins while the last trial's function is still unwinding, and holds its tensors.
        self._restart_gpu_peak(reads=trial is None or trial == self._on_gpu)
        if not self.is_running:
            self.is_running = True
            self.add_usage({}, self.take_usage()["cpu_seconds"])
        with self._lock:  # The time of a descendant that was orphaned has dropped out of the count.
            self._their_seconds = min(self._their_seconds, self._descendants.read()[0])

    def hand_gpu_to(self, trial: int) -> None:
        """Count the GPUs' memory for this trial from now on, as the last one's has been freed."""
        self._on_gpu = trial
        self._restart_gpu_peak(reads=True)

    def _restart_gpu_peak(self, reads: bool) -> None:
        with self._lock:
            self._reads_gpu = reads
            if cuda := started_cuda():
                for device in range(cuda.device_count()):
                    cuda.reset_peak_memory_stats(device)

    def idle(self) -> None:
        """Note that no job is running."""
        if self.is_running:
            self.is_running = False
            self.add_usage({}, self.take_usage()["cpu_seconds"])

    def add_usage(self, usage: Usage, overhead: float) -> None:
        """Add another rank's usage, to be reported together with this rank's."""
        with self._lock:
            if not self._reads_gpu:
                usage = {name: used for name, used in usage.items() if name != "peak_gpu_memory"}
            self._of_ranks.append(usage)
            self._overhead += overhead

    def take_overhead(self) -> float:
        with self._lock:
            overhead, self._overhead = self._overhead, 0
        return overhead

    def take_usage(self) -> Usage:
        """Return what all ranks have used since the last call."""
        with self._lock:
            own, (theirs, their_memory) = time.process_time(), self._descendants.read()
            seconds = own - self._own_seconds + max(theirs - self._their_seconds, 0)
            self._own_seconds, self._their_seconds = own, max(theirs, self._their_seconds)
            usage = {"cpu_seconds": seconds, "peak_memory": _own_peak() + their_memory}
            if self._reads_gpu and (cuda := started_cuda()):
                # The devices are named, since the calling thread's current one may be a peer's.
                devices = range(cuda.device_count())
                usage["peak_gpu_memory"] = max(map(cuda.max_memory_allocated, devices))
            if (joules := self._energy.take(self.is_running)) is not None:
                usage["energy"] = joules
            parts, self._of_ranks = [usage, *self._of_ranks], []
        return sum_usage(*parts)
