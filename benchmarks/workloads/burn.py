"""A trial that computes for a part of each step and sleeps for the rest, in two forms."""

import time

import rungway


def step() -> None:
    sum(number * number for number in range(1_000_000))
    time.sleep(0.02)


def main(trial: rungway.Trial) -> None:
    for _ in trial.steps():
        step()
        trial.report(val_loss=1)


if __name__ == "__main__":
    for _ in range(27):
        step()
        print("rungway: val_loss=1")
