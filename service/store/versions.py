"""Shows on a leaderboard which versions of the code trained each entry."""

from collections import defaultdict

import sqlalchemy as sa

from rungway import wire
from rungway.service.store.lineage import Execute
from rungway.service.store.tables import attempts, trial_id, trials


def _versions_by_trial(execute: Execute, id: str) -> dict[str, set[int]]:
    """Return the versions behind each trial's latest weights, those of its ancestors included."""
    columns = (attempts.c.trial, attempts.c.start_step, attempts.c.end_step, attempts.c.version)
    trained = sa.select(*columns).where(
        attempts.c.experiment == id, attempts.c.end_step > attempts.c.start_step
    )
    spans: dict[int, list[tuple[int, int]]] = defaultdict(list)  # a first step and a version
    for number, start, _, version in execute(trained.order_by(attempts.c.trial, attempts.c.number)):
        spans[number] = [each for each in spans[number] if each[0] < start] + [(start, version)]
    clones = sa.select(trials.c.number, trials.c.parent, trials.c.start_step).where(
        trials.c.experiment == id, trials.c.parent.is_not(None)
    )
    for number, parent, start in execute(clones.order_by(trials.c.number)):
        if all(first for first, _ in spans[number]):  # Otherwise it has started again.
            spans[number] = [each for each in spans[parent] if each[0] < start] + spans[number]
    return {trial_id(id, n): {version for _, version in own} for n, own in spans.items()}


def add_versions(execute: Execute, id: str, page: wire.Leaderboard) -> None:
    """Give each entry its `versions`, and warn if the experiment's results are of several."""
    known = _versions_by_trial(execute, id)
    for entry in page["items"]:
        ids = [each["trial_id"] for each in entry.get("repeats", ())] or [entry["trial_id"]]
        entry["versions"] = sorted({version for each in ids for version in known.get(each, ())})
    query = sa.select(trials.c.number).where(trials.c.experiment == id, trials.c.score.is_not(None))
    ranked = {v for number in execute(query).scalars() for v in known.get(trial_id(id, number), ())}
    if len(ranked) > 1:
        numbers = ", ".join(map(str, sorted(ranked)))
        mixed = f"the leaderboard mixes results of versions {numbers} of the code"
        page["warning"] = "; ".join(filter(None, [mixed, page.get("warning")]))
