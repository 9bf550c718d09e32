"""When a worker packs, and what becomes of members that must leave."""

import threading
import time
from types import SimpleNamespace

import pytest
import torch
from live import eventually
from packing import assert_close, choice, recipe
from specs import spec

from rungway.service.engine.limit_tracker import LimitTracker
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.packs import packer, rounds, sizing, stacks
from rungway.trainers.packs.channel import PackChannel
from rungway.trainers.packs.speed import Speed
from rungway.trainers.packs.stack import Stack


@pytest.mark.parametrize(
    ("trait", "options", "reason"),
    [
        ("counts", {}, "its forward pass sets Net.calls"),
        ("counts within", {}, "its forward pass sets Net.state"),
        ("counts in a tensor", {}, "its forward pass sets Net.tally"),
        ("hooks late", {}, "backward hooks"),
        ("noisy", {}, "it draws random numbers"),
        (
            "branches",
            {},
            "vmap cannot run it (vmap: It looks like you're attempting to use a Tensor",
        ),
        ("reverses", {}, "a backward pass of its own"),
        ("hooked", {}, "backward hooks"),
        (None, {"loss": "packed_nets:sometimes_doubled"}, "its loss draws random numbers"),
        (None, {"data": "packed_nets:listed", "model": "mlp"}, "its data is not cached"),
    ],
)
def test_what_cannot_be_fused_runs_unpacked_and_says_why(searches, trait, options, reason):
    space, changes = {"trait": trait, "dropout": 0.2}, {"trial": recipe(**options)}
    ended = searches.run(space, **changes)
    assert ended["packing"].startswith("off: the model cannot") and reason in ended["packing"]
    assert searches.latest.most_held == 1
    assert_close(searches.numbers(ended), searches.unpacked(space, **changes), 0)


def test_an_error_in_a_stack_is_blamed_on_those_that_meet_it_alone(searches):
    ended = searches.run({"trait": choice("plain", "fails late")}, pack=8, limits={"trials": 8})
    for record in searches.records(ended):
        fails = record["params"]["trait"] == "fails late"
        assert record["state"] == ("failed" if fails else "completed")
        assert not fails or "ValueError: a short batch" in record["error"]
    assert "it failed in a stack" in ended["packing"]


@pytest.mark.parametrize(("fitting", "said"), [(2, "up to 2 trials"), (1, "off")])
def test_it_shrinks_until_it_fits_in_memory(searches, monkeypatch, fitting, said):
    train = Stack.train

    def cramped(stack, *arguments):
        train(stack, *arguments)  # The weights have changed by the time that it fails.
        if len(stack.members) > fitting and stack.updates[0]:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Stack, "train", cramped)
    ended = searches.assert_as_unpacked(pack=8, limits={"trials": 8})
    assert ended["packing"].startswith(said) and "ran out of memory" in ended["packing"]


def test_free_memory_bounds_it(searches, fused, monkeypatch):
    monkeypatch.setattr(packer, "free_memory", lambda resources: 80_000)
    ended = searches.assert_as_unpacked(pack=12, limits={"trials": 12})
    assert 1 < max(fused) < 6 and "memory holds no more" in ended["packing"]


@pytest.fixture
def measured(monkeypatch):
    """Set it to the gains that are to be measured, so that no test depends on a timing."""
    gains, measure = {}, stacks.measure_stack

    def rigged(speed, stack, setup, fusability, most, seconds):
        measure(speed, stack, setup, fusability, 4, 60)
        assert list(speed.gains) == [2, 4]
        speed.gains = gains

    monkeypatch.setattr(stacks, "measure_stack", rigged)
    monkeypatch.setattr(stacks, "is_busy", lambda *_: False)
    return gains


