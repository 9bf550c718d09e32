import time

import lightning
import torch

from rungway.lightning import RungwayCallback


class Net(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.net = lr, torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))

    def training_step(self, batch):
        time.sleep(0.02)
        return self.net(batch).sub(1).square().mean()

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def main(trial):
    loader = torch.utils.data.DataLoader(torch.randn(12, 3), 4, shuffle=True)
    stopping = lightning.pytorch.callbacks.EarlyStopping("loss", patience=99)
    trainer = lightning.Trainer(
        callbacks=[RungwayCallback(trial), stopping],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Net(trial.params["lr"]), loader, loader)
