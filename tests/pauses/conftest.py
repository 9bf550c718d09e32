import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def quiet_on_one_thread(caplog):
    for package in ("lightning.pytorch", "pytorch_lightning"):
        caplog.set_level(logging.ERROR, package)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
