import time

import torch
from transformers import Trainer, TrainingArguments

from rungway.huggingface import RungwayCallback


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))

    def forward(self, inputs, labels):
        time.sleep(0.02)
        return {"loss": self.net(inputs).sub(labels).square().mean()}


def main(trial):
    rows = [{"inputs": row, "labels": torch.ones(1)} for row in torch.randn(12, 3)]
    arguments = TrainingArguments(
        "out",
        learning_rate=trial.params["lr"],
        num_train_epochs=6,
        per_device_train_batch_size=4,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    callback = RungwayCallback(trial)
    trainer = Trainer(Net(), arguments, None, rows, rows, callbacks=[callback])
    trainer.train(resume_from_checkpoint=callback.checkpoint_for(trainer))
