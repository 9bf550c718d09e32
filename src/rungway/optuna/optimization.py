"""One call of `Study.optimize`: starts or extends the experiment, and copies its results."""

import contextlib
import functools
import os
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import optuna

from rungway import wire
from rungway.client import Client
from rungway.common.adapted import OPTUNA_NOTE, UNLIMITED
from rungway.common.distributions import as_json
from rungway.common.goals import Goals
from rungway.common.http import Refused
from rungway.common.terminal import print_err, print_warning
from rungway.interop.studies import frozen_trial, goals_of, upload, value_names
from rungway.launch.formatting import summary_lines
from rungway.launch.watcher import ExperimentWatcher, watching
from rungway.optuna.methods import Methods
from rungway.result import ExperimentFailed, Result
from rungway.submission.mentions import mentions
from rungway.submission.prepare import Submission, prepare
from rungway.trainers.adapters.objective import Objective

if TYPE_CHECKING:
    from rungway.optuna.study import Callback, Study

_AT_ONCE = 1e-6  # As `limits.timeout`, it lets no further trial open.
_RECENT = 20
_LATE_NOTES_SECONDS = 3


def _named(client: Client, name: str | None) -> wire.Experiment | None:
    studies = (
        each for each in client.experiments(mine=True) if "objective" in each["spec"]["trial"]
    )
    return next((each for each in studies if each["name"] == name), None)


def _linked(client: Client, study: "Study") -> wire.Experiment | None:
    """Return the study's experiment, unless it was deleted or is on another service."""
    try:
        return client.experiment(study.experiment_id) if study.experiment_id else None
    except Refused as refusal:
        if refusal.status != 404:
            raise
        return None


def directions_of(name: str | None) -> list[Any]:
    with Client() as client:
        if experiment := _named(client, name):
            return [f"{mode}imize" for mode in Goals.of(experiment["spec"]).objectives.values()]
    raise KeyError(f"there is no study named {name!r}")


def catch_up(study: "Study", by_name: bool) -> None:
    """Give a study that is being loaded the trials that only its experiment has."""
    if not (by_name or study.experiment_id):
        return
    with Client() as client:
        if experiment := _named(client, study.study_name) if by_name else _linked(client, study):
            if (
                Goals.of(experiment["spec"]).objectives
                != Goals.of(goals_of(study, False)).objectives
            ):
                raise ValueError(f"the study {study.study_name} was made with other directions")
            study.experiment_id = experiment["id"]
            list(_copy(study, _new_records(study, client)))


def _count(study: "Study") -> int:
    return study._storage.get_n_trials(study._study_id)


def _new_records(study: "Study", client: Client) -> list[wire.Record]:
    return list(client.records(str(study.experiment_id), history=True, first=_count(study)))


def _copy(study: "Study", records: Sequence[wire.Record]) -> Iterator[optuna.trial.FrozenTrial]:
    """Add the trials that have ended to the study, in the order of their numbers."""
    for record in records:
        if record["state"] in wire.UNFINISHED:
            return
        study.add_trial(trial := frozen_trial(record, value_names(study)))
        trial.number = record["number"]
        trial._trial_id = study._storage.get_trial_id_from_study_id_trial_number(
            study._study_id, trial.number
        )
        yield trial


