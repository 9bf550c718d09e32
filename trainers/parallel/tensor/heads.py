"""How the heads, or the plain features, between two linear layers are shared among ranks."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from rungway.trainers.parallel.boxes import shares
from rungway.trainers.parallel.tensor.group import TensorGroup

_HEADS = re.compile(r"(num_|n_?)?(attention_|attn_|local_|q_|query_)?heads?|nh|h")
_KEY_HEADS = re.compile(r"(num_|n_?)?(local_)?(key_value|kv)_?heads?|n_head_kv")
_GROUPS = re.compile(r"(num_|n_)?(key_value|kv)_groups|n_rep|(num_)?q(ueries)?_per_kv")
_HEAD_SIZE = re.compile(r".*head_(dim|size)|(d|dim)_(per_)?head|d_kv?")


def settings_of(owner: object) -> dict[str, int]:
    """Return the attributes of a module or a config that are positive integers."""
    return {k: v for k, v in getattr(owner, "__dict__", {}).items() if type(v) is int and v > 0}


class Heads(NamedTuple):
    """A guess at what lies between column and row layers. An MLP has a head for each feature."""

    queries: int
    keys: int
    size: int
    is_interleaved: bool = False
    """Whether a fused layer gives one head after another, and not all queries before all keys."""

    def of_rank(self, group: TensorGroup) -> tuple[range, range]:
        """Return a rank's query heads and key-value heads. Ranks may have the same key heads."""
        ratio = self.queries // self.keys
        if self.keys >= group.size:
            keys = group.share(self.keys)
            return range(keys.start * ratio, keys.stop * ratio), keys
        sharers = shares(group.size, self.keys)
        key = next(n for n, ranks in enumerate(sharers) if group.rank in ranks)
        own = shares(ratio, len(sharers[key]))[group.rank - sharers[key].start]
        return range(key * ratio + own.start, key * ratio + own.stop), range(key, key + 1)

    def sections(self, width: int) -> list[tuple[int, int]]:
        """Return the number of heads and their size for each part of a layer's features."""
        query, key = (self.queries, self.size), (self.keys, self.size)
        if not self.is_interleaved:
            for parts in ([query], [key], [query, key, key], [key, key], [query, query]):
                if sum(count * size for count, size in parts) == width:
                    return parts
        counts = [count for count in (self.queries, self.keys) if width % count == 0]
        return [(count, width // count) for count in counts[:1]]

    def features(self, width: int, group: TensorGroup) -> list[range]:
        """Return a rank's runs of a layer's features."""
        (queries, keys), runs, start = self.of_rank(group), [], 0
        for count, size in self.sections(width):
            own = queries if count == self.queries else keys
            runs.append(range(start + own.start * size, start + own.stop * size))
            start += count * size
        return runs

    def local_settings(self, owner: object, group: TensorGroup, resizes: bool) -> dict[str, int]:
        """Return the attributes that a rank must change. With `resizes`, counts and widths too."""
        (queries, keys), changed = map(len, self.of_rank(group)), {}
        for name, value in settings_of(owner).items():
            if _GROUPS.fullmatch(name) and value == self.queries // self.keys:
                changed[name] = queries // keys
            elif not resizes or _HEAD_SIZE.fullmatch(name):
                continue
            elif _KEY_HEADS.fullmatch(name) and value == self.keys:
                changed[name] = keys
            elif _HEADS.fullmatch(name) and value == self.queries:
                changed[name] = queries
            elif isinstance(owner, nn.Module) and value == self.queries * self.size:
                changed[name] = queries * self.size
            elif isinstance(owner, nn.Module) and value == self.keys * self.size and self.size > 1:
                changed[name] = keys * self.size
        return {name: value for name, value in changed.items() if value != getattr(owner, name)}


def guess_heads(modules: list[Any], inner: int, widths: list[int], ranks: int) -> Iterator[Heads]:
    """Guess from their modules' attributes how columns of these `widths` give `inner` features."""
    settings = [pair for module in modules for pair in settings_of(module).items()]
    counts = [value for name, value in settings if _HEADS.fullmatch(name)]
    counts += [inner // value for name, value in settings if _HEAD_SIZE.fullmatch(name)]
    if counts:
        counts += [v for m in modules for k, v in _config_of(m).items() if _HEADS.fullmatch(k)]
    for queries in dict.fromkeys([*counts, inner]):
        if queries < ranks or inner % queries:
            continue
        size, narrowest = inner // queries, min(widths)
        fused = (narrowest - inner) // 2 if len(set(widths)) == 1 else narrowest // 2
        for keys in dict.fromkeys(each // size for each in (narrowest, fused, inner)):
            if keys < 1 or queries % keys or queries // keys < -(-ranks // keys):
                continue
            for is_interleaved in (False, True)[: 1 + (max(widths) > inner)]:
                heads = Heads(queries, keys, size, is_interleaved)
                if all(map(heads.sections, widths)):
                    yield heads


def _config_of(module: nn.Module) -> dict[str, int]:
    return settings_of(vars(module).get("config"))
