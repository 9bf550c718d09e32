import pytest
import torch
from packing import Searches

from rungway.trainers.packs.stack import Stack


@pytest.fixture
def searches(tmp_path):
    threads, made = torch.get_num_threads(), Searches(tmp_path)
    torch.set_num_threads(1)
    yield made
    torch.set_num_threads(threads)
    made.harness.close()


@pytest.fixture
def fused(monkeypatch):
    """How many members each fused update had."""
    sizes, train = [], Stack.train

    def counted(stack, *arguments):
        sizes.append(len(stack.seated))
        train(stack, *arguments)

    monkeypatch.setattr(Stack, "train", counted)
    return sizes
