"""The no-op trial, with the import and the optimizer that nearly every real function has."""

import on_rungway
import torch

import rungway


def main(trial: rungway.Trial) -> None:
    torch.optim.Adam(torch.nn.Linear(1, 1).parameters()).step()
    on_rungway.main(trial)
