"""Every synchronous layout gives the numbers of one process."""

import random

import pytest
import torch
from splitting import Case, assert_same, micro_losses, plain, split

FIVE = {"data": 2, "layer": 2, "microbatches": 4, "spatial": 2, "bidirectional": True}
HY_FI = [{"ranks": 4, "split": "image"}, {"ranks": 2, "split": "image"}, {"ranks": 2}, {}]
ADAM = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1}


@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        ("convnet", {"microbatches": 3}),
        ("convnet", {"data": 2}),
        ("convnet", {"data": 5, "shard_optimizer": True}),
        ("fancy", {"data": 3}),
        ("convnet", {"layer": 3}),
        ("convnet", {"layer": 4, "microbatches": 4, "cuts": [2, 3, 8], "schedule": "gpipe"}),
        ("mlp", {"layer": 3, "microbatches": 8, "cuts": [1, 2]}),
        ("convnet", {"layer": 2, "microbatches": 3, "schedule": "interleaved", "chunks": 3}),
        ("convnet", {"layer": 2, "microbatches": 2, "recompute": True}),
        ("convnet", {"layer": 2, "microbatches": 4, "bidirectional": True}),
        ("convnet", {"layer": 3, "microbatches": 5, "bidirectional": True, "cuts": [1, 6]}),
        ("convnet", {"spatial": 4}),
        ("convnet", {"spatial": 3, "tiles": "vertical", "recompute": True}),
        ("convnet", {"spatial": 3, "tiles": "horizontal", "halo": "fused"}),
        ("convnet", {"spatial": 6, "halo": "fused", "fused_layers": 5}),
        ("fancy", {"spatial": 4, "data": 2}),
        ("fancy", {"spatial": 2, "tensor": 2, "halo": "fused"}),
        ("segmenter", {"spatial": 2, "layer": 2, "microbatches": 2}),
        ("resnet", {"spatial": 4, "halo": "fused"}),
        ("alexnet", {"spatial": 2, "tensor": 2}),
        ("convnet", {"stages": HY_FI, "microbatches": 2, "cuts": [4, 6, 10]}),
        ("convnet", {"stages": HY_FI[1:], "microbatches": 4, "bidirectional": True}),
        ("convnet", {"stages": [{"ranks": 3}, HY_FI[1]], "cuts": [3]}),
        ("mlp", {"tensor": 4}),
        ("looping", {"tensor": 2}),
        ("transformer", {"tensor": 3}),
        ("listed", {"tensor": 2, "layer": 2, "microbatches": 2}),
        ("tied", {"layer": 3, "data": 2, "microbatches": 2, "recompute": True}),
        ("tied", {"layer": 2, "microbatches": 4, "bidirectional": True, "tensor": 2}),
        ("lstm", {"layer": 2, "microbatches": 2, "data": 2}),
    ],
    ids=str,
)
def test_a_layout(model, parallel):
    case = Case(model, parallel)
    assert_same(split(case)[0], plain(case))


def test_five_dimensions_on_eight_ranks():
    case = Case("convnet", FIVE, clip_norm=0.1)
    assert_same(split(case)[0], plain(case))


def test_six_dimensions_on_sixteen_ranks():
    options = {"tensor": 2, "shard_optimizer": True, "recompute": True, "halo": "fused"}
    case = Case("convnet", FIVE | options | {"cuts": [5]}, clip_norm=0.1)
    assert_same(split(case)[0], plain(case))


