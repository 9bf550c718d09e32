"""A pretend `cuda` that computes on the CPU, so that code for GPUs is tested without one.

Tensors are real, and their storage records the device that they are said to be on. Mixing devices
raises, and every point at which the host would wait for a device is recorded.

Kernels run at once and in order, so a race between streams is not seen. CUDA's autocast is the
CPU's, and collectives go through gloo. It relies on private parts of torch.
"""

import contextlib
import os
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # It keeps references to torch's functions, which must be the real ones.
import torch.utils._device

from pretend_gpu import api, machine, operators, tensors
from pretend_gpu.machine import HostWaitError, Machine

__all__ = ["HostWaitError", "RealGpu", "environment", "pretend"]


@contextlib.contextmanager
def pretend(devices=1, memory=16 << 30):
    """Make "cuda" work in this thread and in those that it starts, and yield the `Machine`.

    With `devices=None`, CUDA_VISIBLE_DEVICES says how many there are.
    """
    torch.utils._device._device_constructors()  # It caches them, so it must see the real ones.
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(machine, "current", Machine(devices, memory)))
        for module in (api, tensors, operators):
            for owner, name, value in list(module.replacements()):
                stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(operators.DeviceMode())
        yield machine.current


def environment():
    """Return the variables that turn the pretend device on in every process that imports torch."""
    here = Path(__file__).parent
    folders = [here / "startup", here.parent, os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))}


class RealGpu:
    """What the `gpu` fixture gives on a real device."""

    is_real = True

    @contextlib.contextmanager
    def no_waits(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
