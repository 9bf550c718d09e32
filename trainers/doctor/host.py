"""The checks that need no device: torch's install, a C compiler and shared memory."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from rungway.common import size_limits
from rungway.common.doctor import TORCH, failed, skipped
from rungway.common.terminal import byte_size
from rungway.wire import Check

_OLDEST_TORCH = (2, 11)
_SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED_BYTES = 512 * size_limits.MIB
_C_SOURCE = "#include <Python.h>\nPyObject *one(void) { return PyLong_FromLong(1); }\n"


def check_torch(gpus: int) -> Check | str:
    if importlib.util.find_spec("torch") is None:
        detail = f"torch is not installed for {sys.executable}"
        if gpus:
            return failed(TORCH, detail, "pip install torch")
        return skipped(TORCH, f"{detail}; recipes and gangs need `pip install torch`")
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        fix = f"pip install 'torch>={'.'.join(map(str, _OLDEST_TORCH))}'"
        return failed(TORCH, f"torch {torch.__version__} is older than Rungway supports", fix)
    return f"torch {torch.__version__} on Python {sys.version.split()[0]}"


def check_compiler() -> Check | str:
    """Build a small extension, with the compiler and the headers that Triton would take."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        lack = f"CC is {compiler}, which is no program" if compiler else "PATH has no gcc or clang"
        return failed("compiler", f"{lack}; Triton and torch.compile need a C compiler")
    # Debian's default scheme points at /usr/local, where its headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = sysconfig.get_path("include", scheme)
    if not Path(headers, "Python.h").exists():
        return failed("compiler", f"{headers} has no Python.h; Triton and torch.compile need it")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "one.c").write_text(_C_SOURCE)
        command = [compiler, "one.c", "-shared", "-fPIC", f"-I{headers}", "-o", "one.so"]
        command += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        return failed("compiler", f"{compiler} cannot build an extension of Python\n{done.stderr}")
    return f"{compiler} built an extension of Python"


def check_shared_memory(folder: Path = _SHARED_MEMORY) -> Check | str:
    name = "shared memory"
    if sys.platform != "linux":
        return skipped(name, f"only Linux limits it, through {folder}")
    if (free := shutil.disk_usage(folder).free) < _LEAST_SHARED_BYTES:
        needed = f"data loaders and NCCL need at least {byte_size(_LEAST_SHARED_BYTES)}"
        return failed(name, f"{folder} has {byte_size(free)} free, and {needed}")
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size_limits.MIB)
    return f"{folder} has {byte_size(free)} free"
