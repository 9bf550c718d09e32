"""Keeps the search's linear algebra on one thread.

The other cores are the trials'. And on matrices this small, the thread pools of NumPy and SciPy
mostly wait for each other, which can make a fit several times as slow.
"""

import contextlib
import functools
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController


@functools.cache
def _libraries() -> ThreadpoolController:
    # SciPy has a BLAS of its own, and a controller finds only those that are loaded.
    import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    with _libraries().limit(limits=1):
        yield