@pytest.mark.parametrize(
    ("gains", "sampler", "held", "said"),
    [
        ({2: 0.8, 4: 2, 8: 3, 16: 3.1}, "random", 8, "up to 8 trials fused"),
        ({2: 0.8, 4: 2, 8: 3, 16: 3.1}, "kde", 5, "up to 5 trials fused"),
        ({2: 0.4, 4: 0.7}, "random", 1, "off, as fusing measured at best 0.7 times"),
        ({2: 0.4, 4: 0.7, 8: 3}, "kde", 1, "off, as fusing 5 trials gains too little"),
    ],
)
def test_auto_follows_its_measurement_and_spares_a_sampler_that_learns(
    searches, measured, gains, sampler, held, said
):
    measured |= gains
    ended = searches.run(pack="auto", sampler=sampler, limits={"trials": 20}, max_steps=2)
    assert ended["counts"]["completed"] == 20 and ended["packing"].startswith(said)
    assert min(held, 2) <= searches.latest.most_held <= held


def test_auto_gives_up_when_no_two_trials_are_alike(searches, measured, monkeypatch):
    measured |= {2: 2, 4: 4}
    monkeypatch.setattr(sizing, "_REVIEW_SECONDS", 1e-9)
    space = {"scale": {"type": "float", "low": 1, "high": 2}, "dropout": 0.3}
    ended = searches.assert_as_unpacked(space, 0, pack="auto")
    assert "too few of the trials have the same shape" in ended["packing"]


def test_the_sizer_grows_a_pack_of_several_groups_and_shrinks_a_slow_one():
    sizer = sizing.PackSizer(Speed(0.001, 10, {2: 1.5, 16: 6}), round_seconds=20)
    sizer.note(2, 1.5, 16)
    assert sizer.next_size(16, 16, groups=4, seconds=1, is_over=True) == 64
    assert sizer.next_size(64, 64, groups=4, seconds=80, is_over=True) == 16
    limited = spec(limits={"time": 400}, max_steps=50).as_json()
    assert sizing.longest_round(WorkerSpec.of(limited)) == 2


def test_a_pause_loses_no_step_and_another_worker_goes_on(searches, monkeypatch):
    changes = {"space": {"scale": choice(1, 2)}, "pack": 6, "max_steps": 5, "keep_best": True}
    id, train = searches.create(**changes), rounds.train

    def pausing(units):
        if units[0].members[0].step == 3:
            searches.harness.engine.command(id, "pause")
            eventually(lambda: units[0].members[0].member_job.order)
        return train(units)

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "train", pausing)
        records = searches.records(searches.worker(id).work())
    assert {(r["state"], r["step"], r["checkpoint_step"]) for r in records} == {
        ("pending", 2, 2),
        ("pending", 3, 3),
    }
    searches.harness.engine.command(id, "resume")
    ended = searches.worker(id).work()
    assert_close(searches.numbers(ended), searches.unpacked(**changes))
    for record in searches.records(ended):
        best = min(record["history"], key=lambda each: each["metrics"]["val_loss"])
        assert record["best_checkpoint_step"] == best["step"]


def test_training_goes_on_while_checkpoints_wait_and_none_is_named_early(searches, monkeypatch):
    storage, train, has_trained = searches.harness.storage, rounds.train, threading.Event()
    commit, named, delayed = storage.commit, [], []

    def slow(key, draft):
        delayed.append(has_trained.wait(60))
        commit(key, draft)

    def noting(units):
        if units[0].members[0].step == 3:
            has_trained.set()
        return train(units)

    def check(request):
        for report in (report for update in request["updates"] for report in update["reports"]):
            saved = report["checkpoint"]
            named.append(saved["size"] and storage.exists(f"checkpoints/{id}/{saved['name']}"))

    monkeypatch.setattr(storage, "commit", slow)
    monkeypatch.setattr(rounds, "train", noting)
    id = searches.create(limits={"trials": 4})
    ended = searches.worker(id, checkpoint_seconds=0, on_call=check).work()
    assert named == delayed == [True] * 12
    assert_close(searches.numbers(ended), searches.unpacked(limits={"trials": 4}))


