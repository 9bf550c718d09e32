"""The check of packs that `rungway doctor` runs."""

import torch

from rungway.trainers.common.profiles import Profiles
from rungway.trainers.packs import verification
from rungway.trainers.packs.stack import Stack

CPU = torch.device("cpu")


def test_a_right_pack_differs_in_nothing():
    assert verification.differences(CPU) == []


def test_a_member_that_gets_the_row_of_another_is_found(monkeypatch):
    def without_moving(stack, row):
        stack.members[row] = stack.members.pop()
        stack.updates.pop()

    monkeypatch.setattr(Stack, "_vacate", without_moving)
    found = "\n".join(verification.differences(CPU))
    assert "the weights of a dense network differ" in found
    assert "the weights of a convolutional network in float32 differ" in found


def test_a_record_holds_for_one_version_of_torch_until_it_is_withdrawn(searches, monkeypatch):
    profiles = Profiles(searches.harness.storage)
    assert not verification.is_recorded(profiles, CPU)
    verification.record(profiles, CPU)
    assert verification.is_recorded(profiles, CPU)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "3.0.0")
        assert not verification.is_recorded(profiles, CPU)
    verification.record(profiles, CPU, is_right=False)
    assert not verification.is_recorded(profiles, CPU)
