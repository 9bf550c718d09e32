"""Leagues in the real engine and store, and the trial's side of them."""

import json

import pytest
from harness import Harness
from leagues import GAMES, LEAGUE, SCHEDULER, Player, play
from local import Local
from specs import document, spec

import rungway
from rungway.common.storage import checkpoint_key
from rungway.service.errors import Invalid, NotFound


@pytest.fixture
def quick(tmp_path):
    made = Harness(f"sqlite:///{tmp_path}/quick.db", tmp_path / "quick")
    yield made
    made.close()


def test_the_leaderboard_has_the_fit_of_all_matches_and_no_exploiter(harness):
    id = harness.create(**LEAGUE | {"scheduler": SCHEDULER | {"snapshots": 30}})
    league = play(harness, id, workers=2)
    snapshots, trials = league["snapshots"], harness.trials(id)
    assert len(snapshots) == 5 * 6 and sum(each["role"] == "exploiter" for each in snapshots) == 6
    assert {m["wins"] + m["losses"] for m in league["matches"]} == {2 * GAMES}
    offsets = [each["rating"] - 400 * trials[each["number"]]["params"]["x"] for each in snapshots]
    assert max(offsets) - min(offsets) < 15
    for each in snapshots:
        name = "rating" if each["role"] == "main" else "exploiter_rating"
        stored = harness.metrics(id, each["number"])[each["step"]]
        assert (stored[name], stored["rating_error"]) == (each["rating"], each["rating_error"])

    last = sorted(-s["rating"] for s in snapshots if s["step"] == 12 and s["role"] == "main")
    assert [-each["value"] for each in harness.leaders(id) if each["step"] == 12] == last
    best = max(each["rating"] for each in snapshots if each["role"] == "main")
    leader = harness.leaders(id, by_best=True)[0]
    assert leader["value"] == best
    stored = harness.views.checkpoint(leader["trial_id"], best=True)
    assert stored.key.endswith(f"step{leader['step']}")
    exploiters = {each["number"] for each in snapshots if each["role"] == "exploiter"}
    assert not exploiters & {each["number"] for each in harness.leaders(id)}
    assert "this exploiter" in trials[min(exploiters)]["reason"]
    parents = {int(trial["parent"].split("-")[1]) for trial in trials if trial["parent"]}
    assert parents and not parents & exploiters
    assert harness.leaders(id)[0]["params"]["x"] > min(trial["params"]["x"] for trial in trials[:4])


@pytest.mark.parametrize("seed", range(4))
def test_snapshots_in_use_outlast_collection_and_restarts_change_nothing(quick, seed):
    def run(restarts):
        id, turns = quick.create(**LEAGUE | {"limits": {"checkpoint_bytes": 1}, "seed": seed}), []

        def between(players):
            turns.append(
                [[o["trial"] for o in (p.job or {}).get("opponents", ())] for p in players]
            )
            if restarts and len(turns) % 5 == 0:
                quick.restart()  # That also carries out all deletions.
            held = {o["checkpoint"] for p in players for o in (p.job or {}).get("opponents", ())}
            assert held <= quick.checkpoints(id)

        league = play(quick, id, seed + 1, seed, between)
        quick.restart()
        kept = [each for each in league["snapshots"] if each["is_kept"]]
        assert len(kept) == 7 and len(quick.checkpoints(id)) <= 7 + 5
        for each in kept:
            key = quick.views.checkpoint(each["trial_id"], step=each["step"]).key
            assert quick.storage.read(f"{key}/weights") == str(each["step"]).encode()
        return turns, json.dumps(league).replace(id, "")

    assert run(restarts=True) == run(restarts=False)


def test_a_retry_meets_the_same_opponents_and_its_games_count_once(quick):
    id = quick.create(**LEAGUE)
    first = Player(quick, id)
    first.ask()
    first.train()
    lost = first.job
    first.call(first.reports(1))
    quick.engine.remove_worker(first.id, "died", blame=True)
    second = Player(quick, id)
    assert second.ask()["opponents"] == lost["opponents"] and second.step == 0
    second.train()
    (match,) = quick.views.league(id)["matches"]
    assert match["wins"] + match["losses"] == 2 * GAMES

    for change in ({"opponent": 99}, {"wins": -1}):
        request = second.request(second.reports(1))
        request["updates"][0]["reports"][0]["matches"][0] |= change
        with pytest.raises(Invalid):
            second.send(request)
        second.step = 0
    with pytest.raises(NotFound, match="no checkpoint of step 1; it has 2"):
        quick.views.checkpoint(f"{id}-0", step=1)
    assert quick.storage.exists(checkpoint_key(id, lost["opponents"][0]["checkpoint"]))


def test_an_exploiter_that_finds_nothing_is_followed_by_the_other_kind(quick):
    narrow = {"x": {"type": "float", "low": 0, "high": 0.1}}
    id, jobs = quick.create(**LEAGUE | {"max_steps": 26, "space": narrow}), []
    league = play(quick, id, between=lambda players: jobs.append(players[0].job))
    numbers = sorted({s["number"] for s in league["snapshots"] if s["role"] == "exploiter"})
    exploiters = [quick.trials(id)[number] for number in numbers]
    assert [(each["start_step"], each["origin"]) for each in exploiters] == [
        *((0, "random"), (8, "clone"), (16, "random"), (24, "clone"))
    ]
    first = next(job for job in jobs if job["trial"] == numbers[2])
    assert (first["start_step"], first["stop_step"], first["checkpoint"]) == (16, 18, None)
    assert quick.views.experiment(id)["steps"] == 5 * 26


