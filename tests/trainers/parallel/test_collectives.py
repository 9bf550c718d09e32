"""The algorithms on paper and on real ranks, their models, and the decision functions."""

import collecting
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks
from splitting import Case, assert_same, plain

from rungway.common.storage import open_storage
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.parallel.collectives import decision_trees
from rungway.trainers.parallel.collectives.algorithms import rounds_of
from rungway.trainers.parallel.collectives.benchmark import Point, PointTimings
from rungway.trainers.parallel.collectives.methods import ALGORITHMS, GLOO, Method
from rungway.trainers.parallel.collectives.models import LinkTimings, fit_models, predict
from rungway.trainers.parallel.collectives.profile import UNTUNED, table_for
from rungway.trainers.parallel.collectives.timing import Timing

BY_MESSAGES = [
    (c, name) for c, names in ALGORITHMS.items() for name in names if "shared" not in name
]
RING, TREE = Method("ring"), Method("binomial")


def terms(total):
    return [total] if isinstance(total, int) else [n for part in total for n in terms(part)]


@pytest.mark.parametrize(("collective", "algorithm"), BY_MESSAGES)
@settings(max_examples=40)
@given(st.integers(1, 20), st.integers(0, 30), st.integers(0, 7))
def test_every_rank_ends_with_the_same_sum_in_the_same_order(
    collective, algorithm, ranks, length, segment
):
    held = [[rank] * length for rank in range(ranks)]
    for transfers in rounds_of(collective, algorithm, ranks, length, segment):
        before = [list(own) for own in held]
        for source, target, span, adds in transfers:
            for at in span:
                sent = before[source][at]
                held[target][at] = frozenset([sent, held[target][at]]) if adds else sent
    assert all(own == held[0] for own in held)
    expected = list(range(ranks)) if collective == "all_reduce" else [0]
    assert all(sorted(terms(total)) == expected for total in held[0])


@pytest.mark.parametrize("ranks", [2, 5])
def test_every_method_gives_all_ranks_the_same_bits(ranks):
    first, *others = on_ranks(ranks, collecting.by_every_method, [0, 1, 3, 101])
    for key, result in first.items():
        collective, _, length = key
        assert all(torch.equal(result, other[key]) for other in others), key
        messages = [collecting.message_of(rank, length) for rank in range(ranks)]
        expected = sum(messages) if collective == "all_reduce" else messages[length % ranks]
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4, msg=str(key))


@pytest.mark.parametrize("victim", [0, 2])
def test_shared_memory_notices_a_dead_peer(victim):
    told = on_ranks(3, collecting.after_a_kill, victim)
    assert [bool(each) and "has died" in each for each in told] == [n != victim for n in range(3)]


@pytest.mark.parametrize("methods", [("shared/128K", "ring"), ("binomial", "shared/128K")])
def test_the_trainer_follows_a_profile_and_stays_exact(methods):
    case = Case("convnet", {"data": 2, "tensor": 2, "shard_optimizer": True})
    result, used = on_ranks(4, collecting.train_by, case, *methods)[0]
    assert used == set(methods)
    assert_same(result, plain(case))


def test_a_table_rounds_sizes_down_and_leaves_unknown_ranks_to_gloo():
    methods = dict.fromkeys(ALGORITHMS, ("binomial", "ring/128K"))
    profile = {"sizes": [64, 128], "rows": [{"ranks": 2, "methods": methods}]}
    row = table_for(profile, 2)["all_reduce"]
    picked = [str(row[size.bit_length()]) for size in (0, 127, 128, 2**40)]
    assert picked == ["binomial"] * 2 + ["ring/128K"] * 2
    assert table_for(profile, 3) == table_for(None, 2) == UNTUNED


def test_a_profile_that_cannot_be_read_counts_as_none(tmp_path):
    profiles = Profiles(open_storage(str(tmp_path)))
    profiles.write("collectives", "one machine", [1])
    assert [profiles.read("collectives", s) for s in ("one machine", "another")] == [[1], None]
    (file,) = tmp_path.rglob("*.json")
    for content in ('{"format": 2}', '{"form'):
        file.write_text(content)
        assert profiles.read("collectives", "one machine") is None


def test_the_models_give_the_textbook_time_of_a_ring():
    alpha, beta, ranks, size = 1e-4, 1e-9, 4, 2**20
    line = [(n, alpha + beta * n) for n in (64, 2**12, 2**22)]
    rounds = rounds_of("all_reduce", "ring", ranks, size, 0)
    for model in fit_models(LinkTimings(line, line, overhead=1e-5, adding=0)).values():
        expected = 2 * (ranks - 1) * (alpha + beta * size / ranks)
        assert predict(model, 0, rounds, ranks) == pytest.approx(expected, rel=0.01)


def cells_of(seconds, spread=0.01):
    def timing(median):
        return Timing(median * (1 - spread), median, median * (1 + spread))

    points = (Point(ranks, 2**bits) for ranks in range(2, 10) for bits in range(6, 22))
    return {p: PointTimings({m: timing(s) for m, s in seconds(p).items()}, {}) for p in points}


@pytest.mark.parametrize("fitter", decision_trees.FITTERS.values())
def test_a_function_finds_a_slanted_border_from_points_beside_it(fitter):
    cells = cells_of(lambda p: {GLOO: 1e6, TREE: 100 + p.size / p.ranks, RING: 2100})
    decision, penalties = (
        decision_trees.fit(fitter, cells),
        decision_trees.held_out_penalties(fitter, cells),
    )
    assert [decision.choose(Point(4, size)) for size in (2**8, 2**20)] == [TREE, RING]
    assert len(penalties) == len(cells) > 4 * decision.leaves
    assert sum(penalties) / len(penalties) < 0.05


@pytest.mark.parametrize("fitter", decision_trees.FITTERS.values())
@pytest.mark.parametrize(
    ("seconds", "spread", "pick"), [(0.97, 0, GLOO), (0.8, 0.2, GLOO), (0.8, 0.01, RING)]
)
def test_a_lead_within_noise_is_left_to_gloo(fitter, seconds, spread, pick):
    decision = decision_trees.fit(fitter, cells_of(lambda _: {GLOO: 1, RING: seconds}, spread))
    assert (decision.choose(Point(3, 64)), decision.leaves) == (pick, 1)
