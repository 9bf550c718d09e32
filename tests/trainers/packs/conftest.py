import threading

import pytest
import torch
from packing import Searches

from rungway.trainers.packs.channel import PackChannel
from rungway.trainers.packs.stack import Stack


@pytest.fixture(autouse=True)
def patient_packs(monkeypatch):
    """A pack that waits for jobs waits until they come, so that no delay changes its size."""
    exchange = PackChannel.exchange

    def patiently(channel, timeout):
        waiting = threading.Thread(target=exchange, args=[channel, timeout and 60], daemon=True)
        waiting.start()
        # A channel that is over answers no more.
        while waiting.is_alive() and channel._thread.is_alive():
            waiting.join(0.01)

    monkeypatch.setattr(PackChannel, "exchange", patiently)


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
        sizes.append(len(stack.members))
        train(stack, *arguments)

    monkeypatch.setattr(Stack, "train", counted)
    return sizes
