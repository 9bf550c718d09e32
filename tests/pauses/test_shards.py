"""Checkpoints that each rank writes its own part of."""

import functools
import io

import pytest
import torch
import transformers as hf
from pausing import Run
from ranks import on_ranks
from safetensors.torch import load_file
from sharded_trials import (
    PBT,
    assert_same_training,
    empty_model_on_four_ranks,
    gpt2,
    hand_over,
    language,
    on_one_rank,
    own_fsdp_on_four_ranks,
    own_loop,
    stored,
)

from rungway.common import archive, frozen_tensors
from rungway.common.storage import checkpoint_key
from rungway.service.api.downloads import tar_of
from rungway.service.store.views import StoredCheckpoint
from rungway.trainers.checkpoints.saved_state import SavedState

pytestmark = pytest.mark.slow


def download(run, target):
    """Pack a run's checkpoint as the service does, and unpack it as the client does."""
    experiment, saved = run.checkpoints.experiment, run.saved["checkpoint"]
    stored = StoredCheckpoint(experiment, checkpoint_key(experiment, saved["name"]), saved["size"])
    with tar_of(run.storage, stored) as (_, chunks):
        archive.extract(io.BytesIO(b"".join(chunks)), target)
    return target


def cloned(run):
    run.train(2).clone(x=0.005)
    return run.straight()


def test_a_model_without_memory_trains_as_one_process_does_under_any_layouts(tmp_path):
    one = functools.partial(on_one_rank, tmp_path)
    gpt2(is_empty=False).save_pretrained(pretrained := tmp_path / "pretrained")
    begun = hand_over(one(language).train(1))
    moved, fresh, loaded, whole = on_ranks(
        4, empty_model_on_four_ranks, tmp_path, begun, pretrained
    )[0]
    plain = one(language).straight()
    assert_same_training(one(language, moved).straight(), plain)
    assert_same_training(one(language, fresh), plain)
    with_memory = functools.partial(language, is_empty=False)
    from_files = functools.partial(with_memory, weights=pretrained, idle_steps=1)
    assert_same_training(one(language, loaded), one(from_files).straight())
    assert_same_training(one(language, whole), cloned(one(with_memory, **PBT)))

    winner = download(one(language, loaded), tmp_path / "winner")
    state = torch.load(winner / "model.pt", mmap=True)
    torch.testing.assert_close(state, one(language, loaded).states()["model"], rtol=0, atol=0)
    assert state["lm_head.weight"].data_ptr() == state["transformer.wte.weight"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in state.values())
    model = hf.AutoModelForCausalLM.from_pretrained(winner)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert SavedState(winner).load("optimizer")["state"][0]["step"] == 3
    assert not (winner / frozen_tensors.PARTS).exists()


def test_a_users_own_fsdp_pauses_is_cloned_and_moves_between_numbers_of_ranks(tmp_path):
    one = functools.partial(on_one_rank, tmp_path, own_loop, **PBT)
    records = on_ranks(4, own_fsdp_on_four_ranks, tmp_path, hand_over(one().train(1)))[0]
    folder = stored(moved := one(records))
    assert not frozen_tensors.is_whole(folder)
    shards = [load_file(path) for path in folder.glob(f"{frozen_tensors.PARTS}/model.pt.rank*")]
    assert len(shards) == 4 and sum(t.numel() for s in shards for t in s.values()) == 35 + 7 + 7 + 1
    frozen_tensors.allow_loading(str(folder))
    torch.testing.assert_close(torch.load(folder / "model.pt"), moved.states()["model"])
    assert_same_training(moved.straight(), cloned(one()))
    assert moved.last["lr"] == pytest.approx(0.005)


def test_an_object_store_keeps_the_shards_and_a_worker_does_not_copy_them(tmp_path):
    paused = Run(tmp_path, language, url=f"memory://{tmp_path.name}", max_steps=2).pausing()
    assert_same_training(paused, Run(tmp_path, language, max_steps=2).straight(), tolerance=0)
    with paused.checkpoints.open(paused.saved["checkpoint"]["name"]) as folder:
        assert not list(folder.glob(frozen_tensors.SHARDS))
    model = hf.AutoModelForCausalLM.from_pretrained(download(paused, tmp_path / "winner"))
    torch.testing.assert_close(model.state_dict(), paused.states()["model"], rtol=0, atol=0)
    paused.storage.delete(key := checkpoint_key(paused.checkpoints.experiment))
    assert not paused.storage.exists(key)