def random_case(generator):
    model = generator.choice(["convnet", "convnet", "resnet", "tied", "mlp"])
    parallel = {
        "microbatches": generator.randint(1, 5),
        "schedule": generator.choice(["gpipe", "1f1b", "interleaved"]),
        "tiles": generator.choice(["square", "vertical", "horizontal"]),
        "halo": generator.choice(["layer", "fused"]),
        **{
            key: generator.random() < 0.4
            for key in ("bidirectional", "recompute", "shard_optimizer")
        },
        **{key: generator.choice([1, 1, 2]) for key in ("data", "tensor")},
    }
    if model in ("convnet", "resnet") and generator.random() < 0.6:
        parallel |= {"layer": 2, "spatial": generator.randint(2, 3)}
    else:
        parallel["stages"] = [{"ranks": generator.randint(1, 3)} for _ in range(2)]
    return Case(
        model, parallel, samples=generator.randint(9, 20), clip_norm=generator.choice([None, 0.01])
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_random_layout(seed):
    case = random_case(random.Random(seed))
    assert_same(split(case)[0], plain(case))


@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop", "adagrad"])
def test_a_checkpoint_moves_between_layouts_and_one_process(optimizer):
    def case(**parallel):
        return Case("mlp", parallel, params=ADAM | {"optimizer": optimizer})

    saved = split(case(tensor=3, layer=2), epochs=1)[0]
    saved = plain(case(), epochs=1, saved=saved)
    saved = split(case(data=2, tensor=2, shard_optimizer=True), epochs=1, saved=saved)[0]
    ended = split(case(layer=2, bidirectional=True, microbatches=2), epochs=1, saved=saved)[0]
    straight = plain(case(), epochs=4)
    assert_same(ended, straight | {"losses": straight["losses"][3:]})


def test_running_statistics_survive_a_change_of_layout():
    saved = split(Case("convnet", FIVE), epochs=1)[0]
    case = Case("convnet", {"spatial": 3, "tensor": 2, "microbatches": 4})
    straight = plain(case)
    assert_same(split(case, 1, saved)[0], straight | {"losses": straight["losses"][1:]})


def test_batch_norm_refuses_a_last_batch_of_one_value():
    with pytest.raises(AssertionError, match="one value a channel"):
        split(Case("fancy", {"data": 2}, samples=9))


def test_each_rank_keeps_only_its_part():
    whole = sum(weight.numel() for weight in Case("transformer", {}).build()[0].parameters())
    ranks = split(Case("transformer", {"layer": 2, "tensor": 2, "cuts": [3]}), epochs=1)
    assert max(rank["weights"] for rank in ranks) < 0.4 * whole
    ranks = split(Case("transformer", {"data": 3, "shard_optimizer": True}), epochs=1)
    assert sum(rank["moments"] for rank in ranks) == whole > 2.5 * max(r["moments"] for r in ranks)


def test_dropout_is_repeatable_and_the_same_when_recomputed():
    parallel = {"layer": 2, "spatial": 2, "tensor": 2, "microbatches": 2, "cuts": [6]}
    first, again = (split(Case("dropout", parallel | {"recompute": r}))[0] for r in (False, True))
    assert_same(first, again)


@pytest.mark.parametrize("parallel", [FIVE, {"tensor": 2}], ids=str)
def test_bfloat16_stays_close_to_float64(parallel):
    mixed = split(Case("resnet", parallel, is_mixed=True))[0]
    exact = split(Case("resnet", {"microbatches": parallel.get("microbatches", 1)}, is_mixed=True))[
        0
    ]
    assert mixed["losses"][:3] == pytest.approx(exact["losses"][:3], abs=0.05)
    assert all(tensor.dtype != torch.bfloat16 for tensor in mixed["model"].values())


def stale(case, cuts):
    """PipeDream in one process: a stage's gradient is taken at its forward pass's weights."""
    model, task, epoch = case.build()
    optimizer, count = task.make_optimizer(model.parameters()), case.layout.microbatches
    stage_of = {
        name: sum(int(name.split(".")[0]) >= cut for cut in cuts)
        for name, _ in model.named_parameters()
    }
    for _ in range(2):
        versions, ends, done = [], [], []
        for batch in epoch.batches:
            versions.append({name: w.detach().clone() for name, w in model.named_parameters()})
            optimizer.zero_grad()

            def run(inputs, versions=versions, ends=ends, done=done):
                # A stage runs as many forward passes ahead as there are stages after it.
                used = {
                    name: versions[sum(end <= len(done) - (len(cuts) - stage) for end in ends)][
                        name
                    ]
                    for name, stage in stage_of.items()
                }
                shifted = {n: used[n] + (w - w.detach()) for n, w in model.named_parameters()}
                return torch.func.functional_call(model, shifted, inputs)

            for loss in micro_losses(run, epoch, batch, count):
                loss.backward()
                done.append(loss)
            ends.append(len(done))
            optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        ("mlp", {"layer": 3, "cuts": [3, 5]}),
        ("convnet", {"layer": 3, "cuts": [4, 9], "microbatches": 2, "data": 2}),
        ("lstm", {"layer": 2, "cuts": [2], "recompute": True, "tensor": 2}),
    ],
    ids=str,
)
def test_pipedream_matches_a_model_of_its_stale_weights(model, parallel):
    case = Case(model, parallel | {"schedule": "pipedream"}, samples=37)
    weights = split(case)[0]["model"]
    torch.testing.assert_close(weights, dict(stale(case, parallel["cuts"])), rtol=0, atol=1e-10)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(weights, dict(plain(case)["model"]), rtol=0, atol=1e-6)
