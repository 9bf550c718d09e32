"""Packs with their graphs, streams and data on the device."""

import contextlib
import gc
import weakref

import packing
import pretend_gpu
import pytest
import torch
from live import eventually
from packing import assert_close, choice, recipe

from rungway.trainers.checkpoints.store import Checkpoints
from rungway.trainers.common.profiles import Profiles
from rungway.trainers.data import side_effects
from rungway.trainers.packs import epochs, graphs, rounds, stacks, verification
from rungway.trainers.packs.checkpoint_cache import CachedCheckpoint
from rungway.trainers.packs.stack import Stack
from rungway.trainers.parallel.learner import SingleProcessLearner
from rungway.trainers.recipes.supervised.batches import Batches
from rungway.trainers.recipes.supervised.sources import TensorSource

pytestmark = pytest.mark.slow
fused, patient_packs, searches = packing.fused, packing.patient_packs, packing.searches

CUDA = torch.device("cuda")
GPU = {"resources": {"gpus": 1}, "limits": {"trials": 4}, "max_steps": 2}


@pytest.fixture(autouse=True)
def installed_device(monkeypatch):
    """The pretend device lies beside the models, and would pass for the user's own variables."""
    is_library = side_effects.is_library
    monkeypatch.setattr(
        side_effects, "is_library", lambda name, at: "pretend_gpu" in name or is_library(name, at)
    )
    side_effects._modules_under.cache_clear()


@pytest.fixture
def captures(monkeypatch):
    """The stream of each capture that succeeded."""
    streams, capture = [], graphs.CudaGraphs._capture

    def noting(*arguments):
        replay = capture(*arguments)
        streams.append(torch.cuda.current_stream())
        return replay

    monkeypatch.setattr(graphs.CudaGraphs, "_capture", noting)
    return streams


@pytest.fixture
def no_waits(gpu, captures, monkeypatch):
    """Forbid waits in every training batch. A stack that raises is refused, so tests check that."""

    guard, is_guarded = contextlib.ExitStack(), False

    @contextlib.contextmanager
    def guarding(is_on):
        def switch(on):
            nonlocal is_guarded
            is_guarded = on
            guard.enter_context(gpu.no_waits()) if on else guard.close()

        before = is_guarded
        switch(is_on)
        try:
            yield
        finally:
            switch(before)

    def guarded(updates):
        def each(*arguments):
            batches, end = updates(*arguments), object()
            while (item := guarding(True)(next)(batches, end)) is not end:
                yield item

        return each

    # These wait once for each data set, and once for each graph.
    for owner, name in [(TensorSource, "on"), (graphs.CudaGraphs, "_capture")]:
        monkeypatch.setattr(owner, name, guarding(False)(getattr(owner, name)))
    monkeypatch.setattr(epochs, "fused_updates", guarded(epochs.fused_updates))
    monkeypatch.setattr(SingleProcessLearner, "updates", guarded(SingleProcessLearner.updates))


def as_unpacked(searches, space=None, tolerance=1e-9, **changes):
    packed = searches.run(space, **GPU | changes)
    assert_completed(searches, packed)
    assert searches.latest.most_held > 1, packed["packing"]
    assert_completed(searches, alone := searches.run(space, **GPU | changes | {"pack": False}))
    assert_close(searches.numbers(packed), searches.numbers(alone), tolerance)
    return packed["packing"]


def assert_completed(searches, ended):
    errors = [record["error"] for record in searches.records(ended) if record["error"]]
    assert not errors, errors[0]
    assert ended["counts"]["completed"] == ended["trials"], ended


def test_the_doctors_pack_differs_in_nothing(gpu, searches, captures):
    assert verification.differences(CUDA) == []
    assert len(set(captures)) >= 4


