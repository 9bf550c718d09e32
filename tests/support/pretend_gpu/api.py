"""`torch.cuda`, `torch.accelerator`, autocast and process groups for the pretend devices."""

import functools
import types

import torch
import torch.distributed

from pretend_gpu import generators, machine, streams

_NAME, _CAPABILITY, _MOST_DEVICES = "Pretend GPU", (9, 0), 16
_STREAMS = (
    *("Stream", "Event", "CUDAGraph", "stream", "current_stream", "default_stream", "set_stream"),
    *("graph", "graph_pool_handle", "is_current_stream_capturing"),
)


def _memory(device=None):
    return machine.current.memory[machine.current.index(device)]


def _generator(device="cuda"):
    return torch.cuda.default_generators[machine.current.index(device)]


def _is_torchs(function):
    return str(getattr(function, "__module__", "")).startswith("torch.")


def _exchange_device(index):
    before = machine.current.index()
    if index >= 0:
        set_device(index)
    return before


def set_device(device):
    machine.current.thread.device = machine.current.index(device)


def synchronize(device=None):
    machine.current.index(device)
    machine.current.wait("synchronize")


def set_sync_debug_mode(mode):
    machine.current.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def get_device_properties(device=None):
    return types.SimpleNamespace(
        name=_NAME,
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        total_memory=_memory(device).total,
        multi_processor_count=100,
        uuid=f"00000000-0000-0000-0000-{machine.current.index(device):012}",
    )


def empty_cache():
    for memory in machine.current.memory.values():
        memory.reserved = memory.allocated


def reset_peak_memory_stats(device=None):
    memory = _memory(device)
    memory.peak_allocated, memory.peak_reserved = memory.allocated, memory.reserved


def set_per_process_memory_fraction(fraction, device=None):
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _memory(device).fraction = fraction


def mem_get_info(device=None):
    return _memory(device).total - _memory(device).reserved, _memory(device).total


def manual_seed_all(seed):
    machine.current.is_seeded = True
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)


def get_rng_state_all():
    return [_generator(index).get_state() for index in range(machine.current.count())]


def set_rng_state(state, device="cuda"):
    # Until CUDA starts, torch queues these calls, and it then applies the last seed after them.
    if torch.cuda.is_initialized() or not machine.current.is_seeded:
        _generator(device).set_state(state)


def set_rng_state_all(states):
    for index, state in enumerate(states):
        set_rng_state(state, index)


def _cuda():
    here = machine.current
    functions = (
        *(set_device, synchronize, get_device_properties, empty_cache, reset_peak_memory_stats),
        *(set_per_process_memory_fraction, mem_get_info, manual_seed_all, get_rng_state_all),
        *(set_rng_state_all, _exchange_device, *(getattr(streams, name) for name in _STREAMS)),
    )
    seeded = tuple(generators.DeviceGenerator(f"cuda:{at}") for at in range(_MOST_DEVICES))
    return {function.__name__: function for function in functions} | {
        "_initialized": False,
        "_queued_calls": [each for each in torch.cuda._queued_calls if not _is_torchs(each[0])],
        "_lazy_init": here.initialize,
        "_maybe_exchange_device": _exchange_device,
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_sync_debug_mode": lambda: here.sync_debug_mode,
        "init": here.initialize,
        "is_available": lambda: here.count() > 0,
        "device_count": here.count,
        "current_device": here.index,
        "get_device_name": lambda device=None: get_device_properties(device).name,
        "get_device_capability": lambda device=None: _CAPABILITY,
        "get_arch_list": lambda: ["sm_90"],
        "is_bf16_supported": lambda including_emulation=True: True,
        "memory_allocated": lambda device=None: _memory(device).allocated,
        "memory_reserved": lambda device=None: _memory(device).reserved,
        "max_memory_allocated": lambda device=None: _memory(device).peak_allocated,
        "max_memory_reserved": lambda device=None: _memory(device).peak_reserved,
        "get_per_process_memory_fraction": lambda device=None: _memory(device).fraction,
        "memory_snapshot": lambda *_: [],
        "default_generators": seeded,
        "manual_seed": lambda seed: seeded[here.thread.device].manual_seed(seed),
        "initial_seed": lambda: _generator().initial_seed(),
        "get_rng_state": lambda device="cuda": _generator(device).get_state(),
        "set_rng_state": set_rng_state,
    }


def _autocast():
    start, is_enabled = torch.autocast.__init__, torch.is_autocast_enabled
    get_dtype = torch.get_autocast_dtype

    def on_cpu(device_type):
        return "cpu" if device_type == "cuda" else device_type

    def start_on_cpu(self, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda" and dtype is None:
            dtype = torch.get_autocast_dtype("cuda")
        start(self, on_cpu(device_type), dtype, *args, **kwargs)

    def dtype_of(device_type):
        return get_dtype(on_cpu(device_type) if is_enabled("cpu") else device_type)

    yield torch.autocast, "__init__", start_on_cpu
    yield torch, "is_autocast_enabled", lambda device_type="cuda": is_enabled(on_cpu(device_type))
    yield torch, "get_autocast_dtype", dtype_of


def _over_gloo(init_process_group):
    @functools.wraps(init_process_group)
    def init(backend=None, *args, device_id=None, **kwargs):
        is_nccl = backend is None or "nccl" in backend
        return init_process_group("gloo" if is_nccl else backend, *args, **kwargs)

    return init


def replacements():
    cuda = _cuda()
    for name, value in cuda.items():
        yield torch.cuda, name, value
        for module in (torch.cuda.random, torch.cuda.memory):
            if name in module.__all__:
                yield module, name, value
    for name in ("is_available", "device_count", "current_stream", "set_stream", "synchronize"):
        yield torch.accelerator, name, cuda[name]
    yield torch.accelerator, "empty_cache", empty_cache
    yield (
        torch.accelerator,
        "current_accelerator",
        lambda check_available=False: torch.device("cuda"),
    )
    yield torch.accelerator, "current_device_index", cuda["current_device"]
    yield torch.accelerator, "set_device_index", set_device
    yield torch, "Generator", generators.Generator
    yield torch.distributed, "init_process_group", _over_gloo(torch.distributed.init_process_group)
    yield from _autocast()
