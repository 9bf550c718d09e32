"""State that training keeps in attributes, where no `state_dict` looks.

Examples are a layer that was unfrozen, a dropout rate on a schedule, a metric's best so far, or a
callback's counter. Only what has changed since the loop began is saved. So a setting that the
set-up gave an object is never restored, and a clone keeps its own.
"""

import collections
import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Collection, Container, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple, cast

from rungway.common import size_limits
from rungway.trainers.checkpoints import devices
from rungway.trainers.checkpoints.validations import checksum

_LARGEST_PICKLE = 16 * size_limits.MIB  # without its tensors; what is larger is data, and not state
_ATOMS = (int, float, str, bool, bytes, type(None))
_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "transformers")


class _Packed(NamedTuple):
    content: bytes
    tensors: list[Any]


class _Pickler(pickle.Pickler):
    """Writes objects that exist again after a resume as their names, and sets tensors apart."""

    def __init__(self, live: Mapping[int, str]) -> None:
        self.buffer = io.BytesIO()
        self.tensors: dict[int, tuple[int, Any]] = {}
        self._live, self._torch = live, sys.modules["torch"]
        super().__init__(self.buffer)

    def persistent_id(self, thing: Any) -> str | int | None:
        if type(thing) in _ATOMS:
            return None
        if id(thing) in self._live:
            return self._live[id(thing)]
        if isinstance(thing, self._torch.Tensor):
            return self.tensors.setdefault(id(thing), (len(self.tensors), thing))[0]
        data = self._torch.utils.data
        if (
            isinstance(thing, data.Dataset | data.DataLoader)
            or self.buffer.tell() > _LARGEST_PICKLE
        ):
            raise pickle.PicklingError("this is data")
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, live: Mapping[str, Any], tensors: list[Any]) -> None:
        self._live, self._tensors = live, tensors
        super().__init__(io.BytesIO(content))

    def persistent_load(self, key: str | int) -> Any:
        return self._live[key] if isinstance(key, str) else self._tensors[key]


@functools.cache
def _managed(kind: type) -> frozenset[str]:
    """Return the attributes that a class's bases in torch or a framework manage themselves."""
    names: set[str] = set()
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package in _FRAMEWORKS:
            names.update(_names_in(base))
        elif package == "torch":
            names.update(name for name in _names_in(base) if name.startswith("_"))
    return frozenset(names - {"training"})


def _names_in(kind: type) -> Iterator[str]:
    waiting: list[Any] = list(vars(kind).values())
    while waiting:
        member = waiting.pop()
        if isinstance(member, CodeType):
            yield from member.co_names
            waiting += [each for each in member.co_consts if isinstance(each, CodeType)]
        elif member is not None and not isinstance(member, type):
            parts = ("__code__", "__wrapped__", "fget", "fset")
            waiting += [getattr(member, part) for part in parts if hasattr(member, part)]


class Attributes:
    """Watches objects' attributes, and saves those that training has changed."""

    def __init__(self) -> None:
        self.unsaved: set[str] = set()
        """The attributes that training has made, and that cannot be pickled."""
        self._live: dict[str, Any] = {}
        self._owners: dict[str, tuple[Collection[str], bool]] = {}
        self._before: dict[tuple[str, str], tuple[Any, object]] = {}  # each value, and its digest
        self._restored: set[tuple[str, str]] = set()

    def name(self, name: str, thing: object) -> None:
        """Have references to an object saved as references, as the set-up makes it again."""
        self._live[name] = thing

    def watch(
        self, name: str, thing: object, also: Collection[str] = (), only: bool = False
    ) -> None:
        """Watch the object's own attributes, and `also` these that its framework manages."""
        self._live[name], self._owners[name] = thing, (also, only)

    def watch_model(self, name: str, model: Any) -> None:
        for path, module in model.named_modules():
            self.watch(f"{name}.{path}", module)
            for own, weight in module.named_parameters(recurse=False):
                self.watch(f"{name}.{path}:{own}", weight, ["requires_grad"], only=True)
            for own, buffer in module.named_buffers(recurse=False):
                if own not in module._non_persistent_buffers_set:
                    self.name(f"{name}.{path}:{own}", buffer)

    def begin(self, saved: bytes | None) -> None:
        """Note every value as the loop begins, and then restore those that were saved."""
        self._before = {key: (value, digest) for key, value, _, digest in self._scan()}
        if saved and self._owners:
            torch = sys.modules["torch"]
            for key, (content, tensors, was_edited) in torch.load(
                io.BytesIO(saved), weights_only=False
            ).items():
                if key[0] in self._owners:
                    value = _Unpickler(content, self._live, list(map(_placed, tensors))).load()
                    _put(self._live[key[0]], key[1], value, was_edited)
                    self._restored.add(key)

    def changes(self) -> bytes | None:
        changed, unsaved = {}, set()
        for key, value, packed, digest in self._scan():
            former, former_digest = self._before.get(key, (None, "absent"))
            if packed is None and value is not former:
                unsaved.add(key)
            elif packed and (digest != former_digest or key in self._restored):
                changed[key] = packed.content, list(map(_on_host, packed.tensors)), value is former
        self.unsaved = {f"{type(self._live[owner]).__name__}.{name}" for owner, name in unsaved}
        # A flag may say that the unsaved part exists, so the whole object is left as built.
        incomplete = {owner for owner, _ in unsaved}
        changed = {k: v for k, v in changed.items() if k[0] not in incomplete or k[1] == "training"}
        if not changed:
            return None
        sys.modules["torch"].save(changed, buffer := io.BytesIO())
        return buffer.getvalue()

    def _scan(self) -> Iterator[tuple[tuple[str, str], Any, _Packed | None, object]]:
        live = {id(thing): name for name, thing in self._live.items()}
        seen: dict[int, tuple[Any, _Packed | None, object]] = {}  # Layers may share one config.
        for owner, (also, only) in self._owners.items():
            for name, value in _values(self._live[owner], also, () if only else None):
                if id(value) not in seen:
                    seen[id(value)] = value, *_pack(value, live)
                yield (owner, name), *seen[id(value)]


