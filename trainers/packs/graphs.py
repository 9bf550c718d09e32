"""CUDA graphs and streams. On a CPU, a stream just runs the code directly."""

import contextlib
import gc
import sys
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from rungway.trainers.common.memory import is_out_of_memory

Step = Callable[..., None]
"""Takes tensors, and changes others in place. What it does must not depend on their values."""

_T = TypeVar("_T")

_EAGER_CALLS = 2  # Libraries set themselves up in these, which a graph cannot record.
_MOST_GRAPHS = 16


def runs_side_by_side(device: torch.device) -> bool:
    return device.type == "cuda"


def rows_for(members: int, device: torch.device) -> int:
    """Round a number of members up to a stack size.

    A CUDA graph has a fixed size. With few sizes, members can come and go without a new capture.
    """
    if device.type != "cuda":
        return members
    grain = 2 ** max(members.bit_length() - 3, 0)
    return int(-(-members // grain) * grain)


class CudaGraphs:
    """The CUDA graphs of one stack. They never run at once, so they share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.is_on = device.type == "cuda"
        self.error: str | None = None
        """Why a capture failed. After that, steps run without graphs."""
        self._calls: Counter[Hashable] = Counter()
        self._graphs: OrderedDict[Hashable, tuple[Callable[[], object], list[Tensor]]] = (
            OrderedDict()
        )
        self._pool: tuple[int, int] | None = None

    def run(self, name: Hashable, step: Step, arguments: Sequence[Tensor]) -> None:
        """Run a step, from a graph once it has one.

        `name` must differ between steps that do different things with equal shapes.
        """
        if not self.is_on:
            return step(*arguments)
        key = (name, *(argument.shape for argument in arguments))
        self._calls[key] += 1
        if self._calls[key] <= _EAGER_CALLS:
            return step(*arguments)
        if key not in self._graphs:
            fixed = [argument.clone() for argument in arguments]
            try:
                self._graphs[key] = self._capture(step, fixed), fixed
            except RuntimeError as error:  # As when a model copies a constant from the host.
                if is_out_of_memory(error):
                    raise
                print(f"This model trains without a CUDA graph: {error}", file=sys.stderr)
                self.is_on, self.error = False, str(error).partition("\n")[0]
                return step(*arguments)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        replay, fixed = self._graphs[key]
        for place, argument in zip(fixed, arguments, strict=True):
            place.copy_(argument)
        replay()
        return None

    def _capture(self, step: Step, fixed: list[Tensor]) -> Callable[[], object]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # The default stream cannot capture. A pool's memory is reused only on the same stream.
        own = None if stream == torch.cuda.default_stream() else stream
        try:
            # A data loader's thread may be pinning memory, which the global mode forbids.
            capture = torch.cuda.graph(graph, self._pool, own, capture_error_mode="thread_local")  # type: ignore[arg-type]
            with _own_workspaces(), _no_collections(), capture, _waits_raise():
                step(*fixed)
        finally:
            torch.cuda.set_stream(stream)  # A failed capture may leave its own in place.
        self._pool = graph.pool()
        return graph.replay


@contextlib.contextmanager
def _own_workspaces() -> Iterator[None]:
    """Make a capture allocate cuBLAS's workspaces in its own pool, as torch's compiler does.

    Otherwise it records those of its stream. Torch frees them when any graph of that stream is
    destroyed, and the others would go on writing to that memory.
    """
    clear = getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)
    clear()
    try:
        yield
    finally:
        clear()


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """Hold off the garbage collector, since destroying an old graph would ruin a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _waits_raise() -> Iterator[None]:
    """Make torch refuse a wait for the device before CUDA sees it. This holds for all threads.

    A capture that CUDA aborts leaves torch's generator and allocator in their capturing state.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CudaStream:
    """A CUDA stream for one stack or member, so that several can train at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def wait_for_current(self) -> None:
        """Make this stream wait for the work that is queued on the current one, such as copies."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    def hold_current(self) -> None:
        """Make the current stream wait for the work that is queued on this one."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield


def take_turns(
    work: Sequence[tuple[CudaStream, Generator[None, None, _T]]],
) -> list[_T | Exception]:
    """Advance generators in turn, each on its stream, and return each one's result or error."""
    running = dict(enumerate(work))
    ends: dict[int, _T | Exception] = {}
    for stream, _ in work:
        stream.wait_for_current()
    while running:
        for place, (stream, steps) in list(running.items()):
            try:
                with stream.active():
                    next(steps)
                    while len(running) == 1:
                        next(steps)
            except Exception as end:
                ends[place] = end.value if isinstance(end, StopIteration) else end
                del running[place]
    # One that failed has left work queued, on memory that the caller is about to free.
    for stream, _ in work:
        stream.hold_current()
    return [ends[place] for place in range(len(work))]
