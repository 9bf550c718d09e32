"""`torch.compile` for a process that trains many models, one after another."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo

# Dynamo keeps graphs by function, so all models of one class count towards one limit. Past it, they
# run uncompiled. A few models' graphs are kept, so that a trial that resumes here finds its own.
_MODELS_KEPT = 8
_GRAPHS = 256
_models = itertools.count(1)


def compiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """Return a compiled call of the model, which itself stays as it is, with the same names."""
    if next(_models) % _MODELS_KEPT == 0:
        torch.compiler.reset()
    # With dynamic shapes, a trial's kernels and its rounding would depend on earlier trials.
    call = torch.compile(lambda *args, **kwargs: model(*args, **kwargs), dynamic=False)

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=_GRAPHS):
            return call(*args, **kwargs)

    return run
