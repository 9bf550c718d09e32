"""Unchanged models on a device: their numbers, their waits, and their calls in NCCL's order."""

import re

import pytest
from architectures import Training
from nccl_model import replay
from pretend_gangs import train_models_in_turn

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "parallel"),
    [("llama", {"layer": 2, "tensor": 2, "microbatches": 2}), ("unet", {"layer": 2, "spatial": 2})],
    ids=str,
)
def test_a_model_is_exact_and_the_trainer_never_waits(name, parallel):
    training = Training(name, parallel)
    [ranks] = train_models_in_turn([training])
    training.assert_exact(ranks)
    # `predict` copies its outputs to the host. Hugging Face's own code reads the attention mask,
    # as it does in one process, and that read passes through the stage's interceptor.
    allowed = ["a blocking copy at .*hybrid.py"]
    allowed += ["_local_scalar_dense at .*partial.py"] * (name == "llama")
    waits = {wait for rank in ranks for wait in rank["waits"]}
    assert {wait for wait in waits if not re.match("|".join(allowed), wait)} == set()
    for blocking in (False, True):
        replay([rank["calls"] for rank in ranks], blocking)
