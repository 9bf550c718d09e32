"""Samplers learn where trials are too large for the GPU."""

import pytest
from simulation import Simulation
from specs import spec

from rungway.search.events import Opened
from rungway.search.factory import make_proposer
from rungway.search.simulation.simulator import SimulationError

SPACE = {
    "batch": {"type": "int", "low": 16, "high": 1024, "log": True},
    "width": {"type": "int", "low": 16, "high": 1024, "log": True},
    "x": {"type": "float", "low": 0, "high": 1},
    "kind": {"type": "choice", "values": ["a", "b", "c"]},
}


class OutOfMemoryError(RuntimeError):
    pass


def search(sampler, seed=0, trials=80, room=2**15, error=OutOfMemoryError, **changes):
    """Larger is better, so the best configuration lies at the edge of what fits."""

    def curve(params, step):
        if (size := params["batch"] * params["width"]) > room:
            raise error
        return size**-0.25 + (params["x"] - 0.3) ** 2 + 1 / step

    limits = {"trials": trials} | changes.pop("limits", {})
    given = spec(space=SPACE, sampler=sampler, seed=seed, limits=limits, **changes)
    return Simulation(given, curve, workers=4)


def later_failures(simulation):
    half = len(simulation.opened) // 2
    return sum(trial >= half for trial in simulation.with_outcome("failed")) / half


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["auto", "tpe", "kde", "cmaes", "nsga2"])
def test_later_trials_keep_out_of_the_region(sampler):
    taught, untaught = (
        sum(later_failures(search(sampler, seed, 60, error=error)) for seed in range(2))
        for error in (OutOfMemoryError, ValueError)
    )
    assert taught < 0.75 * untaught


def test_a_blind_sampler_stays_as_it_is():
    assert search("random").params == search("random", error=ValueError).params


@pytest.mark.parametrize(("sampler", "repeats"), [("auto", 1), ("random", 1), ("random", 2)])
def test_a_small_region_that_fits_is_still_found(sampler, repeats):
    given = {"seed": 1, "trials": 40 * repeats, "room": 800, "repeats": repeats}
    assert search(sampler, **given).with_outcome("completed")
    with pytest.raises(SimulationError, match="in a row"):
        search(sampler, error=ValueError, **given)


def test_a_search_in_which_nothing_fits_ends():
    with pytest.raises(SimulationError, match="100 trials in a row"):
        search("random", trials=1000, room=0)
    with pytest.raises(SimulationError, match="5 trials in a row"):
        search("random", room=0, limits={"failures": 5})


def test_a_restart_changes_no_proposal():
    simulation = search("auto", trials=24)
    assert simulation.with_outcome("failed")
    last = max(at for at, event in enumerate(simulation.events) if isinstance(event, Opened))
    proposer = make_proposer(simulation.spec)
    for event in simulation.events[:last]:
        proposer.observe(event)
    assert proposer.task()().params == simulation.events[last].params
