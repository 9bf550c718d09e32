"""A training loop of your own. `track`, `steps` and `report` are all that it needs."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import rungway

# A worker imports this module once, so its trials share the data.
IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))
IMAGES = IMAGES.float() / 16


def main(trial: rungway.Trial) -> None:
    order = torch.randperm(len(LABELS), generator=torch.Generator().manual_seed(trial.data_seed))
    validation, training = order[:360], order[360:]
    images, labels = IMAGES.to(trial.device), LABELS.to(trial.device)

    width = trial.params["width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to(trial.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.params["lr"])
    trial.track(model=model, optimizer=optimizer)

    for _ in trial.steps():
        for batch in training[torch.randperm(len(training))].split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            outputs = model(images[validation])
        trial.report(val_loss=nn.functional.cross_entropy(outputs, labels[validation]))
