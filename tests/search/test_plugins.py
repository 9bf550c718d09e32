"""Sampler and scheduler plugins, and the conformance checks."""

import tomllib
from pathlib import Path

import pytest
from specs import spec

from rungway.plugins import NonConformance, check_sampler, check_scheduler
from rungway.search.simulation.plan import make_plan
from rungway.spec.errors import SpecError

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
FAULTY = """
import random
from my_methods import *

class Unseeded(Sampler):
    def propose(self, number): yield self.setup.space.draw(random.Random())

class Outside(Sampler):
    def propose(self, number): yield self.setup.space.draw(random.Random(0)) | {"x": 7}

class Moody(MedianRule):
    asked = 0
    def verdict(self, result):
        self.asked += 1
        return super().verdict(result) if self.asked % 5 else Stopped(result.trial, "enough")

class Overshooting(MedianRule):
    def verdict(self, result): return Promoted(result.trial, 99)

class Raising(MedianRule):
    def observe(self, event):
        super().observe(event)
        1 / (event.trial - 2)

class Phantom(MedianRule):
    def moves(self, outlook): yield Promoted(77, 1)
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The example and some faulty plugins, laid out as an installer would."""
    groups = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    groups["rungway.samplers"] |= {n: f"faulty:{n}" for n in ("Unseeded", "Outside", "Absent")}
    groups["rungway.schedulers"] |= {
        name: f"faulty:{name}" for name in ("Moody", "Overshooting", "Raising", "Phantom", "Absent")
    }
    (tmp_path / "faulty.py").write_text(FAULTY)
    record = tmp_path / "plugins-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
            for group, entries in groups.items()
        )
    )
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.syspath_prepend(tmp_path)
    return record / "entry_points.txt"


def test_the_example_plugins_conform():
    check_sampler("climber")
    check_scheduler({"name": "median", "options": {"every": 3}})


@pytest.mark.parametrize(
    ("check", "name", "fault"),
    [
        (check_sampler, "Unseeded", "after a restart"),
        (check_sampler, "Outside", "x is never 7"),
        (check_scheduler, "Moody", "after a restart"),
        (check_scheduler, "Overshooting", "cannot stop at step 99"),
    ],
)
def test_the_conformance_checks_catch_faults(check, name, fault):
    with pytest.raises(NonConformance, match=fault):
        check(name)


def test_plugins_run_on_the_service(harness):
    id = harness.create(sampler="climber", scheduler={"name": "median", "options": {"every": 4}})
    assert harness.finish(id)["state"] == "finished"
    trials = harness.trials(id)
    assert {trial["origin"] for trial in trials} == {"random", "climber"}
    assert "worse than the median at step 4" in {trial["reason"] for trial in trials}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sampler": "Outside"}, "x is never 7"),
        ({"sampler": "Absent"}, "has no attribute 'Absent'"),
        ({"scheduler": "Raising"}, "ZeroDivisionError"),
        ({"scheduler": "Overshooting"}, "cannot stop at step 99"),
        ({"scheduler": "Phantom"}, "does not promote or stop a waiting trial"),
    ],
    ids=str,
)
def test_a_faulty_plugin_fails_only_its_experiment(harness, changes, cause):
    failed = harness.finish(harness.create(**changes))
    assert failed["state"] == "failed" and cause in failed["reason"]
    assert harness.finish(harness.create())["state"] == "finished"


def test_an_experiment_outlives_its_plugin_and_goes_on_when_it_is_back(harness, installed):
    id = harness.create(scheduler="median")
    entries = installed.read_text()
    installed.write_text("")
    harness.restart()
    harness.engine.tick(1)
    assert "no installed package" in harness.views.experiment(id)["reason"]
    installed.write_text(entries)
    harness.engine.amend(id, {"limits": {}})
    assert harness.finish(id)["state"] == "finished"


def test_a_misspelt_or_broken_plugin_is_named_before_it_runs():
    with pytest.raises(SpecError, match="did you mean 'median'"):
        spec(scheduler="medain")
    with pytest.raises(SpecError, match="has no attribute 'Absent'"):
        make_plan(spec(scheduler="Absent"))
