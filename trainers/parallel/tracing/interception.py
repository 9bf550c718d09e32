"""Steps in at each node of a forward pass, without changing the model's code."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]

QUERIES = frozenset(
    """
    shape size dim ndim ndimension numel nelement __len__ dtype device layout element_size itemsize
    nbytes is_floating_point is_complex is_cuda is_cpu is_meta is_mps is_xpu is_sparse is_nested
    is_quantized is_mkldnn is_contiguous stride requires_grad grad_fn is_leaf get_device _version
    __hash__ result_type is_inference names has_names __repr__ __format__ __set__
    """.split()  # noqa: SIM905 (a list of words)
)
"""What code may ask of a tensor without its values deciding anything."""


def name_of(function: Function) -> str:
    """Return the name of a function that a mode sees, or that of the attribute that it gets."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name  # type: ignore[attr-defined]


def _is_sharded(block: nn.Module) -> bool:
    return hasattr(block, "_get_fsdp_state")


@contextlib.contextmanager
def wrapping(
    blocks: Mapping[str, nn.Module], wrapper: Function, around_fsdp: bool = False
) -> Iterator[None]:
    """Replace each block's `forward` by `wrapper(name, forward, *args, **kwargs)`.

    With `around_fsdp`, the wrapper of a block that FSDP has sharded also covers its hooks.
    """
    replaced = []
    for name, block in blocks.items():
        attribute = "_call_impl" if around_fsdp and _is_sharded(block) else "forward"
        replaced.append((block, attribute, vars(block).get(attribute)))
        forward = getattr(block, attribute)
        wrapped = vars(block)[attribute] = functools.partial(wrapper, name, forward)
        wrapped.__wrapped__ = forward  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for block, attribute, own in reversed(replaced):
            del vars(block)[attribute]
            if own is not None:
                vars(block)[attribute] = own


def blocks_of(model: nn.Module, names: Sequence[str]) -> dict[str, nn.Module]:
    return {name: model.get_submodule(name) for name in names}


class Interceptor(TorchFunctionMode, ABC):
    """Sees each outermost call of a block, and each of torch's operations between those calls."""

    def __init__(self) -> None:
        super().__init__()
        self.is_in_a_block = False

    @abstractmethod
    def on_block(self, name: str, forward: Function, args: Any, kwargs: Any) -> Any:
        """Return the result of a block. Its operations are not seen."""

    @abstractmethod
    def on_operation(self, function: Function, args: Any, kwargs: Any) -> Any:
        """Return the result of an operation."""

    @contextlib.contextmanager
    def over(self, blocks: Mapping[str, nn.Module]) -> Iterator[None]:
        with wrapping(blocks, self._enter_block, around_fsdp=True), self:
            yield

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.on_operation(func, args, kwargs or {})

    def _enter_block(self, name: str, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_a_block:
            return forward(*args, **kwargs)
        self.is_in_a_block = True
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            return self.on_block(name, forward, args, kwargs)
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]
            self.is_in_a_block = False


@contextlib.contextmanager
def without_caches(configs: Sequence[Any]) -> Iterator[None]:
    """Turn off the key-value caches of Hugging Face's models, which only generation needs."""
    for config in configs:
        config.use_cache = False
    try:
        yield
    finally:
        for config in configs:
            config.use_cache = True


def caching_configs(model: nn.Module) -> list[Any]:
    configs = {id(c): c for m in model.modules() if (c := vars(m).get("config")) is not None}
    return [config for config in configs.values() if getattr(config, "use_cache", None) is True]
