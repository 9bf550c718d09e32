"""The routes that the commands use, and finding what a user names."""

import re
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import urlencode

from rungway import caps, wire
from rungway.connection import Connection, Refused
from rungway.service.cli.errors import CommandError


class Client:
    def __init__(self, url: str, token: str, has_workers: bool = True) -> None:
        self.connection = Connection(url, token)
        self.has_workers = has_workers

    def get(self, path: str, **query: object) -> Any:
        given = {name: value for name, value in query.items() if value is not None}
        return self.connection.call("GET", f"{path}?{urlencode(given)}")

    def every(self, path: str, **query: object) -> Iterator[Any]:
        cursor = None
        while True:
            page = self.get(path, limit=caps.PAGE_ITEMS, cursor=cursor, **query)
            yield from page["items"]
            if (cursor := page["next"]) is None:
                return

    def submit(self, spec: dict[str, Any], code: bytes | None, key: str) -> wire.Experiment:
        if code:
            self.connection.call("POST", "/code", code, {"Content-Type": "application/x-tar"})
        created: wire.Experiment = self.connection.call(
            "POST", "/experiments", spec, {"Idempotency-Key": key}
        )
        return created

    def experiment(self, id: str) -> wire.Experiment:
        experiment: wire.Experiment = self.get(f"/experiments/{id}")
        return experiment

    def command(self, id: str, action: str) -> wire.Experiment:
        experiment: wire.Experiment = self.connection.call("POST", f"/experiments/{id}/{action}")
        return experiment

    def leaders(self, id: str, limit: int, **query: object) -> wire.Page[wire.Standing]:
        page: wire.Page[wire.Standing] = self.get(
            f"/experiments/{id}/leaderboard", limit=limit, **query
        )
        return page

    def trial(self, id: str) -> wire.TrialDetail:
        trial: wire.TrialDetail = self.get(f"/trials/{id}")
        return trial

    def download_checkpoint(self, id: str, best: bool, into: IO[bytes]) -> None:
        self.connection.download(f"/trials/{id}/checkpoint?best={best}", into)

    def find(self, reference: str | None) -> wire.Experiment:
        """By id, by the start of an id, or by name. Of several with one name, the newest."""
        if reference is None:
            for newest in self.get("/experiments", limit=1)["items"]:
                return self.experiment(newest["id"])
            raise CommandError("there are no experiments yet; start one with `rungway run SPEC`")
        if re.fullmatch("[0-9a-f]+", reference):
            try:
                return self.experiment(reference)
            except Refused as refusal:
                if refusal.status != 404:
                    raise
        known: list[wire.Experiment] = list(self.every("/experiments"))
        named = [experiment for experiment in known if experiment["name"] == reference]
        begun = [experiment for experiment in known if experiment["id"].startswith(reference)]
        if named or (reference and len(begun) == 1):
            return (named or begun)[0]
        problem = "several experiments start with" if begun else "there is no experiment"
        raise CommandError(f"{problem} {reference!r}; see `rungway list`")

    def find_trial(self, reference: str | None, number: int | None, by: str = "last") -> str:
        """A trial's id. With only an experiment, its leader."""
        if reference and number is None and re.fullmatch("[0-9a-f]{10}-[0-9]+", reference):
            return reference
        id = self.find(reference)["id"]
        if number is not None:
            return f"{id}-{number}"
        for leader in self.leaders(id, 1, by=by)["items"]:
            return leader["trial_id"]
        raise CommandError(f"experiment {id} has no leader; name a trial, such as {id}-0")
