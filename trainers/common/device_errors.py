"""Recognizing the errors of a GPU and its libraries, in an exception or in a program's output.

Most of them are a plain `RuntimeError`, so only their text tells them apart.
"""

import contextlib
import re
import sys
from collections.abc import Iterator

from rungway.common import size_limits
from rungway.common.protocol import OutOfMemory
from rungway.trainers.common.terminal import without_colours

_OUT_OF_MEMORY = re.compile(
    r"\b(CUDA|HIP) out of memory\.|Allocation on device \d+ would exceed allowed memory"
    r"|\b(torch|cuda|cuda\.memory)\.OutOfMemoryError\b"
    r"|\b(CUDA|HIP) (driver |runtime )?[Ee]rror\b[^\n]{0,30}: out of memory"
    r"|Triton Error \[\w+\]:[^\n]{0,20} out of memory"
    r"|Cuda failure (\d+ )?'out of memory'|Failed to CUDA (host )?[cm]?alloc"
    r"|\bCUDA_ERROR_OUT_OF_MEMORY|\bcudaErrorMemoryAllocation"
    r"|\bCU(BLAS|DNN|FFT|SOLVER|SPARSE|RAND)_\w*ALLOC(ATION)?_FAILED"
    r"|CUDA error: (allocation failed|out of memory) when calling"  # cuSPARSE
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor[^\n]*GPU"  # JAX and TensorFlow
)
_FAULT = re.compile(
    r"\b(CUDA|HIP) (driver |runtime )?[Ee]rror\b|\b(cuDNN|cuFFT|cusolver)( Frontend)? error\b"
    r"|\bCU(BLAS|DNN|SOLVER|SPARSE|RAND)_STATUS_[A-Z]|\bCUDA_ERROR_[A-Z]|\bcudaError[A-Z]"
    r"|\bNCCL ([Ee]rror|communicator was aborted)|\bnccl[A-Z]\w+(Error|Usage|Argument)\b"
    r"|Triton Error \[|Watchdog caught collective operation timeout"
    r"|Unable to find a valid cuDNN algorithm|(FIND|GET) was unable to find an engine"
    r"|CUDA call failed lazily|CUDA (unknown error|driver initialization failed)"
    r"|INTERNAL ASSERT FAILED at [^\n]*(cuda|CUDA)|during CUDA graph capture|outside graph capture"
    r"|\btorch\.(AcceleratorError|cuda\.CudaError|distributed\.DistBackendError)\b"
)
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = re.compile(r"(following exception|another exception occurred):\s*$")
_LAUNCHER = re.compile(r"ChildFailedError|CalledProcessError")

_UNITS = {"bytes": 1, "KiB": size_limits.KIB, "MiB": size_limits.MIB, "GiB": 2**30}
_SIZE = rf"(\d+(?:\.\d+)?) ({'|'.join(_UNITS)})"
# A process holds its CUDA context and its libraries' buffers outside torch's allocator.
_CONTEXT_BYTES = 1024 * size_limits.MIB
_UNEXPLAINED_BYTES = 512 * size_limits.MIB


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and the errors that it wraps or groups."""
    waiting, seen = [error], set()
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting.append(each.__cause__ if each.__suppress_context__ else each.__context__)
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def _text_of(error: BaseException | None) -> str:
    return "\n".join(
        f"{type(each).__module__}.{type(each).__name__}: {_without_source(str(each))}"
        for each in with_causes(error)
    )


def _without_source(text: str) -> str:
    """Drop the source lines of tracebacks, which may quote an error that never happened."""
    text = re.sub(r"^\[rank\d+\]: ", "", without_colours(text), flags=re.M)
    return re.sub(r'^( *File ".*\n( {4}.*\n)*|frame #.*\n)', "", text, flags=re.M)


def _last_error_in(output: str) -> str:
    """Return the part of a failed program's output that tells of the error that ended it."""
    before, *tracebacks = _without_source(output + "\n").split(_TRACEBACK)
    if not tracebacks:
        return "\n".join(before.splitlines()[-10:])
    text = tracebacks.pop()
    while tracebacks and (_CHAINED.search(tracebacks[-1]) or _LAUNCHER.search(text)):
        text = tracebacks.pop() + text
    return text


def is_gpu_out_of_memory(error: BaseException | None) -> bool:
    return bool(_OUT_OF_MEMORY.search(_text_of(error)))


def is_gpu_fault(error: BaseException) -> bool:
    """Whether the error may have left the GPU's context, a library or NCCL unusable."""
    return bool(_FAULT.search(_text_of(error))) or is_gpu_out_of_memory(error)


def out_of_memory_facts(failure: BaseException | str, gpus: float) -> OutOfMemory | None:
    """Return what is known of why a GPU's memory ran out, or None if it did not.

    `failure` is an error of this process, or the output of a program that failed.
    """
    text = _last_error_in(failure) if isinstance(failure, str) else _text_of(failure)
    if not _OUT_OF_MEMORY.search(text):
        return None
    share = min(gpus or 1, 1)
    if facts := _facts_in(text, share):
        return facts
    facts = OutOfMemory()
    cuda = sys.modules.get("torch.cuda")
    if not isinstance(failure, str) and cuda and cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # The context may be unusable by now.
            free, total = cuda.mem_get_info()
            others = total - free - cuda.memory_reserved() - _CONTEXT_BYTES
            facts["share_bytes"] = int(total * share)
            facts["has_neighbour"] = others > _UNEXPLAINED_BYTES
    return facts


def _facts_in(text: str, share: float) -> OutOfMemory | None:
    """Read the figures that torch's allocator noted at the moment when it failed."""

    def sizes(pattern: str) -> list[float]:
        found = re.findall(pattern.format(_SIZE), text)
        return [float(number) * _UNITS[unit] for number, unit in found]

    if "Tried to allocate more than 1EB" in text:
        return OutOfMemory(is_over_share=True)
    # A wrapper may repeat the message, and its processes must be counted once.
    text = next((line for line in text.splitlines() if "Tried to allocate" in line), "")
    try:
        asked, total = sizes("Tried to allocate {}")[0], sizes("total capaci?ty of {}")[0]
        free, allocated = sizes("of which {} is free")[0], sizes("{} is allocated by")[0]
        reserved = allocated + sizes("{} is reserved by")[0]
    except IndexError:
        return None
    processes = sizes("has {} memory in use")
    others = total - free - (sum(processes) or reserved + _CONTEXT_BYTES)
    has_neighbour = len(processes) > 1 or others > _UNEXPLAINED_BYTES
    # The figures are rounded, but a request that was refused with room to spare met the limit.
    met_the_limit = " allowed;" in text and asked < free
    return OutOfMemory(
        is_over_share=reserved + asked > total * share or met_the_limit or not has_neighbour,
        has_neighbour=has_neighbour,
        share_bytes=int(total * share),
    )
