"""Runs a function on several ranks. A forkserver has torch loaded, so they start in a moment."""

import multiprocessing.forkserver
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

TIMEOUT = timedelta(minutes=7)  # No default of torch is the same.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["rank_imports"])


def _rank(rank, count, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, count, rank)
        result = function(*pickle.loads(arguments))
        dist.barrier()
        Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    except BaseException:
        with Path(folder, "errors").open("a") as errors:
            errors.write(f"rank {rank}: {traceback.format_exc()}\n")
        os._exit(1)


def on_ranks(count, function, *arguments):
    """Run `function` on `count` ranks, and return every rank's result."""
    # Until Python 3.13, the forkserver looks for what it preloads without this process's path.
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()
    pickled = pickle.dumps(arguments)  # Or torch would give all ranks one copy of each tensor.
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(target=_rank, args=(rank, count, folder, function, pickled))
            for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            while (codes := {process.exitcode for process in processes}) != {0}:
                errors = Path(folder, "errors")
                assert codes <= {0, None}, errors.read_text()[:6000] if errors.exists() else codes
                time.sleep(0.01)
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]
