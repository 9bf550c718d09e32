"""A training loop, and a league's member. Steps sleep, so that a search can be paused midway."""

import time

import torch


def build(trial):
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), trial.params["lr"], momentum=0.5)
    trial.track(model=model, optimizer=optimizer)
    return model, optimizer


def update(model, optimizer):
    loss = model(torch.randn(8, 3)).sub(1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.05)
    return loss.item()


def main(trial):
    model, optimizer = build(trial)
    log = trial.checkpoint_dir / "steps.txt"
    for step in trial.steps():
        with log.open("a") as file:
            file.write(f"{step}\n")
        print("step", step)
        trial.report(loss=update(model, optimizer), lines=len(log.read_text().split()))


def member(trial):
    model, optimizer = build(trial)
    rival = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))
    for _ in trial.steps():
        trial.report(loss=update(model, optimizer))
        if opponent := trial.opponent():
            opponent.load(model=rival)
            wins = 9 if model[1].bias > rival[1].bias else 1
            trial.report_match(opponent, wins=wins, losses=10 - wins)
