"""`Client`, which has a method for each route of the REST API.

docs/reference/python.md lists them.
"""

import contextlib
import io
import itertools
import json
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal, Self, cast
from urllib.parse import quote, urlencode

from rungway import wire
from rungway.client.discovery import Endpoint, ServiceLocator
from rungway.client.transport import Transport
from rungway.common import archive, frozen_tensors, size_limits
from rungway.common.http import HttpConnection, Refused, Unreachable
from rungway.submission.types import SpecSource


class Client:
    """A client of the service's REST API. Threads may share one.

    With no `url`, it finds the service as the commands do. A call that gets no answer is repeated
    for `patience` seconds, and never takes effect twice.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        patience: float = 60,
        timeout: float = 120,
    ) -> None:
        self._transport = Transport(ServiceLocator(url, token), patience, timeout)

    def close(self) -> None:
        """Close the idle connections. A later call opens a new one."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Experiments

    def submit(
        self,
        spec: SpecSource,
        function: Callable[..., object] | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
        key: str | None = None,
    ) -> wire.Experiment:
        """Upload the code and start the experiment. The arguments are those of `rungway.run`."""
        from rungway.submission.prepare import prepare

        prepared = prepare(spec, function, folder, is_remote=self._transport.is_remote)
        for warning in prepared.warnings(is_local=False):
            logging.getLogger(__name__).warning(warning)
        if prepared.code:
            self.upload_code(prepared.code)
        return self.create(prepared.spec.as_json(), key=key, commit=prepared.commit)

    def create(
        self,
        spec: Mapping[str, Any],
        *,
        key: str | None = None,
        commit: str | None = None,
        paused: bool = False,
    ) -> wire.Experiment:
        """Start a spec as it is, with no upload. The same `key` gives the same experiment."""
        headers = {"Idempotency-Key": key or uuid.uuid4().hex}
        path = _with_query("/experiments", {"commit": commit, "paused": paused or None})
        return cast(wire.Experiment, self._call("POST", path, dict(spec), headers))

    def upload_code(self, tar: bytes) -> wire.Code:
        """Store an archive of code. A spec names it by giving its `id` as `code`."""
        headers = {"Content-Type": "application/x-tar"}
        return cast(wire.Code, self._call("POST", "/code", tar, headers))

    def plan(self, spec: Mapping[str, Any]) -> wire.Plan:
        """Return the brackets and rungs that a spec would run, without starting it."""
        return cast(wire.Plan, self._call("POST", "/plans", dict(spec)))

    def experiments(
        self, *, mine: bool = False, fingerprint: str | None = None, limit: int | None = None
    ) -> Iterator[wire.Experiment]:
        """Iterate over the experiments, newest first."""
        return self._paginate("/experiments", limit, mine=mine, fingerprint=fingerprint)

    def experiment(self, id: str) -> wire.Experiment:
        """Return an experiment's state, spec and progress."""
        return cast(wire.Experiment, self._call("GET", _experiment(id)))

    def amend(self, id: str, **changes: object) -> wire.Experiment:
        """Change an experiment, as in `amend(id, limits={"trials": 100})`. Limits are totals."""
        path = _with_query(_experiment(id), {"commit": changes.pop("commit", None)})
        return cast(wire.Experiment, self._call("PATCH", path, changes))

    def replace_code(
        self,
        id: str,
        spec: SpecSource,
        function: Callable[..., object] | None = None,
        *,
        folder: str | os.PathLike[str] | None = None,
    ) -> wire.Experiment:
        """Have later jobs run this spec's `trial` and code. The arguments are those of `submit`."""
        from rungway.submission.prepare import prepare

        prepared = prepare(spec, function, folder, is_remote=self._transport.is_remote)
        if prepared.code:
            self.upload_code(prepared.code)
        return self.amend(id, **prepared.as_new_code())

    def retry(self, id: str, numbers: Iterable[int] | None = None) -> wire.Retried:
        """Run failed trials again under their own numbers, all of them by default."""
        body = {"numbers": None if numbers is None else list(numbers)}
        return cast(wire.Retried, self._call("POST", f"{_experiment(id)}/retry", body))

    def add(
        self, id: str, params: Mapping[str, Any], *, parent: int | str | None = None
    ) -> wire.TrialDetail:
        """Add a trial, or a clone of the trial `parent` with these parameters changed."""
        body = {"params": dict(params), "parent": parent}
        return cast(wire.TrialDetail, self._call("POST", f"{_experiment(id)}/trials", body))

    def stop(self, id: str) -> wire.TrialDetail:
        """Stop one trial for good."""
        return cast(wire.TrialDetail, self._call("POST", f"{_trial(id)}/stop"))

    def ask(self, id: str, *, lease_seconds: float = 600) -> wire.Asked:
        """Ask an external experiment for a job."""
        body, headers = {"lease_seconds": lease_seconds}, {"Idempotency-Key": uuid.uuid4().hex}
        return cast(wire.Asked, self._call("POST", f"{_experiment(id)}/ask", body, headers))

    def tell(
        self,
        job: wire.ExternalJob,
        step: int | None = None,
        metrics: Mapping[str, float] | None = None,
        **more: Any,
    ) -> wire.Told:
        """Report a step of a job. `more` may have `outcome`, `reason`, `notes` and `checkpoint`."""
        values = {name: wire.to_value(float(value)) for name, value in (metrics or {}).items()}
        body = {"lease": job["lease"], "step": step, "metrics": values, **more}
        return cast(wire.Told, self._call("POST", f"{_trial(job['trial_id'])}/tell", body))

    def import_trials(self, id: str, trials: Sequence[Mapping[str, Any]]) -> wire.Experiment:
        """Add trials that have ended elsewhere."""
        body = {"trials": list(trials)}
        return cast(wire.Experiment, self._call("POST", f"{_experiment(id)}/records", body))

    def tag(self, id: str, *names: str, remove: Sequence[str] = ()) -> wire.Experiment:
        """Add tags to an experiment, and take those in `remove` away."""
        body = {"add": list(names), "remove": [remove] if isinstance(remove, str) else list(remove)}
        return cast(wire.Experiment, self._call("POST", f"{_experiment(id)}/tags", body))

    def note(self, id: str, text: str) -> wire.Experiment:
        """Replace an experiment's note."""
        return cast(wire.Experiment, self._call("PUT", f"{_experiment(id)}/note", {"text": text}))

    def rename(self, id: str, name: str) -> wire.Experiment:
        """Give an experiment another name."""
        return self.amend(self.experiment(id)["id"], name=name)

    def winners(
        self, *, metric: str | None = None, tags: Sequence[str] = (), limit: int = 100
    ) -> list[wire.Winner]:
        """Return the winner of each experiment that has all these tags, best first."""
        return list(self._paginate("/leaderboard", limit, metric=metric, tag=tags))

    def pause(self, id: str) -> wire.Experiment:
        """Pause an experiment. Its trials save at the end of their step."""
        return cast(wire.Experiment, self._call("POST", f"{_experiment(id)}/pause"))

    def resume(self, id: str) -> wire.Experiment:
        """Resume a paused or interrupted experiment."""
        return cast(wire.Experiment, self._call("POST", f"{_experiment(id)}/resume"))

    def cancel(self, id: str) -> wire.Experiment:
        """End an experiment and keep its results."""
        return cast(wire.Experiment, self._call("POST", f"{_experiment(id)}/cancel"))

    def delete(self, id: str) -> None:
        """Delete an experiment that has ended, with its trials and checkpoints."""
        self._delete(_experiment(id))

    def wait(self, id: str, timeout: float | None = None) -> wire.Experiment:
        """Wait until an experiment has finished, failed or been cancelled, and return it.

        Raises TimeoutError if that takes more than `timeout` seconds.
        """
        began = time.monotonic()

        def poll(endpoint: Endpoint, connection: HttpConnection) -> wire.Experiment:
            experiment: wire.Experiment = connection.call("GET", _experiment(id))
            if experiment["state"] not in wire.ENDED and not endpoint.has_workers:
                raise RuntimeError(
                    f"no service is running, so {id} cannot end; start `rungway serve`"
                )
            return experiment

        while (experiment := self._transport.retry(poll))["state"] not in wire.ENDED:
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                raise TimeoutError(f"{id} is still {experiment['state']} after {timeout} s")
            time.sleep(min(max(waited / 20, 0.05), 1))
        return experiment

    def trials(
        self, id: str, *, state: wire.TrialState | None = None, limit: int | None = None
    ) -> Iterator[wire.TrialSummary]:
        """Iterate over summaries of an experiment's trials."""
        return self._paginate(f"{_experiment(id)}/trials", limit, state=state)

    def records(self, id: str, *, history: bool = False, first: int = 0) -> Iterator[wire.Record]:
        """Iterate over every trial in full. This takes fewer requests than calling `trial`."""
        return map(
            _allow_loading,
            self._paginate(
                f"{_experiment(id)}/records", None, history=history, cursor=first or None
            ),
        )

    def leaderboard(
        self,
        id: str,
        *,
        by: Literal["last", "best"] = "last",
        step: int | None = None,
        limit: int | None = None,
        where: str | Sequence[str] = (),
        within: str | float | None = None,
        prefer: str | None = None,
    ) -> list[wire.Standing]:
        """Return an experiment's trials, best first.

        `where="latency_ms<5"` filters them. `within="1%"` keeps those within 1% of the best, and
        orders them by cost.
        """
        query = {"by": by, "step": step, "where": where, "within": within, "prefer": prefer}
        return list(self._paginate(f"{_experiment(id)}/leaderboard", limit, **query))

    def leaderboard_page(self, id: str, **query: object) -> wire.Leaderboard:
        """Return one page with its `pareto` and `note`. `query` holds the route's parameters."""
        return cast(wire.Leaderboard, self._get(f"{_experiment(id)}/leaderboard", query))

    def download_code(self, id: str, *, version: int | None = None) -> bytes:
        """Return the archive of the code that the experiment's trials run, or of one `version`."""
        buffer, path = io.BytesIO(), _with_query(f"{_experiment(id)}/code", {"version": version})
        self._transport.retry(lambda _, connection: connection.download(path, buffer))
        return buffer.getvalue()

    def league(self, id: str) -> wire.League:
        """Return a league's snapshots and the matches between them."""
        return cast(wire.League, self._call("GET", f"{_experiment(id)}/league"))

    def importance(self, id: str, *, step: int | None = None) -> wire.Importance:
        """Return each parameter's share of the variation, and the ranges that may be too narrow."""
        return cast(wire.Importance, self._get(f"{_experiment(id)}/importance", {"step": step}))

    def events(self, id: str, *, after: int | None = None) -> Iterator[wire.Event]:
        """Yield an experiment's events until it ends.

        A stream that is cut continues where it was, with no gap and no repeat.
        """
        backoff = None
        while True:
            path = f"{_experiment(id)}/events?cursor={0 if after is None else after + 1}"
            try:
                with self._transport.connect() as (endpoint, connection):
                    for event in _parse_events(connection.lines(path)):
                        after = after if event["id"] is None else event["id"]
                        yield event
                        backoff = None
                        is_state = event["kind"] == "experiment"
                        if is_state and (
                            event["data"]["state"] in wire.ENDED or not endpoint.has_workers
                        ):
                            return
                    raise Unreachable(f"{endpoint.url} ended the stream of events")
            except Unreachable:
                backoff = backoff or self._transport.new_backoff()
                if not backoff.wait():
                    raise

    # Trials

    def trial(self, id: str) -> wire.TrialDetail:
        """Return a trial with its metrics, attempts and checkpoints."""
        return cast(wire.TrialDetail, _allow_loading(self._call("GET", _trial(id))))

    def metrics(self, id: str) -> Iterator[wire.StepMetrics]:
        """Iterate over a trial's metrics, step by step."""
        return self._paginate(f"{_trial(id)}/metrics", None)

    def lineage(self, id: str) -> list[wire.Ancestor]:
        """Return the ancestors of a clone, oldest first, and then the trial itself."""
        return list(self._paginate(f"{_trial(id)}/lineage", None))

    def logs(self, id: str) -> str:
        """Return what a trial printed."""
        return cast(str, self._call("GET", f"{_trial(id)}/logs"))

    def download_checkpoint(
        self,
        id: str,
        folder: str | os.PathLike[str],
        *,
        best: bool = False,
        step: int | None = None,
        merged: bool = False,
    ) -> Path:
        """Copy a trial's checkpoint into a new or empty folder, and return that folder.

        `best` picks the checkpoint of its best step, and `step` one of a league's snapshots. With
        `merged`, the folder gets the model in which a LoRA adapter is merged into its base.
        """
        path = f"{_trial(id)}/checkpoint?best={best}" + (f"&step={step}" if step else "")
        target = Path(folder)
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise FileExistsError(f"{target} is in the way; name a new folder")
        if merged:
            with tempfile.TemporaryDirectory() as scratch:
                _merge(self.download_checkpoint(id, scratch, best=best, step=step), target)
            return target.absolute()
        target.absolute().parent.mkdir(parents=True, exist_ok=True)
        is_new = not target.exists()

        def extract(body: IO[bytes]) -> None:
            """Leave no part behind, as a checkpoint that is cut or damaged must not be used."""
            target.mkdir(exist_ok=True)
            try:
                with tempfile.TemporaryDirectory(prefix=".download-", dir=target) as draft:
                    archive.extract(body, Path(draft))
                    for each in list(Path(draft).iterdir()):
                        each.rename(target / each.name)
            except BaseException:
                if is_new:
                    target.rmdir()
                raise

        self._transport.retry(lambda _, connection: connection.stream(path, extract))
        return target.absolute()

    # The service

    def cluster(self) -> wire.Cluster:
        """Return the nodes, the workers on them, and the experiments that wait for more."""
        return cast(wire.Cluster, self._call("GET", "/cluster"))

    def doctor(self, timeout: float | None = None) -> wire.Diagnosis:
        """Test every node, and return the `checks`. This takes about two minutes.

        Raises TimeoutError, and cancels the checks, if they take more than `timeout` seconds.
        """

        def start(endpoint: Endpoint, connection: HttpConnection) -> None:
            if not endpoint.has_workers:
                raise RuntimeError(
                    "no service is running; start `rungway serve`, or use `rungway doctor`"
                )
            connection.call("POST", "/doctor")

        began = time.monotonic()
        try:
            self._transport.retry(start)
            while (found := self._call("GET", "/doctor"))["state"] == "running":
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise TimeoutError(f"the checks were still running after {timeout} s")
                time.sleep(0.3)
        except (KeyboardInterrupt, TimeoutError):
            with contextlib.suppress(Unreachable, Refused):
                self._call("DELETE", "/doctor")
            raise
        return cast(wire.Diagnosis, found)

    def storage(self, id: str | None = None) -> wire.StorageUse:
        """Return what each experiment, or this one, takes in the storage."""
        return cast(wire.StorageUse, self._get("/storage", {"experiment": id}))

    def free_storage(self, id: str | None = None) -> wire.Freed:
        """Delete the spare checkpoints and the unused code, or one experiment's, and list them."""
        return cast(
            wire.Freed, self._call("POST", _with_query("/storage/free", {"experiment": id}))
        )

    def spending(self) -> list[wire.Spending]:
        """Return the total usage of each owner's experiments."""
        return list(self._paginate("/spending", None))

    def create_token(self, name: str, *, read_only: bool = False) -> wire.NewToken:
        """Create a named token. The call is not retried, because a token is shown only once."""
        body = {"name": name, "read_only": read_only}
        with self._transport.connect() as (_, connection):
            return cast(wire.NewToken, connection.call("POST", "/tokens", body))

    def tokens(self) -> list[wire.Token]:
        return list(self._paginate("/tokens", None))

    def revoke_token(self, name: str) -> None:
        self._delete(f"/tokens/{_segment(name)}")

    def dashboard_link(self, id: str | None = None) -> str:
        """Return a link to an experiment's page, or to the list of experiments.

        For a day, whoever opens the link is signed in as this client.
        """

        def link(_: Endpoint, connection: HttpConnection) -> str:
            issued: wire.Pass = connection.call("POST", "/passes")
            return f"{connection.url}/#{_experiment(id) if id else '/'}?pass={issued['token']}"

        return self._transport.retry(link)

    def is_ready(self) -> bool:
        """Return whether the service can take work now. The call is not retried."""
        try:
            with self._transport.connect() as (endpoint, connection):
                connection.call("GET", "/healthz?ready=true", at_root=True)
        except Unreachable:
            return False
        return endpoint.has_workers

    def service_metrics(self) -> str:
        """Return the service's own metrics, in Prometheus's text format."""
        return cast(
            str,
            self._transport.retry(
                lambda _, connection: connection.call("GET", "/metrics", at_root=True)
            ),
        )

    # Requests

    def _get(self, path: str, query: Mapping[str, object]) -> Any:
        return self._call("GET", _with_query(path, query))

    def _paginate(self, path: str, limit: int | None, **query: object) -> Iterator[Any]:
        """Iterate over the items of a paged route, fetching each page when it is reached."""
        query["limit"] = min(limit or size_limits.PAGE_ITEMS, size_limits.PAGE_ITEMS)

        def items() -> Iterator[Any]:
            while True:
                page = self._get(path, query)
                yield from page["items"]
                if page["next"] is None:
                    return
                query["cursor"] = page["next"]

        return itertools.islice(items(), limit)

    def _delete(self, path: str) -> None:
        """Delete a resource. A 404 on a retry means that the unanswered try succeeded."""
        tries = itertools.count()

        def delete(_: Endpoint, connection: HttpConnection) -> None:
            is_repeat = next(tries) > 0
            try:
                connection.call("DELETE", path)
            except Refused as refusal:
                if refusal.status != 404 or not is_repeat:
                    raise

        self._transport.retry(delete)

    def _call(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None
    ) -> Any:
        return self._transport.retry(
            lambda _, connection: connection.call(method, path, body, headers)
        )


