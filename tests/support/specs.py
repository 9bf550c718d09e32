from pathlib import Path

from rungway.spec.document import read_document
from rungway.spec.experiment import parse_spec

EXAMPLES = Path(__file__).parents[2] / "examples"


def document(**changes):
    return {
        "metric": "loss",
        "max_steps": 9,
        "space": {"x": {"type": "float", "low": 0, "high": 1}},
        "trial": {"function": "train:main"},
        "limits": {"trials": 9},
        "sampler": {"name": "random"},
    } | changes


def spec(**changes):
    return parse_spec(document(**changes))


def example(name):
    return read_document((EXAMPLES / name / "spec.yaml").read_bytes())


def curve(params, step):
    """A lower x is better at every step."""
    return params["x"] + 1 / step
