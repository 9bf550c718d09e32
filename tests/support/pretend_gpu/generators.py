"""Generators for the pretend devices. As in CUDA, the state of one is a seed and an offset."""

import functools
import secrets
import struct
import threading
import weakref

import torch

from pretend_gpu import machine

_Generator = torch._C.Generator
_STATE = struct.Struct("<QQ")
_by_address = weakref.WeakValueDictionary()  # An operator may get another wrapper of the same one.
_host_generator_lock = threading.RLock()


class DeviceGenerator(_Generator):
    def __new__(cls, device):
        return super().__new__(cls)

    def __init__(self, device):
        self._device = torch.device(device)
        self.manual_seed(67280421310721)
        _by_address[self._cdata] = self

    def __reduce__(self):
        return DeviceGenerator, (self._device,), self.get_state()

    def __setstate__(self, state):
        self.set_state(state)

    @property
    def device(self):
        return self._device

    def manual_seed(self, seed):
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def seed(self):
        return self.manual_seed(secrets.randbits(53))._seed

    def initial_seed(self):
        return self._seed

    def get_offset(self):
        return self._offset

    def set_offset(self, offset):
        self._offset = offset
        return self

    def get_state(self):
        packed = bytearray(_STATE.pack(self._seed, self._offset))
        return torch.frombuffer(packed, dtype=torch.uint8)

    def set_state(self, state):
        if state.dtype != torch.uint8 or not state.is_cpu:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        return self

    def for_one_draw(self):
        self._offset += 4
        return _Generator().manual_seed(hash((self._seed, self._offset)) % 2**63)


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)

    def __call__(cls, device="cpu"):
        is_cuda = torch.device(device).type == "cuda"
        return DeviceGenerator(device) if is_cuda else _Generator(device)


class Generator(metaclass=_AnyGenerator):
    """Stands for `torch.Generator`."""


@functools.cache
def _overload_with_generator(op):
    wanted = {(argument.name, str(argument.type)) for argument in op._schema.arguments}
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        offered = {(argument.name, str(argument.type)) for argument in other._schema.arguments}
        if offered == wanted | {("generator", "Optional[Generator]")}:
            return other
    return None


def draw(op, args, kwargs, index):
    """Run a random operator with the generator that it would use on a device, or on the host."""
    given = next((v for v in (*args, *kwargs.values()) if isinstance(v, _Generator)), None)
    own = None if given is None else _by_address.get(given._cdata)
    if given is not None and (own is None) != (index is None):
        wanted, found = ("cpu", "cuda") if index is None else ("cuda", "cpu")
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")
    if index is None:
        with _host_generator_lock:
            return op(*args, **kwargs)
    if "attention" in op.name():  # It is tagged as random, but the CPU's kernel has no dropout.
        return op(*args, **kwargs)
    generator = (own or torch.cuda.default_generators[machine.current.index(index)]).for_one_draw()
    if overload := _overload_with_generator(op):
        args = [value for value in args if not isinstance(value, _Generator)]
        return overload(*args, **kwargs | {"generator": generator})
    with _host_generator_lock:
        before = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            torch.set_rng_state(before)
