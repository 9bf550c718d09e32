"""The methods of tensors and storages that report a device or move data between devices."""

import functools

import torch
from torch import Tensor, UntypedStorage

from pretend_gpu import machine
from pretend_gpu.machine import device_of, is_pinned, note_copy, place
from pretend_gpu.operators import tensors_in

_Base = torch._C.TensorBase
_group = torch._C._group_tensors_by_device_and_dtype
_parse_to = torch._C._nn._parse_to
_one_hot = torch.nn.functional.one_hot


def _device(value):
    base = _Base if isinstance(value, Tensor) else torch._C.StorageBase
    real, index = base.device.__get__(value), device_of(value)
    return real if index is None else torch.device("cuda", index)


def _target(device):
    return machine.current.index(device) if torch.device(device).type == "cuda" else None


def _moved(tensor, target, non_blocking=False, **options):
    source = device_of(tensor)
    if tensor.numel():  # torch pins the result of a copy to the host that does not block.
        note_copy(source, target, target is None or is_pinned(tensor), non_blocking)
    moved = _Base.to(tensor, copy=True, **options)
    place(moved, target, pinned=target is None and non_blocking)
    if moved.grad_fn is not None:
        moved.grad_fn.register_hook(lambda grads, _: (_moved(grads[0], source),))
    return moved


def parse_to(*args, **kwargs):
    """Read the arguments of `to`, for tensors and for modules."""
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    if args and isinstance(args[0], int):
        args = (f"cuda:{args[0]}", *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = f"cuda:{kwargs['device']}"
    with torch._C.DisableTorchFunction():
        return _parse_to(*args, **kwargs)


def to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = parse_to(*args, **kwargs)
    if device is None or device.type == "meta" or tensor.is_meta:
        return _Base.to(tensor, *args, copy=copy, **kwargs)
    options = {"dtype": dtype or tensor.dtype} | ({"memory_format": layout} if layout else {})
    if _target(device) == _target(tensor.device):
        return _Base.to(tensor, copy=copy, **options)
    return _moved(tensor, _target(device), non_blocking, **options)


def cpu(tensor, **options):
    return to(tensor, "cpu", **options)


def cuda(tensor, device=None, non_blocking=False, **options):
    return to(tensor, "cuda" if device is None else device, non_blocking=non_blocking, **options)


def type_as(tensor, other):
    return to(tensor, other)


def numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy.")
    return _Base.numpy(cpu(tensor), force=force)


def tolist(tensor):
    if tensor.is_cuda:
        machine.current.wait("tolist")
    return _Base.tolist(tensor)


def pin_memory(tensor):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    machine.current.initialize()
    return tensor if is_pinned(tensor) else place(tensor.clone(), None, pinned=True)


def record_stream(tensor, stream):
    if not tensor.is_cuda:
        raise NotImplementedError("Could not run 'aten::record_stream' with the 'CPU' backend.")


def new_tensor(tensor, data, dtype=None, device=None, **options):
    device = tensor.device if device is None else device
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device, **options)


def _from_data(make):
    """These make their tensor out of the dispatch mode's sight."""

    @functools.wraps(make)
    def made(data, dtype=None, device=None, *, pin_memory=False, **options):
        if device is None:
            device = data.device if isinstance(data, Tensor) else torch.empty(0).device
        if isinstance(data, list | tuple) and any(t.is_cuda for t in tensors_in(data)):
            machine.current.wait("a list of tensors")
        requires_grad = options.pop("requires_grad", False)
        home = "meta" if getattr(data, "is_meta", False) else "cpu"
        tensor = to(make(data, dtype=dtype, device=home, **options), device)
        tensor = tensor.pin_memory() if pin_memory else tensor
        return tensor.requires_grad_() if requires_grad else tensor

    return made


def one_hot(tensor, num_classes=-1):
    """Only the CPU's version reads the values to check their range."""
    machine.current.thread.ignores_waits = num_classes > 0
    try:
        return _one_hot(tensor, num_classes)
    finally:
        machine.current.thread.ignores_waits = False


def group_by_device(lists, with_indices=False):
    groups = {}
    for device in dict.fromkeys(tensor.device for tensor in lists[0]):
        rows = [at for at, tensor in enumerate(lists[0]) if tensor.device == device]
        chosen = [[column[at] for at in rows] if column else [] for column in lists]
        for (_, dtype), (found, indices) in _group(chosen, with_indices).items():
            groups[device, dtype] = found, [rows[at] for at in indices]
    return groups


def _copy_of_storage(storage, target):
    return place(UntypedStorage(storage.nbytes()), target).copy_(storage)


def storage_to(storage, *, device, non_blocking=False):
    target = _target(device)
    return storage if target == device_of(storage) else _copy_of_storage(storage, target)


class _Property(property):
    """Function modes ask a property for its name."""

    def __init__(self, name, getter):
        super().__init__(getter)
        self.__name__ = name


def replacements():
    methods = (to, cpu, cuda, type_as, numpy, tolist, pin_memory, record_stream, new_tensor)
    for method in (*methods, is_pinned):
        yield Tensor, method.__name__, method
    yield Tensor, "get_device", lambda tensor: tensor.device.index if tensor.is_cuda else -1
    yield Tensor, "device", _Property("device", _device)
    yield Tensor, "is_cuda", _Property("is_cuda", lambda tensor: tensor.device.type == "cuda")
    yield Tensor, "is_cpu", _Property("is_cpu", lambda tensor: tensor.device.type == "cpu")
    yield UntypedStorage, "device", property(_device)
    yield UntypedStorage, "to", storage_to
    clone = UntypedStorage.clone
    yield (
        UntypedStorage,
        "clone",
        lambda s: _copy_of_storage(s, device_of(s)) if s.is_cuda else clone(s),
    )
    for name in ("tensor", "as_tensor", "asarray"):
        yield torch, name, _from_data(getattr(torch, name))
    yield torch.nn.functional, "one_hot", one_hot
    yield torch._C._nn, "_parse_to", parse_to
    yield torch._C, "_group_tensors_by_device_and_dtype", group_by_device
