"""Undoing what a job changes in its process: streams, logging, variables and global switches.

A module that a job imports stays imported, and is not run again. So what it changes while it is
being imported stays too.
"""

import contextlib
import gc
import importlib
import io
import logging
import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_STREAMS = ("stdin", "stdout", "stderr", "__stdout__", "__stderr__")
_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2),
)
_MATMUL_SWITCHES = (
    *("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"),
    "allow_fp16_accumulation",
)
_UNUSED_LOGGER = (logging.NOTSET, True, False, (), ())

_Switch = tuple[Callable[[], Any], Callable[[Any], object]]
_Key = tuple[str, Any]


def _attribute(owner: object, name: str) -> _Switch:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _items(owner: object, name: str) -> _Switch:
    """Return a switch for a list that is restored in place, as others may refer to it."""

    def put(items: tuple[Any, ...]) -> None:
        getattr(owner, name)[:] = items

    return lambda: tuple(getattr(owner, name)), put


def _umask() -> int:
    os.umask(mask := os.umask(0o022))
    return mask


def _put_filters(filters: tuple[Any, ...]) -> None:
    warnings.resetwarnings()  # It also forgets which warnings have been shown.
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _python_switches(_: Any) -> dict[str, _Switch]:
    return {
        "path": _items(sys, "path"),
        "argv": _items(sys, "argv"),
        "excepthook": _attribute(sys, "excepthook"),
        "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
        "collecting": (gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
        "umask": (_umask, os.umask),
        "warnings": (lambda: tuple(warnings.filters), _put_filters),
        "showwarning": _attribute(warnings, "showwarning"),
        "logging": (lambda: logging.root.manager.disable, logging.disable),
    }


def _torch_switches(torch: Any) -> dict[str, _Switch]:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (
            lambda: getattr(
                getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", 0), "device", None
            ),
            torch.set_default_device,
        ),
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "determinism": (
            lambda: (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
        ),
        # Torch has an older and a newer way to set these, and reading one fails if they disagree.
        "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "cudnn tf32": _attribute(cudnn, "allow_tf32"),
        "any fp32": _attribute(torch.backends, "fp32_precision"),
        "cuda fp32": _attribute(cuda.matmul, "fp32_precision"),
        **{name: _attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
        **{name: _attribute(cuda.matmul, name) for name in _MATMUL_SWITCHES},
        **{
            kernel: (getattr(cuda, f"{kernel}_enabled"), getattr(cuda, f"enable_{kernel}"))
            for kernel in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
        },
        "process group": (
            lambda: torch.distributed.is_available() and torch.distributed.is_initialized(),
            lambda had_one: had_one or torch.distributed.destroy_process_group(),
        ),
    }


def _numpy_switches(numpy: Any) -> dict[str, _Switch]:
    return {"errors": (numpy.geterr, lambda modes: numpy.seterr(**modes))}


def _multiprocessing_switches(module: Any) -> dict[str, _Switch]:
    # Once it is fixed, even by its first use, `set_start_method` raises.
    return {
        "start": (
            lambda: module.get_start_method(allow_none=True),
            lambda method: module.set_start_method(method, force=True),
        )
    }


_LIBRARIES: dict[str, Callable[[Any], dict[str, _Switch]]] = {
    "sys": _python_switches,
    "torch": _torch_switches,
    "numpy": _numpy_switches,
    "multiprocessing": _multiprocessing_switches,
}


class ProcessState:
    """Saves and restores the global state of the process around each job."""

    def __init__(self) -> None:
        self._switches: dict[_Key, _Switch] = {}
        self._known: set[str] = set()
        self._clean: dict[_Key, Any] = {}
        self._streams = {name: getattr(sys, name) for name in _STREAMS}
        self._descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        for copy in self._descriptors.values():
            weakref.finalize(self, os.close, copy)
        self._is_importing = False

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Restore the process's global state after the block, which runs one job."""
        self._clean = self._read()
        machinery: Any = importlib._bootstrap
        find_and_load = machinery._find_and_load
        machinery._find_and_load = lambda *arguments: self._import(find_and_load, *arguments)
        try:
            yield
        finally:
            machinery._find_and_load = find_and_load
            self._restore_streams()
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._restore()

    def _import(self, find_and_load: Callable[..., Any], name: str, *rest: Any) -> Any:
        is_elsewhere = threading.current_thread() is not threading.main_thread()
        if self._is_importing or is_elsewhere or name in sys.modules:
            return find_and_load(name, *rest)
        self._is_importing = True
        try:
            before = self._read()
            module = find_and_load(name, *rest)
            after = self._read()
        finally:
            self._is_importing = False
        self._clean |= {key: value for key, value in after.items() if before.get(key, ()) != value}
        for key in before.keys() - after.keys():
            self._clean.pop(key, None)
        return module

    def _read(self) -> dict[_Key, Any]:
        for library in _LIBRARIES.keys() & sys.modules.keys() - self._known:
            with contextlib.suppress(AttributeError):  # Another thread is still importing it.
                switches = _LIBRARIES[library](sys.modules[library])
                self._switches |= {(library, name): each for name, each in switches.items()}
                self._known.add(library)
        state = {}
        for key, (get, _) in self._switches.items():
            try:
                state[key] = get()
            except (AttributeError, RuntimeError):
                continue
        variables = os.environ._data  # type: ignore[attr-defined]  # Decoding each is slow.
        state |= {("variable", name): value for name, value in variables.copy().items()}
        state |= {("signal", number): signal.getsignal(number) for number in _SIGNALS}
        for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
            if isinstance(logger, logging.Logger):
                settings = (logger.level, logger.propagate, logger.disabled)
                own = (*settings, tuple(logger.handlers), tuple(logger.filters))
                if own != _UNUSED_LOGGER:
                    state["logger", logger] = own
        return state

    def _restore(self) -> None:
        now, clean = self._read(), self._clean
        if now == clean:
            return
        for key in (*clean, *now.keys() - clean.keys()):
            (kind, name), value = key, clean.get(key)
            if key in now and key in clean and now[key] == value:
                continue
            if kind == "variable":
                os.environb.pop(name) if value is None else os.environb.update({name: value})
            elif kind == "logger":
                _restore_logger(name, *(value or _UNUSED_LOGGER))
            elif kind == "signal":
                signal.signal(name, value or signal.SIG_DFL)
            elif key in clean:
                self._switches[key][1](value)

    def _restore_streams(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # It may be anything, or closed.
                stream.flush()
        for descriptor, copy in self._descriptors.items():
            os.dup2(copy, descriptor)
        for name, stream in self._streams.items():
            if name != "stdin" and not _is_open(stream):
                raw = io.FileIO(1 if "out" in name else 2, "w", closefd=False)
                stream = io.TextIOWrapper(raw, errors="backslashreplace", write_through=True)
            setattr(sys, name, stream)
            self._streams[name] = stream


def _is_open(stream: Any) -> bool:
    try:
        return not getattr(stream, "closed", False)
    except ValueError:  # Its buffer has been detached.
        return False


def _restore_logger(
    logger: logging.Logger,
    level: int,
    propagate: bool,
    disabled: bool,
    handlers: tuple[logging.Handler, ...],
    filters: tuple[Any, ...],
) -> None:
    for handler in set(logger.handlers) - set(handlers):
        with contextlib.suppress(OSError, ValueError):
            handler.close()
    logger.setLevel(level)
    logger.propagate, logger.disabled = propagate, disabled
    logger.handlers, logger.filters = list(handlers), list(filters)
