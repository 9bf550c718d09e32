"""What the service and the workers share in `rungway doctor`."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from rungway.common import size_limits
from rungway.wire import Check

TORCH, DRIVER, STORAGE, PLAIN_TRIAL = "torch", "driver", "storage", "plain trial"
"""The checks that others depend on."""
CURVE, IS_MIG = "curve", "is_mig"
"""The notes of a node's trial that are not checks: the plain trial's metrics, and whether the
node's GPUs are MIG slices."""
SERVICE = "service"
"""The name of the service's own file in the storage. A node's has the node's id."""

STORAGE_FIX = (
    "set RUNGWAY_STORAGE_URL to a bucket, or to a folder that the service and every node mount at "
    "the same path and may write to"
)
DEFECT_FIX = "this is a fault in Rungway or torch, so please report it with this output"

Curve = Sequence[Mapping[str, Any]]
"""A trial's metrics at each step."""

_TOLERANCE = 1e-6  # The trials train in float64, so the order of a sum changes far less than this.


def passed(name: str, detail: str) -> Check:
    return Check(name=name, node=None, status="passed", detail=detail, fix=None)


def skipped(name: str, reason: str) -> Check:
    return Check(name=name, node=None, status="skipped", detail=reason, fix=None)


def failed(name: str, detail: str, fix: str | None = None) -> Check:
    detail = detail.strip()
    if len(detail) > size_limits.WARNING_LENGTH:  # All of a node's checks must fit in its notes.
        half = size_limits.WARNING_LENGTH // 2
        detail = f"{detail[:half]} ... {detail[-half:]}"
    return Check(name=name, node=None, status="failed", detail=detail, fix=fix)


def sample_content(writer: str) -> bytes:
    """Return what the service or a node writes to test the storage."""
    return random.Random(writer).randbytes(size_limits.MIB)


def training_spec(dropout: float = 0) -> dict[str, Any]:
    """Return the spec of the small trial that is trained plainly, paused, and split."""
    space = {"optimizer": "adam", "lr": 0.01, "batch_size": 512, "width": 32}
    return {
        "trial": {"recipe": {"model": "lenet", "data": "digits", "precision": "float64"}},
        "space": space | {"dropout": dropout},
        "metric": "val_loss",
        "max_steps": 3,
        "limits": {"trials": 1, "retries": 0},
    }


def compare(name: str, what: str, found: Curve, plain: Curve, fix: str | None = None) -> Check:
    """Compare the losses of `what` with those of a plain run."""
    if len(found) != len(plain):
        return failed(name, f"{what} reported {len(found)} steps, not {len(plain)}", fix)
    for step, (own, expected) in enumerate(zip(found, plain, strict=True), start=1):
        for metric in ("train_loss", "val_loss"):
            value, wanted = float(own[metric]), float(expected[metric])
            if not (math.isfinite(value) and math.isclose(value, wanted, rel_tol=_TOLERANCE)):
                at = f"{metric} {value:.8g} at step {step}"
                return failed(name, f"{what} gave {at}, and a plain run {wanted:.8g}", fix)
    return passed(name, f"{what} gave the losses of a plain run")
