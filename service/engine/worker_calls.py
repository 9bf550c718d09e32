"""Answers a worker's `sync` call: stores its updates, and gives it orders and jobs."""

import itertools

from rungway.common.protocol import (
    Action,
    Ending,
    LateNotes,
    Order,
    SyncAnswer,
    SyncRequest,
    Update,
)
from rungway.common.usage import sum_usage
from rungway.service.engine.assigners.base import JobRequest
from rungway.service.engine.attempt import OpenAttempt, merge_notes
from rungway.service.engine.experiment import ExperimentController
from rungway.service.engine.validation import check_notes, check_reading, check_update
from rungway.service.errors import Conflict, Invalid
from rungway.service.store.rows import ExperimentRow, WorkerRow, versions_of
from rungway.service.store.text import storable
from rungway.service.store.writer import StoreWriter

_STALE_USAGE_SECONDS = 15
_WORKER_NEWS = {"broken", "packing", "warning", "packages", "late_notes"}

_Updates = list[tuple[OpenAttempt | None, Update]]
"""Each update with its attempt, or with None if the job is no longer that worker's."""


def is_quiet_call(experiment: ExperimentController, id: str, request: SyncRequest) -> bool:
    """Return whether a call only says that a job goes on, and so needs no transaction."""
    if len(request["updates"]) != 1 or request["wanted"] or request.keys() & _WORKER_NEWS:
        return False
    (update,) = request["updates"]
    attempt = experiment.queue.attempt_for(id, update)
    return experiment.starts_jobs and attempt is not None and not _has_news(attempt, update)


def answer_call(
    writer: StoreWriter,
    experiment: ExperimentController,
    worker: WorkerRow,
    request: SyncRequest,
    is_retiring: bool,
    is_draining: bool,
) -> SyncAnswer:
    """Handle one call inside a transaction. `is_draining` means that the service is stopping."""
    if request["sequence"] == worker.sequence and worker.answer:
        return worker.answer
    updates = _validate(experiment, worker, request)
    answer = SyncAnswer(jobs=[], orders=[], retire=False)
    has_stored, in_memory = _store_updates(experiment, worker, updates, answer)
    if has_stored and "overhead" in request:
        experiment.row.usage = sum_usage(experiment.row.usage, {"cpu_seconds": request["overhead"]})
    _store_worker_news(experiment, worker, request)
    if "late_notes" in request:
        _store_late_notes(writer, experiment, worker, request["late_notes"])
    experiment.adopt_declared()
    if experiment.is_outdated(worker):
        is_retiring, in_memory = True, set()
    is_retiring |= experiment.scaling.exceeds_ceiling(worker.ranks)
    experiment.end_if_search_failed()

    id, queue, assigner = worker.id, experiment.queue, experiment.assigner
    pauses, seconds_left = is_draining or not experiment.starts_jobs, experiment.limits.seconds_left
    action: Action = "pause" if pauses else "yield"
    for held in queue.held_by(id) if pauses or is_retiring else assigner.surplus(id, seconds_left):
        answer["orders"].append(Order(trial=held.row.trial, attempt=held.row.number, action=action))
    if not pauses:
        wanted, is_pack = 0 if is_retiring else request["wanted"], request.get("is_pack", False)
        is_saving = request.get("is_saving", False)
        assigner.assign(JobRequest(id, wanted, in_memory, is_pack, seconds_left, is_saving), answer)
    if answer["jobs"]:
        experiment.row.reason = None  # It no longer waits for a worker.

    is_idle = not queue.held_by(id)
    answer["retire"] = is_idle and (is_retiring or is_draining or experiment.row.state != "running")
    if is_idle and not answer["retire"]:
        experiment.idle_workers.add(id)
    else:
        experiment.idle_workers.discard(id)
    # A call that changed nothing is safe to repeat as it is, so it costs no write.
    if (has_stored or answer["jobs"]) and id in experiment.workers:
        worker.sequence, worker.answer = request["sequence"], answer
        writer.save(worker)
    return answer


def _validate(
    experiment: ExperimentController, worker: WorkerRow, request: SyncRequest
) -> _Updates:
    """Refuse a stale or malformed call, before any of it is stored."""
    if request["sequence"] <= worker.sequence:
        raise Conflict(f"call {request['sequence']} was overtaken by call {worker.sequence}")
    if len({update["trial"] for update in request["updates"]}) < len(request["updates"]):
        raise Invalid("a call holds at most one update for each trial")
    updates = [(experiment.queue.attempt_for(worker.id, each), each) for each in request["updates"]]
    for attempt, update in updates:
        if attempt:
            opponents = {each.snapshot_id for each in experiment.search.opponents(update["trial"])}
            check_update(experiment.spec, attempt, update, opponents)
    if "late_notes" in request:
        check_notes(request["late_notes"]["notes"])
    check_reading({"cpu_seconds": request.get("overhead", 0)})
    return updates


