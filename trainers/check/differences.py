"""How two runs of one trial differ: in their reports, their final state and their files."""

import filecmp
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rungway.trainers.check.recording import Recording, digest
from rungway.trainers.checkpoints.file_index import StoredFiles
from rungway.trainers.checkpoints.saved_state import SavedState
from rungway.trainers.checkpoints.store import MANIFEST, Checkpoints

# The callbacks' own states hold timings, and a resume starts a new file of TensorBoard's.
_BOOKKEEPING = ("lightning", "trainer")
_PER_PROCESS = "tfevents"
_NEAR_ZERO = 0.01  # The distance between smaller numbers is relative to this.
_NOISE_MARGIN = 10  # Training amplifies noise, and by much more in some runs than in others.


@dataclass
class Differences:
    metrics: dict[str, int] = field(default_factory=dict)
    """Each with the first step at which it differs."""
    objects: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    distances: dict[tuple[str, str], float] = field(default_factory=dict)
    """The largest for each "metric" and each "object", even if it is within the tolerance."""
    rewritten: set[str] = field(default_factory=set)
    """The files whose bytes differ. They are among `files` unless noise may be the cause."""

    def __bool__(self) -> bool:
        return self.has_effect or bool(self.variables)

    @property
    def has_effect(self) -> bool:
        return bool(self.metrics or self.objects or self.files)

    @property
    def has_same_numbers(self) -> bool:
        return not any(self.distances.values())

    def without(self, noise: "Differences", objective: str, tolerance: float) -> "Differences":
        """Return what the differences between two straight runs do not explain."""

        def is_noise(kind: str, name: str) -> bool:
            own, usual = self.distances[kind, name], noise.distances.get((kind, name), 0)
            # A side metric may be a timing, which a pause changes by any amount.
            is_erratic = not tolerance or (kind == "metric" and name != objective)
            return own <= _NOISE_MARGIN * usual or (is_erratic and usual > tolerance)

        # Names with a time in them differ between any two runs, so a folder is noisy as a whole.
        noisy = noise.files | noise.rewritten
        folders = {name.partition("/")[0] for name in noisy if "/" in name}
        files = {name for name in self.files - noisy if name.partition("/")[0] not in folders}
        shapes = set(map(_without_digits, noisy))
        return Differences(
            {name: step for name, step in self.metrics.items() if not is_noise("metric", name)},
            {name for name in self.objects if not is_noise("object", name)},
            {name for name in files if _without_digits(name) not in shapes},
            self.variables - noise.variables,
            self.distances,
        )

    def also_in(self, other: "Differences") -> "Differences":
        metrics = {name: step for name, step in self.metrics.items() if name in other.metrics}
        objects, files = self.objects & other.objects, self.files & other.files
        return Differences(metrics, objects, files, self.variables, self.distances)


def _without_digits(name: str) -> str:
    return "".join(letter for letter in name if not letter.isdigit())


def compare(one: Recording, other: Recording, stored: Checkpoints, tolerance: float) -> Differences:
    found = Differences()
    for step in sorted(one.metrics.keys() | other.metrics.keys(), reverse=True):
        own, theirs = one.metrics.get(step, {}), other.metrics.get(step, {})
        for name in own.keys() | theirs.keys():
            apart = distance(own.get(name), theirs.get(name))
            found.distances["metric", name] = max(apart, found.distances.get(("metric", name), 0))
            if apart > tolerance:
                found.metrics[name] = step
    shared = one.variables.keys() & other.variables.keys()
    found.variables = {name for name in shared if one.variables[name] != other.variables[name]}
    if one.checkpoint and other.checkpoint:
        with stored.open(one.checkpoint["name"]) as a, stored.open(other.checkpoint["name"]) as b:
            (own_states, own_files), (states, files) = _content(a, stored), _content(b, stored)
            for name in own_states.keys() | states.keys():
                found.distances["object", name] = distance(own_states.get(name), states.get(name))
                if found.distances["object", name] > tolerance:
                    found.objects.add(name)
            found.files = own_files.keys() ^ files.keys()
            both = own_files.keys() & files.keys()
            found.rewritten = {n for n in both if not filecmp.cmp(own_files[n], files[n], False)}
            if not tolerance or found.has_same_numbers:  # Nothing says how near two files are.
                found.files |= found.rewritten
    return found


def _content(folder: Path, source: Checkpoints) -> tuple[dict[str, Any], dict[str, Path]]:
    saved = SavedState(folder, source=source) if (folder / MANIFEST).exists() else None
    stored = (saved and saved.files) or StoredFiles(folder)
    files = {**stored.files("outputs"), **stored.files("checkpoint_dir")}
    names = [name for name in saved.objects if name not in _BOOKKEEPING] if saved else []
    states = {name: saved.load(name) for name in names if saved}
    return states, {name: path for name, path in files.items() if _PER_PROCESS not in name}


def distance(one: Any, other: Any) -> float:
    """Return how far apart two values or states are, relative to their size.

    It is 0 if they are the same, and infinite if no rounding could turn one into the other.
    """
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return max((distance(one[key], other[key]) for key in one), default=0)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other):
        return max(map(distance, one, other), default=0)
    if isinstance(one, float) and isinstance(other, float) and math.isfinite(one - other):
        return abs(one - other) / max(abs(one), abs(other), _NEAR_ZERO)
    if digest(one) == digest(other):
        return 0
    own, theirs = _floats(one), _floats(other)
    if own is None or theirs is None or (one.shape, one.dtype) != (other.shape, other.dtype):
        return math.inf
    numpy = sys.modules["numpy"]
    finite = numpy.isfinite(own) & numpy.isfinite(theirs)
    if not numpy.array_equal(own[~finite], theirs[~finite], equal_nan=True):
        return math.inf
    own, theirs = own[finite], theirs[finite]
    sizes = numpy.maximum(abs(own), abs(theirs))
    # The least noise can tip a number's last bit, and in half precision that bit is large.
    last_bit = (sys.modules["torch"] if hasattr(one, "detach") else numpy).finfo(one.dtype).eps
    gaps = abs(own - theirs) - last_bit * sizes
    # An element's error comes from sums over the others, so the largest of them is the measure.
    return max(float(gaps.max(initial=0) / sizes.max(initial=_NEAR_ZERO)), sys.float_info.min)


def _floats(value: Any) -> Any:
    """Return a tensor's or an array's numbers as a flat array, or None unless they are floats."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if not (value.is_floating_point() or value.is_complex()):
            return None
        widest = torch.cdouble if value.is_complex() else torch.double
        return value.detach().to_dense().to(widest).numpy().ravel()
    return (
        value.ravel() if getattr(getattr(value, "dtype", None), "kind", "") in ("f", "c") else None
    )
