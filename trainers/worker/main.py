"""The worker process: load one experiment's code once, then take job after job."""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from rungway.kinds import kind_of
from rungway.protocol import Ending, Job, Launch
from rungway.storage import open_storage
from rungway.trainers.checkpoints import Checkpoints
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.shelf import Shelf, node_folder
from rungway.trainers.gang import meeting
from rungway.trainers.gang.crew import linger
from rungway.trainers.gang.follower import Silence
from rungway.trainers.kinds.base import Context, Runner
from rungway.trainers.kinds.factory import load_runner
from rungway.trainers.kinds.loading import describe
from rungway.trainers.profiles import Profiles
from rungway.trainers.worker.energy import EnergyShare, counters_for
from rungway.trainers.worker.environment import require_secrets
from rungway.trainers.worker.line import Line
from rungway.trainers.worker.link import Link
from rungway.trainers.worker.meter import Meter, has_children
from rungway.trainers.worker.patience import Patience
from rungway.trainers.worker.workspace import Workspace

# Libraries start these once per process, and break if they are gone.
_LIBRARY_HELPERS = ("resource_tracker", "forkserver", "torch_shm_manager", "compile_worker")
_USUAL_THRESHOLDS = gc.get_threshold()


def work(launch: Launch, scratch: Path) -> None:
    storage, spec = open_storage(launch["storage_url"], scratch), launch["spec"]
    line, patience = Line(launch), Patience(launch)
    is_follower = "place" in launch and launch["place"]["rank"] > 0
    meter = Meter(EnergyShare(counters_for(launch), scratch.parent))
    link = None if is_follower else Link(launch, storage, patience, meter)
    crew = meeting.lead(launch, link) if link else meeting.follow(launch, line, meter)
    checkpoints = Checkpoints(storage, launch["experiment"], patience.insist)
    shelf = Shelf(node_folder(scratch), launch.get("data_cache_bytes"))
    data, interval = DataCache(shelf, launch["experiment"]), launch["checkpoint_seconds"]
    channel, profiles = link or Silence(), Profiles(storage, patience.insist)
    aside = link.aside if link else contextlib.nullcontext
    context = Context(spec, checkpoints, channel, scratch, data, interval, crew, profiles, aside)
    error = None
    try:
        runner, workspace = _load(context, line, patience)
    except (Exception, SystemExit) as raised:
        if patience.wait_for_room():
            return
        error = describe(raised)
    if error := crew.agree(next(filter(None, crew.gather(error)), None)):
        if link is None:
            linger()
        link.give_up(error)
        return
    _take_jobs(link, context, runner, workspace, patience, meter)


def _load(context: Context, line: Line, patience: Patience) -> tuple[Runner, Workspace]:
    spec = context.spec
    require_secrets(spec)
    workspace = Workspace(
        context.scratch,
        patience.insist(line.fetch_code) if "code" in spec else None,
        spec["inputs"],
    )
    workspace.reset()
    sys.path.insert(0, str(workspace.folder))
    if _needs_process_group(context):
        meeting.require_torch()
    runner = load_runner(context)
    workspace.keep()
    return runner, workspace


def _needs_process_group(context: Context) -> bool:
    return context.crew.size > 1 and "command" not in context.spec["trial"]


def _take_jobs(
    link: Link | None,
    context: Context,
    runner: Runner,
    workspace: Workspace,
    patience: Patience,
    meter: Meter,
) -> None:
    gc.freeze()  # The collector need not walk what was imported, time after time.
    gc.set_threshold(*_USUAL_THRESHOLDS)
    residents, crew, pack = _children(), context.crew, _packing(link, context, runner)
    while job := crew.agree(link and link.wait_for_job()):
        if link is None:  # Rank 0's link sees to its own.
            meter.begin()
        patience.wait_for_room()
        workspace.reset()
        if _needs_process_group(context):
            with context.aside():
                meeting.join_process_group(crew, job["resources"]["gpus"])
        following = None if pack(job) else runner.run(job)
        if link is None:
            meter.rest()
        _free_device_memory()
        is_spent = runner.is_spent or bool(_children() - residents)
        # A spent rank 0 may have left the others in a collective, so it does not wait for them.
        if not (link and is_spent):
            is_spent = any(crew.gather(is_spent))
        if link and is_spent:
            # Only a new worker is sure to be clean; the slot kills this one's whole tree.
            if following:
                link.end(None, Ending(outcome="interrupted"), more=False)
            return


def _packing(link: Link | None, context: Context, runner: Runner) -> Callable[[Job], bool]:
    if not (link and kind_of(context.spec["trial"]) == "supervised"):
        return lambda job: False
    from rungway.trainers.packs.packer import Packer  # It loads torch.

    return Packer(context, runner, link).take_over


def _children() -> set[int]:
    if not has_children():
        return set()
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
    gc.set_threshold(100_000)  # Until the code is loaded: it saves a fifth of importing torch.
    while len(sys.argv) > 1:  # The user's code must find no arguments.
        with contextlib.suppress(ImportError):  # Loading the trial meets it again, and explains.
            importlib.import_module(sys.argv.pop())
    if line := sys.stdin.readline():
        launch = json.loads(line)
        work(launch, Path(launch["scratch"]))
    os._exit(0)  # A thread that the trial left running must not keep the worker alive.


if __name__ == "__main__":
    main()
