"""Trains a U-Net to find a disc in a noisy image."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


def discs(count, size):
    places = torch.linspace(0, 1, size)
    row, column, radius = torch.rand(3, count, 1, 1)
    masks = torch.hypot(places[:, None] - row, places - column) < 0.2 + 0.3 * radius
    return TensorDataset(masks[:, None] + torch.randn(count, 1, size, size), masks.long())


def load(params):
    return discs(64, params["size"]), discs(16, params["size"])


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(2, outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down = block(1, width)
        self.middle = block(width, 2 * width)
        self.widen = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.up = block(2 * width, width)
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, images):
        skip = self.down(images)
        coarse = self.middle(functional.max_pool2d(skip, 2))
        return self.head(self.up(torch.cat([skip, self.widen(coarse)], dim=1)))


def main(trial):
    training, validation = trial.data(load)
    trainer = trial.parallelize(
        UNet(trial.params["width"]),
        optimizer=lambda weights: torch.optim.Adam(weights, trial.params["lr"]),
        loss=lambda logits, batch: functional.cross_entropy(logits, batch[1]),
    )
    for _ in trial.steps():
        for batch in DataLoader(training, 8, shuffle=True):
            trainer.step(batch)
        both = either = 0
        for batch in DataLoader(validation, 8):
            found = trainer.predict(batch).argmax(1).cpu()
            both += (found & batch[1]).sum()
            either += (found | batch[1]).sum()
        trial.report(val_iou=both / either)
