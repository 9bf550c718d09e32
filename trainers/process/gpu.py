"""A worker's GPUs: binding its processes to them, and freeing them between trials."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rungway.trainers.common.errors import LoadError
from rungway.trainers.process import gpu_binding
from rungway.trainers.process.meter import started_cuda

_DEVICES = "CUDA_VISIBLE_DEVICES"
_OTHER_FRAMEWORKS = {"jax", "keras", "tensorflow"}  # These may use torch only to load data.


def claim(gpus: float, scratch: Path, ranks: int) -> None:
    """Bind this process, and the Python processes that it starts, to its GPU and its share.

    Call it before the user's code is imported, once the gang's variables are set.
    """
    # As under torchrun, ranks with one GPU each see their neighbours' too, which NCCL needs.
    is_among_others = gpus == 1 and ranks > 1
    if not (is_among_others or 0 < gpus < 1):
        return
    index = os.environ["LOCAL_RANK"] if is_among_others else 0
    os.environ[gpu_binding.VARIABLE] = f"{gpus} {index} {os.environ.get(_DEVICES, '')}"
    (folder := scratch / "startup").mkdir()
    (folder / "sitecustomize.py").symlink_to(gpu_binding.__file__)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    )
    gpu_binding.bind()


@contextlib.contextmanager
def loading(gpus: float) -> Iterator[None]:
    """Wrap the import of the user's code, and raise if that code cannot use the worker's GPUs."""
    devices, torch = os.environ.get(_DEVICES), sys.modules.get("torch")
    if gpus == 1 and torch and gpu_binding.VARIABLE in os.environ and torch.cuda.is_available():
        gpu_binding.apply(torch.cuda)  # The code's first use of CUDA may be in another thread.
    try:
        yield
    except Exception:
        _require_cuda(gpus)  # A missing GPU is the likely cause.
        raise
    if gpus and devices and os.environ.get(_DEVICES) != devices:
        raise LoadError(
            f"the code sets {_DEVICES} to {os.environ.get(_DEVICES)!r}, but this worker was given "
            f"{devices!r}; remove that line, as resources.gpus chooses the GPUs"
        )
    _require_cuda(gpus)
    if gpus and (torch := _torch_for_training()):
        gpu_binding.apply(torch.cuda)


def _torch_for_training() -> Any:
    return None if _OTHER_FRAMEWORKS & sys.modules.keys() else sys.modules.get("torch")


def _require_cuda(gpus: float) -> None:
    torch = _torch_for_training()
    if not (gpus and torch) or torch.cuda.is_available():
        return
    cause = (
        f"Its build needs a driver for CUDA {torch.version.cuda}, and a container needs `--gpus`"
        if torch.version.cuda
        else "That build has no CUDA; install one that has, or set resources.gpus to 0"
    )
    raise LoadError(
        f"resources.gpus is {gpus:g}, but torch {torch.__version__} sees no GPU on the worker "
        f"({_DEVICES}={os.environ.get(_DEVICES, '')}). {cause}. `rungway doctor` checks each node"
    )


def release() -> str | None:
    """Free what the last job held on the GPUs, once its garbage has been collected.

    If the GPU is unusable, the result completes the sentence "A trial left ...".
    """
    if not (cuda := started_cuda()):
        return None
    try:
        cuda.synchronize()  # A kernel's fault shows only now, and must not fail the next trial.
        gpu_binding.apply(cuda)  # The trial may have changed the device or the limit.
        cuda.empty_cache()
        if _has_graphs(cuda) and "torch._inductor.cudagraph_trees" in sys.modules:
            sys.modules["torch"].compiler.reset()  # Its caches hold the graphs of dead models.
            gc.collect()
            cuda.empty_cache()
        # cuBLAS keeps a workspace for each stream that it has seen. A live graph may use one.
        clear = getattr(sys.modules["torch"]._C, "_cuda_clearCublasWorkspaces", None)
        if clear and not _has_graphs(cuda):
            clear()
            cuda.empty_cache()
    except RuntimeError as error:
        return f"its GPU unusable ({str(error).splitlines()[0][:100]})"
    return None


def _has_graphs(cuda: Any) -> bool:
    """Whether a CUDA graph's pool may still hold memory."""
    if not sys.modules["torch"].version.cuda:
        return False
    if cuda.get_allocator_backend() != "native":  # Only that one lists its segments.
        return True
    return any(any(segment["segment_pool_id"]) for segment in cuda.memory_snapshot())
