"""Chooses a model's blocks: the modules that a stage runs whole, and `recompute` runs twice."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from rungway.trainers.parallel.layout import LayoutError

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def is_chain(model: nn.Module) -> bool:
    """Whether the model does nothing but run its children in turn."""
    has_hooks = model._forward_hooks or model._forward_pre_hooks
    return type(model).forward is nn.Sequential.forward and not has_hooks


def listed_chain(model: nn.Module) -> nn.Module | None:
    """Return the blocks that a model lists, as one module, or None if it lists none."""
    listed: Any = getattr(model, "blocks", None)
    if isinstance(model, nn.Sequential) and (listed is None or isinstance(listed, nn.Module)):
        return model if is_chain(model) else nn.Sequential(*model)
    if isinstance(listed, nn.Sequential | nn.ModuleList | list | tuple):
        is_whole = all(isinstance(block, nn.Module) for block in listed)
        return nn.Sequential(*listed) if is_whole and len(listed) else None
    if isinstance(listed, nn.Module) or not callable(listed):
        return None
    blocks = list(listed())
    if not all(isinstance(block, nn.Module) for block in blocks):
        raise LayoutError("each of the model's blocks must be an nn.Module")
    return nn.Sequential(*blocks)


def _repeats(module: nn.Module) -> bool:
    """Whether it lists several composite layers of one class."""
    if not isinstance(module, (nn.Sequential, *_CONTAINERS)):
        return False
    kinds = Counter(type(child) for child in module.children() if any(map(id, child.children())))
    return max(kinds.values(), default=0) > 1


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def find_blocks(model: nn.Module, finest: bool, whole: Collection[str] = ()) -> list[str]:
    """Return the names of the model's repeated layers, and of the modules around them.

    With `finest`, return its innermost modules instead. Those named in `whole` are not opened.
    """
    unsplit = {n for m in model.modules() for n in getattr(m, "_no_split_modules", None) or ()}
    half = _size(model) / 2

    def is_opened(name: str, module: nn.Module) -> bool:
        if isinstance(module, _CONTAINERS):
            return True
        is_leaf = all(child == "parametrizations" for child, _ in module.named_children())
        if is_leaf or name in whole or isinstance(module, nn.MultiheadAttention):
            return False
        if finest:
            return True
        if type(module).__name__ in unsplit:
            return False
        holds_layers = any(_repeats(m) or type(m).__name__ in unsplit for m in module.modules())
        return holds_layers or _size(module) > half

    def below(prefix: str, parent: nn.Module) -> Iterator[tuple[nn.Module, str]]:
        for child, module in parent.named_children():
            if is_opened(name := prefix + child, module):
                yield from below(f"{name}.", module)
            else:
                yield module, name

    return list(dict(reversed(list(below("", model)))).values())[::-1] or [""]
