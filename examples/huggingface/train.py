"""Fine-tunes the last block of distilgpt2 on the docstrings of Python's `argparse` module."""

import argparse
import inspect

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from rungway.huggingface import RungwayCallback

MODEL = "distilbert/distilgpt2"


def passages(count, length=32):
    classes = inspect.getmembers(argparse, inspect.isclass)
    text = "\n".join(inspect.getdoc(each) or "" for _, each in classes)
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True).input_ids
    parts = [tokens[start : start + length] for start in range(0, count * length, length)]
    return [{"input_ids": part, "labels": part} for part in parts]


def main(trial):
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)
    data = passages(10)
    arguments = TrainingArguments(
        output_dir="output",
        learning_rate=trial.params["lr"],
        weight_decay=trial.params["weight_decay"],
        num_train_epochs=2,
        per_device_train_batch_size=2,
        seed=trial.seed,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=trial.device == "cpu",
    )
    callback = RungwayCallback(trial)
    trainer = Trainer(
        model, arguments, train_dataset=data[:8], eval_dataset=data[8:], callbacks=[callback]
    )
    trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))
