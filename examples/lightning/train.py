"""A LightningModule that knows nothing of Rungway, and the callback that tunes it."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

from rungway.lightning import RungwayCallback


class Classifier(lightning.LightningModule):
    def __init__(self, lr, dropout):
        super().__init__()
        self.lr = lr
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(64, 64),
            torch.nn.ReLU(),
            torch.nn.Dropout(dropout),
            torch.nn.Linear(64, 10),
        )

    def training_step(self, batch):
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [schedule]


def main(trial):
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    train, val = random_split(digits, [0.8, 0.2], torch.Generator().manual_seed(trial.data_seed))
    trainer = lightning.Trainer(
        max_epochs=trial.max_steps,
        callbacks=[RungwayCallback(trial)],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    loaders = DataLoader(train, batch_size=128, shuffle=True), DataLoader(val, batch_size=512)
    trainer.fit(Classifier(**trial.params), *loaders)
