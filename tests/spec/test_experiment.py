import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from specs import document, spec

from rungway.common.templates import fill
from rungway.spec.errors import SpecError
from rungway.spec.experiment import amend, fingerprint, parse_spec

UNIT = {"type": "float", "low": 0, "high": 1}
OPTIMIZER = {"type": "choice", "values": ["sgd", "adam"]}
RECIPE = {"model": "mlp", "data": "digits"}


@pytest.mark.parametrize(
    ("changes", "field", "fix"),
    [
        ({"max_step": 3}, "max_step", "did you mean 'max_steps'"),
        ({"limits": {"trails": 3}}, "limits.trails", "did you mean 'trials'"),
        ({"space": {"x": UNIT | {"hihg": 1}}}, "space.x.hihg", "did you mean 'high'"),
        ({"space": {"x": {"type": "float", "low": 0}}}, "space.x.high", "is required"),
        ({"space": {"x": UNIT | {"log": True}}}, "space.x", "low must be above 0"),
        ({"space": {"x": UNIT | {"low": 2}}}, "space.x", "swap them"),
        ({"space": {"x": UNIT | {"type": "flaot"}}}, "space.x", "did you mean 'float'"),
        ({"space": {"x": {"low": 0, "high": 1}}}, "space.x", "needs a `type`"),
        ({"space": {"x": UNIT | {"type": "int", "high": 2.5}}}, "space.x.high", "integer"),
        ({"space": {"x": OPTIMIZER | {"values": []}}}, "space.x.values", "not be empty"),
        ({"space": {"x": OPTIMIZER | {"values": [1, 1.0]}}}, "space.x", "twice"),
        ({"space": {"x": UNIT | {"when": {"opt": 1}}}}, "space.x.when.opt", "not a parameter"),
        (
            {"space": {"o": OPTIMIZER, "x": UNIT | {"when": {"o": "SGD"}}}},
            "space.x.when.o",
            "never",
        ),
        ({"space": {"o": OPTIMIZER | {"when": {"o": "sgd"}}}}, "space.o.when", "cycle"),
        ({"mode": "maximize"}, "mode", "min, max"),
        ({"max_steps": True}, "max_steps", "must be a number"),
        ({"max_steps": 0}, "max_steps", "greater than or equal to 1"),
        ({"limits": {"concurrent": 2}}, "limits", "never end"),
        ({"limits": {"time": "soon"}}, "limits.time", "30m"),
        ({"limits": {"time": "1h30"}}, "limits.time", "1h30m"),
        ({"limits": 5}, "limits", "must be a mapping"),
        ({"sampler": "grid"}, "space.x", "add `step`"),
        ({"scheduler": {"name": "leage"}}, "scheduler.name", "did you mean 'league'"),
        ({"scheduler": {"min_steps": 10}}, "scheduler.min_steps", "above max_steps"),
        ({"scheduler": {"name": "full", "eta": 2}}, "scheduler.eta", "belongs to asha"),
        ({"objectives": ["loss", "cost"]}, "objectives", "{val_accuracy: max, cost: min}"),
        ({"objectives": {"loss": "minimize"}}, "objectives.loss", "min"),
        ({"objectives": {"other": "min"}}, "objectives", "takes the place of `metric`"),
        ({"constraints": {"ms": 5}}, "constraints.ms", "keys among min, max"),
        ({"constraints": {"ms": {"min": 2, "max": 1}}}, "constraints.ms", "swap them"),
        ({"tolerance": "1,5%"}, "tolerance", "such as 1%"),
        ({"tolerance": "1%"}, "tolerance", "exactly two"),
        ({"measure": "latency_ms"}, "measure", "only a recipe"),
        ({"apply": "threads"}, "apply", "no parameter threads"),
        ({"apply": "ranks", "space": {"ranks": 0}}, "space.ranks", "1"),
        ({"resources": {"affinity": "0..3"}}, "resources.affinity", "numa:1"),
        ({"objectives": {}}, "objectives", "must not be empty"),
        ({"pack": 2}, "pack", "only a recipe's trials"),
        *(({"pack": bad}, "pack", "auto, false, or") for bad in (True, "no", 0, 1025, 2.5)),
        ({"trial": {"function": "train.py"}}, "trial.function", '"train:main"'),
        ({"trial": {"command": "python train.py"}}, "trial.command", "must be a list"),
        ({"trial": {"command": ["run", "--lr={y}"]}}, "trial.command.1", "not a parameter"),
        ({"trial": {"command": ["run", {"x": None}]}}, "trial.command", "in quotes"),
        ({"trial": {"command": ["a"], "function": "a:b"}}, "trial", "exactly one"),
        (
            {"trial": {"command": ["a"]}, "scheduler": {"pause": True}},
            "scheduler.pause",
            "resumable",
        ),
        ({"trial": {"recipe": RECIPE | {"model": "lennet"}}}, "trial.recipe.model", "'lenet'"),
        ({"trial": {"recipe": RECIPE}}, "metric", "val_loss"),
        ({"resources": {"gpus": 1.5}}, "resources.gpus", "whole number"),
        ({"env": {"RUNGWAY_TOKEN": "x"}}, "env.RUNGWAY_TOKEN", "set by Rungway"),
        ({"inputs": {"../up": "/data"}}, "inputs.../up", "plain file name"),
    ],
)
def test_an_error_names_the_field_and_the_fix(changes, field, fix):
    with pytest.raises(SpecError) as caught:
        spec(**changes)
    assert fix in dict(caught.value.faults)[field]