def _store_updates(
    experiment: ExperimentController, worker: WorkerRow, updates: _Updates, answer: SyncAnswer
) -> tuple[bool, set[int]]:
    """Store the updates. Return whether any had news, and the trials that reached a rung."""
    # A delayed copy of an idle call can be given a job that the worker never hears of.
    mentioned = {attempt for attempt, _ in updates}
    for held in experiment.queue.held_by(worker.id):
        if held not in mentioned:
            experiment.results.end(held, Ending(outcome="interrupted"))
    has_stored, reached = False, set()
    for attempt, update in updates:
        if attempt is None:
            order = Order(trial=update["trial"], attempt=update["attempt"], action="drop")
            answer["orders"].append(order)
        elif _has_news(attempt, update):
            update = _judge_lack_of_memory(experiment, attempt, worker, update)
            experiment.results.store_update(
                attempt, _retry_on_fewer_ranks(experiment, attempt, update)
            )
            has_stored = True
            if attempt.row.outcome == "reached" and not update["ending"].get("is_unloaded"):
                reached.add(update["trial"])
    return has_stored, reached


def _store_worker_news(
    experiment: ExperimentController, worker: WorkerRow, request: SyncRequest
) -> None:
    """Store what the call says about the worker itself."""
    experiment.results.warn(request.get("warning", ""))
    if "packing" in request:
        experiment.row.packing = storable(request["packing"])[:500]
    if "packages" in request:
        _record_packages(experiment.row, worker.version, request["packages"])
    is_current = experiment.row.state == "running" and not experiment.is_outdated(worker)
    is_broken = "broken" in request and is_current
    if is_broken and not experiment.scaling.fall_back(worker.ranks, storable(request["broken"])):
        experiment.fail(f"the trial's code could not be loaded:\n{request['broken']}")


def _store_late_notes(
    writer: StoreWriter, experiment: ExperimentController, worker: WorkerRow, late: LateNotes
) -> None:
    number = late["trial"]
    if 0 <= number < experiment.search.opened and number not in experiment.queue.running:
        trial = experiment.queue.trial(number)
        if writer.last_attempt(trial, worker.id):
            trial.notes = merge_notes(trial.notes or {}, late["notes"])
            writer.save(trial)


def _record_packages(row: ExperimentRow, number: int, packages: dict[str, str]) -> None:
    """Keep the first worker's packages with its version of the code, and warn of other ones."""
    found = {storable(k)[:50]: storable(v)[:50] for k, v in itertools.islice(packages.items(), 50)}
    versions = versions_of(row)
    known = versions[number - 1]["packages"]
    if not known:
        versions[number - 1] = {**versions[number - 1], "packages": found}
        row.versions = versions
    elif name := next((n for n in found if known.get(n, found[n]) != found[n]), None):
        row.warn(f"workers differ in their packages: {name} is {known[name]} and {found[name]}")


def _has_news(attempt: OpenAttempt, update: Update) -> bool:
    is_due = "usage" in update and attempt.meter.unread_seconds > _STALE_USAGE_SECONDS
    return bool(update["reports"] or update["output"] or "ending" in update or is_due)


def _judge_lack_of_memory(
    experiment: ExperimentController, attempt: OpenAttempt, worker: WorkerRow, update: Update
) -> Update:
    ending = update.get("ending")
    if not (ending and ending["outcome"] == "failed" and "out_of_memory" in ending):
        return update
    judged = update.copy()
    has_cpu_actors = experiment.queue.resources_for(worker.setting).has_cpu_actors
    gpus = worker.gpus if has_cpu_actors else worker.gpus / worker.ranks
    judged["ending"] = experiment.memory_retries.judge(attempt, worker, gpus, ending)
    return judged


def _retry_on_fewer_ranks(
    experiment: ExperimentController, attempt: OpenAttempt, update: Update
) -> Update:
    """Turn a failure into an interruption, if elastic scaling had given the trial extra ranks."""
    ending = update.get("ending")
    if not ending or ending["outcome"] != "failed":
        return update
    if not experiment.scaling.fall_back(attempt.ranks, storable(ending.get("error", ""))):
        return update
    interrupted = update.copy()
    interrupted["ending"] = Ending(outcome="interrupted")
    return interrupted
