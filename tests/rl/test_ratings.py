"""A league's Elo ratings and matchmaking."""

import random
import statistics
from collections import Counter

import pytest

from rungway.search.events import Played
from rungway.search.population.league.match_history import MatchHistory, MatchScore, SnapshotRecord
from rungway.search.population.league.matchmaking import choose_opponents, win_rate
from rungway.search.population.league.ratings import fit


def test_the_fit_finds_true_ratings_within_its_errors():
    misses = []
    for seed in range(30):
        generator, truth, snapshots = random.Random(seed), {}, {}
        for at in range(12):
            point, parent = (at % 3, at // 3), (at % 3, at // 3 - 1) if at > 2 else None
            truth[point] = (
                generator.gauss(truth[parent], 200) if parent else generator.gauss(0, 400)
            )
            scores = {}
            for other in generator.sample(sorted(snapshots), min(at, 4)):
                chance = 1 / (1 + 10 ** ((truth[other] - truth[point]) / 400))
                wins = sum(generator.random() < chance for _ in range(50))
                scores[other] = MatchScore(wins, 0, 50 - wins)
            snapshots[point] = SnapshotRecord("main", parent, scores)
        fitted = fit(snapshots)
        shift = statistics.fmean(fitted[point].value - truth[point] for point in truth)
        misses += [(r.value - shift - truth[point]) / r.error for point, r in fitted.items()]
    assert statistics.stdev(misses) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("score", "lead"),
    [(MatchScore(9000, 0, 1000), 382), (MatchScore(5000, 5000, 0), 191), (MatchScore(), 0)],
)
def test_the_scale_is_elos_and_a_draw_is_half_a_win(score, lead):
    fitted = fit(
        {
            (0, 1): SnapshotRecord("main", None),
            (1, 1): SnapshotRecord("main", None, {(0, 1): score}),
        }
    )
    assert fitted[1, 1].value - fitted[0, 1].value == pytest.approx(lead, abs=2)


def test_a_chain_of_clean_sweeps_has_finite_ratings_in_order():
    chain = {(0, 0): SnapshotRecord("main", None)}
    for step in range(1, 30):
        chain[0, step] = SnapshotRecord("main", (0, step - 1), {(0, step - 1): MatchScore(10**9)})
    ratings = [rating.value for rating in fit(chain).values()]
    assert ratings == sorted(set(ratings)) and ratings[-1] < 10**6


def test_main_agents_mostly_play_those_they_lose_to_and_exploiters_play_current_main_agents():
    history = MatchHistory()
    beaten, feared, old_exploiter, own, exploiter = [(n, 1) for n in range(5)]
    for point, role in ((beaten, "main"), (feared, "main"), (old_exploiter, "exploiter")):
        history.add(point, role)

    def play(trial, other, wins):
        match = {"opponent": other[0], "opponent_step": 1, "wins": wins, "losses": 100 - wins}
        history.observe(Played(trial, 1, [match | {"draws": 0}]))

    for other, wins in ((beaten, 100), (feared, 10), (old_exploiter, 50)):
        play(3, other, wins)
    history.add(own, "main")
    play(4, own, 90)
    history.add(exploiter, "exploiter")
    history.latest[9] = own  # A clone has its parent's record, and games count from both sides.
    assert win_rate(history, 9, exploiter) == pytest.approx(0.1, abs=0.01)

    pool, shares = list(history.snapshots), Counter()
    for seed in range(200):
        shares.update(choose_opponents(history, 9, "main", pool, 2, random.Random(seed)))
    assert shares.total() == pytest.approx(200)
    assert 0 < shares[beaten] < shares[old_exploiter] / 3 < shares[feared] / 6
    assert shares[exploiter] == pytest.approx(shares[feared], rel=0.2)
    assert choose_opponents(history, 4, "exploiter", pool, 2, random.Random(0)) == {own: 1}
