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

from rungway.common.protocol import Ending, Job, Launch, resources_of_rank
from rungway.common.storage import open_storage
from rungway.trainers.channel.job_channel import JobChannel
from rungway.trainers.channel.outage_retry import OutageRetry
from rungway.trainers.channel.retrying_client import RetryingClient
from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.common.errors import LoadError
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.data.cache import DataCache
from rungway.trainers.data.cache_folder import CacheFolder, node_folder
from rungway.trainers.gang import rendezvous
from rungway.trainers.gang.follower import NullChannel
from rungway.trainers.gang.rank_group import wait_to_be_stopped
from rungway.trainers.inputs.steps import PreparedInputs
from rungway.trainers.kinds.base import Context, Runner
from rungway.trainers.kinds.factory import load_runner
from rungway.trainers.kinds.loading import describe, resolve
from rungway.trainers.process import gpu
from rungway.trainers.process.energy import EnergyShare, counters_for
from rungway.trainers.process.environment import require_secrets
from rungway.trainers.process.global_state import ProcessState
from rungway.trainers.process.import_path import add_packages, add_to_import_path
from rungway.trainers.process.leftovers import Leftovers
from rungway.trainers.process.meter import Meter
from rungway.trainers.process.workspace import Workspace
from rungway.trainers.worker.progress import CODE_FILE, StepFile
from rungway.trainers.worker.relaunch import RelaunchWatcher, stop_if_a_copy

_USUAL_THRESHOLDS = gc.get_threshold()


def work(launch: Launch, scratch: Path) -> None:
    """Load the experiment's code, and run its jobs until this worker is no longer needed."""
    storage, spec = open_storage(launch["storage_url"], scratch), WorkerSpec.of(launch["spec"])
    client, outage_retry = RetryingClient(launch), OutageRetry(launch)
    is_follower = "place" in launch and launch["place"]["rank"] > 0
    meter = Meter(EnergyShare(counters_for(launch, spec.resources), scratch.parent))
    channel = None if is_follower else JobChannel(launch, storage, outage_retry, meter)
    rank_group = (
        rendezvous.lead(launch, channel) if channel else rendezvous.follow(launch, client, meter)
    )
    checkpoints = Checkpoints(
        storage, launch["experiment"], outage_retry.retry, channel.writer if channel else None
    )
    cache_folder = CacheFolder(node_folder(scratch), launch.get("data_cache_bytes"))
    data = DataCache(cache_folder, spec.scope(launch["experiment"]))
    context = Context(
        spec,
        checkpoints,
        channel or NullChannel(),
        scratch,
        data,
        launch["checkpoint_seconds"],
        rank_group,
        profiles=Profiles(storage, outage_retry.retry),
        outside_steps=channel.outside_steps if channel else contextlib.nullcontext,
    )
    error, watcher = None, RelaunchWatcher(scratch, channel, rank_group)
    try:
        workspace = _make_workspace(launch, spec, client, outage_retry)
        context = dataclasses.replace(context, workspace=workspace)
        inputs = PreparedInputs(spec, storage, launch["experiment"], workspace, data, outage_retry)
        runner = _load(context, workspace, inputs)
    except (Exception, SystemExit) as raised:
        if outage_retry.wait_for_room():
            return
        error = describe(raised)
    if error := rank_group.broadcast(next(filter(None, rank_group.gather(error)), None)):
        if channel is None:
            wait_to_be_stopped()
        channel.give_up(error)
        return
    if channel:
        channel.on_step = StepFile(scratch).write
    _take_jobs(channel, context, runner, workspace, inputs, outage_retry, meter, watcher)


def _make_workspace(
    launch: Launch, spec: WorkerSpec, client: RetryingClient, outage_retry: OutageRetry
) -> Workspace:
    scratch = Path(str(launch["scratch"]))
    require_secrets(spec)
    code = None
    if (scratch / CODE_FILE).exists():
        code = (scratch / CODE_FILE).read_bytes()
    elif spec.code:
        code = outage_retry.retry(client.fetch_code)
    return Workspace(scratch, code, spec.inputs, Path(launch["shared"]))


