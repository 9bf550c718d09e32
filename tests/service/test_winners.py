"""What the leaderboard says about its winner, with and without finals."""

import math
import random
import statistics

import pytest

from rungway.service.store.leaderboard import Question
from rungway.service.store.uncertainty import curve_noise


def board(harness, id, **asked):
    return harness.views.answer(id, Question(**asked), 100)


def lucky(sign=1):
    """The first trial of each configuration looks better the worse that it is."""
    trainings = {}

    def curve(params, step):
        trainings[params["x"]] = count = trainings.get(params["x"], 0) + (step == 1)
        return sign * (-params["x"] / 10 if count == 1 else params["x"] + count / 100)

    return curve


GRID = {"sampler": "grid", "space": {"x": {"type": "int", "low": 1, "high": 6}}, "max_steps": 2}


@pytest.mark.parametrize("sign", [1, -1])
def test_finalists_lead_by_their_mean_and_the_winner_has_an_estimate(harness, sign):
    mode = "min" if sign == 1 else "max"
    id = harness.create(**GRID, scheduler="full", finals=8, limits={"trials": 14}, mode=mode)
    assert harness.finish(id, lucky(sign))["trials"] == 14
    page = board(harness, id)
    items = page["items"]
    assert [(each["params"]["x"], len(each.get("repeats", "-"))) for each in items] == [
        *((3, 3), (5, 2), (4, 3), (6, 2), (2, 1), (1, 1))
    ]
    assert items[0]["value"] == pytest.approx(sign * statistics.mean([-0.3, 3.02, 3.03]))
    assert page["estimate"]["value"] == pytest.approx(sign * 3.045)
    assert page["estimate"]["trial_ids"] == [f"{id}-12", f"{id}-13"]
    assert "cannot be told apart" in page["warning"]
    for size in (1, 3, 5):
        pages = (harness.views.leaderboard(id, size, at)["items"] for at in range(0, 6, size))
        assert [each for items in pages for each in items] == items
    for asked in ({"where": ["loss<99"]}, {"step": 2}, {"by_best": True}):
        assert board(harness, id, **asked)["items"][0]["params"] == {"x": 3}


def test_an_extended_search_has_finals_again(harness):
    id = harness.create(finals=4, scheduler="full")
    harness.finish(id)
    assert "warning" not in board(harness, id)
    harness.restart()
    harness.engine.amend(id, {"limits": {"trials": 33}})
    assert harness.finish(id)["trials"] == 33
    trials, finals = harness.trials(id), ["final"] * 3 + ["holdout"]
    assert [t["origin"] for t in trials] == ["random"] * 5 + finals + ["random"] * 20 + finals
    page = board(harness, id)
    assert page["items"][0]["params"]["x"] == min(t["params"]["x"] for t in trials)
    assert page["estimate"]["trial_ids"] == [f"{id}-32"]


def test_finals_that_are_cut_short_say_so(harness):
    id = harness.create(finals=4, scheduler="full")
    worker = harness.worker(id)
    worker.ask()
    for _ in range(6):
        worker.train()
    harness.engine.command(id, "cancel")
    page = board(harness, id)
    assert "estimate" not in page and "not measured the leader" in page["warning"]


@pytest.mark.parametrize(("noise", "warns"), [(0, False), (0.001, False), (2, True)])
def test_a_lead_within_the_noise_of_the_curves_gets_a_warning(harness, noise, warns):
    def curve(params, step):
        return params["x"] + 9 / step + noise * random.Random(f"{params}{step}").gauss()

    id = harness.create(**GRID | {"max_steps": 20}, scheduler="full")
    harness.finish(id, curve)
    assert ("cannot be told apart" in board(harness, id).get("warning", "")) == warns


def test_the_noise_of_a_curve_is_its_zigzag_and_not_its_bend():
    draw = random.Random(0)
    smooth = [math.exp(-step / 4) + math.cos(step / 5) for step in range(12)]
    assert curve_noise([smooth, smooth[:3]]) == 0
    noisy = [[value + draw.gauss(0, 0.3) for value in smooth] for _ in range(200)]
    assert curve_noise(noisy) == pytest.approx(0.3, rel=0.1)


def test_the_measure_of_the_early_rungs_is_stored(harness):
    id = harness.create(limits={"trials": 30})
    harness.finish(id, lambda params, step: params["x"] * (1 if step == 1 else -1))
    harness.restart()
    measured = harness.views.experiment(id)["early_rungs"]
    assert (measured["correlations"][0]["correlation"], measured["eta"]) == (-1, 2)
