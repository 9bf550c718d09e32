"""The Trainer's options and callbacks, straight and with a pause after every step."""

import dataclasses
import os

import peft
import pytest
import torch
import transformers
from pausing import Run, assert_pauses_change_nothing
from transformers import Trainer, TrainingArguments

from rungway.huggingface import RungwayCallback

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.randint(16, (14, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt(width=8):
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=width, n_layer=1, n_head=1
    )
    return transformers.GPT2LMHeadModel(config)


def train(trial, model=gpt, kind=Trainer, given=None, **options):
    defaults = {"num_train_epochs": 2, "save_strategy": "no", "per_device_train_batch_size": 2}
    defaults |= {"use_cpu": trial.device == "cpu", "disable_tqdm": True, "output_dir": "out"}
    arguments = TrainingArguments(learning_rate=trial.params["x"], **defaults | options)
    parts = {"model": model(), "train_dataset": ROWS, "eval_dataset": ROWS[:4]} | (given or {})
    trainer, callback = kind(args=arguments, **parts), RungwayCallback(trial)
    outcome = trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))
    trial.report(mean_loss=outcome.training_loss, logged=len(trainer.state.log_history))
    return trainer


class Masking:
    """Draws random numbers, as the collator for masked language models does."""

    def __init__(self, generator=None):
        self.generator = generator

    def __call__(self, rows):
        tokens = torch.stack([row["input_ids"] for row in rows])
        kept = torch.rand(tokens.shape, generator=self.generator) > 0.3
        return {"input_ids": tokens * kept, "labels": tokens}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (ROWS[index] for index in torch.randperm(len(ROWS)).tolist() * 2)


class Nudging(transformers.TrainerCallback):
    def __init__(self):
        self.epochs = 0

    def on_train_begin(self, args, state, control, model, **parts):
        self.first = model.transformer.ln_f.bias.detach().clone()

    def on_epoch_begin(self, args, state, control, model, **parts):
        self.epochs += 1
        model.transformer.ln_f.bias.data += 0.1 * self.epochs + self.first


class Counting(Trainer):
    batches = 0

    def training_step(self, *arguments):
        self.batches += 1
        return super().training_step(*arguments)

    def log(self, logs, *arguments):
        super().log(logs | {"batches": self.batches}, *arguments)


