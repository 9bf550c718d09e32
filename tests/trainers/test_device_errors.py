import sys
import traceback

import pytest
import torch
from local import Local

from rungway.trainers.common.device_errors import out_of_memory_facts
from rungway.trainers.common.memory import is_out_of_memory

GIB = 2**30
NCCL = (
    "NCCL error in: torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled cuda error (run with "
    "NCCL_DEBUG=INFO for details), NCCL version 2.27.5\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
)


def of_torch(asked, free, reserved, processes="", allowed=""):
    return (
        f"CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total capacity of 80.00 GiB "
        f"of which {free} is free. {processes}{allowed}Of the allocated memory {reserved} is "
        "allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
    )


OUT_OF_MEMORY = [
    of_torch("2.00 GiB", "1.00 GiB", "78.00 GiB"),
    "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
    "CUDA driver error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
    "CUDA error: allocation failed when calling `cusparseCreate(handle)`",
    "Triton Error [CUDA]: out of memory",
    "cuMemAlloc failed: CUDA_ERROR_OUT_OF_MEMORY",
    NCCL + "Cuda failure 2 'out of memory'",
    NCCL + "Failed to CUDA calloc 6291456 bytes",
]
FAULTS = [
    "CUDA error: device-side assert triggered",
    "CUDA error: an illegal memory access was encountered",
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm( handle, opa)`",
    "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
    "cuDNN Frontend error: [cudnn_frontend] Error: No execution plans support the graph.",
    "cuFFT error: CUFFT_INTERNAL_ERROR",
    "GET was unable to find an engine to execute this computation",
    "Triton Error [CUDA]: misaligned address",
    "NCCL communicator was aborted on rank 1.",
    NCCL + "Cuda failure 1 'invalid argument'",
]
UNRELATED = [
    "the replay buffer is out of memory slots",
    "this layer needs CUDA and NCCL",
    "Input type (CUDABFloat16Type) and weight type (torch.cuda.FloatTensor) should be the same",
    "out of resource: shared memory, Required: 262144, Hardware limit: 232448",
]


def raising(text):
    raise RuntimeError(text)


def wrapping(text):
    try:
        raising(text)
    except RuntimeError as error:
        raise ValueError("the step failed") from error


def grouping(text):
    raise ExceptionGroup("two threads failed", [KeyError("x"), RuntimeError(text)])


@pytest.mark.parametrize("fail", [raising, wrapping, grouping])
def test_a_gpus_errors_replace_the_worker_and_no_others_do(tmp_path, fail):
    for at, text in enumerate(OUT_OF_MEMORY + FAULTS + UNRELATED):
        local = Local(tmp_path / str(at), lambda trial, text=text: fail(text))
        local.train(1)
        assert local.outcomes == ["failed"]
        assert local.runner.must_exit == (text not in UNRELATED), text
        assert ("out_of_memory" in local.endings[0]) == (text in OUT_OF_MEMORY), text
        with pytest.raises((RuntimeError, ValueError, ExceptionGroup)) as raised:
            fail(text)
        assert is_out_of_memory(raised.value) == (text in OUT_OF_MEMORY), text
        printed = "".join(traceback.format_exception(raised.value))
        assert (out_of_memory_facts(printed, 1) is not None) == (text in OUT_OF_MEMORY), text


def test_the_hosts_memory_is_not_taken_for_a_gpus():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(raised.value) and out_of_memory_facts(raised.value, 1) is None


OWN = "Including non-PyTorch memory, this process has {} GiB memory in use. "
OTHER = "Process 71 has {} GiB memory in use. "
LIMIT = "20.00 GiB allowed; "


@pytest.mark.parametrize(
    ("gpus", "figures", "is_over_share", "has_neighbour"),
    [
        (0.25, ("2.00 GiB", "1.00 GiB", "8.00 GiB", OTHER.format(70) + OWN.format(9)), False, True),
        (0.25, ("2.00 GiB", "1.00 GiB", "8.00 GiB", "", LIMIT), False, True),
        (0.25, ("9.00 GiB", "1.00 GiB", "15.00 GiB", "", LIMIT), True, True),
        (0.25, ("2.00 MiB", "9.00 GiB", "19.99 GiB", "", LIMIT), True, True),
        (0.25, ("30.00 GiB", "79.50 GiB", "0 bytes", "", LIMIT), True, False),
        (1, ("2.00 GiB", "1.00 GiB", "75.00 GiB", OWN.format(79)), True, False),
        (1, ("2.00 GiB", "1.00 GiB", "75.00 GiB", OTHER.format(79)), True, False),  # in a container
        (2, ("2.00 GiB", "1.00 GiB", "40.00 GiB", OWN.format(41)), False, True),
    ],
)
def test_a_neighbours_fault_is_told_from_a_trial_that_cannot_fit(
    gpus, figures, is_over_share, has_neighbour
):
    assert out_of_memory_facts(torch.OutOfMemoryError(of_torch(*figures)), gpus) == {
        "is_over_share": is_over_share,
        "has_neighbour": has_neighbour,
        "share_bytes": 80 * GIB * min(gpus, 1),
    }


@pytest.mark.parametrize("ends_it", [True, False])
def test_a_command_ran_out_of_memory_only_if_that_is_what_ended_it(tmp_path, ends_it):
    (tmp_path / "train.py").write_text(
        "import traceback\n"
        f"try: raise RuntimeError({OUT_OF_MEMORY[0]!r})\n"
        f"except RuntimeError: {'raise' if ends_it else 'traceback.print_exc()'}\n"
        "assert 'CUDA out of memory.' in 'the log'\n"
    )
    local = Local(tmp_path, trial={"command": [sys.executable, str(tmp_path / "train.py")]})
    local.train(1)
    facts = {"is_over_share": True, "has_neighbour": False, "share_bytes": 80 * GIB}
    assert local.outcomes == ["failed"]
    assert local.endings[0].get("out_of_memory") == (facts if ends_it else None)
