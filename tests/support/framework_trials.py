"""Small Lightning and Hugging Face trials, for any device and any number of ranks."""

import functools
import importlib

import torch
from torch.utils.data import DataLoader

PBT = {"scheduler": {"name": "pbt", "population": 2, "interval": 1, "mutate": "x"}, "limits": {}}
ROWS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


def layers():
    norm, dropout = torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.2)
    return torch.nn.Sequential(
        torch.nn.Linear(4, 6, bias=False), norm, dropout, torch.nn.Linear(6, 1)
    )


@functools.cache
def module_of(package="lightning.pytorch"):
    class Net(importlib.import_module(package).LightningModule):
        def __init__(self, lr=0.1, sync_dist=True):
            super().__init__()
            self.layers, self.lr, self.sync_dist = layers(), lr, sync_dist
            self.seen = []

        def error(self, batch):
            return (self.layers(batch).float() - batch[:, :1]).square().mean()

        def train_dataloader(self):
            return DataLoader(ROWS, 3, shuffle=True)

        def val_dataloader(self):
            return DataLoader(ROWS, 6)

        test_dataloader = val_dataloader

        def training_step(self, batch):
            self.seen += [batch[:, 0].detach()]
            return self.error(batch)

        def validation_step(self, batch):
            self.log("loss", self.error(batch), sync_dist=self.sync_dist)
            self.log("lr", self.optimizers().param_groups[0]["lr"], sync_dist=True)

        def test_step(self, batch):
            self.log("test", self.error(batch), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.lr)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    return Net


def trainer_of(*callbacks, package="lightning.pytorch", **options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    kind = importlib.import_module(package).Trainer
    return kind(callbacks=list(callbacks), **dict.fromkeys(quiet, False) | options)


def fit(trial, *callbacks, package="lightning.pytorch", module=None, **options):
    from rungway.lightning import RungwayCallback

    module = module or module_of(package)(trial.params["x"])
    options.setdefault("accelerator", trial.device)
    trainer = trainer_of(RungwayCallback(trial), *callbacks, package=package, **options)
    trainer.fit(module)
    trial.report(updates=trainer.global_step)
    return trainer


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, inputs, labels):
        return {"loss": (self.layers(inputs).float() - labels).square().mean()}


def train(trial, data=list, **options):
    from transformers import Trainer, TrainingArguments

    from rungway.huggingface import RungwayCallback

    defaults = {"num_train_epochs": 2, "save_strategy": "no", "per_device_train_batch_size": 3}
    defaults |= {"use_cpu": trial.device == "cpu", "disable_tqdm": True, "output_dir": "out"}
    arguments = TrainingArguments(learning_rate=trial.params["x"], **defaults | options)
    rows = [{"inputs": row, "labels": row[:1]} for row in ROWS]
    trainer = Trainer(Regressor(), arguments, None, data(rows), rows)
    trainer.train(resume_from_checkpoint=RungwayCallback(trial).checkpoint_for(trainer))
    trial.report(updates=trainer.state.global_step)
    return trainer
