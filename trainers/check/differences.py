"""How two runs of one trial differ: in their reports, their final state and their files."""

import filecmp
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rungway.trainers.check.recording import Recording, digest
from rungway.trainers.checkpoints.file_index import StoredFiles
from rungway.trainers.checkpoints.store import MANIFEST, Checkpoints, SavedState
from rungway.wire import Value

# The callbacks' own states hold timings, and a resume starts a new file of TensorBoard's.
_BOOKKEEPING = ("lightning", "trainer")
_PER_PROCESS = "tfevents"


@dataclass
class Differences:
    metrics: dict[str, int] = field(default_factory=dict)
    """Each with the first step at which it differs."""
    objects: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.metrics or self.objects or self.files or self.variables)

    def without(self, noise: "Differences") -> "Differences":
        # Names with a time in them differ between any two runs, so a folder is noisy as a whole.
        folders = {name.partition("/")[0] for name in noise.files if "/" in name}
        files = {name for name in self.files - noise.files if name.partition("/")[0] not in folders}
        shapes = set(map(_without_digits, noise.files))
        return Differences(
            {name: step for name, step in self.metrics.items() if name not in noise.metrics},
            self.objects - noise.objects,
            {name for name in files if _without_digits(name) not in shapes},
            self.variables - noise.variables,
        )


def _without_digits(name: str) -> str:
    return "".join(letter for letter in name if not letter.isdigit())


def compare(one: Recording, other: Recording, stored: Checkpoints, tolerance: float) -> Differences:
    found = Differences()
    for step in sorted(one.metrics.keys() | other.metrics.keys(), reverse=True):
        own, theirs = one.metrics.get(step, {}), other.metrics.get(step, {})
        for name in own.keys() | theirs.keys():
            if not _is_close(own.get(name), theirs.get(name), tolerance):
                found.metrics[name] = step
    shared = one.variables.keys() & other.variables.keys()
    found.variables = {name for name in shared if one.variables[name] != other.variables[name]}
    if one.checkpoint and other.checkpoint:
        with stored.open(one.checkpoint["name"]) as a, stored.open(other.checkpoint["name"]) as b:
            (own_states, own_files), (states, files) = _content(a, stored), _content(b, stored)
            found.objects = {
                name
                for name in own_states.keys() | states.keys()
                if not _is_same(own_states.get(name), states.get(name), tolerance)
            }
            found.files = own_files.keys() ^ files.keys()
            if not tolerance:  # Nothing says how near the bytes of two files are.
                both = own_files.keys() & files.keys()
                found.files |= {n for n in both if not filecmp.cmp(own_files[n], files[n], False)}
    return found


def _content(folder: Path, source: Checkpoints) -> tuple[dict[str, Any], dict[str, Path]]:
    saved = SavedState(folder, source=source) if (folder / MANIFEST).exists() else None
    stored = (saved and saved.files) or StoredFiles(folder)
    files = {**stored.files("outputs"), **stored.files("checkpoint_dir")}
    names = [name for name in saved.objects if name not in _BOOKKEEPING] if saved else []
    states = {name: saved.load(name) for name in names if saved}
    return states, {name: path for name, path in files.items() if _PER_PROCESS not in name}


def _is_close(one: Value | None, other: Value | None, tolerance: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100)
    return one == other


def _is_same(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return all(_is_same(one[key], other[key], tolerance) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other):
        return all(_is_same(*pair, tolerance) for pair in zip(one, other, strict=True))
    if isinstance(one, float) and isinstance(other, float) and math.isfinite(one):
        return _is_close(one, other, tolerance)
    torch = sys.modules.get("torch")
    if tolerance and torch and isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
        return is_alike and torch.allclose(one, other, tolerance, tolerance / 100, equal_nan=True)
    return digest(one) == digest(other)
