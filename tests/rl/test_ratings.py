"""The fit, and the choice of opponents."""

import random
import statistics
from collections import Counter

import pytest

from rungway.search.events import Played
from rungway.search.population.league.match_history import MatchHistory, Score, Snapshot
from rungway.search.population.league.matchmaking import choose, win_rate
from rungway.search.population.league.ratings import fit


def test_the_fit_finds_true_ratings_within_its_errors():
    misses = []
    for seed in range(30):
        luck, truth, snapshots = random.Random(seed), {}, {}
        for at in range(12):
            point, forebear = (at % 3, at // 3), (at % 3, at // 3 - 1) if at > 2 else None
            truth[point] = luck.gauss(truth[forebear], 200) if forebear else luck.gauss(0, 400)
            scores = {}
            for other in luck.sample(sorted(snapshots), min(at, 4)):
                chance = 1 / (1 + 10 ** ((truth[other] - truth[point]) / 400))
                wins = sum(luck.random() < chance for _ in range(50))
                scores[other] = Score(wins, 0, 50 - wins)
            snapshots[point] = Snapshot("main", forebear, scores)
        fitted = fit(snapshots)
        shift = statistics.fmean(fitted[point].value - truth[point] for point in truth)
        misses += [(r.value - shift - truth[point]) / r.error for point, r in fitted.items()]
    assert statistics.stdev(misses) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("score", "lead"), [(Score(9000, 0, 1000), 382), (Score(5000, 5000, 0), 191), (Score(), 0)]
)
def test_the_scale_is_elos_and_a_draw_is_half_a_win(score, lead):
    fitted = fit({(0, 1): Snapshot("main", None), (1, 1): Snapshot("main", None, {(0, 1): score})})
    assert fitted[1, 1].value - fitted[0, 1].value == pytest.approx(lead, abs=2)


def test_a_chain_of_clean_sweeps_has_finite_ratings_in_order():
    chain = {(0, 0): Snapshot("main", None)}
    for step in range(1, 30):
        chain[0, step] = Snapshot("main", (0, step - 1), {(0, step - 1): Score(10**9)})
    ratings = [rating.value for rating in fit(chain).values()]
    assert ratings == sorted(set(ratings)) and ratings[-1] < 10**6


def test_main_agents_mostly_meet_whom_they_lose_to_and_exploiters_todays_main_agents():
    annals, (beaten, feared, old_exploiter, own, exploiter) = (
        MatchHistory(),
        [(n, 1) for n in range(5)],
    )
    for point, role in ((beaten, "main"), (feared, "main"), (old_exploiter, "exploiter")):
        annals.add(point, role)

    def play(trial, other, wins):
        match = {"opponent": other[0], "opponent_step": 1, "wins": wins, "losses": 100 - wins}
        annals.note(Played(trial, 1, [match | {"draws": 0}]))

    for other, wins in ((beaten, 100), (feared, 10), (old_exploiter, 50)):
        play(3, other, wins)
    annals.add(own, "main")
    play(4, own, 90)
    annals.add(exploiter, "exploiter")
    annals.heads[9] = own  # A clone has its parent's record, and games count from both sides.
    assert win_rate(annals, 9, exploiter) == pytest.approx(0.1, abs=0.01)

    pool, shares = list(annals.snapshots), Counter()
    for seed in range(200):
        shares.update(choose(annals, 9, "main", pool, 2, random.Random(seed)))
    assert shares.total() == pytest.approx(200)
    assert 0 < shares[beaten] < shares[old_exploiter] / 3 < shares[feared] / 6
    assert shares[exploiter] == pytest.approx(shares[feared], rel=0.2)
    assert choose(annals, 4, "exploiter", pool, 2, random.Random(0)) == {own: 1}
