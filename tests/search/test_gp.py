"""The Gaussian process, and when `auto` chooses it."""

import math
import random
import statistics
import subprocess
import sys

import numpy as np
import pytest
from scipy import optimize
from simulation import Simulation
from specs import document, spec

from rungway.search.events import Opened, Result
from rungway.search.factory import make_proposer
from rungway.search.samplers.gaussian_process import GaussianProcess, Kernel, fit_kernel
from rungway.spec.experiment import fingerprint, load_spec

UNIT = {"type": "float", "low": 0, "high": 1}
SQUARE = {"x": UNIT, "y": UNIT}


def bowl(params, step=1):
    return (params["x"] - 0.3) ** 2 + (params["y"] - 0.8) ** 2


def search(curve=bowl, trials=20, workers=1, **changes):
    limits = {"trials": trials, "failures": 999}
    defaults = {"sampler": "auto", "scheduler": "full", "max_steps": 1, "space": SQUARE}
    return Simulation(spec(**defaults | changes, limits=limits), curve, workers)


def test_predictions_equal_those_of_scikit_learn():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    points, queries = np.random.default_rng(0).random((2, 12, 2))
    values = np.sin(5 * points).sum(1)
    ours = GaussianProcess(Kernel(np.array([0.3, 0.7]), 2.0, 0.01), points, values, points[:0])
    mean = ours.predict(np.full((1, 2), 1e3))[0]
    kernel = 2.0 * kernels.Matern([0.3, 0.7], nu=2.5)
    theirs = GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None).fit(points, values - mean)
    means, deviations = theirs.predict(queries, return_std=True)
    np.testing.assert_allclose(ours.predict(queries), (means + mean, deviations), atol=1e-5)


def test_the_fit_follows_the_true_gradient_and_finds_what_matters(monkeypatch):
    minimize, errors = optimize.minimize, []

    def checking(loss, start, **options):
        errors.append(optimize.check_grad(lambda x: loss(x)[0], lambda x: loss(x)[1], start + 0.3))
        return minimize(loss, start, **options)

    monkeypatch.setattr(optimize, "minimize", checking)
    points = np.random.default_rng(0).random((30, 3))
    kernel = fit_kernel(points, np.sin(8 * points[:, 0]), np.array([0, 1, 1]))
    assert errors[0] < 1e-3
    assert 3 * kernel.lengths[0] < kernel.lengths[1] == kernel.lengths[2]


@pytest.mark.parametrize("workers", [1, 4])
def test_a_short_search_comes_close_to_a_smooth_optimum(workers):
    """Random search and the forest end about 0.01 away."""
    run = search(trials=24, workers=workers)
    assert min(map(bowl, run.params.values())) < 5e-4
    assert run.params[0] == {"x": 0.5, "y": 0.5}


@pytest.mark.parametrize("bad", [None, math.nan, 1.7e308])
def test_failures_and_huge_values_do_not_hide_the_optimum(bad):
    run = search(lambda p, _: bad if p["x"] > 0.7 else bowl(p), trials=30)
    assert min(map(bowl, run.params.values())) < 0.01
    assert sum(run.params[n]["x"] > 0.7 for n in range(10, 30)) < 4


def test_the_unit_of_the_metric_does_not_matter():
    plain = search(trials=8).params[7]
    for scale in (1e-200, 1e200):
        assert search(lambda p, _, s=scale: s * bowl(p), 8).params[7] == pytest.approx(plain)


def test_a_metric_that_never_changes_still_gets_new_trials():
    run = search(lambda *_: 1.0, trials=12)
    assert {event.origin for event in run.opened} == {"gp"}


def test_noise_is_not_taken_for_signal():
    noise = random.Random(0)
    run = search(lambda p, _: bowl(p) + noise.gauss(0, 0.03), trials=40)
    assert statistics.median(bowl(run.params[n]) for n in range(20, 40)) < 0.05  # 0.25 at random


def test_it_finds_the_branch_and_the_parameter_under_it():
    space = {"kind": {"type": "choice", "values": ["a", "b", "c"]}, "y": UNIT}
    space["x"] = UNIT | {"when": {"kind": "b"}}

    def curve(params, step=1):
        return bowl(params) if params["kind"] == "b" else 0.5 + params["y"] / 10

    assert min(map(curve, search(curve, 30, space=space).params.values())) < 2e-3


def origins(made, trials):
    proposer, found = make_proposer(made), []
    for number in range(trials):
        proposal = proposer.task()()
        proposer.observe(Opened(number, proposal.params, 1))
        if number < 20:
            proposer.observe(Result(number, 1, "completed", {"loss": bowl(proposal.params)}))
        found.append(proposal.origin)
    return found


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"scheduler": "full"}, "gp"),
        ({"max_steps": 1}, "gp"),
        ({"scheduler": {"min_steps": 9}}, "gp"),
        ({}, "forest"),
        ({"scheduler": "full", "adaptive": []}, "forest"),
        ({"scheduler": "full", "constraints": {"loss": {"max": 9}}}, "forest"),
        ({"max_steps": 1, "space": SQUARE | {f"z{n}": UNIT for n in range(31)}}, "forest"),
    ],
)
def test_auto_chooses_from_the_scheduler_and_the_space(changes, expected):
    made = spec(**{"sampler": "auto", "space": SQUARE} | changes)
    assert set(origins(made, 19)) - {"random"} == {expected}


@pytest.mark.slow
def test_the_forest_takes_over_in_a_long_search():
    found = origins(spec(sampler="auto", space=SQUARE, max_steps=1), 110)
    assert set(found[:100]) == {"gp"} and set(found[100:]) - {"random"} == {"forest"}


def test_a_stored_experiment_keeps_its_sampler_and_its_fingerprint():
    same = {"space": SQUARE, "scheduler": "full", "limits": {"trials": 20}}
    new, forest = spec(sampler="auto", **same), spec(sampler="forest", **same)
    stored = load_spec({key: value for key, value in new.as_json().items() if key != "adaptive"})
    assert Simulation(stored, bowl).params == Simulation(forest, bowl).params
    assert fingerprint(stored) == fingerprint(new)


@pytest.mark.slow
def test_it_needs_no_torch():
    made = document(sampler="gp", max_steps=1)
    code = (
        "import sys, rungway\n"
        f"assert len(rungway.simulate({made}, lambda p: [(p['x'], 1)], 1)) == 9\n"
        "assert 'torch' not in sys.modules and 'scipy' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
