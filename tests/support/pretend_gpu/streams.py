"""Streams, events and graphs of the pretend devices."""

import contextlib
import itertools
import threading
import time

import torch

from pretend_gpu import machine
from pretend_gpu.machine import storage_of
from pretend_gpu.operators import tensors_in

_numbers = itertools.count(1)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.is_timed, self.time = enable_timing, None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def wait(self, stream=None):
        """Work is done in the order in which it is queued, so the stream has waited already."""

    def query(self):
        return True

    def synchronize(self):
        # A thread that reads ahead may wait for its own copies without holding up the training.
        guarded = machine.current.guarded_threads
        if not guarded or threading.current_thread() in guarded:
            machine.current.wait("Event.synchronize")

    def elapsed_time(self, end):
        if not (self.is_timed and end.is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        return (end.time - self.time) * 1000


class Stream:
    def __init__(self, device=None, priority=0, *, number=None):
        self.device = torch.device("cuda", machine.current.index(device))
        self.device_index = self.device.index
        self.cuda_stream = next(_numbers) if number is None else number

    def __eq__(self, other):
        return isinstance(other, Stream) and vars(self) == vars(other)

    def __hash__(self):
        return hash((self.device, self.cuda_stream))

    def __enter__(self):
        self._context = stream(self)
        self._context.__enter__()
        return self

    def __exit__(self, *error):
        vars(self).pop("_context").__exit__(*error)

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return True

    def is_capturing(self):
        return is_current_stream_capturing()

    def synchronize(self):
        machine.current.wait("Stream.synchronize")


def default_stream(device=None):
    return Stream(device, number=0)


def current_stream(device=None):
    index = machine.current.index(device)
    return machine.current.thread.streams.get(index) or default_stream(index)


def set_stream(stream):
    machine.current.thread.device = stream.device_index
    machine.current.thread.streams[stream.device_index] = stream


@contextlib.contextmanager
def stream(chosen):
    if chosen is None:
        yield
        return
    before = current_stream(chosen.device), current_stream()
    set_stream(chosen)
    try:
        yield
    finally:
        for earlier in before:
            set_stream(earlier)


def is_current_stream_capturing():
    return machine.current.thread.graph is not None


class CUDAGraph:
    """Replays the captured operators on the same memory, and none of the Python around them."""

    def __init__(self):
        self.reset()

    def reset(self):
        self._calls, self._before, self._generators = [], {}, {}

    def register_generator_state(self, generator):
        self._generators[generator] = generator.get_offset()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.register_generator_state(torch.cuda.default_generators[machine.current.index()])
        machine.current.thread.graph = self

    def record(self, compute, written, inputs):
        for storage in filter(None, map(storage_of, written)):
            if storage._cdata not in self._before:
                self._before[storage._cdata] = storage, storage.clone()
        result = compute()
        old = {storage_of(tensor)._cdata for tensor in inputs}
        outputs = [None if storage_of(t)._cdata in old else t.data for t in tensors_in([result])]
        if written or any(output is not None for output in outputs):
            self._calls.append((compute, outputs))
        return result

    def capture_end(self):
        """Undo the captured work, because a real capture runs nothing."""
        machine.current.thread.graph = None
        for storage, copy in self._before.values():
            storage.copy_(copy)
        self._before.clear()
        for generator, offset in self._generators.items():
            generator.set_offset(offset)

    def replay(self):
        below_autograd = torch._C._AutoDispatchBelowADInplaceOrView()
        with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast(), below_autograd:
            for compute, outputs in self._calls:
                for output, value in zip(outputs, tensors_in([compute()]), strict=True):
                    if output is not None:
                        output.copy_(value)

    def pool(self):
        return graph_pool_handle()


def graph_pool_handle():
    return 0, next(_numbers)


@contextlib.contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
