"""What the dashboard draws from agrees with the public API, for every scheduler and goal."""

import contextlib

import pytest
from rehearsal import Rehearsal
from searches import GOALS, SCHEDULERS, fits, search


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def service(request, tmp_path_factory):
    url = request.getfixturevalue("postgres").new_database() if request.param != "sqlite" else ""
    with contextlib.closing(Rehearsal(tmp_path_factory.mktemp("home"), url)) as made:
        yield made


def members(standing):
    return [each["trial_id"] for each in standing.get("repeats", [standing])]


@pytest.mark.parametrize(
    ("scheduler", "goal"),
    [(one, other) for one in SCHEDULERS for other in GOALS if fits(one, other)],
)
def test_ranks_means_feasibility_and_dominance_are_the_leaderboards(service, scheduler, goal):
    def read(part, **query):
        path = f"/dashboard/experiments/{id}{part}"
        return service.api.get(path, params=query).raise_for_status().json()

    id = search(service, scheduler, goal)
    board = service.api.get(f"/experiments/{id}/leaderboard", params={"limit": 1000}).json()
    records = service.api.get(f"/experiments/{id}/records").json()["items"]
    leaders, trials = board["items"], {each["id"]: each for each in records}
    assert bool(leaders) == (goal != "unmet")
    summary = read("")
    assert (summary["best"], bool(summary["no_winner"])) == (next(iter(leaders), None), not leaders)

    table = {f"{id}-{fields[3]}": fields[:3] for fields, _, _ in read("/table")}
    assert table.keys() == trials.keys()
    assert {trial: (rank, mean) for trial, (rank, mean, _) in table.items() if rank} == {
        trial: (each["rank"], each["value"] if "repeats" in each else None)
        for each in leaders
        for trial in members(each)
    }
    infeasible = {
        trial["id"]
        for trial in trials.values()
        for name, bound in GOALS[goal].get("constraints", {}).items()
        if name in trial["metrics"] and not float(trial["metrics"][name]) <= bound["max"]
    }
    assert {trial for trial, (_, _, breach) in table.items() if breach} == infeasible
    assert bool(infeasible) == ("constraints" in GOALS[goal])

    for curve in read("/curves", metric="rare", trial=list(range(len(trials)))):
        assert curve["steps"] == [s for s in service.metrics(id, curve["number"]) if s % 3 == 0]
    assert bool(read("/progress")["records"]) == bool(read("/spending")) == bool(leaders)

    if "objectives" in GOALS[goal]:
        front = read("/front")
        assert front["pareto"] == board["pareto"] and front["dots"]
        for dot in front["dots"]:
            assert (dot["kind"] == "infeasible") == (dot["trial_id"] in infeasible)
            assert dot["kind"] != "dominated" or any(
                each["metrics"]["loss"] <= dot["metrics"]["loss"]
                and each["metrics"]["y"] >= dot["metrics"]["y"]
                for each in board["pareto"]["front"]
            )
