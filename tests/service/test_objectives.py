"""A space that trials define as they run, on the real engine and store."""

import random
import time

from hypothesis import given
from hypothesis import strategies as st

from rungway.search.events import Recalled
from rungway.service.store.writer import StoreWriter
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


def test_imported_trials_pass_their_order_on_to_a_warm_start(harness):
    def past(number, state, losses):
        space = {"x": {"type": "float", "low": 0, "high": 1}}
        own = {"params": {"x": number / 10}, "space": space, "steps": [{"loss": v} for v in losses]}
        return own | {"number": number, "state": state, "reason": None, "notes": {}}

    id = harness.create(trial={"objective": "train:main"}, space=None, max_steps=None)
    trials = [past(0, "completed", [1, 1, 0.7]), past(1, "stopped", [3]), past(2, "failed", [])]
    trials += [past(3, "completed", [2, 2, 0.5]), past(4, "completed", [1, 1, 0.6])]
    harness.engine.import_trials(id, trials[:3])
    harness.engine.import_trials(id, trials)
    assert [leader["number"] for leader in harness.leaders(id)] == [3, 4, 0, 1]
    events = StoreWriter(harness.database.writer).events(harness.create(warm_start=id))
    recalled = sorted((e for e in events if isinstance(e, Recalled)), key=lambda e: e.quantile)
    assert [event.params["x"] for event in recalled] == [0.3, 0.4, 0, 0.1]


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
