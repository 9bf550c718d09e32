"""A trial with a large model, which times the pause between two jobs of its worker."""

import os
import tempfile
import time
from pathlib import Path

import torch

from rungway import Trial

_step_ended: list[float] = []


def _memory(kind: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(kind)[2].split()[0])


def main(trial: Trial) -> None:
    waited = time.perf_counter() - _step_ended.pop() if _step_ended else None
    size = trial.params["megabytes"] * 10**6
    model = torch.nn.ParameterList(torch.ones(size // 32) for _ in range(8))
    time.sleep(size / 1e8)  # This stands for training, and outlasts the writing.
    before = _memory("VmRSS:")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    trial.track(model=model)
    loading = 1 + (_memory("VmHWM:") - before) / size
    for step in trial.steps():
        if step == 2:
            trial.note({"memory while loading, in states": loading})
        elif waited:
            began = time.perf_counter()
            copies = [weight.detach().clone() for weight in model]
            copying = time.perf_counter() - began
            del copies
            with tempfile.TemporaryFile() as file:
                began = time.perf_counter()
                torch.save(model.state_dict(), file)
                os.fsync(file.fileno())
                saving = time.perf_counter() - began
            trial.note({"seconds between two trials": waited, "seconds of a copy": copying})
            trial.note(
                {"wait, in copies": waited / copying, "seconds of torch.save and fsync": saving}
            )
        trial.report(loss=trial.params["x"] + 1 / step)
        _step_ended[:] = [time.perf_counter()]