def test_with_a_worker_each_none_is_judged_unplayed_and_no_exploiter_runs_away(quick):
    narrow = {"x": {"type": "float", "low": 0, "high": 0.1}}
    id = quick.create(**LEAGUE | {"max_steps": 20, "space": narrow})
    *mains, exploiter = players = [Player(quick, id) for _ in range(5)]
    assert not any("opponents" in player.ask() for player in players)
    for player in players:
        player.train(wanted=0)
    assert [player.ask()["trial"] for player in (exploiter, *mains)] == [4, 0, 1, 2, 3]
    while exploiter.job:
        exploiter.train()
    assert quick.trials(id)[4]["step"] == 8
    for _ in range(4):
        for player in mains:
            (player.train if player.job else player.ask)()
    assert "found no weakness" in quick.trials(id)[4]["reason"]


def test_a_main_agent_finishes_within_a_limit_and_an_extension_goes_on(quick):
    id = quick.create(**LEAGUE | {"limits": {"steps": 31}})
    play(quick, id, workers=2)
    assert quick.leaders(id)[0]["step"] == 12 and quick.views.experiment(id)["steps"] <= 31
    quick.engine.amend(id, {"limits": {"steps": None}})
    assert sum(each["step"] == 12 for each in play(quick, id)["snapshots"]) == 5
    assert quick.finish(quick.create(warm_start=id, sampler="auto"))["state"] == "finished"


def test_a_league_without_matches_fails_and_says_why(quick):
    ended = quick.finish(quick.create(**LEAGUE))
    assert ended["state"] == "failed" and "call trial.report_match" in ended["reason"]
    with pytest.raises(NotFound, match="is no league"):
        quick.views.league(quick.create())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metric": "loss"}, "metric: a league ranks by rating alone"),
        ({"mode": "min"}, "mode: a league ranks"),
        ({"constraints": {"x": {"max": 1}}}, "constraints: a league ranks"),
        ({"trial": {"command": ["x"], "resumable": True}}, "needs a function"),
        ({"scheduler": SCHEDULER | {"exploiters": 4}}, "two main agents"),
        ({"scheduler": SCHEDULER | {"snapshots": 4}}, "at least scheduler.population"),
        ({"max_steps": 10**9}, "its limit is 1,000"),
        ({"scheduler": "league"}, "scheduler.population: is required"),
    ],
)
def test_a_bad_league_is_refused(changes, cause):
    with pytest.raises(rungway.SpecError, match=cause):
        spec(**LEAGUE | changes)


def test_a_curve_cannot_play_in_a_league():
    with pytest.raises(rungway.SpecError, match="plays no matches"):
        rungway.simulate(document(**LEAGUE), lambda params: [])


def opposed(folder, function):
    """Trains two steps against two snapshots of itself."""

    def main(trial):
        state = {"at": 0}
        trial.track(state=state)
        for state["at"] in trial.steps():
            (trial.checkpoint_dir / "own").write_text(str(state["at"]))
            if trial.opponents:
                function(trial)

    local, opponents = Local(folder, main, **LEAGUE), []
    for step, share in ((1, 0.9), (2, 0.1)):
        local.train(step)
        name = local.saved["checkpoint"]["name"]
        opponents += [{"trial": 0, "step": step, "params": {}, "checkpoint": name, "share": share}]
    local.runner.run(local.job(4) | {"opponents": opponents})
    return local


def test_a_function_draws_opponents_by_their_shares_and_its_matches_add_up(tmp_path):
    def play(trial):
        for _ in range(300):
            opponent, state = trial.opponent(), {}
            opponent.load(state=state)
            assert (
                state["at"] == opponent.step == int((opponent.checkpoint_dir / "own").read_text())
            )
            trial.report_match(opponent, wins=True, losses=2)

    matches = opposed(tmp_path / "one", play).reports[-1]["matches"]
    wins = {match["opponent_step"]: match["wins"] for match in matches}
    assert wins[1] + wins[2] == 300 and 15 < wins[2] < 45
    assert all(match["losses"] == 2 * match["wins"] for match in matches)
    assert opposed(tmp_path / "two", play).reports[-1]["matches"] == matches


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda trial: trial.report_match(None, wins=1), "report no match while it gives None"),
        (lambda trial: trial.report_match(trial.opponent(), wins=0.5), "counts of games"),
        (lambda trial: trial.report_match(trial.opponent(), wins="1"), "counts of games"),
        (lambda trial: trial.opponent().load(model={}), "tracked state, and not model"),
        (lambda trial: trial.report(rating=3), "the league works out rating"),
    ],
)
def test_a_functions_mistake_is_named(tmp_path, mistake, cause):
    assert cause in opposed(tmp_path, mistake).error