BEST = {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch"}
BY_STEPS = BEST | {
    "eval_strategy": "steps",
    "save_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
}
PLATEAU = {"eval_strategy": "epoch", "metric_for_best_model": "loss"}
OPTIONS = {
    "accumulating": {"gradient_accumulation_steps": 2, "logging_steps": 1, "warmup_steps": 2},
    "by updates": {"max_steps": 17, "max_grad_norm": 0.1, "weight_decay": 0.1},
    "adafactor": {
        "optim": "adafactor",
        "lr_scheduler_type": "cosine",
        "label_smoothing_factor": 0.1,
    },
    "rmsprop": {
        "optim": "rmsprop",
        "lr_scheduler_type": "inverse_sqrt",
        "dataloader_drop_last": True,
        "per_device_eval_batch_size": 2,
    },
    "plateau": PLATEAU
    | {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
    },
    "greedy": PLATEAU | {"lr_scheduler_type": "greedy", "lr_scheduler_kwargs": {"patience": 0}},
    "bfloat16": {"bf16": True, "full_determinism": True},
    "recomputing": {"gradient_checkpointing": True, "neftune_noise_alpha": 5},
    "counting tokens": {"include_num_input_tokens_seen": "all", "skip_memory_metrics": False},
    "evaluating first": {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 3},
    "evaluating late": {"eval_strategy": "epoch", "eval_delay": 2, "logging_first_step": True},
    "no skipping": {"ignore_data_skip": True, "data_seed": 3},
    "by length": {"train_sampling_strategy": "group_by_length"},
    "in order": {"train_sampling_strategy": "sequential", "auto_find_batch_size": True},
    "best by epochs": BEST | {"save_total_limit": 1},
    "best by steps": BY_STEPS | {"save_only_model": True},
    "only the best": BY_STEPS | {"save_strategy": "best", "metric_for_best_model": "loss"},
    "logging to TensorBoard": {"report_to": "tensorboard", "disable_tqdm": False},
    "saving on a signal": {"enable_jit_checkpoint": True},
    "workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
}
GIVEN = {
    "a random collator": lambda: {"data_collator": Masking()},
    "a seeded collator": lambda: {"data_collator": Masking(torch.Generator().manual_seed(1))},
    "a callback with attributes": lambda: {"callbacks": [Nudging()]},
    "model_init": lambda: {"model": None, "model_init": lambda: gpt()},
    "two validation sets": lambda: {"eval_dataset": {"a": ROWS[:2], "b": ROWS[2:4]}},
    "an adapter": lambda: {"model": peft.get_peft_model(gpt(), peft.LoraConfig(lora_dropout=0.2))},
}


def same(tmp_path, main, **changes):
    paused = assert_pauses_change_nothing(tmp_path, main, **{"metric": "eval_loss"} | changes)
    assert not paused.warned("pickled") and not paused.warned("training goes on after")
    return paused


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option(tmp_path, name):
    same(tmp_path, lambda trial: train(trial, given={"data_collator": Masking()}, **OPTIONS[name]))


def test_the_options_that_were_gone_through_are_all_that_there_are():
    """A new one may hold state. Try it above, or say here why it holds none."""
    tried = {name for options in OPTIONS.values() for name in options}
    stateless = (
        *("output_dir", "per_device_", "num_train_epochs", "learning_rate", "adam_", "optim_"),
        *("seed", "use_cpu", "tf32", "bf16_", "fp16", "use_", "liger_", "torch_", "average_tokens"),
        *("activation_checkpointing", "gradient_checkpointing_kwargs", "accelerator_config"),
        *("log_", "logging_", "run_name", "project", "trackio_", "debug", "do_", "hub_", "push_"),
        *(
            "eval_",
            "batch_eval_",
            "include_for_",
            "prediction_",
            "greater_is_better",
            "label_names",
        ),
        *("dataloader_", "remove_unused_", "length_column_", "resume_from_", "save_on_each_node"),
        *("ddp_", "local_rank", "parallelism_config"),
    )
    elsewhere = {"restore_callback_states_from_checkpoint", "fsdp", "fsdp_config", "deepspeed"}
    names = {field.name for field in dataclasses.fields(TrainingArguments)} - tried - elsewhere
    assert [name for name in names if not name.startswith(stateless)] == []


@pytest.mark.parametrize("name", GIVEN)
def test_a_part(tmp_path, name):
    metric = "eval_a_loss" if "two" in name else "eval_loss"
    same(tmp_path, lambda trial: train(trial, given=GIVEN[name]()), metric=metric)


def test_a_subclass_keeps_its_counters(tmp_path):
    assert same(tmp_path, lambda trial: train(trial, kind=Counting)).last["batches"] == 14


@pytest.mark.parametrize("updates", [12, 24])
def test_a_stream_is_replayed_until_it_has_run_out(tmp_path, updates):
    def main(trial):
        train(trial, given={"train_dataset": Stream()}, max_steps=updates)

    paused = same(tmp_path, main, resumes=updates == 12)
    assert paused.warned("epochs end before their length") == (updates == 24)


class Climbing(torch.nn.Module):
    """Each update adds 1 to w. The validation loss is least at w = 3, and a test set's is 0."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))

    def forward(self, input_ids, labels):
        validation = (1 + (self.w - 3).abs()) * input_ids.any()
        return {"loss": -self.w if self.training else validation}


PLAIN = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 12}
TEST_SET = [{"input_ids": torch.zeros(1), "labels": torch.zeros(1)}]
STEPS = {"metric": "eval_loss", "params": {"x": 1.0}}


@pytest.mark.parametrize("options", [BEST, BY_STEPS, BY_STEPS | {"eval_steps": 3, "save_steps": 6}])
def test_the_best_model_outlasts_a_pause_and_is_ranked_by_its_own_value(tmp_path, options):
    paused = same(tmp_path, lambda trial: train(trial, Climbing, **PLAIN | options), **STEPS)
    assert (paused.last["eval_loss"], paused.states()["model"]["w"]) == (1, 3)


@pytest.mark.parametrize("restores", [False, True])
def test_early_stopping_counts_across_pauses(tmp_path, restores):
    def main(trial):
        given = {"callbacks": [transformers.EarlyStoppingCallback(3)]}
        options = BY_STEPS | {"restore_callback_states_from_checkpoint": restores}
        trial.report(
            updates=train(trial, Climbing, given=given, **PLAIN | options).state.global_step
        )

    assert same(tmp_path, main, **STEPS).last.items() >= {"eval_loss": 1, "updates": 8}.items()


def test_a_test_score_is_never_ranked_unless_it_is_reported_by_hand(tmp_path):
    class Peeking(transformers.TrainerCallback):
        def on_epoch_end(self, *arguments, **parts):
            trainers[-1].evaluate(TEST_SET)

    class Known(Trainer):
        def train(self, **options):
            trainers.append(self)
            self.evaluate()
            return super().train(**options)

    def main(trial):
        trainer = train(trial, Climbing, Known, {"callbacks": [Peeking()]}, **PLAIN)
        score = trainer.evaluate(TEST_SET)["eval_loss"]
        trainer.evaluate(TEST_SET, metric_key_prefix="test")
        trial.report(**{"eval_loss": score} if trial.params.get("by_hand") else {})

    trainers = []
    run = Run(tmp_path, main, **STEPS).straight()
    assert [metrics["eval_loss"] for metrics in run.metrics.values()] == [1, 4, 7, 10]
    assert run.last["test_loss"] == 0 and run.warnings == []
    run = Run(tmp_path, main, metric="eval_loss", params={"x": 1.0, "by_hand": True}).straight()
    assert run.last["eval_loss"] == 0 and run.warned("a report after the loop replaces")


def test_a_stop_between_evaluations_is_followed_by_one(tmp_path):
    class Stopping(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **parts):
            control.should_training_stop |= state.global_step == 5

    def main(trial):
        train(trial, Climbing, given={"callbacks": [Stopping()]}, **PLAIN)

    assert same(tmp_path, main, **STEPS).last["eval_loss"] == 3


def test_a_clone_finds_its_parents_best_model_by_an_absolute_path(tmp_path):
    def main(trial):
        train(trial, Climbing, output_dir=os.path.abspath("out"), **PLAIN | BY_STEPS)

    population = {"name": "pbt", "population": 2, "interval": 1, "mutate": "x"}
    run = Run(tmp_path, main, scheduler=population, limits={}, **STEPS).train(2)
    run.clone(x=0.5)
    assert (run.straight().last["eval_loss"], run.states()["model"]["w"]) == (1, 3)
