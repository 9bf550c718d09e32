"""A 784-256-10 MLP under SGD on Fashion-MNIST: 10,000 images to train, and 5,000 to validate."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from work import fashion_mnist

import rungway


def main(trial: rungway.Trial) -> None:
    params, (images, labels) = trial.params, fashion_mnist("train", 15_000)
    hidden = (nn.Linear(784, 256), nn.ReLU(), nn.Dropout(params["dropout"]))
    model = nn.Sequential(*hidden, nn.Linear(256, 10))
    optimizer = torch.optim.SGD(
        model.parameters(), params["lr"], momentum=0.9, weight_decay=params["weight_decay"]
    )
    trial.track(model=model, optimizer=optimizer)
    for _ in trial.steps():
        model.train()
        for batch in torch.split(torch.randperm(10_000), 128):
            optimizer.zero_grad()
            cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            trial.report(val_loss=cross_entropy(model.eval()(images[10_000:]), labels[10_000:]))
    images, labels = fashion_mnist("t10k", 10_000)
    with torch.no_grad():
        trial.report(test_accuracy=100 * (model(images).argmax(1) == labels).float().mean())
