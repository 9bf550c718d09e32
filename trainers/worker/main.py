"""The worker process: load one experiment's code once, then take job after job."""

import contextlib
import dataclasses
import faulthandler
import gc
import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from rungway.common.protocol import Job, Launch
from rungway.common.storage import open_storage
from rungway.common.trial_kinds import kind_of
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.cache_folder import CacheFolder, node_folder
from rungway.trainers.gang import rendezvous
from rungway.trainers.gang.follower import Silence
from rungway.trainers.gang.rank_group import linger
from rungway.trainers.kinds.base import Context, Runner
from rungway.trainers.kinds.factory import load_runner
from rungway.trainers.kinds.loading import describe
from rungway.trainers.worker.energy import EnergyShare, counters_for
from rungway.trainers.worker.environment import require_secrets
from rungway.trainers.worker.import_path import add_to_import_path
from rungway.trainers.worker.job_channel import JobChannel
from rungway.trainers.worker.leftovers import Leftovers
from rungway.trainers.worker.meter import Meter
from rungway.trainers.worker.outage_retry import OutageRetry
from rungway.trainers.worker.process_state import ProcessState
from rungway.trainers.worker.progress import CODE_FILE, StepFile
from rungway.trainers.worker.retrying_client import RetryingClient
from rungway.trainers.worker.workspace import Workspace

_USUAL_THRESHOLDS = gc.get_threshold()


def work(launch: Launch, scratch: Path) -> None:
    storage, spec = open_storage(launch["storage_url"], scratch), launch["spec"]
    line, patience = RetryingClient(launch), OutageRetry(launch)
    is_follower = "place" in launch and launch["place"]["rank"] > 0
    meter = Meter(EnergyShare(counters_for(launch), scratch.parent))
    link = None if is_follower else JobChannel(launch, storage, patience, meter)
    crew = rendezvous.lead(launch, link) if link else rendezvous.follow(launch, line, meter)
    checkpoints = Checkpoints(storage, launch["experiment"], patience.insist)
    shelf = CacheFolder(node_folder(scratch), launch.get("data_cache_bytes"))
    data, interval = DataCache(shelf, launch["experiment"]), launch["checkpoint_seconds"]
    channel, profiles = link or Silence(), Profiles(storage, patience.insist)
    aside = link.aside if link else contextlib.nullcontext
    context = Context(spec, checkpoints, channel, scratch, data, interval, crew, profiles, aside)
    error = None
    try:
        workspace = _lay_out(launch, line, patience)
        context = dataclasses.replace(context, workspace=workspace)
        runner = _load(context, workspace)
    except (Exception, SystemExit) as raised:
        if patience.wait_for_room():
            return
        error = describe(raised)
    if error := crew.agree(next(filter(None, crew.gather(error)), None)):
        if link is None:
            linger()
        link.give_up(error)
        return
    if link:
        link.on_step = StepFile(scratch).write
    _take_jobs(link, context, runner, workspace, patience, meter)


def _lay_out(launch: Launch, line: RetryingClient, patience: OutageRetry) -> Workspace:
    spec, scratch = launch["spec"], Path(str(launch["scratch"]))
    require_secrets(spec)
    code = None
    if (scratch / CODE_FILE).exists():
        code = (scratch / CODE_FILE).read_bytes()
    elif "code" in spec:
        code = patience.insist(line.fetch_code)
    return Workspace(scratch, code, spec["inputs"], Path(launch["shared"]))


def _load(context: Context, workspace: Workspace) -> Runner:
    workspace.reset()
    add_to_import_path(workspace.folder)
    if _needs_process_group(context):
        rendezvous.require_torch()
    runner = load_runner(context)
    workspace.keep()
    return runner


def _needs_process_group(context: Context) -> bool:
    return context.crew.size > 1 and "command" not in context.spec["trial"]


def _take_jobs(
    link: JobChannel | None,
    context: Context,
    runner: Runner,
    workspace: Workspace,
    patience: OutageRetry,
    meter: Meter,
) -> None:
    crew, pack = context.crew, _packing(link, context, runner)
    leftovers, process = Leftovers(), ProcessState()
    gc.set_threshold(*_USUAL_THRESHOLDS)
    while job := crew.agree(link and link.wait_for_job()):
        if link is None:  # Rank 0's link sees to its own.
            meter.begin()
        patience.wait_for_room()
        if _needs_process_group(context):
            with context.aside():
                rendezvous.join_process_group(crew, job["resources"]["gpus"])
        if not pack(job):
            with workspace.for_trial(job["trial"], crew.rank), process.restored():
                runner.run(job)
                leftovers.finish_trackers()
        if link is None:
            meter.rest()
        unfit = leftovers.clear()
        # A spent rank 0 may have left the others in a collective, so it does not wait for them.
        is_spent = runner.is_spent
        if not (link and is_spent):
            verdicts = crew.gather((is_spent, unfit))
            is_spent = any(spent for spent, _ in verdicts)
            unfit = next((cause for _, cause in verdicts if cause), None)
        if link and (is_spent or unfit):
            # Only a new worker is sure to be clean; the slot kills this one's whole tree.
            is_news = unfit and not context.spec["resources"]["fresh_process"]
            link.leave(f"a worker was replaced, as a trial left {unfit}" if is_news else "")
            return


def _packing(link: JobChannel | None, context: Context, runner: Runner) -> Callable[[Job], bool]:
    if not (link and kind_of(context.spec["trial"]) == "supervised"):
        return lambda job: False
    from rungway.trainers.packs.packer import Packer  # It loads torch.

    return Packer(dataclasses.replace(context, workspace=None), runner, link).take_over


def main() -> None:
    faulthandler.enable()
    gc.set_threshold(100_000)  # Until the code is loaded: it saves a fifth of importing torch.
    while len(sys.argv) > 1:  # The user's code must find no arguments.
        with contextlib.suppress(ImportError):  # Loading the trial meets it again, and explains.
            importlib.import_module(sys.argv.pop())
    if line := sys.stdin.readline():
        launch = json.loads(line)
        os.environ.update(launch.get("variables", {}))
        work(launch, Path(launch["scratch"]))
    os._exit(0)  # A thread that the trial left running must not keep the worker alive.


if __name__ == "__main__":
    main()