def _load(context: Context, workspace: Workspace, inputs: PreparedInputs) -> Runner:
    workspace.reset()
    add_packages(context.spec.packages)
    inputs.link_fixed()
    add_to_import_path(workspace.folder)
    if _needs_process_group(context):
        rendezvous.require_torch()
    gpu.claim(gpus := context.spec.resources.gpus, context.scratch, context.rank_group.size)
    with gpu.loading(0 if context.spec.trial.command else gpus):
        runner = load_runner(context)
    workspace.keep()
    return runner


def _needs_process_group(context: Context) -> bool:
    return context.rank_group.size > 1 and not context.spec.trial.command


def _take_jobs(
    channel: JobChannel | None,
    context: Context,
    runner: Runner,
    workspace: Workspace,
    inputs: PreparedInputs,
    outage_retry: OutageRetry,
    meter: Meter,
    watcher: RelaunchWatcher,
) -> None:
    rank_group, pack = context.rank_group, _packing(channel, context, runner)
    # A recipe looks after its own process groups.
    uses_nccl = rank_group.size > 1 and context.spec.resources.gpus >= 1
    leftovers = Leftovers(counts_groups=uses_nccl and bool(context.spec.trial.function))
    process = ProcessState()
    gc.set_threshold(*_USUAL_THRESHOLDS)
    while job := rank_group.broadcast(channel and channel.wait_for_job()):
        if channel is None:  # On rank 0, the job channel does this.
            meter.begin()
        meter.hand_gpu_to(job["trial"])
        watcher.trial = job["trial"]
        outage_retry.wait_for_room()
        if _needs_process_group(context):
            with context.outside_steps():
                least = resources_of_rank(job["resources"], rank_group.size - 1)
                rendezvous.join_process_group(rank_group, least["gpus"])
        if _has_its_inputs(job, context, inputs) and not pack(job):
            with workspace.for_trial(job["trial"], rank_group.rank), process.restored():
                runner.run(job)
                leftovers.finish_trackers()
        if channel is None:
            meter.idle()
        must_exit = runner.must_exit
        leftover = leftovers.clear() or (None if must_exit else gpu.release())
        # A rank 0 that must exit may have left the others in a collective, so it does not wait.
        if not (channel and must_exit):
            verdicts = rank_group.gather((must_exit, leftover))
            must_exit = any(exits for exits, _ in verdicts)
            leftover = next((cause for _, cause in verdicts if cause), None)
        if channel and (must_exit or leftover):
            # Only a new worker is sure to be clean; the slot kills this one's whole tree.
            is_unexpected = leftover and not context.spec.resources.fresh_process
            channel.leave(
                f"a worker was replaced, as a trial left {leftover}" if is_unexpected else ""
            )
            return


def _has_its_inputs(job: Job, context: Context, inputs: PreparedInputs) -> bool:
    """Link the trial's variants of the prepared inputs. If that fails, end the job as failed."""
    if not context.spec.preparation_parameters or job.get("is_reached"):
        return True
    group, error = context.rank_group, None
    with context.outside_steps():
        for is_own_turn in (group.rank == 0, group.rank > 0):  # The others then find it stored.
            try:
                if is_own_turn and not error:
                    inputs.link_variants(job["params"])
            except LoadError as raised:
                error = str(raised)
            error = group.broadcast(next(filter(None, group.gather(error)), None))
    if error:
        reason = error.splitlines()[0]
        context.channel.end(None, Ending(outcome="failed", error=error, reason=reason))
    return not error


def _packing(channel: JobChannel | None, context: Context, runner: Runner) -> Callable[[Job], bool]:
    """Return a function that trains a job in a pack if that pays, and says whether it did."""
    kind = context.spec.trial.recipe_kind
    if not (channel and kind and kind.packer):
        return lambda job: False
    packer = resolve(kind.packer)(dataclasses.replace(context, workspace=None), runner, channel)
    take_over: Callable[[Job], bool] = packer.take_over
    return take_over


def main() -> None:
    stop_if_a_copy()
    faulthandler.enable()
    gc.set_threshold(100_000)  # Until the code is loaded: it saves a fifth of importing torch.
    while len(sys.argv) > 1:  # The user's code must find no arguments.
        with contextlib.suppress(ImportError):  # Loading the trial raises it again, with advice.
            importlib.import_module(sys.argv.pop())
    if text := sys.stdin.readline():
        launch = json.loads(text)
        os.environ.update(launch.get("variables", {}))
        work(launch, Path(launch["scratch"]))
    os._exit(0)  # A thread that the trial left running must not keep the worker alive.


if __name__ == "__main__":
    main()
