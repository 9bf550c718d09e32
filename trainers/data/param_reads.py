"""Records which parameters a loader reads."""

from collections.abc import Callable
from typing import Any

from rungway.wire import Params

Reads = tuple[str, ...] | None
"""The names that were looked up, whether or not they exist. None stands for all names."""


class RecordingParams(dict[str, Any]):
    """A dict of parameters that records reads. Any use that names no key reads all of them.

    It subclasses `dict` for the sake of code that checks the type.
    """

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.names: set[str] | None = set()

    @property
    def reads(self) -> Reads:
        return None if self.names is None else tuple(sorted(self.names))

    def plain(self) -> Params:
        """Return a plain copy, without counting that as a read."""
        return dict(dict.items(self))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


def _recording(method: str, names_a_key: bool) -> Callable[..., Any]:
    def call(self: RecordingParams, *arguments: Any) -> Any:
        if not names_a_key:
            self.names = None
        elif self.names is not None:
            self.names.update(map(str, arguments[:1]))
        return getattr(dict, method)(self, *arguments)

    return call


_BY_KEY = ("__getitem__", "__contains__", "get", "pop", "setdefault")
_WHOLE = (
    *("__iter__", "__reversed__", "__len__", "__repr__", "__eq__", "__ne__", "__or__", "__ror__"),
    *("keys", "values", "items", "copy", "popitem"),
)
for _method in _BY_KEY + _WHOLE:
    setattr(RecordingParams, _method, _recording(_method, _method in _BY_KEY))


def values_of(params: Params, reads: Reads) -> list[tuple[str, Any]]:
    """Return the names and values of the parameters that were read, sorted by name."""
    return sorted((name, params[name]) for name in params if reads is None or name in reads)
