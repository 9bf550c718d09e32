"""A space that trials define as they run, on the real engine and store."""

import random
import time

from hypothesis import given
from hypothesis import strategies as st

from rungway.spec.widening import changes_to, parse_space
from rungway.wire import ENDED


def search(harness, restart_after=()):
    """Run an objective whose second parameter exists only at times, with a range of its own."""
    changes = {"trial": {"objective": "train:main"}, "space": None, "sampler": "auto"}
    id = harness.create(**changes, max_steps=1, limits={"trials": 24, "concurrent": 1})
    worker, proposals = harness.worker(id), []
    while harness.views.experiment(id)["state"] not in ENDED:
        if not worker.ask():
            time.sleep(0.002)
            continue
        proposals.append(given := worker.job["params"])
        dice = random.Random(worker.job["seed"])
        params = {"x": given.get("x", dice.random())}
        space = {"x": {"type": "float", "low": 0, "high": 1}}
        if params["x"] > 0.2:
            space["y"] = {"type": "float", "low": 0, "high": params["x"]}
            params["y"] = min(given.get("y", dice.random()), params["x"])
        report = {"step": 1, "metrics": {"loss": abs(params["x"] - 0.5) + params.get("y", 1)}}
        report["suggested"] = {"params": params, "space": space}
        worker.call([report], {"outcome": "completed"})
        assert harness.trials(id)[-1]["params"] == params
        if len(proposals) in restart_after:
            harness.restart()
    return proposals


def test_the_proposals_follow_from_the_stored_events_alone(harness):
    proposals = search(harness)
    assert proposals[0] == {} and proposals[-1].keys() == {"x", "y"}
    assert search(harness, restart_after={1, 2, 7, 15, 20}) == proposals


@st.composite
def ranges(draw):
    low, step = draw(st.integers(1, 20)), draw(st.sampled_from([1, 2, 3]))
    scale = {"log": True} if step == 1 and draw(st.booleans()) else {"step": step}
    return {"type": "int", "low": low, "high": low + step * draw(st.integers(0, 9))} | scale


@given(st.lists(ranges(), min_size=1, max_size=4))
def test_a_widened_range_holds_every_value_of_those_that_were_seen(entries):
    known, seen = {}, [parse_space({"n": entry}) for entry in entries]
    for each in seen:
        known |= changes_to(known, each)
    values = {each["n"].at(index) for each in seen for index in range(each["n"].size)}
    assert all(known["n"].index_of(value) is not None for value in values)
    assert not any(changes_to(known, each) for each in seen)
