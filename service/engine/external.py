"""Ask and tell: each `external` job goes to a worker that stands for its client."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from rungway import wire
from rungway.common.protocol import Ending, Job, Report, SyncAnswer, SyncRequest, Update
from rungway.common.storage import Storage, checkpoint_key, checkpoint_prefix
from rungway.service.engine.attempt import OpenAttempt
from rungway.service.engine.experiment import ExperimentController
from rungway.service.engine.transactions import TransactionManager
from rungway.service.engine.worker_calls import answer_call
from rungway.service.engine.workers import WorkerRegistry, hash_token
from rungway.service.errors import Conflict, Invalid
from rungway.service.store.rows import TrialRow, WorkerRow
from rungway.service.store.tables import trial_id
from rungway.service.store.writer import StoreWriter

_CHECKPOINT_FILE = "checkpoint.json"


@dataclass(frozen=True)
class Telling:
    """What a client says about its job. With only the `lease`, that is renewed."""

    lease: str
    step: int | None = None
    metrics: wire.Metrics = field(default_factory=dict)
    outcome: Literal["completed", "failed", "stopped"] | None = None
    reason: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    checkpoint: Any = None


class ExternalCalls:
    """Turns asks and tells into the calls of a worker, so leases and retries work as for any."""

    def __init__(
        self,
        writer: StoreWriter,
        storage: Storage,
        transactions: TransactionManager,
        workers: WorkerRegistry,
    ) -> None:
        self._writer, self._storage = writer, storage
        self._transactions, self._workers = transactions, workers

    def ask(self, id: str, key: str | None, lease_seconds: float) -> tuple[wire.Asked, bool]:
        """Start a job, or return the open one of this key. Also say if the sampler is at work."""
        with self._transactions.lock:
            with self._transactions.changing(id) as experiment:
                _require_external(experiment)
                # A lease's first part comes from the key, and its second tells two jobs apart.
                start = f"x{hash_token(key or secrets.token_hex())[:12]}"
                worker = next(
                    (w for n, w in experiment.workers.items() if n.startswith(start)), None
                )
                if experiment.row.state == "running":
                    self._transactions.activate(id)
                    worker = worker or self._start_job(experiment, start, lease_seconds)
                job = self._describe(experiment, worker) if worker else None
                is_sampling = not job and experiment.is_sampling
            if worker:
                self._workers.add(worker, has_started=True)
        return wire.Asked(job=job, state=experiment.row.state), is_sampling

    def _start_job(
        self, experiment: ExperimentController, start: str, lease_seconds: float
    ) -> WorkerRow | None:
        no_token = hash_token(secrets.token_hex())
        worker = WorkerRow(start + secrets.token_hex(4), experiment.row.id, no_token)
        worker.is_detached, worker.lease_seconds = True, lease_seconds
        worker.version, worker.max_steps = experiment.row.version, experiment.spec.max_steps
        experiment.add_worker(worker)
        if self._call(experiment, worker, [], wanted=1)["jobs"]:
            return worker
        experiment.remove_worker(worker.id, "got no job", blame=False)
        return None

    def _call(
        self,
        experiment: ExperimentController,
        worker: WorkerRow,
        updates: list[Update],
        wanted: int,
    ) -> SyncAnswer:
        request = SyncRequest(sequence=worker.sequence + 1, updates=updates, wanted=wanted)
        return answer_call(self._writer, experiment, worker, request, False, False)

    def _describe(self, experiment: ExperimentController, worker: WorkerRow) -> wire.ExternalJob:
        (attempt,), id = experiment.queue.held_by(worker.id), experiment.row.id
        job: Job = experiment.queue.job_of(attempt)
        name = job["checkpoint"]
        saved = name and self._storage.read(f"{checkpoint_key(id, name)}/{_CHECKPOINT_FILE}")
        return wire.ExternalJob(
            trial_id=trial_id(id, job["trial"]),
            lease=worker.id,
            params=job["params"],
            seed=job["seed"],
            start_step=job["start_step"],
            stop_step=job["stop_step"],
            checkpoint=json.loads(saved) if saved else None,
        )

    def tell(self, id: str, number: int, told: Telling) -> wire.Told:
        """Store what a client has found, and say whether it is to go on."""
        with self._transactions.changing(id) as experiment:
            _require_external(experiment)
            if _attempt_of(experiment, number, told.lease):
                self._store(experiment, number, told)
                self._workers.require(told.lease).renew_lease()
                if attempt := _attempt_of(experiment, number, told.lease):
                    return _answer("continue", attempt.trial, experiment.search.underway[number])
                experiment.remove_worker(told.lease, "has ended its job", blame=False)
            trial = experiment.queue.trial(number)
            last = self._writer.last_attempt(trial, told.lease)
            if last is None or last.outcome == "lost":
                raise Conflict("this lease has run out, or is not of this trial; ask for a new job")
            return _answer("pause" if trial.state in wire.UNFINISHED else "stop", trial, None)

    def _store(self, experiment: ExperimentController, number: int, told: Telling) -> None:
        spec, worker = experiment.spec, experiment.workers[told.lease]
        attempt, step = experiment.queue.running[number], told.step or int(spec.max_steps == 1)
        if not step and (told.metrics or told.checkpoint is not None):
            raise Invalid("say which `step` the metrics or the checkpoint belong to")
        has_news = bool(told.metrics or told.step)
        reports = [Report(step=step, metrics=told.metrics, notes=told.notes)] * has_news
        ending = _ending(told, step * has_news, experiment.search.underway[number], spec.max_steps)
        if told.notes and not (reports or ending):
            raise Invalid("`notes` go with a `step` or an `outcome`")
        if told.checkpoint is not None:
            if not (spec.trial.resumable and reports and step <= spec.max_steps):
                raise Invalid("a `checkpoint` needs `trial.resumable`, and a `step` of the trial")
            self._save(attempt, reports[0], told.checkpoint)
        while held := _attempt_of(experiment, number, told.lease):
            update = Update(trial=number, attempt=held.row.number, reports=reports, output="")
            answer = self._call(experiment, worker, [update | _ended(ending)], wanted=0)
            is_paused = any(order["action"] == "pause" for order in answer["orders"])
            if answer["jobs"] and step >= answer["jobs"][0]["stop_step"]:
                reports = []  # It was told past several rungs, and is judged at each.
            elif is_paused and _attempt_of(experiment, number, told.lease):
                reports, ending = [], Ending(outcome="interrupted")
            else:
                return

    def _save(self, attempt: OpenAttempt, report: Report, checkpoint: object) -> None:
        """Keep the client's word for its checkpoint, such as a path, as a checkpoint of its own."""
        trial = attempt.trial
        if report["step"] <= trial.saved_step:
            return  # The call is a repeat.
        try:
            content = json.dumps(checkpoint, allow_nan=False).encode()
        except ValueError:
            raise Invalid("a checkpoint holds a number that is not finite") from None
        name = f"{checkpoint_prefix(trial.number, attempt.row.number)}step{report['step']}"
        self._storage.write(f"{checkpoint_key(trial.experiment, name)}/{_CHECKPOINT_FILE}", content)
        report["checkpoint"] = {"name": name, "size": len(content)}


def _require_external(experiment: ExperimentController) -> None:
    if not experiment.spec.trial.external:
        raise Conflict(f"experiment {experiment.row.id} has workers; this needs `trial: external`")


def _attempt_of(experiment: ExperimentController, number: int, lease: str) -> OpenAttempt | None:
    attempt = experiment.queue.running.get(number)
    return attempt if attempt and attempt.row.worker == lease else None


def _ending(told: Telling, step: int, stop_step: int, max_steps: int) -> Ending | None:
    if told.outcome:
        return Ending(outcome=told.outcome, error=told.reason or "", notes=told.notes) | (
            {"reason": told.reason} if told.reason else {}
        )
    if step >= stop_step:
        return Ending(outcome="completed" if step >= max_steps else "reached")
    return None


def _ended(ending: Ending | None) -> Any:
    return {"ending": ending} if ending else {}


def _answer(
    action: Literal["continue", "pause", "stop"], trial: TrialRow, stop_step: int | None
) -> wire.Told:
    return wire.Told(action=action, stop_step=stop_step, state=trial.state, reason=trial.reason)
