"""Measuring free and used memory, and recognizing out-of-memory errors."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rungway.trainers.common.device_errors import is_gpu_out_of_memory, with_causes
from rungway.trainers.common.host_memory import available_memory

_MARK = "rungway: mark"


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that it wraps, says that the host or a GPU had no memory left."""
    return is_gpu_out_of_memory(error) or any(
        isinstance(each, MemoryError)
        or (isinstance(each, RuntimeError) and "can't allocate memory" in str(each))
        for each in with_causes(error)
    )


def device_share(gpus: float) -> int:
    """Return the bytes of its current GPU that a worker with this `resources.gpus` may use."""
    return int(torch.cuda.mem_get_info()[1] * min(gpus, 1))


def room_for_a_rank(device: torch.device, gpus: float) -> float:
    """Return the bytes that one rank can still use.

    The ranks of a host share its memory equally.
    """
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info()
        return min(free + torch.cuda.memory_reserved(), device_share(gpus))
    return available_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@dataclass
class Use:
    """The bytes that torch allocated within a `tracing` block, known once the block has ended."""

    peak: int = 0
    at_mark: int = 0

    @staticmethod
    def mark() -> None:
        with torch.autograd.profiler.record_function(_MARK):
            pass


@contextlib.contextmanager
def tracing(device: torch.device) -> Iterator[Use]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise it prints each start and stop.
    use = Use()
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True)
    with profiler:
        yield use
    events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [
        event.nbytes() * (event.device_type().name.lower() == device.type)
        if event.name() == "[memory]"
        else 0
        for event in events
    ]
    for event, held in zip(events, itertools.accumulate(changes), strict=True):
        use.peak = max(use.peak, held)
        use.at_mark = held if event.name() == _MARK else use.at_mark
