"""A checkpoint that is not as it was written is never trained from."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from local import Local
from torch import nn

from rungway.common.checksums import CHECKSUMS, DamagedCheckpoint
from rungway.common.storage import open_storage
from rungway.trainers.checkpoints import devices, mapped
from rungway.trainers.checkpoints.store import Checkpoints


def training(frozen_size=0):
    def main(trial):
        model = nn.Linear(2, 1)
        if frozen_size:
            model.register_buffer("table", torch.arange(frozen_size, dtype=torch.float32))
        trial.track(model=model)
        for step in trial.steps():
            (trial.checkpoint_dir / "log").write_text("step " * step)
            with torch.no_grad():
                model.bias += 1
            trial.report(loss=model.bias.item())

    return main


def spoil(path, how, at):
    content = bytearray(path.read_bytes())
    at %= len(content)
    if how == "delete":
        path.unlink()
    elif how == "cut":
        path.write_bytes(content[:at])
    elif how == "grow":
        path.write_bytes(content + b"0")
    else:
        content[at] ^= 1
        path.write_bytes(content)


@settings(max_examples=40)
@given(
    st.sampled_from(["model.pt", "log", ".rungway.pkl"]),
    st.sampled_from(["delete", "cut", "grow", "flip"]),
    st.integers(0, 10**6),
)
def test_any_change_to_any_file_is_found(tmp_path_factory, name, how, at):
    local = Local(tmp_path_factory.mktemp("trial"), training())
    local.train(3)
    spoil(local.checkpoint / name, how, at)
    assert max(local.train(9)) == 3
    assert local.outcomes == ["reached", "interrupted"] and name in local.endings[-1]["damage"]


@pytest.mark.parametrize("trial", ["function", "command"])
def test_a_lost_folder_is_damage_and_no_failure(tmp_path, trial):
    script = "echo 1 > $RUNGWAY_CHECKPOINT_DIR/state; echo rungway: loss=1"
    command = {"trial": {"command": ["sh", "-c", script], "resumable": True}}
    local = Local(tmp_path, training()) if trial == "function" else Local(tmp_path, **command)
    local.train(1)
    shutil.rmtree(local.checkpoint)
    local.train(2)
    assert local.endings[-1]["damage"] == "its folder is missing"


def test_a_released_checkpoint_loads_and_is_checked_by_its_size(tmp_path):
    local = Local(tmp_path, training())
    local.train(3)
    (local.checkpoint / CHECKSUMS).unlink()
    saved, checkpoints = local.saved["checkpoint"], Checkpoints(open_storage(str(tmp_path)), "e")
    with checkpoints.open(saved["name"], saved["size"]) as folder:
        spoil(folder / "model.pt", "cut", 100)
    with pytest.raises(DamagedCheckpoint, match="bytes"):
        checkpoints.open(saved["name"], saved["size"]).__enter__()


def test_damaged_frozen_weights_are_found_and_stored_anew(tmp_path):
    local = Local(tmp_path, training(frozen_size=300_000))
    expected = local.train(3)
    (shared,) = (local.folder / "frozen").iterdir()
    spoil(shared, "flip", 7)
    local.train(6)
    assert "frozen weights" in local.endings[-1]["damage"]
    local.forget()
    assert local.train(3, 6).items() > expected.items()
    assert local.outcomes == ["reached", "reached"]


def test_a_copy_in_memory_is_the_file_of_its_moment(tmp_path):
    weight = torch.arange(6.0)
    state = {"weight": weight, "view": weight[2:], "names": ["a"]}
    with (tmp_path / "now").open("wb") as file:
        devices.save(state, file)
    copy = devices.StateCopy(state)
    weight += 1
    state["names"].append("b")
    with (tmp_path / "later").open("wb") as file:
        copy.save(file)
    assert (tmp_path / "later").read_bytes() == (tmp_path / "now").read_bytes()


def test_a_mapped_state_fills_any_layout_of_weights(tmp_path, monkeypatch):
    def build():
        model = nn.Sequential(nn.Conv2d(8, 64, 3), nn.BatchNorm2d(64), nn.Linear(300, 300))
        model.append(nn.Linear(300, 300))[-1].weight = model[2].weight
        return model

    monkeypatch.setattr(mapped, "_PIECE_BYTES", 5000)
    saved, model = build(), build().double().to(memory_format=torch.channels_last)
    saved[1](torch.randn(2, 64, 3, 3))
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    model.load_state_dict(mapped.fill(model, mapped.load(tmp_path / "model.pt")))
    torch.testing.assert_close(model.state_dict(), saved.double().state_dict(), rtol=0, atol=0)