def test_a_checkpoint_that_cannot_be_written_fails_only_its_trial(searches, monkeypatch):
    draft = searches.harness.storage.draft
    monkeypatch.setattr(
        searches.harness.storage, "draft", lambda key: 1 / 0 if "trial1-" in key else draft(key)
    )
    records = searches.records(searches.worker(searches.create(), checkpoint_seconds=0).work())
    assert [r["state"] for r in records] == ["completed", "failed", *["completed"] * 4]
    assert "ZeroDivisionError" in records[1]["error"]


def test_each_member_pays_its_share_of_the_time(searches):
    began = time.monotonic()
    records = searches.records(searches.run(pack=6, max_steps=10))
    held = time.monotonic() - began
    assert 0 < sum(record["attempts"][0]["seconds"] for record in records) <= held
    assert all(0 < record["data_wait"] < 1 for record in records)


@pytest.mark.parametrize("trait", ["views", "noisy"])
def test_units_that_take_turns_batch_by_batch_get_the_same_numbers(searches, monkeypatch, trait):
    """As on a GPU, less its streams."""
    monkeypatch.setattr("rungway.trainers.packs.stack_pack.runs_side_by_side", lambda device: True)
    space = {"trait": choice("plain", trait), "scale": choice(1, 2)}
    searches.assert_as_unpacked(space, pack=8, limits={"trials": 8}, try_first={"trait": "plain"})


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"precision": "float16"}, "`precision: float16`"),
        ({"channels_last": True}, "`channels_last`"),
        ({"compile": True}, "`compile`"),
    ],
)
def test_a_setting_that_a_stack_cannot_honour_turns_packing_off(searches, options, named):
    worker = searches.worker(searches.create(trial=recipe(**options)))
    assert not worker.packer.take_over(worker.channel.wait_for_job())
    worker.is_done = True
    said = worker.channel.client.packing
    assert said.startswith("off, as trials cannot be fused") and named in said


def test_a_smaller_pack_still_says_that_some_trials_are_not_fused(searches, monkeypatch):
    monkeypatch.setattr(packer, "free_memory", lambda resources: 80_000)
    wishes = [{"trait": "plain"}, {"trait": "noisy"}] + [{"trait": "plain"}] * 8
    space, limits = {"trait": choice("plain", "noisy")}, {"trials": 10}
    said = searches.run(space, pack=10, limits=limits, try_first=wishes)["packing"]
    assert "memory holds no more; some trials cannot be fused, as it draws" in said


def test_a_wide_pack_narrows_and_uses_its_time(searches, fused, monkeypatch):
    """On a clock by which a round takes a second, and a quarter more for each other member."""
    now, train = [0.0], rounds.train
    clock = SimpleNamespace(monotonic=lambda: now[0], perf_counter=lambda: now[0], sleep=time.sleep)
    for module in ("packs.pack", "packs.channel", "kinds.function"):
        monkeypatch.setattr(f"rungway.trainers.{module}.time", clock)
    monkeypatch.setattr(packer, "measure_alone", lambda setup: Speed(0.9, 1))
    monkeypatch.setattr(LimitTracker, "_seconds_used", property(lambda _: now[0]))
    call, calling = PackChannel._call, threading.Lock()

    def at_one_instant(channel):
        # A jump of the clock within a call would move the deadline by a whole round.
        with calling:
            return call(channel)

    def taking_its_time(units):
        with calling:
            now[0] += 0.75 + 0.25 * sum(len(unit.members) for unit in units)
        return train(units)

    monkeypatch.setattr(PackChannel, "_call", at_one_instant)
    monkeypatch.setattr(rounds, "train", taking_its_time)
    ended = searches.run({"batch_size": 64}, pack=32, limits={"time": 58})
    # Planning with the time of a full round, it stopped after one generation of 26 s.
    assert 48 < now[0] < 58 and max(fused) == 32 and min(fused) < 8
    assert ended["counts"]["completed"] == ended["trials"] > 50