def test_the_doctors_pack_finds_a_graph_that_replays_stale_inputs(gpu, searches, monkeypatch):
    capture = graphs.CudaGraphs._capture

    def stale(own, step, fixed):
        copies = [each.clone() for each in fixed]
        replay = capture(own, step, copies)
        return lambda: (copies, replay())

    monkeypatch.setattr(graphs.CudaGraphs, "_capture", stale)
    monkeypatch.setattr(verification, "_CASES", verification._CASES[:1])
    assert "the weights of a dense network differ" in verification.differences(CUDA)[0]


@pytest.mark.parametrize(
    ("options", "space", "trials"),
    [
        ({}, {"optimizer": choice("sgd", "adamw", "rmsprop"), "clip_norm": 1}, 5),
        ({"fused_optimizer": True}, {"optimizer": "adam", "batch_size": 16}, 10),
        ({"loss": "packed_nets:weighted"}, {"optimizer": "sgd"}, 2),
        ({"model": "lenet", "augment": "crop"}, {"width": choice(4, 8), "optimizer": "sgd"}, 3),
        ({"model": "resnet"}, {"depth": 8, "width": 2, "optimizer": "sgd", "batch_size": 16}, 2),
    ],
    ids=["optimizers", "spare rows", "class weights", "convolutions", "BatchNorm"],
)
def test_graphs_and_streams_change_no_number_and_wait_for_nothing(
    searches, no_waits, captures, options, space, trials
):
    said = as_unpacked(searches, space, trial=recipe(**options), pack=9, limits={"trials": trials})
    assert said == "up to 9 trials on a worker, fused where their shapes agree"
    assert captures and torch.cuda.default_stream() not in captures


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_lower_precisions_are_fused_and_captured(searches, no_waits, captures, precision):
    trial = recipe(precision=precision, data="packed_nets:numbers", loss="packed_nets:huber")
    said = as_unpacked(searches, {"optimizer": "sgd"}, 0.07, trial=trial)
    assert "cannot" not in said and captures


def test_the_next_epoch_is_shuffled_before_the_host_waits(gpu, searches, monkeypatch):
    events, order, sums = [], Batches.order, Stack.sums

    def ordering(batches, seed, step):
        events.append(step)
        return order(batches, seed, step)

    def waiting(stack):
        events.append("wait")
        return sums(stack)

    monkeypatch.setattr(Batches, "order", ordering)
    monkeypatch.setattr(Stack, "sums", waiting)
    searches.run(**GPU | {"limits": {"trials": 2}})
    assert events[events.index(1) :] == [1, 1, 2, 2, "wait", "wait"]


def test_a_capture_that_meets_a_wait_harms_no_other_member(gpu, searches, captures):
    space = {"trait": choice("plain", "branches", "shifts", "noisy")}
    wishes = [{"trait": trait} for trait in space["trait"]["values"]]
    said = as_unpacked(searches, space, try_first=wishes)
    assert "some trials cannot be fused" in said and len(set(captures)) == 1


def test_destroying_a_graph_spares_the_others_of_its_stream(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 2)
    own, stream = graphs.CudaGraphs(CUDA), graphs.CudaStream(CUDA)
    total = torch.zeros(8, 8, device=CUDA)

    def step(values):  # A long inner side makes cuBLAS use its workspace.
        total.add_(values.T @ values)

    stream.wait_for_current()
    with stream.active():
        for rows in (2**13, 2**14, 2**15):
            for _ in range(3):
                own.run("step", step, [torch.ones(rows, 8, device=CUDA)])
        torch.cuda.empty_cache()
        others = [torch.zeros(2**18 * size, device=CUDA) for size in (1, 8, 32)]
        own.run("step", step, [torch.ones(2**14, 8, device=CUDA)])
        assert total.cpu().unique().tolist() == [3 * 7 * 2**13 + 2**14] and own.error is None
        assert not any(each.any() for each in others)


