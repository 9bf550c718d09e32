"""The worker process: load one experiment's code once, then take job after job."""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import sys
from pathlib import Path

from rungway.protocol import Ending, Launch
from rungway.storage import open_storage
from rungway.trainers.checkpoints import Checkpoints
from rungway.trainers.kinds.base import Context, LoadError, Runner
from rungway.trainers.kinds.factory import load_runner
from rungway.trainers.kinds.loading import describe
from rungway.trainers.worker.link import Link
from rungway.trainers.worker.workspace import Workspace

# Libraries start these once per process, and break if they are gone.
_LIBRARY_HELPERS = ("resource_tracker", "forkserver", "torch_shm_manager", "compile_worker")


def work(launch: Launch, scratch: Path) -> None:
    storage, spec = open_storage(launch["storage_url"]), launch["spec"]
    link = Link(launch, storage)
    try:
        if missing := [name for name in spec["secrets"] if name not in os.environ]:
            raise LoadError(f"secrets: {', '.join(missing)} is not set where the workers run")
        workspace = Workspace(
            scratch, link.fetch_code() if "code" in spec else None, spec["inputs"]
        )
        workspace.reset()
        sys.path.insert(0, str(workspace.folder))
        checkpoints = Checkpoints(storage, launch["experiment"])
        runner = load_runner(
            Context(spec, checkpoints, link, scratch, launch["checkpoint_seconds"])
        )
        workspace.keep()
    except (Exception, SystemExit) as error:
        link.give_up(describe(error))
        return
    _take_jobs(link, runner, workspace)


def _take_jobs(link: Link, runner: Runner, workspace: Workspace) -> None:
    gc.freeze()  # The collector need not walk what was imported, time after time.
    residents = _children()
    while job := link.wait_for_job():
        workspace.reset()
        following = runner.run(job)
        _free_device_memory()
        if runner.is_spent or _children() - residents:
            # Only a new worker is sure to be clean; the slot kills this one's whole tree.
            if following:
                link.end(None, Ending(outcome="interrupted"), more=False)
            return


def _children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    except AttributeError:  # macOS has no waitid before Python 3.13.
        pass
    import psutil

    gc.collect()  # A data loader stops its processes when it is collected.
    alive = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            command = " ".join(child.cmdline())
            if command and not any(helper in command for helper in _LIBRARY_HELPERS):
                alive.add(child.pid)
    return alive


def _free_device_memory() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()  # A model in a reference cycle would hold its memory through the next trial.


def main() -> None:
    faulthandler.enable()
    while len(sys.argv) > 1:  # The user's code must find no arguments.
        with contextlib.suppress(ImportError):  # Loading the trial meets it again, and explains.
            importlib.import_module(sys.argv.pop())
    if line := sys.stdin.readline():
        launch = json.loads(line)
        work(launch, Path(launch["scratch"]))
    os._exit(0)  # A thread that the trial left running must not keep the worker alive.


if __name__ == "__main__":
    main()
