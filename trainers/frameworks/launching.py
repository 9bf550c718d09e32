"""Making frameworks use a trial's ranks, where they would start processes of their own.

Lightning picks its devices and starts its processes before any callback runs. So the constructors
of its Trainer and of Fabric are wrapped, as soon as their modules are imported.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rungway.trainers.frameworks import lightning_ranks
from rungway.trainers.frameworks.lightning_state import is_a
from rungway.trial import Trial

_CLASSES = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}
_running: list[Trial] = []


@contextlib.contextmanager
def on_the_ranks_of(trial: Trial) -> Iterator[None]:
    """Set up every Lightning Trainer, Fabric and Accelerator that the block makes for the trial."""
    wrap_lightning()
    if trial.world_size > 1 and trial.device == "cpu":
        # Otherwise Accelerate sees no other ranks, and each rank trains on all the data.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    _running.append(trial)
    try:
        yield
    finally:
        _running.pop()


@functools.cache
def wrap_lightning() -> None:
    """Wrap Lightning's constructors, now or when they are imported."""
    sys.meta_path.insert(0, _WrapOnImport())
    for name in _CLASSES.keys() & sys.modules.keys():
        _wrap(sys.modules[name])


class _WrapOnImport(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _CLASSES else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                _wrap(module)

            spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec


def _wrap(module: ModuleType) -> None:
    kind = getattr(module, _CLASSES[module.__name__])
    original: Callable[..., None] = kind.__init__

    @functools.wraps(original)
    def initialize(self: Any, *arguments: Any, **options: Any) -> None:
        build = functools.partial(original, self, *arguments)
        given = options.get("callbacks")
        callbacks: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
        own = [each._trial for each in callbacks if _is_own(each)]
        if trials := own or _running:
            lightning_ranks.set_up(self, build, options, trials[-1], has_callback=bool(own))
        else:
            build(**options)

    kind.__init__ = initialize


def _is_own(callback: object) -> bool:
    return is_a(callback, "RungwayCallback") and hasattr(callback, "_trial")
