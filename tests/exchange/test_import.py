import copy
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rungway.common.templates import fill
from rungway.interop.importing.formats import convert
from rungway.spec.document import read_document
from rungway.spec.errors import SpecError
from rungway.spec.experiment import parse_spec
from rungway.trainers.kinds.patterns import PatternReader

SWEEP = read_document(b"""
program: fit.py
method: bayes
run_cap: 40
metric: {name: val/acc, goal: maximize, target: 0.99}
early_terminate: {type: hyperband, max_iter: 27, s: 2, min_iter: 1}
parameters:
  depth: {min: 1, max: 4}
  augment: {values: [true, false]}
  optimizer:
    parameters:
      lr: {distribution: log_uniform_values, min: 1e-5, max: 1e-2}
      betas: {value: [0.9, 0.99]}
""")
KATIB = read_document(rb"""
apiVersion: kubeflow.org/v1beta1
kind: Experiment
metadata: {name: trees, namespace: team}
spec:
  maxTrialCount: 12
  parallelTrialCount: 3
  objective: {type: maximize, objectiveMetricName: auc, additionalMetricNames: [val-loss]}
  algorithm:
    algorithmName: hyperband
    algorithmSettings:
      - {name: resource_name, value: rounds}
      - {name: r_l, value: "16"}
      - {name: eta, value: "4"}
  parameters:
    - {name: rounds, parameterType: int, feasibleSpace: {min: "1", max: "16"}}
    - name: eta
      parameterType: double
      feasibleSpace: {min: "1e-3", max: "1", distribution: logUniform}
    - {name: leaves, parameterType: int, feasibleSpace: {min: "8", max: "64", step: "8"}}
    - {name: share, parameterType: discrete, feasibleSpace: {list: ["0.5", "1"]}}
    - {name: tag, parameterType: categorical, feasibleSpace: {list: ["007", gbdt]}}
  trialTemplate:
    primaryContainerName: main
    trialParameters:
      - {name: n, reference: rounds}
      - {name: rate, reference: eta}
      - {name: leaves, reference: leaves}
    trialSpec:
      spec:
        replicaSpecs:
          Master:
            containers:
              - {name: sidecar, command: [sleep]}
              - name: main
                image: trees:1
                command: [python, fit.py]
                args: ["-n=${trialParameters.n}", "--eta", "${trialParameters.rate}", "{out}", 5]
                env:
                  - {name: LEAVES, value: "${trialParameters.leaves}"}
                  - {name: MODE, value: quick}
                  - {name: KEY, valueFrom: {secretKeyRef: {name: keys}}}
                resources: {limits: {cpu: 500m, nvidia.com/gpu: 1, memory: 1Gi}}
""")
DETERMINED = read_document(b"""
name: tagger
entrypoint: python3 -m determined.launch.torch_distributed -- python3 fit.py --title 'a b'
resources: {slots_per_trial: 2}
environment: {environment_variables: [MODE=a=b]}
hyperparameters:
  lr: {type: log, base: 2, minval: -8, maxval: -1, count: 2}
  layers: {type: int, minval: 0, maxval: 5, count: 3}
  global_batch_size: 32
  head:
    kind: {type: categorical, vals: [crf, plain]}
    sizes: {type: const, val: {hidden: 4}}
searcher:
  {name: adaptive_asha, metric: f1, smaller_is_better: false, max_trials: 9,
   max_length: {batches: 640}, max_rungs: 3}
""")
NNI = json.loads("""{
  "seed": {"_type": "randint", "_value": [0, 5]},
  "block": {"_type": "choice", "_value": [
    {"_name": "none"},
    {"_name": "conv", "padding": 1, "act": {"_type": "choice", "_value": [
      {"_name": "relu"}, {"_name": "leaky", "slope": {"_type": "uniform", "_value": [0, 0.3]}}
    ]}}
  ]}
}""")
FILES = [SWEEP, KATIB, DETERMINED, NNI]


