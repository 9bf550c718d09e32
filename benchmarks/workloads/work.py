"""What is trained. Rungway and Ray Tune run this same code, and it times itself."""

import functools
import gzip
import os
import time
from pathlib import Path
from typing import Any

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def note(*fields: object) -> None:
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(" ".join(map(str, (os.getpid(), *fields))) + "\n")


@functools.cache
def note_first_trial() -> None:
    note("start", time.time())


class Nothing:
    """Trains nothing, so that all the time is the tool's own."""

    def __init__(self, params: dict[str, Any]) -> None:
        note_first_trial()
        self.x = params["x"]

    def step(self, step: int) -> float:
        return float(self.x + 1 / step)

    def state_dict(self) -> dict[str, Any]:
        return {"x": self.x}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.x = state["x"]


@functools.cache
def fashion_mnist(part: str, count: int) -> tuple[Any, Any]:
    import torch

    def read(name: str, header: int) -> Any:
        content = bytearray(gzip.decompress((FASHION_MNIST / name).read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header)

    images = read(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 784)[:count].float() / 255
    return images, read(f"{part}-labels-idx1-ubyte.gz", 8)[:count].long()


class Fashion:
    """A 784-256-10 MLP under Adam. A step is an epoch of 10,000 images, and 2,000 to validate."""

    def __init__(self, params: dict[str, Any]) -> None:
        import torch
        from torch import nn

        self.name = params["x"]
        self.images, self.labels = fashion_mnist("train", 12_000)
        self.model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=10 ** (3 * params["x"] - 4))

    def step(self, step: int) -> float:
        import torch
        from torch.nn.functional import cross_entropy

        started = time.time()
        for batch in torch.split(torch.randperm(10_000), 128):
            self.optimizer.zero_grad()
            cross_entropy(self.model(self.images[batch]), self.labels[batch]).backward()
            self.optimizer.step()
        with torch.no_grad():
            loss = cross_entropy(self.model(self.images[10_000:]), self.labels[10_000:]).item()
        note("step", started, time.time(), self.name, step)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


WORKLOADS = {"nothing": Nothing, "fashion": Fashion}