def test_dropout_and_checkpoints_at_every_step(searches, no_waits, monkeypatch):
    devices, save = set(), Checkpoints.save_state

    def noting(own, job, step, states, *rest):
        devices.update(each.device.type for each in states["model"].values())
        return save(own, job, step, states, *rest)

    monkeypatch.setattr(Checkpoints, "save_state", noting)
    ids = [searches.create({"dropout": choice(0.2, 0.5)}, pack=size, **GPU) for size in (4, 2)]
    ended = [searches.worker(id, checkpoint_seconds=0).work() for id in ids]
    assert not [each["packing"] for each in ended if "cannot" in each["packing"]]
    assert_close(*map(searches.numbers, ended))
    assert devices == {"cpu"}, "the writer must not touch the device"
    folder = searches.records(ended[0])[0]["checkpoint_url"]
    assert not any(each.is_cuda for each in torch.load(f"{folder}/model.pt").values())


@pytest.mark.parametrize(
    ("trait", "reason"),
    [
        ("branches", "torch's vmap cannot run it"),
        ("counts", "its forward pass sets Net.calls"),
        ("skips a norm", "it draws random numbers"),
        ("noisy on a GPU", "it draws random numbers"),
    ],
)
def test_a_refused_model_is_not_called_fused(gpu, searches, fused, trait, reason):
    said = as_unpacked(searches, {"trait": trait, "dropout": 0.2}, limits={"trials": 2})
    start = "up to 4 trials side by side on a worker: the first model cannot be fused, as "
    assert said.startswith(start + reason) and not fused


def test_unfused_members_wait_for_nothing(searches, no_waits):
    assert "cannot be fused" in as_unpacked(searches, {"trait": "noisy", "clip_norm": 1})


def test_models_that_differ_only_on_the_device_are_kept_apart(gpu, searches):
    wishes = [{"shift": 0}, {"shift": 1}]
    as_unpacked(searches, {"trait": "shifts on a GPU", "shift": choice(0, 1)}, try_first=wishes)


def test_a_pause_changes_no_number(gpu, searches, monkeypatch):
    id, train = searches.create(**GPU), rounds.train

    def pausing(units):
        if units[0].members[0].step == 1:
            searches.harness.engine.command(id, "pause")
            eventually(lambda: units[0].members[0].member_job.order)
        return train(units)

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "train", pausing)
        records = searches.records(searches.worker(id).work())
    assert {(r["state"], r["checkpoint_step"]) for r in records} == {("pending", 1)}
    searches.harness.engine.command(id, "resume")
    assert_close(searches.numbers(searches.worker(id).work()), searches.unpacked(**GPU))


def test_a_cached_checkpoint_waits_on_the_host_and_returns_to_the_device(gpu):
    state = {"averages": [torch.ones(2, device=CUDA)], "count": torch.ones(1)}
    cached = CachedCheckpoint({"model": state}, {}, {})
    assert not cached.states["model"]["averages"][0].is_cuda
    torch.testing.assert_close(cached.load("model"), state)  # It compares the devices too.


def test_a_clone_goes_on_from_its_parent(gpu, searches, fused):
    scheduler = {"name": "pbt", "population": 4, "interval": 1, "mutate": ["x"]}
    space = {"lr": 0.02, "batch_size": 64, "x": choice(1, 2, 3)}
    ended = searches.run(space, **GPU | {"scheduler": scheduler, "limits": {}})
    alone = searches.unpacked(space, **GPU)  # In one batch, the seed decides only the weights.
    clones = [record for record in searches.records(ended) if record["parent"]]
    assert clones and max(fused) == 4
    for clone in clones:
        founder = searches.harness.views.lineage(clone["id"], 100)["items"][0]["number"]
        assert_close(clone["metrics"], alone[founder][clone["step"]])


