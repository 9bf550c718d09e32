import functools

import pytest
import torch
from gpu_recipes import FLOAT16, Recipe, overflow_on_some_ranks, setup_of, stepped
from ranks import on_ranks
from specs import spec
from torch import nn

from rungway.spec.errors import SpecError
from rungway.spec.recipes import OPTIMIZERS
from rungway.trainers.parallel import compiling
from rungway.trainers.parallel.hybrid import HybridTrainer
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.parallel.task import Task

DIGITS = {"model": "lenet", "data": "digits"}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_update_that_overflows_is_skipped_and_halves_the_scale(optimizer):
    plain, _ = stepped(optimizer, [1.0, -3.0], Task(FLOAT16.loss, None, FLOAT16.device))
    weights, scale = stepped(optimizer, [torch.inf, 1.0, torch.nan, -3.0])
    assert weights == pytest.approx(plain, rel=1e-5) and scale == (2.0**14, 1)


@pytest.mark.slow
def test_all_ranks_skip_an_update_that_overflows_on_one():
    assert on_ranks(2, overflow_on_some_ranks) == [(stepped("adam", [1.0])[0], (2.0**14, 1))] * 2


def test_the_loss_scale_survives_a_pause_and_a_clone(tmp_path):
    keys = {"gpus": 0, "model": "mlp", "precision": "float16", "loss": "gpu_recipes:steep"}
    straight, paused = (Recipe(tmp_path / name, **keys) for name in ("straight", "paused"))
    assert paused.losses(1, 2) == straight.losses(2)
    scale, good_steps = paused.load("optimizer")["param_groups"][0]["loss_scale"]
    assert scale < 2**16
    paused.clone(lr=1e-5)
    paused.losses(3)
    assert paused.load("optimizer")["param_groups"][0]["loss_scale"] == (scale, good_steps + 3)


def test_channels_last_leaves_a_model_on_the_cpu_as_it_is(tmp_path):
    model, task, *_ = setup_of(tmp_path, {}, "cpu", {"channels_last": True})
    assert all(w.is_contiguous() for w in SingleProcessLearner(model, task).model.parameters())


@pytest.fixture
def graph_runs():
    """Trace with Dynamo but generate no code, and list each run of a graph."""
    runs = []

    def backend(graph, _):
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        yield runs
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [None, {"microbatches": 2}])
def test_compiling_changes_no_name_in_a_checkpoint(tmp_path, graph_runs, parallel):
    recipe = functools.partial(Recipe, gpus=0, model="mlp", parallel=parallel)
    plain, compiled = recipe(tmp_path / "plain"), recipe(tmp_path / "own", compile=True)
    assert compiled.losses(1, 2) == pytest.approx(plain.losses(2))
    assert list(compiled.load("model")) == list(plain.load("model"))
    assert len(graph_runs) == 2 * 4 * (2 if parallel else 1)


@pytest.mark.slow
def test_a_warm_worker_compiles_every_model(graph_runs, monkeypatch):
    monkeypatch.setattr(compiling, "_GRAPHS", 10)
    for width in range(1, 21):
        compiling.compiled(nn.Linear(2, width))(torch.ones(2))
    assert len(graph_runs) == 20


def test_a_chunk_that_cannot_be_compiled_says_so(tmp_path, capsys):
    model, task, training, *_ = setup_of(tmp_path, {}, "cpu", {"compile": True})
    HybridTrainer(model, Layout.of({"recompute": True}, 1), task, training.in_order()).close()
    assert "chunks [0] run uncompiled" in capsys.readouterr().out


@pytest.mark.parametrize("precision", ["tf32", "float16"])
def test_apply_takes_the_precisions_of_a_gpu(precision):
    space = {"precision": {"type": "choice", "values": ["float32", precision]}}
    searched = spec(trial={"recipe": DIGITS}, metric="val_loss", space=space, apply=["precision"])
    assert searched.with_applied({"precision": precision}).trial.recipe.precision == precision


STALE = {"layer": 2, "schedule": "pipedream"}


@pytest.mark.parametrize(
    ("keys", "parallel", "named"),
    [
        ({"precision": "float16"}, STALE, "recipe.precision: .*pipedream"),
        ({"compile": True}, STALE, "recipe.compile: .*pipedream"),
        ({"compile": True}, {"spatial": 2}, "recipe.compile: .*tiles"),
        ({"compile": True}, {"tensor": 2}, "recipe.compile: .*tensor"),
        ({"compile": True}, {"data": 2, "recompute": True}, "recipe.compile: .*recompute"),
    ],
)
def test_a_setting_that_a_layout_cannot_take_is_refused(keys, parallel, named):
    others = {"metric": "val_loss", "space": {"lr": 0.1}, "resources": {"ranks": 2}}
    with pytest.raises(SpecError, match=named):
        spec(trial={"recipe": DIGITS | keys}, parallel=parallel, **others)


def test_float16_is_refused_under_pipedream_as_an_applied_value_too():
    space = {"precision": {"type": "choice", "values": ["float32", "float16"]}}
    others = {"metric": "val_loss", "apply": ["precision"], "resources": {"ranks": 2}}
    with pytest.raises(SpecError, match=r"space\.precision: .*pipedream"):
        spec(trial={"recipe": DIGITS}, parallel=STALE, space=space, **others)
