"""The memory and the wait for data of a trial whose table is many times the data cache.

Usage: python benchmarks/tables.py
The table's file in the cache is dropped from the page cache every second, so that it is read from
the disk, as one that is larger than the memory would be.
"""

import contextlib
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
from contenders import scratch, served
from figures import print_table

import rungway.wire

CACHE_BYTES, NUMBERS, CATEGORIES, STEPS = 50 * 10**6, 95, 4, 2
ROW_BYTES = 4 * (NUMBERS + CATEGORIES + 1)


def write(path: Path, rows: int) -> None:
    """The table is sorted by its target, which a poor shuffle would not survive."""
    rng, writer = np.random.default_rng(0), None
    for label in np.arange(10) // 5:
        numbers = rng.normal(0.3 * label, 1, (NUMBERS, rows // 10)).astype(np.float32)
        columns = {f"x{n}": column for n, column in enumerate(numbers)}
        columns |= {f"c{n}": rng.choice(list("abcdefgh"), rows // 10) for n in range(CATEGORIES)}
        table = pa.table(columns | {"y": np.full(rows // 10, label)})
        writer = writer or pyarrow.parquet.ParquetWriter(path, table.schema, use_dictionary=False)
        writer.write_table(table)
    writer.close()


def drop_from_memory(home: Path) -> None:
    for path in home.glob("scratch/rungway-data-*/*.large"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_of_workers(service: int) -> int:
    peaks = [0]
    for process in psutil.Process(service).children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            if "rungway.trainers.worker.main" in process.cmdline():
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks.append(1024 * int(status.partition("VmHWM:")[2].split()[0]))
    return max(peaks)


def run(times: float) -> list[object]:
    rows = round(times * CACHE_BYTES / ROW_BYTES)
    with scratch() as folder:
        write(folder / "table.parquet", rows)
        recipe = {"model": "mlp", "data": "table", "data_file": "table.parquet", "target": "y"}
        spec = {
            "metric": "val_loss",
            "max_steps": STEPS,
            "space": {"lr": 1e-3},
            "scheduler": "full",
        }
        spec |= {
            "trial": {"recipe": recipe},
            "repeats": 2,
            "limits": {"trials": 2, "concurrent": 1},
        }
        with served(folder, RUNGWAY_DATA_CACHE_BYTES=str(CACHE_BYTES)) as (client, pid):
            id, peak = client.submit(spec | {"pack": False}, folder=folder)["id"], 0
            while (experiment := client.experiment(id))["state"] not in rungway.wire.ENDED:
                peak = max(peak, peak_of_workers(pid))
                drop_from_memory(folder / "home")
                time.sleep(1)
            assert experiment["counts"]["completed"] == 2, experiment
            first, second = (client.trial(each["id"]) for each in client.trials(id))
            accuracy = list(client.metrics(second["id"]))[-1]["metrics"]["val_accuracy"]
    seconds = [each["attempts"][0]["seconds"] for each in (first, second)]
    cells = [f"{times:g}", f"{rows:,}", f"{peak / 1e6:.0f}", f"{seconds[0] - seconds[1]:.0f}"]
    waits = [f"{each['data_wait']:.1%}" for each in (first, second)]
    return [*cells, f"{seconds[1] / STEPS:.1f}", *waits, f"{accuracy:.3f}"]


if __name__ == "__main__":
    header = ["Times the cache", "Rows", "Peak MB", "Seconds to encode", "Seconds an epoch"]
    header += ["First trial's wait", "Later trials' wait", "Accuracy"]
    print_table(f"A data cache of {CACHE_BYTES / 1e6:.0f} MB", header, map(run, (0.9, 2, 10, 20)))