def test_every_bad_field_is_named_at_once():
    with pytest.raises(SpecError) as caught:
        parse_spec({"mode": "up", "sed": 1})
    assert dict(caught.value.faults).keys() == {
        "metric",
        "mode",
        "max_steps",
        "space",
        "trial",
        "sed",
    }


def test_units_and_short_forms():
    parsed = spec(
        limits={"time": "1h 30m", "trial_time": 90, "checkpoint_bytes": "2GiB", "steps": 1e3},
        scheduler="full",
        env={"LEVEL": 3, "FAST": True},
        resources=None,
        name=2024,
    )
    limits = parsed.limits
    assert (limits.time, limits.trial_time, limits.checkpoint_bytes) == (5400, 90, 2**31)
    assert (limits.steps, parsed.scheduler.name, parsed.name) == (1000, "full", "2024")
    assert parsed.env == {"LEVEL": "3", "FAST": "true"}


def test_a_stored_spec_reads_back_the_same():
    space = {"a": None, "b": [1, None], "c": True, "o": OPTIMIZER | {"values": [None, {"k": None}]}}
    first = spec(space=space, scheduler="full")
    again = parse_spec(first.as_json())
    assert again.parameters == first.parameters
    assert fingerprint(again) == fingerprint(first) != fingerprint(spec())


def test_an_amendment_keeps_the_other_limits():
    amended = amend(
        spec(limits={"trials": 3, "time": 60, "retries": 0}), {"limits": {"time": None}}
    )
    assert (amended.limits.trials, amended.limits.time, amended.limits.retries) == (3, None, 0)


def test_likely_mistakes_are_warned_of():
    warned = spec(trial={"recipe": RECIPE}, metric="val_accuracy", space={"widht": 3}).warnings()
    assert "did you mean 'width'" in warned[0]
    assert "mode: max" in warned[1]


def test_placeholders_leave_other_braces_alone():
    command = ["--x={x}", "--m={m}", '{"a": {"b": 1}}', "${HOME}", "{{x}}", "{s}"]
    filled = fill(command, {"x": 1e-5, "s": "; {x}"})
    assert filled == ["--x=1e-05", '{"a": {"b": 1}}', "${HOME}", "{x}", "; {x}"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e308, 1e308) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "low", "high", "step", "values", "when", "name", "x", "time"]),
            inner | st.sampled_from(["float", "int", "choice"]),
        )
    ),
    max_leaves=8,
)


@settings(max_examples=400)
@given(st.sampled_from([*document(), "scheduler", "env", "resources", "secrets"]), JSON)
def test_any_value_is_accepted_for_good_or_refused_cleanly(key, value):
    for changes in ({key: value}, {"space": {"x": value}}):
        accepted = None
        with contextlib.suppress(SpecError):
            accepted = spec(**changes)
        assert accepted is None or parse_spec(accepted.as_json()).as_json() == accepted.as_json()


def test_a_built_in_recipe_refuses_a_number_in_quotes():
    recipe = {"trial": {"recipe": {"model": "mlp", "data": "digits"}}, "metric": "val_loss"}
    with pytest.raises(SpecError, match=r"space\.batch_size: '128' is text"):
        parse_spec(document(**recipe, space={"batch_size": "128", "activation": "tanh"}))
