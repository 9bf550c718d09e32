"""One trial of the `finetune` recipe: its numbers beside PEFT's, its pauses and its files."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from finetuning import (
    ROWS,
    assert_same_losses,
    load_base,
    local,
    loss_of,
    peft_alone,
    settings,
    trainer_for,
    write,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from rungway.trainers.common.errors import LoadError
from rungway.trainers.recipes.finetune import shared_base
from rungway.trainers.recipes.finetune.adapter import Adapter
from rungway.trainers.recipes.finetune.merging import merge
from rungway.trainers.recipes.finetune.passes import AdaptedModel, MicroBatch
from rungway.trainers.recipes.finetune.schedule import Schedule

slow = pytest.mark.slow
PBT = {"scheduler": {"name": "pbt", "population": 2, "interval": 1, "mutate": ["lr"]}, "limits": {}}
PBT["space"] = {"lr": {"type": "float", "low": 0, "high": 1}}


def completed(run, *stops):
    metrics = run.train(*stops or [3])
    assert run.outcomes[-1] == "completed", run.endings[-1]
    return metrics


@pytest.mark.parametrize(
    ("kind", "rows", "is_unpadded"),
    [
        ("llama", "chats", True),
        pytest.param("gpt2", "text", True, marks=slow),
        *(
            pytest.param(kind, "completions", True, marks=slow)
            for kind in ("mistral", "qwen3", "gemma3_text", "mixtral", "phi3", "gpt_neox", "opt")
        ),
        *(
            pytest.param(kind, "completions", False, marks=slow)
            for kind in ("gemma2", "falcon", "bloom", "lfm2")
        ),
        *(
            pytest.param(kind, "labels", kind != "deberta-v2", marks=slow)
            for kind in (
                "llama",
                "gpt2",
                "bert",
                "roberta",
                "distilbert",
                "deberta-v2",
                "modernbert",
            )
        ),
    ],
)
def test_the_losses_are_pefts_and_peft_loads_the_checkpoint(tmp_path, kind, rows, is_unpadded):
    run = local(tmp_path, settings(tmp_path, kind, rows), lr=0.003, clip_norm=1, lora_rank=3)
    metrics, trainer = completed(run), run.runner.function
    assert trainer.shared.model.unpads == is_unpadded, trainer.shared.why_padded
    assert_same_losses(metrics, peft_alone(trainer, run.params, *run.seeds))
    assert metrics[1]["val_loss"] != pytest.approx(metrics[3]["val_loss"], rel=1e-3)

    examples, held = trainer.corpus.examples, trainer.corpus.split(3, run.seeds[1])[1]
    merge(run.checkpoint, merged := tmp_path / "merged")
    auto = hf.AutoModelForSequenceClassification if rows == "labels" else hf.AutoModelForCausalLM
    adapted = peft.PeftModel.from_pretrained(load_base(trainer), run.checkpoint)
    for model in (adapted, auto.from_pretrained(merged)):
        loss, count = loss_of(model, examples, held)
        assert loss.item() / count == pytest.approx(metrics[3]["val_loss"], rel=1e-4)
    if rows == "labels":
        batch = examples.batch(held)
        hits = adapted(**batch).logits.argmax(1) == batch["labels"]
        assert metrics[3]["val_accuracy"] == hits.double().mean().item()


def test_a_pause_changes_nothing_and_a_checkpoint_holds_no_base(tmp_path):
    keys, params = settings(tmp_path), {"lora_dropout": 0.3, "lr_schedule": "cosine"}
    straight, paused = (local(tmp_path, keys, **params) for _ in range(2))
    assert completed(paused, 1, 2, 3) == completed(straight)
    assert straight.metrics != completed(local(tmp_path, keys, lr_schedule="cosine"))
    files = {path.name: path.read_bytes() for path in paused.checkpoint.iterdir()}
    own = {"adapter_model.safetensors", "adapter_config.json", "optimizer.pt", "progress.pt"}
    assert files.keys() == own | {".rungway.pkl", ".rungway-checksums.json"}
    for name in own - {"progress.pt"}:
        assert files[name] == (straight.checkpoint / name).read_bytes(), name
    config = json.loads(files["adapter_config.json"])
    assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (8, 16, 0.3)
    assert len(config["target_modules"]) == 7 and "q_proj" in config["target_modules"]


@slow
def test_dropout_has_the_gradients_of_its_own_forward_pass(tmp_path):
    trainer = trainer_for(tmp_path, settings(tmp_path, "gpt2"))
    adapter = Adapter(trainer.targets, {"lora_dropout": 0.5}, 0, torch.device("cpu"))
    directions = [torch.randn_like(weight) for weight in adapter.weights.values()]
    batches = [MicroBatch(adapter, np.arange(3), 1, dropout_seed=5)]

    def loss_after(distance):
        for weight, direction in zip(adapter.weights.values(), directions, strict=True):
            weight.data += distance * direction
            weight.grad = None
        return trainer.shared.model.run(trainer.corpus.examples, batches)[0][0].item()

    loss_after(0.05)
    pairs = zip(adapter.weights.values(), directions, strict=True)
    slope = sum((weight.grad * direction).sum().item() for weight, direction in pairs)
    assert (loss_after(1e-6) - loss_after(-2e-6)) / 2e-6 == pytest.approx(slope, rel=1e-5)


@slow
def test_a_clone_starts_from_its_parents_model_with_its_own_settings(tmp_path):
    run = local(tmp_path, settings(tmp_path) | PBT, lora_targets="q_proj, v_proj")
    parent = run.train(1)[1]
    run.clone(lr=0.0, lora_alpha=40, batch_size=3, lora_dropout=0.1)
    metrics = completed(run)
    assert metrics[3]["val_loss"] == pytest.approx(parent["val_loss"], rel=1e-6)
    assert torch.load(run.checkpoint / "progress.pt")["examples"] == 22
    config = json.loads((run.checkpoint / "adapter_config.json").read_text())
    assert (config["lora_alpha"], config["target_modules"]) == (40, ["q_proj", "v_proj"])


@given(
    st.integers(1, 30),
    st.floats(0.05, 3),
    st.integers(1, 12),
    st.lists(st.integers(1, 40), max_size=3),
)
def test_the_steps_cover_the_epochs_once_whatever_the_batch_sizes(rows, epochs, steps, sizes):
    def trained(max_steps, sizes):
        batches = []
        for step in range(1, max_steps + 1):
            params = {"batch_size": sizes[step % len(sizes)], "lr_schedule": "linear"}
            schedule = Schedule(np.arange(rows), epochs, max_steps, params, 7)
            batches += schedule.updates(step, sum(len(each.indices) for each in batches))
            done = sum(len(each.indices) for each in batches)
            assert 0 <= done - step * schedule.examples_a_step + 1e-9 < max(sizes)
        assert all(0 < each.rate_factor <= 1 for each in batches)
        return [each.indices.tolist() for each in batches]

    order = [row for batch in trained(steps, [4, *sizes]) for row in batch]
    assert len(order) == max(round(epochs * rows), 1)
    for start in range(0, len(order), rows):
        assert len(set(order[start : start + rows])) == len(order[start : start + rows])
    assert trained(steps, [4]) == trained(1, [4])
    assert [row for batch in trained(1, [4]) for row in batch] == order


@slow
def test_padding_and_the_logits_of_prompts_cost_nothing(tmp_path):
    rows = [{"prompt": "red " * count, "completion": "sky"} for count in (40, 1, 2, 3, 4)]
    trainer = trainer_for(tmp_path, settings(tmp_path, data=write(tmp_path / "d.jsonl", rows)))
    adapter = Adapter(trainer.targets, {}, 0, torch.device("cpu"))

    def operations(*batches, model=trainer.shared.model):
        with FlopCounterMode(display=False) as counter:
            for indices in batches:
                model.logits(trainer.corpus.examples, [MicroBatch(adapter, np.array(indices))])
        counts = counter.get_flop_counts()
        products = counts["Global"][torch.ops.aten.mm]
        return products, sum(counts["LlamaForCausalLM.lm_head"].values())

    assert operations([0, 1, 2]) == operations([0], [1], [2])
    assert operations([0])[1] == operations([1])[1]
    padded = AdaptedModel(trainer.targets, unpads=False)
    assert operations([0, 1, 2], model=padded)[0] > 2 * operations([0, 1, 2])[0]


@slow
def test_a_batch_that_does_not_fit_is_accumulated(tmp_path, monkeypatch):
    keys, run = settings(tmp_path), AdaptedModel.run
    whole = completed(local(tmp_path, keys))

    def cramped(model, examples, batches):
        sums = run(model, examples, batches)  # It has left gradients by the time that it fails.
        if sum(examples.lengths[each.indices].sum() for each in batches) > 24:
            raise torch.OutOfMemoryError
        return sums

    monkeypatch.setattr(AdaptedModel, "run", cramped)
    assert_same_losses(completed(parted := local(tmp_path, keys)), whole, 1e-6)
    assert parted.runner.function.shared.pass_tokens <= shared_base._PASS_TOKENS["cpu"] // 32


@slow
def test_bfloat16_is_close_and_keeps_the_adapter_in_float32(tmp_path):
    exact = completed(local(tmp_path, settings(tmp_path), lr=0.001))
    run = local(tmp_path, settings(tmp_path, precision="bfloat16"), lr=0.001)
    assert_same_losses(completed(run), exact, 0.05)
    assert run.runner.function.shared.model.unpads
    assert {each.dtype for each in peft.load_peft_weights(run.checkpoint).values()} == {
        torch.float32
    }


@slow
def test_the_users_metric_gets_a_peft_model_and_cannot_harm_the_base(tmp_path):
    plain = completed(local(tmp_path, settings(tmp_path)))
    keys = settings(tmp_path, metrics="finetuning:count_rows") | {"metric": "logit"}
    metrics = completed(run := local(tmp_path, keys))
    assert_same_losses(metrics, plain, 0)
    trainer = run.runner.function
    first = ROWS["completions"][trainer.corpus.split(3, run.seeds[1])[1][0]]["prompt"]
    inputs = hf.AutoTokenizer.from_pretrained(tmp_path / "llama")(first, return_tensors="pt")
    logits = peft.PeftModel.from_pretrained(load_base(trainer), run.checkpoint)(**inputs).logits
    assert metrics[3]["logit"] == pytest.approx(logits[0, 0, 0].item()) and metrics[3]["rows"] == 3


@slow
def test_data_that_changes_during_a_search_is_warned_of(tmp_path):
    (first := local(tmp_path, keys := settings(tmp_path))).train(1)
    write(tmp_path / "completions.jsonl", ROWS["completions"][:-1])
    first.runner.function = trainer_for(tmp_path, keys)
    first.train(2)
    assert "warnings" not in first.reports[0]
    assert "the data has changed" in first.reports[1]["warnings"][0]


@slow
@pytest.mark.parametrize(
    ("params", "said"),
    [
        ({"lora_targets": ["q_proj", "c_attn"]}, "no layer 'c_attn', but q_proj, k_proj"),
        ({"lora_targets": []}, "lora_targets must be"),
        ({"lora_rank": 2.5}, "lora_rank must be a whole number"),
        ({"lora_dropout": 1}, "lora_dropout must be a number of 0 or more and below 1"),
        ({"lora_alpha": 0}, "lora_alpha must be above 0"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
    ],
)
def test_a_bad_parameter_is_named(tmp_path, params, said):
    (run := local(tmp_path, settings(tmp_path), **params)).train(1)
    assert run.outcomes == ["failed"] and said in run.error


@slow
def test_a_model_that_cannot_do_the_task_is_refused_before_any_trial(tmp_path):
    with pytest.raises(LoadError, match="reads in both directions"):
        trainer_for(tmp_path, settings(tmp_path, "bert"))
    with pytest.raises(LoadError, match="only rows with a `label` have a `val_accuracy`"):
        trainer_for(tmp_path, settings(tmp_path) | {"metric": "val_accuracy"})
    with pytest.raises(LoadError, match="takes 2048 tokens at most"):
        trainer_for(tmp_path, settings(tmp_path, max_length=5000))
    for path in (tmp_path / "llama").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(LoadError, match="tokenizer"):
        trainer_for(tmp_path, settings(tmp_path))