def _values(
    thing: Any, also: Collection[str], among: Container[str] | None
) -> Iterator[tuple[str, Any]]:
    yield from ((name, getattr(thing, name)) for name in also if hasattr(thing, name))
    if among is None:
        own, managed = getattr(thing, "__dict__", {}), _managed(cast(type, type(thing)))
        yield from ((name, value) for name, value in list(own.items()) if name not in managed)
        for name in own.get("_non_persistent_buffers_set", ()):
            yield name, getattr(thing, name, None)


def _pack(value: Any, live: Mapping[int, str]) -> tuple[_Packed | None, object]:
    """Return the pickled value and its digest, or two Nones if it cannot be pickled."""
    if type(value) in _ATOMS:
        return _Packed(content := pickle.dumps(value), []), content
    pickler = _Pickler(live)
    try:
        pickler.dump(value)
    except Exception:
        return None, None
    packed = _Packed(pickler.buffer.getvalue(), [each for _, each in pickler.tensors.values()])
    sums = [(tuple(tensor.shape), checksum([tensor])) for tensor in packed.tensors]
    return packed, (hashlib.blake2b(packed.content).digest(), sums)


def _on_host(tensor: Any) -> tuple[Any, str, bool, bool]:
    is_weight = isinstance(tensor, sys.modules["torch"].nn.Parameter)
    learns = tensor.requires_grad and tensor.is_leaf
    offset = devices.offset_of(tensor.device.index) if tensor.is_cuda else 0
    device = f"cuda:{offset}" if offset else tensor.device.type
    return tensor.detach().to("cpu", copy=True), device, is_weight, learns


def _placed(saved: tuple[Any, str, bool, bool]) -> Any:
    (tensor, device, is_weight, learns), torch = saved, sys.modules["torch"]
    place = torch.device(device)
    tensor = tensor.to(devices.device_at(place.index or 0) if place.type == "cuda" else place)
    return torch.nn.Parameter(tensor, learns) if is_weight else tensor.requires_grad_(learns)


def _put(owner: Any, name: str, value: Any, was_edited: bool) -> None:
    """Set an attribute.

    What training edited in place is edited in place again, since others may refer to it.
    """
    present, torch = getattr(owner, name, None), sys.modules["torch"]
    if not was_edited or type(present) is not type(value):
        setattr(owner, name, value)
    elif isinstance(value, dict | set):
        present.clear()  # type: ignore[union-attr]
        present.update(value)  # type: ignore[union-attr]
    elif isinstance(value, list | collections.deque):
        present.clear()  # type: ignore[union-attr]
        present.extend(value)  # type: ignore[union-attr]
    elif isinstance(value, torch.Tensor):
        present.data = value.data  # type: ignore[union-attr]
    elif getattr(value, "__dict__", None) and not hasattr(value, "getstate"):
        vars(present).update(vars(value))
    else:
        setattr(owner, name, value)