def printed(document):
    """The spec as a user would get it, and the notes."""
    draft = convert(document)
    return read_document(draft.as_yaml().encode()), "\n".join(draft.notes())


def span(low, high, kind="float", **more):
    return {"type": kind, "low": low, "high": high} | more


def choice(*values):
    return {"type": "choice", "values": list(values)}


def found(spec, line):
    reader = PatternReader(spec["trial"]["metrics"], spec["metric"], 0)
    return [report.values for report in reader.read(line)]


def test_a_sweep():
    spec, notes = printed(SWEEP)
    parsed = parse_spec(spec)
    assert (parsed.mode, parsed.max_steps, parsed.scheduler.min_steps) == ("max", 27, 3)
    params = {name: parameter.at(0) for name, parameter in parsed.parameters.items()}
    assert fill(spec["trial"]["command"], params) == [
        *("python", "fit.py", "--depth=1", "--augment=True"),
        *("--optimizer.lr=1e-05", "--optimizer.betas=[0.9, 0.99]"),
    ]
    assert params["augment"] is True and spec["trial"]["wandb"] == "nested"
    assert "metric.target: 0.99" in notes and "early_terminate.min_iter: 1" in notes


def test_a_sweep_with_flags_macros_and_no_largest_budget():
    command = ["${env}", "./run", "${args_no_boolean_flags}", "${envvar:HOME}", "${args_json}"]
    stopping = {"type": "hyperband", "min_iter": 5}
    spec, notes = printed(SWEEP | {"command": command, "early_terminate": stopping})
    assert parse_spec(spec).is_open_ended and "max_steps" not in notes
    assert "nothing fills in ${envvar:HOME}" in notes and "command: ${args_json}" in notes
    assert fill(spec["trial"]["command"], {"augment": True})[1] == "--augment"
    assert "--augment" not in str(fill(spec["trial"]["command"], {"augment": False}))
    spec, _ = printed(SWEEP | {"command": ["./run", "${args_no_equals}"]})
    assert fill(spec["trial"]["command"], {"depth": 2, "augment": False})[:5] == [
        *("./run", "--depth", "2", "--augment", "False")
    ]


@pytest.mark.parametrize(
    ("given", "entry", "is_noted"),
    [
        ({"min": 0, "max": 1}, span(0, 1, "int"), False),
        ({"min": 0, "max": 1.0}, span(0, 1), False),
        ({"min": "1e-4", "max": 1}, span(1e-4, 1), False),
        (
            {"distribution": "log_uniform", "min": -2, "max": 0},
            span(math.exp(-2), 1, log=True),
            True,
        ),
        (
            {"distribution": "inv_log_uniform", "min": 0, "max": 2},
            span(math.exp(-2), 1, log=True),
            True,
        ),
        (
            {"distribution": "q_uniform", "min": 5, "max": 30, "q": 8},
            span(8, 32, "int", step=8),
            False,
        ),
        (
            {"distribution": "q_uniform", "min": 0, "max": 0.3, "q": 0.1},
            span(0, 0.3, step=0.1),
            False,
        ),
        (
            {"distribution": "q_log_uniform_values", "min": 8, "max": 32, "q": 8},
            choice(8, 16, 24, 32),
            True,
        ),
        ({"distribution": "normal", "mu": 5}, span(3, 7), True),
        ({"values": [1, 2], "probabilities": [0.9, 0.1]}, choice(1, 2), True),
        ({"values": [1, 1, "no"]}, choice(1, "no"), True),
    ],
)
def test_a_sweep_s_distributions(given, entry, is_noted):
    spec, notes = printed({"method": "random", "parameters": {"x": given}})
    assert spec["space"]["x"] == {k: pytest.approx(v) for k, v in entry.items()}
    assert ("parameters.x" in notes) == is_noted


