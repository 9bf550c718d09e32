"""Importance on seeded functions whose answer is known, under the default sampler and ASHA."""

import contextlib
import json
import math
import random

import pytest
from rehearsal import TOKEN, Rehearsal

SPACE = {
    "lr": {"type": "float", "low": 1e-5, "high": 1e-1, "log": True},
    "width": {"type": "int", "low": 32, "high": 512, "step": 32},
    "optimizer": {"type": "choice", "values": ["sgd", "adam", "rmsprop"]},
    "dropout": {"type": "float", "low": 0, "high": 0.5},
}
LEVELS = {
    "optimizer": lambda p: {"sgd": 1, "adam": 0.2, "rmsprop": 0.6}[p["optimizer"]],
    "lr": lambda p: (math.log10(p["lr"]) + 2.7) ** 2 / 4,
    # Neither has any effect on average.
    "lr dropout": lambda p: (math.log10(p["lr"]) + 3) * (p["dropout"] - 0.25) * 2 + 1,
}


@pytest.fixture
def service(tmp_path):
    with contextlib.closing(Rehearsal(tmp_path)) as made:
        yield made


def searched(service, level, trials, seed=0, **changes):
    dice = random.Random(seed)
    return service.finished(
        lambda params, step: level(params) + 1 / step + 0.01 * dice.random(),
        **{"space": SPACE, "sampler": None, "limits": {"trials": trials}, "seed": seed} | changes,
    )


def importance(service, id):
    return service.api.get(f"/experiments/{id}/importance", timeout=120).raise_for_status().json()


@pytest.mark.parametrize("trials", [60, 300])
@pytest.mark.parametrize("matter", LEVELS)
def test_the_parameters_that_matter_are_found(service, matter, trials):
    found = importance(service, searched(service, LEVELS[matter], trials))
    shares = [found["shares"][name] for name in matter.split()]
    assert sum(shares) > 0.8 and min(shares) > 0.3, found
    assert all(low <= found["shares"][n] <= high for n, (low, high) in found["ranges"].items())


def test_what_shows_only_in_the_survivors_counts(service):
    def curve(params, step):
        return LEVELS["lr"](params) / 10 + (step > 1) * params["dropout"] * 2

    id = service.finished(curve, space=SPACE, limits={"trials": 90}, seed=0)
    assert importance(service, id)["shares"]["dropout"] > 0.6
    early = service.api.get(f"/experiments/{id}/importance", params={"step": 1}, timeout=120)
    assert early.json()["shares"]["lr"] > 0.8


@pytest.mark.parametrize(
    ("trials", "is_noisy", "note"),
    [(6, True, "takes 10 configurations"), (60, True, "noise"), (20, False, "are the same")],
)
def test_it_says_when_there_is_too_little_to_tell(service, trials, is_noisy, note):
    dice = random.Random(0)
    limits = {"trials": trials}
    id = service.finished(lambda *_: is_noisy * dice.random(), space=SPACE, limits=limits, seed=0)
    found = importance(service, id)
    assert note in found["note"] and not (found["shares"] or found["edges"])


def test_the_command_line_names_the_edge_that_the_best_trials_lie_at(service, live):
    id = searched(service, lambda p: -math.log10(p["lr"]) / 4, 60)
    live.env |= {"RUNGWAY_URL": service.url, "RUNGWAY_TOKEN": TOKEN}
    found = json.loads(live.cli("importance", id, "--json").stdout)
    assert found == importance(service, id)
    (edge,) = found["edges"]
    assert (edge["parameter"], edge["side"], edge["bound"]) == ("lr", "high", 0.1)
    assert 0.1 < edge["wider"] < 1
    assert "lie at the high end of lr, 0.1" in live.cli("importance").stdout
