"""The global random generators of Python, NumPy and torch, without importing the last two."""

import contextlib
import importlib
import importlib.util
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _has_no_device() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") == "" and sys.platform == "linux"


def _seed_torch(torch: ModuleType, seed: int) -> None:
    # For each kind of device that is not in use, `manual_seed` spends time on a stack trace.
    (torch.default_generator if _has_no_device() else torch).manual_seed(seed)


_SEEDERS: dict[str, Callable[[ModuleType, int], object]] = {
    "numpy.random": lambda module, seed: module.seed(seed),
    "torch": _seed_torch,
}


class _SeedOnImport(MetaPathFinder):
    """Seeds a library that a trial imports late, so a worker's first job is like all others."""

    def __init__(self) -> None:
        self.seed = 0
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _SEEDERS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                execute(module)
                _SEEDERS[name](module, self.seed)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


_on_import = _SeedOnImport()


def seed_everything(seed: int) -> None:
    random.seed(seed)
    for name, seeder in _SEEDERS.items():
        if name in sys.modules:
            seeder(sys.modules[name], seed)
    _on_import.seed = seed
    if _on_import not in sys.meta_path:
        sys.meta_path.insert(0, _on_import)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run the block under a seed, and then restore the generators as if it had not run."""
    state, own_seed = capture(), _on_import.seed
    seed_everything(seed)
    try:
        yield
    finally:
        seed_everything(own_seed)  # For a library that the block imported.
        restore(state)
        if "torch" in state and "cuda" not in state and not _has_no_device():
            # CUDA had not started, so it had drawn nothing since the trial's last seed.
            torch = sys.modules["torch"]
            torch.cuda.manual_seed_all(torch.initial_seed())


def capture(with_devices: bool = True) -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = numpy_random.get_state()
    if torch := sys.modules.get("torch"):
        # As bytes, since pickling a tensor is slow.
        state["torch"] = torch.get_rng_state().numpy().tobytes()
        if with_devices and torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state_all()
            state["cuda_device"] = torch.cuda.current_device()
    return state


def positions() -> tuple[object, ...]:
    """Return a value that changes whenever one of the global generators draws."""
    state = capture()
    _, words, *position = state.get("numpy", (None, b""))
    on_gpus = [each.numpy().tobytes() for each in state.get("cuda", ())]
    return state["python"], state.get("torch"), bytes(words), position, on_gpus


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    if "numpy" in state:
        importlib.import_module("numpy.random").set_state(state["numpy"])
    if "torch" in state:
        torch = importlib.import_module("torch")
        torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
        if "cuda" in state and torch.cuda.is_available():
            _restore_gpus(torch.cuda, state["cuda"], state.get("cuda_device"))


def _restore_gpus(cuda: Any, states: Sequence[Any], saved_on: int | None) -> None:
    """Give the current device the state of the one that was current, and so on for the others."""
    # This starts CUDA. Until then torch queues the states, and later applies the seed over them.
    current, count = cuda.current_device(), cuda.device_count()
    first = current if saved_on is None else saved_on
    for offset in range(min(count, len(states))):
        cuda.set_rng_state(states[(first + offset) % len(states)], (current + offset) % count)


def reset_cudnn_dropout() -> None:
    """Have cuDNN's recurrent layers seed their dropout again, as they do after `restore`.

    They keep a generator that cannot be saved. Done between all steps, this hides a pause.
    """
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all())
