"""A nested `param_space` as a flat space, and a trial's parameters as a nested config again.

Stored experiments have pickled `NestedSpace`, so its name and its fields must stay.
"""

import contextlib
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rungway.tune.domains import Derived, Domain, grid_search, is_plain
from rungway.wire import Params

Path = tuple[Any, ...]


def name_of(path: Path) -> str:
    """Join the keys with `/`, as Tune's tables do, and replace what a name cannot hold."""
    name = "".join(c if c.isalnum() or c in "_.-/" else "_" for c in "/".join(map(str, path)))
    return name if name[:1].isalpha() or name[:1] == "_" else f"_{name}"


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each domain and each constant of a nested space."""
    if type(node).__module__.startswith("ray."):
        raise NotImplementedError(f"make {name_of(path)} with Rungway's `tune`, and not Ray's")
    if type(node) is dict and node.keys() == {"grid_search"}:
        yield path, grid_search(node["grid_search"])
    elif type(node) in (dict, list, tuple):
        for key, child in node.items() if type(node) is dict else enumerate(node):
            yield from leaves(child, (*path, key))
    else:
        yield path, node


class _Config(dict[Any, Any]):
    """What a `sample_from` function gets. Older ones read it as `spec.config.name`."""

    def __getitem__(self, key: Any) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, Derived):
            raise _NotYet
        return _Config(value) if type(value) is dict else value

    def __getattr__(self, name: str) -> Any:
        return self if name == "config" and name not in self else self[name]


class _NotYet(Exception):
    """A `sample_from` function has read a value that another has yet to make."""


@dataclass(frozen=True)
class NestedSpace:
    tree: Mapping[str, Any]

    @property
    def domains(self) -> dict[str, Domain]:
        found = [(name_of(path), leaf) for path, leaf in leaves(self.tree) if type(leaf) is Domain]
        if len(dict(found)) < len(found):
            raise ValueError("two parameters have the same name once their keys are joined")
        for name, domain in found:
            options = map(domain.decode, domain.entry.get("values", ())) if domain.decode else ()
            if any(isinstance(leaf, Domain | Derived) for _, leaf in leaves(list(options))):
                raise NotImplementedError(
                    f"Rungway does not support a search within {name}'s values"
                )
        return dict(found)

    @property
    def constants(self) -> dict[str, Any]:
        """The plain values at the top, which the dashboard can show."""
        return {name_of((key,)): value for key, value in self.tree.items() if is_plain(value)}

    def __call__(self, params: Params, seed: int) -> dict[str, Any]:
        """Build a trial's config. The same seed gives the same values of `sample_from`."""
        config: dict[str, Any] = _filled(dict(self.tree), (), params)
        waiting = [(path, leaf) for path, leaf in leaves(config) if isinstance(leaf, Derived)]
        with _seeded(seed) if waiting else contextlib.nullcontext():
            while waiting:
                left = [each for each in waiting if not _derive(config, *each)]
                if len(left) == len(waiting):
                    raise ValueError("the functions of `sample_from` depend on each other")
                waiting = left
        return config


def _filled(node: Any, path: Path, params: Params) -> Any:
    if type(node) is dict and node.keys() == {"grid_search"}:
        node = grid_search(node["grid_search"])
    if type(node) is Domain:
        value = params[name_of(path)]
        return node.decode(value) if node.decode else value
    if type(node) is dict:
        return {key: _filled(child, (*path, key), params) for key, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_filled(child, (*path, at), params) for at, child in enumerate(node))
    return node


def _derive(config: dict[str, Any], path: Path, derived: Derived) -> bool:
    block: Any = config
    for key in path[:-1]:
        block = block[key]
    try:
        block[path[-1]] = derived(_Config(config))
    except _NotYet:
        return False
    return True


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
