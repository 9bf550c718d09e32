"""`trial.parallelize` and `rungway.parallelize`, around a loop of the user's own."""

import functools

import own_loops
import pytest
import torch
from local import Local
from own_loops import PBT, SCHEDULES, STAGES, cross_entropy, network, rows, sgd, train
from pausing import Run
from ranks import on_ranks

import rungway


def run_of(folder, function, **changes):
    return Run(folder, function, url=str(folder), **changes)


def assert_close(metrics, expected):
    for step, values in metrics.items():
        assert values == pytest.approx(expected[step], abs=1e-10)


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("parallel", [None, {"microbatches": 2}])
def test_a_pause_changes_nothing_on_one_rank(tmp_path, kind, parallel):
    function = functools.partial(train, kind=kind, dropout=0.2)
    own_loops.assert_same_with_pauses(lambda: Run(tmp_path, function, parallel=parallel))


@pytest.mark.slow
def test_a_pause_changes_nothing_on_two_ranks(tmp_path):
    on_ranks(2, own_loops.pauses, tmp_path)


def continued_on_two_ranks(folder, runs, layouts, clone=None):
    cases = [
        (folder, run.function, run.saved, run.folder.name, own, clone)
        for run, own in zip(runs, layouts, strict=True)
    ]
    return zip(runs, on_ranks(2, own_loops.each_continued, cases)[0], strict=True)


FUNCTIONS = [functools.partial(train, kind=kind) for kind in SCHEDULES]


@pytest.mark.slow
def test_a_trial_goes_from_one_rank_through_two_layouts_and_back(tmp_path):
    runs = [run_of(tmp_path, function).train(1) for function in FUNCTIONS]
    layouts = [[STAGES, "auto"], [{"data": 2, "shard_weights": True}, STAGES], [{"tensor": 2}] * 2]
    for run, (metrics, saved) in continued_on_two_ranks(tmp_path, runs, layouts):
        straight, run.saved = Run(tmp_path, run.function).straight(), saved
        assert list(metrics) == [2, 3]
        assert_close(metrics | run.straight().metrics, straight.metrics)
        torch.testing.assert_close(run.states(), straight.states(), rtol=0, atol=1e-10)


@pytest.mark.slow
def test_a_clone_keeps_its_own_rate_and_its_parents_place_in_the_schedule(tmp_path):
    runs = [run_of(tmp_path, function, **PBT).train(2) for function in FUNCTIONS]
    layouts = [[STAGES], [{"data": 2, "shard_weights": True}], [{"tensor": 2}]]
    for run, (metrics, _) in continued_on_two_ranks(tmp_path, runs, layouts, clone=0.1):
        parent = Run(tmp_path, run.function, **PBT).straight()
        run.clone(x=0.1)
        assert run.straight().metrics[3]["rate"] == pytest.approx(2 * parent.metrics[3]["rate"])
        assert list(metrics) == [3]
        assert_close(metrics, run.metrics)


def test_a_batch_that_runs_out_of_memory_is_tried_again_in_micro_batches(tmp_path):
    sizes = []

    def function(trial, room):
        def loss(outputs, batch):
            if outputs.requires_grad and len(outputs) > room:
                raise torch.OutOfMemoryError("out of memory")
            sizes.append(len(outputs))
            return cross_entropy(outputs, batch)

        trainer = trial.parallelize(network(), optimizer=sgd, loss=loss)
        for _ in trial.steps():
            trial.report(loss=float(trainer.step(rows(4096)[:])))

    whole = Local(tmp_path / "whole", functools.partial(function, room=4096)).train(2)
    local = Local(tmp_path / "parts", functools.partial(function, room=4095))
    assert_close(local.train(2, 2), whole)
    assert local.outcomes == ["interrupted", "reached"] and sizes[-1] < 4096


@pytest.mark.slow
def test_a_lora_model_pauses_exactly_in_micro_batches(tmp_path):
    import peft
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    def function(trial):
        base = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
        trainer = trial.parallelize(
            peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True)),
            optimizer=lambda weights: torch.optim.Adam(weights, 0.1),
            loss=lambda outputs, batch: outputs.loss,
        )
        for step in trial.steps():
            tokens = torch.randint(8, (3, 2 + step))
            trial.report(loss=trainer.step(BatchEncoding({"input_ids": tokens, "labels": tokens})))

    own_loops.assert_same_with_pauses(lambda: Run(tmp_path, function, parallel={"microbatches": 2}))


def test_a_layout_that_the_function_ignores_fails_the_trial(tmp_path):
    def looping(trial):
        for _ in trial.steps():
            trial.report(loss=1)

    for function in (looping, lambda trial: trial.report(loss=1)):
        ending = Run(tmp_path, function, parallel="auto").train(4).endings[-1]
        assert ending["outcome"] == "failed" and "trial.parallelize" in ending["error"]


def test_the_trainers_names_cannot_be_tracked_for_anything_else(tmp_path):
    def function(trial):
        trainer = trial.parallelize(model := network(), optimizer=sgd, loss=cross_entropy)
        trial.track(model=model, optimizer=trainer.optimizer, trainer=trainer)
        with pytest.raises(ValueError, match="another name"):
            trial.track(model=network())
        with pytest.raises(RuntimeError, match="only once"):
            trial.parallelize(network(), optimizer=sgd, loss=cross_entropy)
        trial.report(loss=float(trainer.step(rows()[:])))

    assert set(Run(tmp_path, function).straight().states()) == {"model", "optimizer"}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"parallel": {"data": 2}}, rungway.SpecError, "number of processes is 1"),
        ({"parallel": {"layers": 1}}, rungway.SpecError, "did you mean 'layer'"),
        ({"optimizer": sgd(network().parameters())}, TypeError, "function that builds one"),
        ({"loss": torch.nn.MSELoss()}, TypeError, "whole batch"),
        ({"precision": "half"}, ValueError, "one of float32"),
        ({"clip_norm": -1}, ValueError, "above 0"),
    ],
)
def test_a_bad_argument_names_the_fix(changes, error, words):
    with pytest.raises(error, match=words):
        rungway.parallelize(network(), **{"optimizer": sgd, "loss": cross_entropy} | changes)


def test_one_process_evaluates_ragged_batches_and_loads_its_own_state():
    own_loops.evaluations("auto")
    own_loops.own_checkpoints("auto")


@pytest.mark.slow
def test_two_ranks_do_too_and_refuse_what_would_be_wrong():
    on_ranks(2, own_loops.without_a_service)
