import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from specs import document

from rungway.spec.document import read_document
from rungway.spec.errors import SpecError
from rungway.spec.experiment import parse_spec
from rungway.spec.schema import spec_schema

ROOT = Path(__file__).parents[2]
EDITOR = Draft202012Validator(spec_schema())


def test_the_published_file_is_current():
    Draft202012Validator.check_schema(EDITOR.schema)
    published = json.loads((ROOT / "docs/spec.schema.json").read_text())
    assert published == EDITOR.schema, "run: rungway schema > docs/spec.schema.json"
    assert all(field["description"] for field in published["properties"].values())


@pytest.mark.parametrize(
    "spec",
    [
        *(read_document(path.read_bytes()) for path in sorted(ROOT.glob("examples/*/spec.yaml"))),
        document(scheduler="bohb", sampler="tpe", name=2026, env={"DEBUG": False}, resources=None),
        document(forbid="x > 0.5", try_first={"x": 0.1}, warm_start=1234567890),
        document(trial={"command": ["a", 1], "metrics": {"loss": "L"}}, scheduler={"eta": 2}),
        document(space={"a": [1], "b": {"type": "int", "low": 1, "high": 2, "when": {"a": [[1]]}}}),
        document(
            scheduler={"name": "pbt", "population": 2, "interval": 1, "mutate": "x"}, limits={}
        ),
    ],
)
def test_an_editor_accepts_what_the_service_does(spec):
    EDITOR.validate(spec)
    EDITOR.validate(parse_spec(spec, needs_limits=False).as_json())


@pytest.mark.parametrize(
    "change",
    [
        {"max_step": 3},
        {"max_steps": 0},
        {"mode": "maximize"},
        {"scheduler": {"name": "asha", "eta": 1}},
        {"scheduler": {"name": "asha", "population": 4}},
        {"space": {"x": {"type": "float", "min": 0, "max": 1}}},
        {"trial": {"command": "python train.py"}},
        {"resources": {"cpus": 0}},
    ],
)
def test_an_editor_marks_what_the_service_refuses(change):
    assert not EDITOR.is_valid(document(**change))
    with pytest.raises(SpecError):
        parse_spec(document(**change))
