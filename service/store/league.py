"""Reads a league's snapshots and matches from its events."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from rungway import wire
from rungway.search.factory import make_search
from rungway.search.population.league.search import LeagueSearch
from rungway.service.errors import NotFound
from rungway.service.store.reader import StoreReader
from rungway.service.store.tables import trial_id
from rungway.spec.experiment import load_spec


def league_of(connection: sa.Connection, id: str, spec: Mapping[str, Any]) -> wire.League:
    from rungway.search.population.league.ratings import fit  # It loads NumPy.

    if (name := spec["scheduler"]["name"]) != "league":
        raise NotFound(f"experiment {id} is no league: its scheduler is {name}")
    search = make_search(load_spec({**spec, "sampler": "random"}))
    assert isinstance(search, LeagueSearch)
    for event in StoreReader(connection).events(id):
        search.observe_stored(event)
    snapshots, kept = search.league.match_history.snapshots, search.donors
    place = {point: at for at, point in enumerate(snapshots)}
    return wire.League(
        snapshots=[
            wire.Snapshot(
                trial_id=trial_id(id, number),
                number=number,
                step=step,
                role=snapshots[number, step].role,
                rating=rating.value,
                rating_error=rating.error,
                is_kept=(number, step) in kept,
            )
            for (number, step), rating in fit(snapshots).items()
        ],
        matches=[
            wire.Matchup(
                player=place[point], opponent=place[other], wins=wins, draws=draws, losses=losses
            )
            for point, snapshot in snapshots.items()
            for other, (wins, draws, losses) in snapshot.scores.items()
        ],
    )
