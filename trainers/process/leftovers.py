"""What a job leaves behind: garbage, trackers' runs, threads, processes and process groups."""

import contextlib
import gc
import os
import sys
import sysconfig
import threading
import time
from typing import Any

from rungway.common.processes import OWN_THREAD
from rungway.trainers.process.meter import has_children

# Libraries start these once per process, and break if they are gone.
_LIBRARY_HELPERS = (
    *("resource_tracker", "forkserver", "torch_shm_manager", "compile_worker"),
    *("wandb-core", "wandb-xpu", "gpu_stats"),
)
_INSTALLED = (
    *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib", "platlib")),
    sys.modules["rungway"].__path__[0] + os.sep,
    "<frozen",
)
_GRACE_SECONDS = 1
_MOST_THREADS = 100  # Libraries keep a few, but each trial must not add more.


class Leftovers:
    """Cleans up after each job.

    Create it once the user's code is loaded: whatever exists by then is meant to stay.
    """

    def __init__(self, counts_groups: bool = False) -> None:
        """With `counts_groups`, process groups must not pile up. Each takes GPU memory."""
        self._counts_groups = counts_groups
        self._groups: int | None = None  # after the first job, which may keep some for the others
        self._children = _children()
        self._threads = set(threading.enumerate())
        self._runs = {name: _active_run(name) for name in ("wandb", "mlflow")}
        self._modules = len(sys.modules)
        gc.freeze()  # The collector then skips everything that was imported.

    def finish_trackers(self) -> None:
        """End the runs and writers that are still open, or the next trial would log into them."""
        for name, own in self._runs.items():
            # A tracker's error must not fail the next trial.
            with contextlib.suppress(Exception):
                while (run := _active_run(name)) is not None and run is not own:
                    run.finish() if name == "wandb" else sys.modules[name].end_run()
                    if _active_run(name) is run:
                        break
        for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
            if kind := getattr(sys.modules.get(name), "SummaryWriter", None):
                for writer in (each for each in gc.get_objects() if issubclass(type(each), kind)):
                    with contextlib.suppress(Exception):
                        writer.close()
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")
        if hydra := sys.modules.get("hydra.core.global_hydra"):
            hydra.GlobalHydra.instance().clear()
        pool = getattr(
            sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None
        )
        if pool:  # Its processes would work in this trial's folder.
            pool.shutdown(kill_workers=True)

    def clear(self) -> str | None:
        """Collect the garbage, and return what the job left running, if anything.

        The result completes the sentence "A trial left ...". The worker must then be replaced.
        """
        if has_grown := len(sys.modules) != self._modules:
            gc.unfreeze()  # What was alive at the last freeze may be garbage by now.
        gc.collect()  # It also stops data loaders' processes, and closes files.
        if has_grown:
            self._modules = len(sys.modules)
            gc.freeze()
        deadline = time.monotonic() + _GRACE_SECONDS
        while (cause := self._cause()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return cause

    def _cause(self) -> str | None:
        for pid, command in _children().items():
            if pid not in self._children:
                return f"a process running ({command[:100]}); wait for it or stop it in `finally`"
        if self._counts_groups and self._has_more_groups():
            return "a process group open; make it only once, or call destroy_process_group(group)"
        threads = {each for each in threading.enumerate() if not each.name.startswith(OWN_THREAD)}
        threads -= self._threads
        frames = sys._current_frames() if threads else {}
        for thread in threads:
            if function := _users_function(frames.get(thread.ident or 0)):
                return f"a thread running (in {function}); stop it in a `finally` block"
        return f"over {_MOST_THREADS} threads running" if len(threads) > _MOST_THREADS else None

    def _has_more_groups(self) -> bool:
        groups = len(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        self._groups = self._groups or groups
        return groups > self._groups


def _active_run(tracker: str) -> Any:
    if tracker == "wandb":
        return getattr(sys.modules.get("wandb"), "run", None)
    fluent = sys.modules.get("mlflow.tracking.fluent")
    return fluent and fluent.active_run()


def _users_function(frame: Any) -> str | None:
    """Return the outermost function on a thread's stack that is not a library's."""
    found = None
    while frame:
        file = frame.f_code.co_filename
        if not (file.startswith(_INSTALLED) or "-packages" + os.sep in file):
            found = frame.f_code.co_qualname
        frame = frame.f_back
    return found


def _children() -> dict[int, str]:
    if not has_children():
        return {}
    import psutil  # A worker without children never pays for this import.

    alive = {}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            arguments = child.cmdline()
            command = (
                " ".join([os.path.basename(arguments[0]), *arguments[1:]]) if arguments else ""
            )
            if command and not any(helper in command for helper in _LIBRARY_HELPERS):
                alive[child.pid] = command
    return alive
