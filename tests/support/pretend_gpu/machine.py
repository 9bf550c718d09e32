"""The state of the pretend devices: where each storage is, memory in use, and the host's waits."""

import collections
import contextlib
import os
import sys
import threading
import warnings
from pathlib import Path

import torch

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))

current = None
"""The machine that is being pretended."""


class HostWaitError(RuntimeError):
    """The host waited for a device where it must not."""


class PerThread(threading.local):
    device = 0
    graph = None  # The one being captured.
    ignores_waits = False
    last_device = None  # Of the last operator.

    def __init__(self):
        self.streams = {}


class Memory:
    """A caching allocator's accounts for one device."""

    def __init__(self, total):
        self.total, self.fraction = total, 1.0
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0

    def take(self, size):
        if self.allocated + size > self.total * self.fraction:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.allocated += size
        self.reserved = max(self.reserved, self.allocated)
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)


class Allocation:
    """A storage's place on a device. It is freed with the storage."""

    size = 0

    def __init__(self, index, size):
        self.index, self.memory = index, current.memory[index]
        self.memory.take(size)
        self.size = size

    def __del__(self):
        self.memory.allocated -= self.size


class Machine:
    """Pretend devices. `waits` lists the host's waits, each with its kind, file and line."""

    is_real = False

    def __init__(self, devices, memory):
        self.devices, self.waits = devices, []
        self.memory = collections.defaultdict(lambda: Memory(memory))
        self.thread = PerThread()
        self.guarded_threads = []
        self.sync_debug_mode, self.is_seeded = 0, False

    def count(self):
        if self.devices is not None:
            return self.devices
        names = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
        return sum(name not in ("", "-1") for name in names)

    def initialize(self):
        if not self.count():
            raise RuntimeError("No CUDA GPUs are available")
        self.devices = self.count()  # CUDA reads the variable only once.
        torch.cuda._initialized = True
        while torch.cuda._queued_calls:
            torch.cuda._queued_calls.pop(0)[0]()

    def index(self, device=None):
        """Return the number of a CUDA device, which by default is this thread's."""
        self.initialize()
        if isinstance(device, str | torch.device):
            if torch.device(device).type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = torch.device(device).index
        if device is not None and device >= self.devices:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.thread.device if device is None else device

    def wait(self, kind):
        if self.thread.ignores_waits:
            return
        if self.thread.graph is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when capturing ({kind})")
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        self.waits.append(f"{kind} at {frame.f_code.co_filename}:{frame.f_lineno}")
        if self.guarded_threads:
            raise HostWaitError(f"The host waited for the device: {self.waits[-1]}")
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == 1:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    @contextlib.contextmanager
    def no_waits(self):
        """Fail on a wait in any thread, even if the code under test catches the error."""
        before = len(self.waits)
        self.guarded_threads.append(threading.current_thread())
        try:
            yield
        finally:
            self.guarded_threads.remove(threading.current_thread())
        if waits := self.waits[before:]:
            raise HostWaitError(f"The host waited for the device: {waits}")


def storage_of(value):
    """Return the storage that holds a tensor's place, or None if it has none in host memory."""
    if isinstance(value, torch.UntypedStorage):
        return value
    while torch._C._functorch.is_functorch_wrapped_tensor(value):
        value = torch._C._functorch.get_unwrapped(value)
    with torch._C.DisableTorchFunction():
        if value.is_meta:
            return None
        if value.is_sparse:
            with torch._C._DisableTorchDispatch():
                value = value._values()
        return value.untyped_storage() if torch._C._has_storage(value) else None


def device_of(value):
    """Return the number of the device that a tensor or a storage is on, or None for the host."""
    allocation = getattr(storage_of(value), "allocation", None)
    return None if allocation is None else allocation.index


def is_pinned(value):
    return getattr(storage_of(value), "is_page_locked", False)


def place(value, index, pinned=False):
    """Put a tensor or a storage on a device, or on the host if `index` is None, and return it."""
    if (storage := storage_of(value)) is not None:
        storage.allocation = None
        storage.allocation = None if index is None else Allocation(index, storage.nbytes())
        storage.is_page_locked, storage.is_guessed = pinned, False
    return value


def note_copy(source, target, host_is_pinned, non_blocking):
    """Record a copy between two devices, either of which may be the host."""
    if (source is None) != (target is None):
        if not non_blocking:
            current.wait("a blocking copy")
        elif not host_is_pinned:
            current.wait("a copy with memory that is not pinned")