def test_auto_packs_once_the_doctor_has_seen_this_kind_of_device(gpu, searches, monkeypatch):
    measure = stacks.measure_stack

    def rigged(speed, stack, setup, fusability, most, seconds):
        measure(speed, stack, setup, fusability, 4, 60)
        assert list(speed.gains) == [2, 4]
        speed.gains = {2: 2, 4: 4}

    monkeypatch.setattr(stacks, "measure_stack", rigged)
    changes = GPU | {"pack": "auto", "sampler": "random", "max_steps": 1, "limits": {"trials": 8}}
    profiles = Profiles(searches.harness.storage)
    verification.record(profiles, torch.device("cpu"))
    unpacked = searches.run(**changes)
    assert searches.latest.most_held == 1
    for words in ("unused", "`rungway doctor`", torch.cuda.get_device_name()):
        assert words in unpacked["packing"]

    def doctor(request):  # The search is running already.
        if "rungway doctor" in request.get("packing", ""):
            verification.record(profiles, CUDA)

    worker = searches.worker(searches.create(**changes), on_call=doctor)
    packed = worker.work()
    assert packed["packing"].startswith("up to 4 trials fused") and worker.most_held > 1
    assert_close(searches.numbers(packed), searches.numbers(unpacked))


def test_auto_does_not_send_for_the_doctor_when_that_cannot_help(gpu, searches):
    ended = searches.run({"trait": "noisy"}, **GPU | {"pack": "auto", "sampler": "random"})
    assert ended["packing"].startswith("off: the model cannot be fused")


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"precision": "float32", "cudnn_benchmark": False}, ("highest", False, False)),
        ({"precision": "tf32", "cudnn_benchmark": True}, ("high", True, True)),
    ],
    ids=["float32", "tf32"],
)
def test_a_stack_computes_under_the_recipes_switches(gpu, searches, monkeypatch, options, flags):
    seen, gradients, cudnn = set(), Stack.gradients, torch.backends.cudnn

    def noting(*arguments):
        seen.add((torch.get_float32_matmul_precision(), cudnn.allow_tf32, cudnn.benchmark))
        return gradients(*arguments)

    monkeypatch.setattr(Stack, "gradients", noting)
    assert_completed(searches, searches.run(trial=recipe(**options), **GPU | {"max_steps": 1}))
    assert seen == {flags}


def test_members_that_were_given_back_hold_no_memory(gpu, searches, monkeypatch):
    models, most, train = weakref.WeakSet(), [], rounds.train

    def counting(units):
        models.update(member.learner.model for unit in units for member in unit.members)
        most.append(len(models))
        if len(most) > 1:
            return train(units)
        units[0].error = torch.OutOfMemoryError()
        return 0

    monkeypatch.setattr(rounds, "train", counting)
    with contextlib.ExitStack() as cleanup:
        gc.disable()
        cleanup.callback(gc.enable)
        searches.run(**GPU | {"pack": 8, "max_steps": 1, "limits": {"trials": 8}})
    assert most[0] == 8 and max(most[1:]) < 8, most


def test_a_pack_keeps_to_its_share_of_the_memory(searches, fused):
    changes = GPU | {"pack": 12, "max_steps": 1, "limits": {"trials": 12}}
    with pretend_gpu.pretend(memory=600_000):
        whole = searches.run(**changes)
        assert max(fused) == 12, whole["packing"]
        fused.clear()
        part = searches.run(**changes | {"resources": {"gpus": 0.125}})
    assert 1 < max(fused) < 6 and "memory holds no more" in part["packing"]
    assert_close(searches.numbers(part), searches.numbers(whole))


@pytest.mark.parametrize("where", ["training", "capture", "examination"])
def test_running_out_of_memory_shrinks_the_pack(gpu, searches, monkeypatch, where):
    owner, name, fails_at = {
        "training": (Stack, "train", 2),
        "capture": (graphs.CudaGraphs, "_capture", 1),
        "examination": (stacks, "verified_stack", 2),
    }[where]
    calls, call = [], getattr(owner, name)

    def cramped(*arguments):
        calls.append(None)
        if len(calls) == fails_at:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")
        return call(*arguments)

    monkeypatch.setattr(owner, name, cramped)
    wishes = [{"scale": 1}, {"scale": 2}]
    said = as_unpacked(searches, {"scale": choice(1, 2)}, try_first=wishes)
    assert said == "up to 2 trials on a worker, as more ran out of memory"
