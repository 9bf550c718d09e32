"""Running a model's own initialization for one tensor at a time."""

import copy
import functools
import inspect
import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rungway.trainers.checkpoints.huggingface_files import is_pretrained_model
from rungway.trainers.checkpoints.shards import LazyTensor


class NoValues(ValueError):
    """Nothing gives values to a tensor of a model that was built without memory."""


def _method(module: nn.Module, name: str, *arguments: Any) -> Callable[[], Any] | None:
    """Return a call of the module's own method, if it has one that takes these arguments."""
    if not callable(getattr(type(module), name, None)):
        return None
    try:
        inspect.signature(getattr(module, name)).bind(*arguments)
    except TypeError:
        return None
    return functools.partial(getattr(module, name), *arguments)


def _initializers(path: list[nn.Module]) -> Iterator[Callable[[], Any] | None]:
    """Yield the calls that may write to the last module of a path, as building would order them."""
    done = len(path)  # A Hugging Face model leaves the models inside it to themselves.
    for depth in reversed(range(len(path))):
        module = path[depth]
        yield _method(module, "reset_parameters") or _method(module, "_reset_parameters")
        if is_pretrained_model(module):
            yield from (_method(module, "_init_weights", m) for m in reversed(path[depth:done]))
            done = depth
        elif own := _method(module, "init_weights") or _method(module, "_init_weights"):
            yield own
        else:
            yield from (_method(module, "_init_weights", m) for m in reversed(path[depth:]))


def _adapter_initializer(path: list[nn.Module], name: str) -> Callable[[], Any] | None:
    """Return what initializes a weight of one of PEFT's adapters, or None if it is not one."""
    parts = name.split(".")
    for module, part, adapter in zip(path, parts, parts[1:], strict=False):
        if part in getattr(module, "adapter_layer_names", ()):
            owners = (vars(each) for each in path if "peft_config" in vars(each))
            configs: dict[str, Any] = next(owners, {}).get("peft_config", {})
            how = getattr(configs.get(adapter), "init_lora_weights", None)
            if how not in (True, False, "gaussian") or getattr(configs[adapter], "use_dora", False):
                raise NoValues(
                    f"the adapter's {name} has no memory, and only plain LoRA can be initialized "
                    "then; build the model with memory, or pass `weights=`"
                )
            lora: Any = module
            return functools.partial(lora.reset_lora_parameters, adapter, how)
    return None


class Initialization:
    """Gives any tensor of a model its first values, which depend only on a seed and its name.

    It calls the initializers of the tensor's module and of those around it, since an outer one
    often rescales an inner weight. They run on a copy in which only that tensor has memory.
    """

    def __init__(self, model: nn.Module, seed: int) -> None:
        tensors = [*model.parameters(), *model.buffers()]
        tensors += [v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor)]
        self._copy = copy.deepcopy(model, {id(each): _like(each, "meta") for each in tensors})
        self._seed = seed

    def lazy(self, name: str, like: Tensor, writes: int) -> LazyTensor:
        """`writes` is how often the tensor was written to while it had no memory."""
        return LazyTensor(like.shape, like.dtype, lambda box: self._values(name, writes)[box])

    def _values(self, name: str, writes: int) -> Tensor:
        """Return a tensor's values, or raise `NoValues` unless all of them are written."""
        first = self._run(name, math.nan)
        if first.is_floating_point() or first.is_complex():
            is_written = not first.isnan().any()
        else:
            is_written = torch.equal(first, self._run(name, 0))
        if not is_written:
            raise NoValues(
                f"{name} was built without memory, and nothing gives it values. Set it in a "
                "`reset_parameters` method of its module, or build it with memory; if it is part "
                "of the state dict, `weights=` can supply it"
            )
        # One of these writes was the blank, and a tensor that has none was replaced.
        if 0 < first._version <= writes:
            warnings.warn(
                f"{name} was set while it had no memory, and that is lost. Only "
                "`reset_parameters`, `_init_weights` and `init_weights` are run again",
                stacklevel=1,
            )
        return first

    @torch.no_grad()
    def _run(self, name: str, blank: float) -> Tensor:
        *parts, attribute = name.split(".")
        path = list(itertools.accumulate(parts, nn.Module.get_submodule, initial=self._copy))
        empty = getattr(path[-1], attribute)
        has_nan = empty.is_floating_point() or empty.is_complex()
        setattr(path[-1], attribute, _like(empty, "cpu").fill_(blank if has_nan else blank != 0))
        try:
            calls = [*_initializers(path), _adapter_initializer(path, name)]
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(zlib.crc32(f"{self._seed}/{name}".encode()))
                for call in filter(None, calls):
                    call()
            values: Tensor = getattr(path[-1], attribute).detach()
            return values.to("cpu", empty.dtype)
        except (RuntimeError, NotImplementedError) as error:
            raise NoValues(
                f"{name} was built without memory, and cannot be initialized apart from the other "
                f"weights: {error}. Build it with memory, or pass `weights=`"
            ) from error
        finally:
            setattr(path[-1], attribute, empty)


def _like(tensor: Tensor, device: str) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
