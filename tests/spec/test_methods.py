import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from specs import spec

from rungway.spec.errors import SpecError
from rungway.spec.experiment import amend, parse_spec
from rungway.spec.rules import ForbidRule, RuleError

UNIT = {"type": "float", "low": 0, "high": 1}
SPACE = {
    "x": UNIT,
    "n": {"type": "int", "low": 0, "high": 8, "step": 2},
    "model.kind": {"type": "choice", "values": ["sgd", "adam"]},
    "top-k": UNIT | {"when": {"model.kind": "sgd"}},
    "layers": [8, 8],
}
PBT = {"name": "pbt", "population": 4, "interval": 2, "mutate": ["x"]}
RECIPE = {"trial": {"recipe": {"model": "mlp", "data": "digits"}}, "metric": "val_loss"}

LENET = {"trial": {"recipe": {"model": "lenet", "data": "digits"}}, "metric": "val_loss"}


def split(ranks, base=LENET, **parallel):
    return base | {"resources": {"ranks": ranks}, "parallel": parallel}


@pytest.mark.parametrize(
    ("changes", "field", "fix"),
    [
        ({"scheduler": "hyperbnad"}, "scheduler.name", "did you mean 'hyperband'"),
        ({"sampler": "cma-es"}, "sampler.name", "did you mean 'cmaes'"),
        ({"sampler": {"options": {"a": 1}}}, "sampler.options", "only a plugin"),
        ({"scheduler": "pbt"}, "scheduler.mutate", "is required"),
        ({"scheduler": {"population": 4}}, "scheduler.population", "belongs to pbt, pb2"),
        ({"scheduler": PBT | {"name": "pb2", "resampling": 1}}, "scheduler.resampling", "to pbt"),
        ({"scheduler": PBT}, "limits.trials", "scheduler.population"),
        ({"scheduler": PBT | {"population": 1}}, "scheduler.population", "2"),
        ({"scheduler": PBT | {"interval": 9}}, "scheduler.interval", "below max_steps"),
        ({"scheduler": PBT | {"mutate": "xx"}}, "scheduler.mutate.0", "did you mean 'x'"),
        ({"scheduler": PBT | {"mutate": "layers"}}, "scheduler.mutate.0", "a constant"),
        ({"scheduler": PBT, "trial": {"command": ["a"]}}, "trial.resumable", "must save"),
        ({"scheduler": PBT, "repeats": 2}, "repeats", "remove it"),
        (
            RECIPE | {"scheduler": PBT | {"mutate": "width"}, "space": {"width": SPACE["n"]}},
            "scheduler.mutate.0",
            "changing width would not fit",
        ),
        (split(4, data=2), "parallel", "is 2, but resources.ranks is 4"),
        (split(3, stages=[{"ranks": 2}], data=2), "parallel", "is 4, but resources.ranks is 3"),
        (split(2, {}, data=4), "parallel", "is 4, but resources.ranks is 2"),
        (split(2, layer=2, shard_weights=True), "parallel.shard_weights", "raise `data`"),
        (
            split(2, data=2, shard_weights=True, schedule="pipedream"),
            "parallel.shard_weights",
            "use 1f1b",
        ),
        (split(2, stages=[{}, {}], layer=2), "parallel.stages", "remove those"),
        (split(2, layers=2), "parallel.layers", "did you mean 'layer'"),
        (split(2, RECIPE, spatial=2), "parallel.spatial", "no convolutions"),
        (split(1, bidirectional=True), "parallel.bidirectional", "two or more"),
        (split(2, layer=2, chunks=2), "parallel.chunks", "interleaved"),
        (split(2, layer=2, schedule="interleaved", cuts=[2]), "parallel.cuts", "need 3 cuts"),
        (split(3, layer=3, cuts=[2, 2]), "parallel.cuts", "must rise"),
        (
            split(2, layer=2, schedule="pipedream") | {"space": {"clip_norm": 1}},
            "space.clip_norm",
            "there is no global norm",
        ),
        (LENET | {"parallel": "Auto"}, "parallel", "did you mean 'auto'"),
        ({"parallel": "auto", "trial": {"command": ["a"]}}, "parallel", "its own model"),
        ({"resources": {"ranks": {"min": 4, "max": 2}}}, "resources.ranks", "swap them"),
        ({"resources": {"ranks": {"min": 2}}}, "resources.ranks.max", "is required"),
        (
            {"resources": {"ranks": {"max": 2}}, "trial": {"command": ["x"]}},
            "resources.ranks",
            "one number",
        ),
        (
            LENET | {"resources": {"ranks": {"max": 2}}, "parallel": {"data": 2}},
            "parallel",
            "use `auto`",
        ),
        (LENET | {"space": {"lr_schedule": "cosin"}}, "space.lr_schedule", "'cosine'"),
        ({"trial": {"recipe": {"model": "lstm", "data": "text"}}}, "trial.recipe", "data_file"),
        ({"trial": {"recipe": {"model": "lstm", "data": "digits"}}}, "trial.recipe", "not fit"),
        ({"repeats": 10}, "limits.trials", "counts every repeat"),
        ({"try_first": [{"xx": 1}]}, "try_first.0.xx", "did you mean 'x'"),
        ({"try_first": [{"x": 2}]}, "try_first.0", "it is 0.0 to 1.0"),
        ({"try_first": [{"n": 3}]}, "try_first.0", "in steps of 2"),
        ({"try_first": [{"x": True}]}, "try_first.0", "never True"),
        ({"try_first": [{"top-k": 1, "model.kind": "adam"}]}, "try_first.0", "`when`"),
        ({"try_first": [{"n": 8}], "forbid": "n > 6"}, "try_first.0", "forbidden"),
        ({"try_first": [{"x": 1, "n": 0, "model.kind": "adam"}] * 2}, "try_first.1", "twice"),
        ({"forbid": ["x >= 0"]}, "forbid", "random configurations is allowed"),
        ({"forbid": ["n < 4", "n > 2"]}, "forbid", "random configurations is allowed"),
        ({"forbid": ["x = 1"]}, "forbid.0", "cannot be read"),
        ({"forbid": ["x * 2"]}, "forbid.0", "must be a test"),
        ({"forbid": ["xx > 1"]}, "forbid.0", "did you mean 'x'"),
        ({"forbid": ["model.kind == sgd"]}, "forbid.0", "in quotes"),
        ({"forbid": ["model.kind in ['sdg']"]}, "forbid.0", "never 'sdg'"),
        ({"forbid": ["1 == model.kind"]}, "forbid.0", 'one of "sgd", "adam"'),
        ({"forbid": ["n == '4'"]}, "forbid.0", "drop the quotes"),
        ({"forbid": ["model.kind > 3"]}, "forbid.0", "different types"),
        ({"forbid": ["layers * 9999999999 == n"]}, "forbid.0", "different types"),
        ({"forbid": ["__import__('os').getpid() > x"]}, "forbid.0", "cannot hold"),
        ({"forbid": ["x.__class__ == 1"]}, "forbid.0", "not a parameter"),
        ({"forbid": ["[y for y in layers] == x"]}, "forbid.0", "cannot hold"),
        ({"forbid": ["x > " + "1" * 200]}, "forbid.0", "at most 200"),
    ],
)
def test_an_error_names_the_field_and_the_fix(changes, field, fix):
    with pytest.raises(SpecError) as caught:
        spec(**{"space": SPACE} | changes)
    assert fix in dict(caught.value.faults)[field]


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("x * n > 1.5", True),
        ("1 < n <= 3", False),
        ("n % 3 != 0 and model.kind == 'adam'", True),
        ("model.kind not in ('sgd',) and not n // 8", True),
        ("max(layers) * len(layers) == 2 ** n", True),
        ("abs(-x) < 1e-1", False),
        ("`top-k` > 0", None),
        ("not `top-k` > 0", None),
        ("`top-k` > 0 or n == 4", True),
        ("`top-k` > 0 and n == 6", False),
        ("9 ** 9 ** 9 ** n > x", True),
        ("x / (n - 4) > 100", True),
    ],
)
def test_rules(text, holds):
    params = {"x": 0.5, "n": 4, "model.kind": "adam", "layers": [8, 8]}
    assert ForbidRule(text, spec(space=SPACE).parameters).holds(params) is holds


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from(
            [
                "x",
                "n",
                "layers",
                "0",
                "9e99",
                "'a'",
                "-",
                "*",
                "**",
                "%",
                "(",
                ")",
                "[",
                "]",
                ",",
                "<",
                "in",
                "not",
                "or",
                "min",
                "`",
            ]
        )
    )
)
def test_any_rule_is_refused_cleanly_or_gives_an_answer(words):
    try:
        rule = ForbidRule(" ".join(words), spec(space=SPACE).parameters)
    except RuleError:
        return
    assert rule.holds({"x": 0.0, "n": 8, "layers": [8, 8]}) in (True, False, None)


def test_one_allowed_configuration_among_thousands_is_found():
    digits = {name: {"type": "int", "low": 0, "high": 9} for name in "abcd"}
    made = spec(space=digits, forbid="a + b + c + d > 0")
    assert list(made.configurations.configurations()) == [dict.fromkeys("abcd", 0)]


def test_every_new_key_reads_back_the_same():
    made = spec(space=SPACE, scheduler=PBT, limits={}, forbid="n > 6", try_first={"x": 1})
    assert parse_spec(made.as_json()).as_json() == made.as_json()


def test_a_new_space_may_leave_try_first_behind_but_not_forbid():
    made = spec(space=SPACE, try_first={"x": 1}, forbid="n > 6")
    narrower = {"x": UNIT | {"high": 0.5}}
    with pytest.raises(SpecError, match=r"forbid\.0"):
        amend(made, {"space": narrower})
    assert amend(made, {"space": narrower, "forbid": []}).parameters["x"].high == 0.5


def test_shard_weights_is_stored_only_when_it_is_set():
    assert "shard_weights" not in spec(**split(2, data=2)).as_json()["parallel"]
    assert spec(**split(2, {}, data=2, shard_weights=True)).as_json()["parallel"]["shard_weights"]
