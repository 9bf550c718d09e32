"""Traces a block's forward pass for behaviour that a split could not reproduce."""

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_READS_A_NUMBER = ("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy")


def _host_generators() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _torch_generators() -> list[Tensor]:
    on_device = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    return [torch.get_rng_state(), *on_device]


class BlockTracer(TorchFunctionMode):
    """Records which weights a block uses, how it calls BatchNorm, and any random branching."""

    def __init__(self) -> None:
        super().__init__()
        self.normalizes = False
        self.checkpoints_a_norm = False
        self.draws_a_branch = False
        self.weights: set[nn.Parameter] = set()
        self.looped: set[str] = set()
        """The Sequentials whose layers were called one by one, with unknown code between them."""
        self._reads_a_number = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is nn.functional.batch_norm:
            self.normalizes = True
            callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
            self.checkpoints_a_norm |= "torch.utils.checkpoint" in callers
        self._reads_a_number |= getattr(func, "__name__", None) in _READS_A_NUMBER
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.requires_grad:
            given = tree_leaves([args, dict(kwargs or {})])
            self.weights.update(w for w in given if isinstance(w, nn.Parameter) and w.requires_grad)
        return result

    @contextlib.contextmanager
    def over(self, block: nn.Module) -> Iterator[None]:
        """Trace `block` for the duration of the context. Seed torch's generator first."""
        running: set[str] = set()

        def follow(name: str, chain: nn.Sequential) -> Iterator[Any]:
            def note(*_: object) -> None:
                self.looped |= {name} - running

            yield chain.register_forward_pre_hook(lambda *_: running.add(name))
            yield chain.register_forward_hook(lambda *_: running.discard(name))
            for layer in (layer for layer in chain if isinstance(layer, nn.Linear)):
                yield layer.register_forward_pre_hook(note)

        chains = [(name, m) for name, m in block.named_modules() if type(m) is nn.Sequential]
        hooks = [hook for name, chain in chains for hook in follow(name, chain)]
        on_host, in_torch = _host_generators(), _torch_generators()
        with self:
            yield
        has_drawn = not all(map(torch.equal, in_torch, _torch_generators()))
        self.draws_a_branch = on_host != _host_generators() or (has_drawn and self._reads_a_number)
        for hook in hooks:
            hook.remove()