def test_katib():
    spec, notes = printed(KATIB)
    parse_spec(spec)
    assert spec["space"] == {
        "eta": span(0.001, 1, log=True),
        "leaves": span(8, 64, "int", step=8),
        "share": choice(0.5, 1),
        "tag": choice("007", "gbdt"),
    }
    assert (spec["max_steps"], spec["scheduler"]) == (16, {"name": "hyperband", "eta": 4})
    assert fill(spec["trial"]["command"], {"eta": 0.5, "leaves": 8}) == [
        *("env", "LEAVES=8", "python", "fit.py", "-n=16", "--eta", "0.5", "{out}", "5")
    ]
    assert (spec["env"], spec["secrets"]) == ({"MODE": "quick"}, ["KEY"])
    assert spec["resources"] == {"cpus": 0.5, "gpus": 1}
    assert found(spec, "train-auc=1 auc = 0.5 val-loss=2") == [{"auc": 0.5, "val-loss": 2}]
    assert all(word in notes for word in ("namespace", "trees:1", "sidecar", "1Gi"))


def test_katib_with_its_own_format_a_population_and_early_stopping():
    document = copy.deepcopy(KATIB)
    formats = [r"{name: ([\w|-]+), value: ((-?\d+)(\.\d+)?)}"]
    document["spec"] |= {
        "metricsCollectorSpec": {"source": {"filter": {"metricsFormat": formats}}},
        "algorithm": {"algorithmName": "sobol"},
        "earlyStopping": {"algorithmName": "medianstop"},
    }
    spec, _ = printed(document)
    assert found(spec, "{name: auc, value: 0.25}") == [{"auc": 0.25}]
    assert (spec["sampler"], spec["scheduler"]["name"]) == ("qmc", "asha")
    settings = [{"name": "n_population", "value": "6"}, {"name": "trial_dir", "value": "/x"}]
    document["spec"]["algorithm"] = {"algorithmName": "pbt", "algorithmSettings": settings}
    spec, notes = printed(document)
    assert spec["scheduler"]["population"] == 6
    assert all(word in notes for word in ("trial.resumable", "trial_dir", "maxTrialCount"))


def test_katibs_defaults_and_a_container_with_only_arguments():
    document = copy.deepcopy(KATIB)
    del document["spec"]["parallelTrialCount"]
    document["spec"]["maxFailedTrialCount"] = 0
    master = document["spec"]["trialTemplate"]["trialSpec"]["spec"]["replicaSpecs"]["Master"]
    del master["containers"][1]["command"]
    spec, notes = printed(document)
    assert spec["limits"] == {"trials": 12, "concurrent": 3, "failures": 1}
    assert spec["trial"]["command"][2:4] == ["PROGRAM", "-n=16"] and "replace PROGRAM" in notes


def test_determined_takes_one_gpu_unless_it_is_told_otherwise():
    assert printed(DETERMINED | {"resources": {}})[0]["resources"] == {"ranks": 1, "gpus": 1}
    assert "resources" not in printed(DETERMINED | {"resources": {"slots_per_trial": 0}})[0]


@pytest.mark.parametrize(
    "config",
    [
        {"searchSpace": NNI, "trialCommand": "python a.py", "maxTrialNumber": 4},
        {"searchSpacePath": "space.json", "trial": {"command": "python a.py"}, "maxTrialNum": 4},
    ],
)
def test_an_nni_configuration(config):
    tuner = {"name": "TPE", "classArgs": {"optimize_mode": "maximize"}}
    spec = convert(config | {"tuner": tuner}, {"space.json": NNI}.__getitem__).spec
    parsed = parse_spec(spec)
    assert spec["space"] == printed(NNI)[0]["space"] and parsed.trial.command[-1] == "python a.py"
    assert (parsed.mode, parsed.limits.trials, parsed.sampler.name) == ("max", 4, "tpe")


