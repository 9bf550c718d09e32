"""Applies CUDA's rules to every operator: one device for its tensors, and which ones block."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pretend_gpu import generators, machine
from pretend_gpu.machine import device_of, is_pinned, note_copy, place, storage_of

# The host needs their result, or the size of their result.
_BLOCKING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "bincount"),
    *("masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
    "_linalg_check_errors",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MAY_MIX = {
    *("set_", "_has_compatible_shallow_copy_type", "is_same_size", "is_set_to", "_ctc_loss"),
    *("_pack_padded_sequence", "_ctc_loss_backward", "copy_", "_foreach_copy_"),
}


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def written_by(op, args, kwargs):
    """Return the tensors that an operator changes in place."""
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    names = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    if "batch_norm" in op.name():  # Its schema does not say so.
        names += ["running_mean", "running_var"]
    return list(tensors_in(given.get(name) for name in names))


def _is_guessed(tensor):
    return getattr(storage_of(tensor), "is_guessed", False)


def _common_device(op, name, args, kwargs, tensors):
    known = [tensor for tensor in tensors if not _is_guessed(tensor)]
    devices = [device_of(tensor) for tensor in known or tensors]
    index = next((device for device in devices if device is not None), None)
    if op.namespace != "aten" or name in _MAY_MIX:
        return index
    if index is not None and len(set(devices)) > 1:
        # A number on the host may be an operand, and indices may come from the host.
        not_operands = tensors if name == "stack" else written_by(op, args, kwargs)
        indices = args[1] if name in _INDEXING and device_of(args[0]) is not None else ()
        for tensor, device in zip(known, devices, strict=False):
            is_number = not tensor.ndim and not any(tensor is other for other in not_operands)
            is_index = any(tensor is other for other in indices)
            if device != index and not (device is None and (is_number or is_index)):
                other = "cpu" if device is None else f"cuda:{device}"
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, cuda:{index} and {other}! (in {op})"
                )
    if len(known) < len(tensors) and (index is not None or any(t.ndim for t in known)):
        for tensor in filter(_is_guessed, tensors):
            place(tensor, index)
    return index


def _note_waits(name, args, kwargs):
    if name in ("copy_", "_foreach_copy_"):
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        for target, source in zip(tensors_in(args[:1]), tensors_in(args[1:2]), strict=False):
            if _is_guessed(target):
                place(target, device_of(source))
            if target.numel() and not _is_guessed(source):
                pinned = is_pinned(source) or is_pinned(target)
                note_copy(device_of(source), device_of(target), pinned, non_blocking)
    elif name in _BLOCKING:
        machine.current.wait(name)
    elif name == "repeat_interleave" and kwargs.get("output_size") is None:
        if isinstance(args[min(1, len(args) - 1)], torch.Tensor):
            machine.current.wait(name)
    elif name in _INDEXING:
        indices = list(tensors_in(args[1]))
        is_fill = name != "index" and not args[2].ndim and device_of(args[2]) is None
        if any(device_of(index) is None for index in indices):
            machine.current.wait("indices on the host")
        elif any(index.dtype == torch.bool for index in indices) and not is_fill:
            machine.current.wait("a boolean mask")


def run(op, args, kwargs):
    """Run an operator on the CPU, and put its new tensors where CUDA would."""
    thread, name = machine.current.thread, op.overloadpacket.__name__
    tensors = [t for t in tensors_in((*args, *kwargs.values())) if storage_of(t) is not None]
    index = _common_device(op, name, args, kwargs, tensors)
    if index is not None:
        _note_waits(name, args, kwargs)

    # Python's functions always pass `pin_memory`. Without it, "cpu" is what torch's C++ code read
    # from another tensor, which may be on a pretend device: the first use of the result settles it.
    asked, pinned = kwargs.get("device"), bool(kwargs.get("pin_memory"))
    is_guessed = bool(tensors) and all(map(_is_guessed, tensors))
    if asked is not None and asked.type == "cuda":
        index, is_guessed = machine.current.index(asked), False
        kwargs = kwargs | {"device": torch.device("cpu")}
    elif asked is not None and "pin_memory" in kwargs and name != "_to_copy":
        index, is_guessed = None, False
    elif asked is not None and not tensors:
        index, is_guessed = thread.last_device, True
    if pinned:
        kwargs = kwargs | {"pin_memory": False}
    thread.last_device = index

    def compute():
        if torch.Tag.nondeterministic_seeded in op.tags:
            return generators.draw(op, args, kwargs, index)
        return op(*args, **kwargs)

    if thread.graph is not None and index is not None:
        result = thread.graph.record(compute, written_by(op, args, kwargs), tensors)
    else:
        result = compute()
    if index is not None or pinned or is_guessed:
        old = [storage_of(tensor) for tensor in tensors]
        for tensor in tensors_in([result]):
            storage = storage_of(tensor)
            if storage is not None and not any(storage is other for other in old):
                place(storage, index, pinned).is_guessed = is_guessed
    return result


class DeviceMode(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if machine.current is None:  # A thread has outlived the pretend device.
            return op(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            return run(op, args, kwargs or {})


def replacements():
    """A dispatch mode belongs to one thread, so each new thread must enter it."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_in_mode(thread):
        torch._C._push_on_torch_dispatch_stack(DeviceMode())
        try:
            bootstrap(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    yield threading.Thread, "_bootstrap_inner", bootstrap_in_mode
