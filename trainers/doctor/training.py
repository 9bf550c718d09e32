"""The checks that train: a plain trial, a paused one and a pack."""

import contextlib
import math
import tempfile
from pathlib import Path

import torch

from rungway.common import doctor
from rungway.common.protocol import Job, WorkerResources
from rungway.common.storage import open_storage
from rungway.spec.experiment import parse_spec
from rungway.trainers.check.recording import Recording
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.cache_folder import CacheFolder
from rungway.trainers.kinds.base import Context
from rungway.trainers.kinds.factory import load_runner
from rungway.trainers.packs import verification
from rungway.wire import Check


def _train(device: str, seed: int, data_seed: int, dropout: float, pauses: bool) -> doctor.Curve:
    """Train the doctor's trial. With `pauses`, each step is a job that begins from a checkpoint."""
    document, gpus = doctor.training_spec(dropout), int(device == "cuda")
    spec = WorkerSpec.of(parse_spec(document | {"resources": {"gpus": gpus}}).as_json())
    recording, stops = Recording(), range(1 if pauses else spec.max_steps, spec.max_steps + 1)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(open_storage(folder), "doctor")
        data = DataCache(CacheFolder(Path(folder, "data")), "doctor")
        for stop_step in stops:
            job = Job(
                trial=0,
                attempt=stop_step,
                params=dict(document["space"]),
                seed=seed,
                data_seed=data_seed,
                checkpoint=recording.checkpoint["name"] if recording.checkpoint else None,
                start_step=recording.step,
                stop_step=stop_step,
                best_value=None,
                lease_seconds=math.inf,
                resources=WorkerResources(cpus=1, gpus=gpus),
            )
            load_runner(Context(spec, checkpoints, recording, Path(folder), data)).run(job)
            if (ending := recording.ending)["outcome"] not in ("reached", "completed"):
                cause = ending.get("reason") or ending.get("error") or ending["outcome"]
                raise RuntimeError(f"the trial stopped after step {recording.step}: {cause}")
    return list(recording.metrics.values())


def train_plainly(device: str, seed: int, data_seed: int) -> doctor.Curve:
    """Return the metrics that the two-rank layout is to repeat."""
    curve = _train(device, seed, data_seed, dropout=0, pauses=False)
    first, last = curve[0]["train_loss"], curve[-1]["train_loss"]
    if not last < first:
        raise RuntimeError(f"the trial did not learn: its loss went from {first} to {last}")
    return curve


def check_pause(device: str, seed: int, data_seed: int) -> Check:
    # Dropout draws from the device's generator, which a checkpoint must carry too.
    plain, paused = (_train(device, seed, data_seed, 0.2, pauses) for pauses in (False, True))
    return doctor.compare("paused trial", "a trial that paused at every step", paused, plain)


def check_packs(indices: list[int], storage_url: str | None) -> Check | str:
    """Train a pack on each kind of device, or else on the CPU, and record whether it was right."""
    devices = [torch.device("cuda", index) for index in indices] or [torch.device("cpu")]
    kinds = {verification.kind_of(device): device for device in reversed(devices)}
    profiles, faults = Profiles(open_storage(storage_url) if storage_url else None), []
    for kind, device in kinds.items():
        is_right = False
        try:
            with torch.cuda.device(device) if indices else contextlib.nullcontext():
                differences = verification.differences(device)
            is_right = not differences
        finally:
            verification.record(profiles, device, is_right=is_right)
        faults += [f"on {kind}, {difference}" for difference in differences]
    if faults:
        return doctor.failed("pack", "\n".join(faults))
    detail = f"a pack gave the numbers of plain runs on {'; '.join(kinds)}"
    if indices and storage_url:
        return f"{detail}, so `pack: auto` may pack there"
    return f"{detail}, but with no storage that is not recorded" if indices else detail