def test_determined():
    spec, notes = printed(DETERMINED)
    parsed = parse_spec(spec)
    assert spec["space"] == {
        "lr": span(2**-8, 0.5, log=True),
        "layers": span(0, 5, "int"),
        "global_batch_size": 32,
        "head.kind": choice("crf", "plain"),
        "head.sizes": choice({"hidden": 4}),
    }
    assert (parsed.max_steps, parsed.scheduler.min_steps, parsed.scheduler.eta) == (640, 40, 4)
    assert parsed.trial.command == ["python3", "fit.py", "--title", "a b"]
    assert (parsed.mode, parsed.env, parsed.resources.ranks) == ("max", {"MODE": "a=b"}, 2)
    assert "determined.launch.torch_distributed" in notes and "steps in batches" in notes
    searcher = {"name": "grid", "metric": "loss"}
    spec, notes = printed(DETERMINED | {"searcher": searcher, "entrypoint": "model_def:Tagger"})
    assert (spec["space"]["lr"], spec["space"]["layers"]) == (choice(2**-8, 0.5), choice(0, 3, 5))
    assert "trial: add" in notes and "model_def:Tagger" in notes


def test_nni():
    spec, notes = printed(NNI)
    assert spec["space"] == {
        "seed": span(0, 4, "int"),
        "block": choice("none", "conv"),
        "block.conv.padding": choice(1) | {"when": {"block": ["conv"]}},
        "block.conv.act": choice("relu", "leaky") | {"when": {"block": ["conv"]}},
        "block.conv.act.leaky.slope": span(0, 0.3) | {"when": {"block.conv.act": ["leaky"]}},
    }
    assert all(f"  {key}: " in notes for key in ("metric", "max_steps", "trial", "limits"))


@given(st.integers(0, 40), st.integers(1, 40), st.sampled_from([1, 2, 2.5, 5, 8]))
def test_nni_rounds_and_then_clips(low, width, q):
    high = low + width
    draws = (low + width * (k + 0.5) / 1000 for k in range(1000))
    expected = {min(max(round(draw / q) * q, low), high) for draw in draws}
    spec, _ = printed({"x": {"_type": "quniform", "_value": [low, high, q]}})
    rest = {"metric": "loss", "max_steps": 1, "trial": {"function": "a:b"}, "sampler": "grid"}
    parameter = parse_spec(spec | rest).parameters["x"]
    values = set(map(parameter.at, range(parameter.size)))
    # A bound that lies halfway between two multiples is drawn with no probability.
    assert expected <= values <= expected | {low, high}


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize("document", FILES)
def test_an_unknown_key_is_never_dropped_in_silence(document):
    document = copy.deepcopy(document)
    for mapping in {id(node): node for node, _ in places(document) if type(node) is dict}.values():
        mapping["zebra"] = 7
        try:
            text = convert(document).as_yaml()
        except SpecError as error:
            text = str(error)
        assert "zebra" in text, mapping
        del mapping["zebra"]


ODD = st.sampled_from(
    [
        None,
        True,
        0,
        -1,
        0.5,
        1e300,
        -1e300,
        10**400,
        "",
        "x\ny: [",
        "'",
        "1",
        [],
        [[]],
        [1],
        {},
        {"a": {}},
    ]
)


@settings(max_examples=400)
@given(st.sampled_from(FILES), st.data())
def test_any_damage_gives_a_named_error_or_a_readable_spec(document, data):
    document = copy.deepcopy(document)
    spots = list(places(document))
    node, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    node[key] = data.draw(ODD)
    try:
        draft = convert(document)
    except SpecError as error:
        assert error.faults[0].field
    else:
        assert read_document(draft.as_yaml().encode()) == draft.spec


def test_the_command(live, tmp_path):
    (path := tmp_path / "sweep.yaml").write_text(json.dumps(SWEEP), encoding="utf-8-sig")
    done = live.cli("import", path)
    assert parse_spec(read_document(done.stdout.encode())).metric == "val/acc"
    assert "metric.target" in done.stdout and "metric.target" in done.stderr
    path.write_text("method: random\nparameters: {lr: {min: 1}}")
    assert "parameters.lr.max is required" in live.cli("import", path, code=2).stderr
    path.write_text("metric: loss")
    assert "it is not a W&B sweep" in live.cli("import", path, code=2).stderr