class Optimization:
    def __init__(self, study: "Study", methods: Methods, callbacks: Sequence["Callback"]) -> None:
        self._study, self._methods, self._callbacks = study, methods, callbacks
        self._key = uuid.uuid4().hex
        self._first = _count(study)  # the number of this call's first trial
        self._error: BaseException | None = None
        self._is_closed = False
        self._stopped_at: dict[int, float] = {}

    def optimize(
        self,
        function: Callable[[optuna.Trial], Any],
        n_trials: int | None,
        timeout: float | None,
        n_jobs: int,
        catch: tuple[type[Exception], ...],
    ) -> None:
        if n_trials == 0 or timeout == 0:
            return
        limits = {"trials": n_trials and self._first + n_trials, "timeout": timeout}
        limits |= {"concurrent": n_jobs if n_jobs > 0 else None, "failures": UNLIMITED}
        if not (n_trials or timeout):
            limits["trials"] = UNLIMITED
        limits |= self._study.spec.get("limits", {})
        enqueued = self._study.enqueued[:n_trials]
        submission = self._prepare(function, catch, limits, enqueued)
        is_quiet = optuna.logging.get_verbosity() > optuna.logging.INFO
        with watching(submission.warnings, is_quiet) as watcher:
            start = functools.partial(self._start, submission, limits, enqueued)
            try:
                experiment = watcher.watch(start, lambda _: self._follow(watcher))
            except KeyboardInterrupt:
                if self._study.experiment_id:
                    list(_copy(self._study, watcher.call(self._fetch)))
                raise
            self._is_closed = True
            while not self._follow(watcher):
                time.sleep(0.05)
            notes = "\n".join(watcher.call(lambda client: summary_lines(client, experiment)))
        if self._error:
            raise self._error
        has_no_result = (experiment["reason"] or "").startswith("no trial gave a valid result")
        if experiment["state"] != "finished" and not has_no_result:
            raise ExperimentFailed(notes, Result(experiment["id"]))
        if not is_quiet:
            print_err(notes)

    def _prepare(
        self,
        function: Callable[[optuna.Trial], Any],
        catch: tuple[type[Exception], ...],
        limits: dict[str, Any],
        enqueued: Sequence[tuple[dict[str, Any], dict[str, Any]]],
    ) -> Submission:
        study, methods = self._study, self._methods
        attributes = {self._first + at: own for at, (_, own) in enumerate(enqueued) if own}
        objective = Objective(
            function,
            study.experiment_name,
            study.user_attrs,
            attributes,
            catch,
            methods.pruner,
            methods.constraints,
            (socket.gethostname(), os.getcwd()),
        )
        is_constrained = bool(methods.constraints) or mentions(function, "set_constraint")
        spec = goals_of(study, is_constrained) | methods.spec
        spec |= {"name": study.experiment_name, "trial": {"objective": objective}}
        spec.setdefault("seed", uuid.uuid4().int % 2**31)
        spec |= {"scheduler": "full"} if len(study.directions) > 1 else {}
        study.is_being_sent = True
        try:
            return prepare(spec | study.spec | {"limits": limits})
        finally:
            study.is_being_sent = False

    def _start(
        self,
        submission: Submission,
        limits: dict[str, Any],
        enqueued: Sequence[tuple[dict[str, Any], dict[str, Any]]],
        client: Client,
    ) -> wire.Experiment:
        """Bring the experiment in line with the study while it is paused, and then let it run."""
        study, document = self._study, submission.spec.as_json()
        experiment = _linked(client, study) or self._interrupted(client, document)
        if experiment is None or experiment["spec"]["trial"] != document["trial"]:
            client.upload_code(submission.code or b"")
        if experiment is None:
            given = [as_json(params) for params, _ in enqueued] * (self._first == 0)
            document |= {"try_first": given} if given else {}
            experiment = client.create(
                document, key=self._key, commit=submission.commit, paused=True
            )
        study.experiment_id = id = experiment["id"]
        for key in ("scheduler", "sampler", "constraints", "resources"):
            if experiment["spec"].get(key) != document.get(key):
                print_warning(f"the study keeps the {key} that it began with")
        upload(client, id, study, experiment["trials"])
        if experiment["spec"]["trial"] != document["trial"]:
            client.amend(id, limits={"timeout": _AT_ONCE}, **submission.as_new_code())
        for params, _ in enqueued if self._first else ():
            client.add(id, as_json(params))
        del study.enqueued[: len(enqueued)]
        now = client.experiment(id)
        limits = limits | {"trials": limits["trials"] and max(limits["trials"], now["trials"])}
        limits["timeout"] = limits["timeout"] and now["seconds"] + limits["timeout"]
        experiment = client.amend(id, limits=limits)
        return experiment if experiment["state"] in wire.ENDED else client.resume(id)

    def _interrupted(self, client: Client, document: dict[str, Any]) -> wire.Experiment | None:
        """Find the experiment of an earlier run of this script that has not ended."""
        for other in client.experiments(mine=True, limit=_RECENT) if self._first == 0 else ():
            keys = ("name", "trial", "mode", "objectives", "scheduler", "sampler")
            is_same = all(other["spec"].get(key) == document.get(key) for key in keys)
            if is_same and other["state"] not in wire.ENDED:
                print_err(f"Going on with an interrupted run of this study, {other['id']}.")
                return other
        return None

    def _fetch(self, client: Client) -> list[wire.Record]:
        return _new_records(self._study, client)

    def _is_whole(self, record: wire.Record) -> bool:
        """Give a pruned objective time to set its last attributes, since a copy cannot change."""
        if record["state"] != "stopped" or "has_ended" in record["notes"].get(OPTUNA_NOTE, {}):
            return True
        since = self._stopped_at.setdefault(record["number"], time.monotonic())
        return time.monotonic() - since > _LATE_NOTES_SECONDS

    def _follow(self, watcher: ExperimentWatcher) -> bool:
        """Copy what has ended, call the callbacks, and open no trial after an error or a stop.

        Returns whether no trial was held back for its last attributes.
        """
        study, records = self._study, watcher.call(self._fetch)
        are_whole = list(map(self._is_whole, records))
        for record in records:
            own = record["notes"].get(OPTUNA_NOTE, {})
            study._stop_flag |= "stop" in own
            if record["state"] == "failed" and "error" in own:
                self._error = self._error or _rebuilt(record, *own["error"])
        for trial in _copy(study, records[: [*are_whole, False].index(False)]):
            try:
                for callback in self._callbacks if not self._error else ():
                    callback(study, trial)
            except Exception as error:
                self._error = error
        if (self._error or study._stop_flag) and not self._is_closed:
            self._is_closed, id = True, str(study.experiment_id)
            watcher.call(lambda client: client.amend(id, limits={"timeout": _AT_ONCE}))
        return all(are_whole)


def _rebuilt(record: wire.Record, module: str, name: str, message: str) -> BaseException:
    """Return an exception like the one that a trial raised, with that trial's traceback."""
    kind = getattr(sys.modules.get(module), name, None)
    error: BaseException = RuntimeError(f"{name}: {message}")
    if isinstance(kind, type) and issubclass(kind, Exception):
        with contextlib.suppress(Exception):  # Its constructor may take other arguments.
            error = kind(message)
    error.add_note(f"It was raised in trial {record['id']}:\n{record['error']}")
    return error
