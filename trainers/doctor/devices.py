"""The checks of a node's GPUs: the driver against torch's build, each device, and Triton."""

import importlib.util
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple
from unittest.mock import patch

import pynvml
import torch

from rungway.common.doctor import DRIVER, failed, skipped
from rungway.common.terminal import byte_size
from rungway.trainers.doctor.isolation import Isolation
from rungway.wire import Check

_BUILDS = "https://pytorch.org/get-started/locally/ gives the command"
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
_OLDEST_FOR_TRITON = (7, 0)
_TOLERANCE = 0.25  # The right results are whole numbers.


class Driver(NamedTuple):
    """What NVIDIA's management library says. It sees past CUDA_VISIBLE_DEVICES."""

    version: str
    cuda: tuple[int, int]
    """The newest version of CUDA that it supports."""
    gpus: int

    def __str__(self) -> str:
        return f"driver {self.version} (up to CUDA {self.cuda[0]}.{self.cuda[1]})"


def _read_driver() -> Driver:
    pynvml.nvmlInit()
    try:
        cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        version = pynvml.nvmlSystemGetDriverVersion()
        return Driver(version, (cuda // 1000, cuda % 1000 // 10), pynvml.nvmlDeviceGetCount())
    finally:
        pynvml.nvmlShutdown()


def check_driver(gpus: int) -> Check | str:
    """Check that torch sees the `gpus` that Ray gave this worker, and explain it if not."""
    driver, problem = None, ""
    try:
        driver = _read_driver()
    except pynvml.NVMLError as error:
        problem = str(error)
        if isinstance(error, pynvml.NVMLError_LibRmVersionMismatch):
            fix = "reboot the node, as its driver was upgraded while the old one was loaded"
            return failed(DRIVER, problem, fix)
    if not gpus and driver and driver.gpus:
        hidden = "see CUDA_VISIBLE_DEVICES and --num-gpus where Ray starts"
        return skipped(DRIVER, f"Ray offers none of this node's {driver.gpus} GPUs; {hidden}")
    if not gpus:
        return skipped(DRIVER, "this node has no GPU, or no driver for one")
    # What works counts, since a compatibility package lets an old driver run a newer CUDA.
    if not torch.cuda.is_available():
        return _explain(driver, problem)
    if (seen := torch.cuda.device_count()) < gpus:
        fix = "start Ray with the right --num-gpus, and look for a lost GPU in nvidia-smi"
        return failed(DRIVER, f"Ray offers {gpus} GPUs, but torch sees {seen}", fix)
    build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{driver or 'the driver'} runs torch's {build}"


def _explain(driver: Driver | None, problem: str) -> Check:
    """Say why torch finds no GPU."""
    if not (torch.version.cuda or torch.version.hip):
        most = f" {driver.cuda[0]}" if driver else ""
        detail = f"torch {torch.__version__} is a CPU build, and cannot use this node's GPUs"
        return failed(DRIVER, detail, f"install a build of torch for CUDA{most}; {_BUILDS}")
    if torch.version.cuda and driver is None:
        fix = (
            "install NVIDIA's driver; a container also needs the NVIDIA Container Toolkit and "
            "--gpus all. If the node has no GPU, start Ray with --num-gpus=0"
        )
        return failed(DRIVER, f"Ray offers GPUs, but no driver answers: {problem}", fix)
    needed = int((torch.version.cuda or "0").partition(".")[0])
    if driver and driver.cuda[0] < needed:
        newer = _FIRST_DRIVERS.get(needed)
        fix = (
            f"upgrade the driver to {f'{newer} or later' if newer else f'one for CUDA {needed}'}, "
            f"or install a build of torch for CUDA {driver.cuda[0]}; {_BUILDS}"
        )
        return failed(DRIVER, f"{driver} is too old for torch's CUDA {torch.version.cuda}", fix)
    torch.cuda.init()  # type: ignore[no-untyped-call]  # It raises the driver's own error.
    return failed(DRIVER, "torch finds no GPU")


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Return whether a build for these, such as `sm_90` and `compute_120`, runs on a device."""
    for name in architectures:
        if not (match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", name)):
            return True  # ROCm names them otherwise.
        built, is_ptx = (int(match[2]), int(match[3])), match[1] == "compute"
        if match[4] == "a":  # for exactly that architecture
            fits = built == capability
        else:  # The driver compiles PTX for any later device, but a binary keeps to its family.
            fits = built <= capability and (built[0] == capability[0] or (is_ptx and not match[4]))
        if fits:
            return True
    return not architectures


def check_device(index: int) -> Check | str:
    """Run a convolution and a matrix product on a device, and compare them with the CPU's."""
    device = torch.device("cuda", index)
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if not has_kernels(capability, architectures := torch.cuda.get_arch_list()):
        detail = (
            f"torch {torch.__version__} has no kernels for the {name} "
            f"(sm_{capability[0]}{capability[1]}), only for {', '.join(architectures)}"
        )
        fix = (
            "install a build of torch that has them: for CUDA 12.6 on an old GPU, and for the "
            f"newest CUDA on a new one; {_BUILDS}"
        )
        return failed("device", detail, fix)
    # Small whole numbers are exact in TF32 too, so no setting of precision can fail this.
    generator = torch.Generator().manual_seed(0)
    images, filters, matrix = (
        torch.randint(-2, 3, shape, generator=generator).float()
        for shape in ((8, 8, 32, 32), (16, 8, 3, 3), (256, 256))
    )
    for operation, left, right in ((torch.conv2d, images, filters), (torch.mm, matrix, matrix)):
        found = operation(left.to(device), right.to(device)).cpu()
        if not (error := float((found - operation(left, right)).abs().max())) <= _TOLERANCE:
            detail = f"{operation.__name__} on the {name} differs from the CPU's by {error:.3g}"
            return failed("device", detail)
    free, total = torch.cuda.mem_get_info(device)
    return f"the {name} computes as the CPU does; {byte_size(free)} of {byte_size(total)} are free"


def check_slice(uuid: str) -> Check | str:
    """Check a MIG slice, in a process that sees only that one."""
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES=uuid), closing(Isolation()) as isolation:
        return isolation.call(check_device, 0)


def check_triton() -> Check | str:
    """Compile a kernel, with an empty cache, and run it."""
    if torch.cuda.get_device_capability() < _OLDEST_FOR_TRITON:
        return skipped("triton", "this GPU is too old for Triton, so leave `compile` off")
    if importlib.util.find_spec("triton") is None:
        return failed("triton", "Triton is not installed, and torch.compile needs it")
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        from rungway.trainers.doctor import kernel

        values = torch.arange(kernel.SIZE, dtype=torch.float32)
        if not torch.equal(kernel.doubled(values.cuda()).cpu(), 2 * values):
            return failed("triton", "a kernel that Triton compiled gave wrong numbers")
    return f"Triton {kernel.VERSION} compiled and ran a kernel"