def _allow_loading(trial: Any) -> Any:
    """Let `torch.load` read the files at the trial's `checkpoint_url`, and return the trial."""
    if url := trial["checkpoint_url"]:
        frozen_tensors.allow_loading(url)
    return trial


def _with_query(path: str, query: Mapping[str, object]) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True)}" if given else path


def _segment(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise ValueError(f"an id or a name must be text that is not empty, not {name!r:.60}")
    return quote(name, safe="")


def _experiment(id: str) -> str:
    return f"/experiments/{_segment(id)}"


def _trial(id: str) -> str:
    return f"/trials/{_segment(id)}"


def _parse_events(lines: Iterator[str]) -> Iterator[wire.Event]:
    """Parse a stream of server-sent events."""
    fields: dict[str, str] = {}
    for line in lines:
        if line != "\n":
            name, _, value = line.rstrip("\n").partition(": ")
            fields[name] = value
        elif "data" in fields:
            position = int(fields["id"]) if "id" in fields else None
            yield wire.Event(id=position, kind=fields["event"], data=json.loads(fields["data"]))
            fields = {}


def _merge(checkpoint: Path, target: Path) -> None:
    if not (checkpoint / "adapter_config.json").exists():
        raise LookupError("this checkpoint holds no LoRA adapter, so there is nothing to merge")
    try:
        from rungway.trainers.recipes.finetune.merging import merge
    except ModuleNotFoundError as error:
        fix = "install Rungway's `finetune` extra"
        raise ModuleNotFoundError(f"merging needs {error.name}; {fix}") from None
    merge(checkpoint, target)
