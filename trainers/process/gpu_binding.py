"""Making torch use one GPU by default, in every thread, and only a share of its memory.

A trial's Python processes run this file as their `sitecustomize`. They may belong to another
installation, so it imports only the standard library and keeps to the syntax of Python 3.8.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
import threading
from typing import Any

VARIABLE = "RUNGWAY_GPU"
"""Holds the share, the GPU's index, and the CUDA_VISIBLE_DEVICES that the index refers to."""


def bind() -> None:
    """Apply the binding as soon as torch starts CUDA, without importing or starting either."""
    if cuda := sys.modules.get("torch.cuda"):
        _apply_at_start(cuda)
    else:
        sys.meta_path.insert(0, _BindOnImport())


def apply(cuda: Any) -> None:
    """Bind the calling thread, and all threads that start later."""
    if VARIABLE not in os.environ:
        return
    share, index, devices = os.environ[VARIABLE].split(" ", 2)
    if float(share) < 1:
        cuda.set_per_process_memory_fraction(float(share))
    elif devices == os.environ.get("CUDA_VISIBLE_DEVICES"):  # Otherwise it has chosen its own.
        cuda.set_device(int(index))
        if int(index):
            _set_in_new_threads(cuda, int(index))


def _apply_at_start(cuda: Any) -> None:
    cuda._lazy_call(lambda: apply(cuda))


def _set_in_new_threads(cuda: Any, index: int) -> None:
    """CUDA keeps a current device for each thread, and a new thread's is GPU 0."""
    pid = os.getpid()

    def on_first_call(*_: object) -> None:
        sys.setprofile(None)
        if os.getpid() == pid:  # A forked child, such as a data loader's, cannot use CUDA.
            cuda.set_device(index)

    threading.setprofile(on_first_call)


class _BindOnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "torch.cuda":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_bind(module: Any) -> None:
                execute(module)
                _apply_at_start(module)

            spec.loader.exec_module = execute_and_bind
        return spec


def _run_the_hidden_sitecustomize() -> None:
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    spec = importlib.machinery.PathFinder.find_spec(__name__, later)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    bind()
    _run_the_hidden_sitecustomize()
