"""Trains a small Llama to predict the bytes of Python's `argparse` module, a line at a time."""

import argparse
import inspect

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup


def collate(lines):
    tokens = [torch.tensor(list(line.encode())) for line in lines]
    labels = pad_sequence(tokens, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": (labels >= 0).long(),
        "labels": labels,
    }


def build(params):
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=params["width"],
        intermediate_size=2 * params["width"],
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return LlamaForCausalLM(config)


def main(trial):
    lines = [line.strip() for line in inspect.getsource(argparse).splitlines()]
    lines = [line for line in lines if len(line) > 10][::5]
    train_loader = DataLoader(lines[64:], 32, shuffle=True, collate_fn=collate)
    val_loader = DataLoader(lines[:64], 32, collate_fn=collate)

    trainer = trial.parallelize(
        build(trial.params),
        optimizer=lambda weights: torch.optim.AdamW(weights, trial.params["lr"]),
        loss=lambda outputs, batch: outputs.loss,
        clip_norm=1.0,
    )
    updates = trial.max_steps * len(train_loader)
    schedule = get_cosine_schedule_with_warmup(trainer.optimizer, trial.params["warmup"], updates)
    trial.track(schedule=schedule)
    for _ in trial.steps():
        for batch in train_loader:
            trainer.step(batch)
            schedule.step()
        trial.report(val_loss=trainer.evaluate(val_loader))
