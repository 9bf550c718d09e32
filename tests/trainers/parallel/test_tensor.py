"""Tensor parallelism pairs the layers of unchanged models where that is exact, and only there."""

import pytest
import torch
from architectures import Training, train_together
from tensor_models import CONVNEXT, GPT, LORA, WIDTH, Counted, SmallGPT, family, words

from rungway.trainers.parallel.task import full_precision
from rungway.trainers.parallel.tensor import TensorGroup, TensorSplitter, plan_tensors
from rungway.trainers.parallel.tracing.analysis import trace_model
from rungway.trainers.parallel.tracing.skeleton import Skeleton, absent, is_absent

pytestmark = pytest.mark.slow

THREE = {"tensor": 3}
# Each has its all-reduces in a batch. A pairing has two, and so has a layer that is gathered.
TRAININGS = {
    "gpt": (Counted(GPT, THREE), 2 * (2 + 1 + 2) + 1 + 2),  # with `gain`, the words and the head
    "gpt2": (Counted("gpt2", THREE), 4 * 4),
    "bert": (Counted("bert", THREE), 3 * 4 + 2 * 2),
    # Two key-value heads on three ranks stay whole, and two norms serve all heads.
    "qwen3": (Counted(family("qwen3"), THREE), 2 * (4 + 2 + 2) + 2),
    "phi3": (Counted(family("phi3", num_attention_heads=8, num_key_value_heads=4), THREE), 10),
    "lora": (Counted(LORA, THREE), None),
    "llama": (Counted("llama", {"tensor": 2, "data": 2}), 4 * 4),
    "vit": (Counted("vit", {"tensor": 2, "data": 2, "recompute": True}), None),
    "t5": (Counted("t5", {"tensor": 2, "layer": 2, "microbatches": 2}), None),
    "convnext": (Counted(CONVNEXT, {"tensor": 2, "spatial": 2}), 2 * 2 + 2),
    "gpt in stages": (Counted(GPT, {"tensor": 2, "layer": 2, "recompute": True}), None),
}


@pytest.fixture(scope="module")
def trained():
    return dict(zip(TRAININGS, train_together([t for t, _ in TRAININGS.values()]), strict=True))


def test_training_is_exact_with_megatrons_all_reduces_and_shares(trained):
    for name, (training, all_reduces) in TRAININGS.items():
        training.assert_exact(trained[name])
        if all_reduces:
            assert {rank["all_reduces"] for rank in trained[name]} == {all_reduces}

    def shapes(name, weight):
        return [rank["shapes"][weight] for rank in trained[name]]

    assert shapes("gpt", "words.weight") == [(342, WIDTH), (342, WIDTH), (341, WIDTH)]
    assert shapes("gpt2", "transformer.h.0.attn.c_attn.weight") == [(16, 24), (16, 12), (16, 12)]
    assert shapes("bert", "bert.encoder.layer.0.output.dense.weight") == [(16, 7), (16, 7), (16, 6)]
    assert shapes("llama", "model.layers.0.self_attn.k_proj.weight") == [(4, 16)] * 4
    attention = "model.layers.0.self_attn"
    assert shapes("qwen3", f"{attention}.q_proj.weight") == [(4, 16), (4, 16), (8, 16)]
    assert shapes("qwen3", f"{attention}.k_proj.weight") == [(8, 16)] * 3
    assert shapes("phi3", f"{attention}.qkv_proj.weight") == [(32, 16), (16, 16), (16, 16)]
    adapter = f"base_model.model.{attention}.o_proj.lora_A.default.weight"
    assert shapes("lora", adapter) == [(2, 4), (2, 4), (2, 8)]
    assert shapes("t5", "decoder.block.1.layer.1.EncDecAttention.o.weight")[-1] == (16, 8)


def planned(model, ranks=3):
    skeleton, batch = Skeleton(model.train(), torch.device("cpu")), words()[1]
    trace = trace_model(skeleton, False, batch, None, full_precision)
    return trace, plan_tensors(skeleton, trace, ranks, batch, None, full_precision)


def split(model, rank=0):
    """Shard a model as one of three ranks, whose all-reduces leave out the others."""
    trace, plan = planned(model)
    return TensorSplitter(model, trace, TensorGroup(rank, 3, None), plan).split()


@pytest.mark.parametrize("name", ["gemma2", "gpt_neox", "opt"])
def test_both_halves_of_a_layer_are_paired(name):
    model, _ = Training(family(name)).build()
    assert len(planned(model, ranks=2)[1].pairings) == 2 * 2


@pytest.mark.parametrize(
    "quirk", ["mixes heads", "mixes heads in evaluation", "mixes heads in its gradient"]
)
def test_attention_whose_heads_meet_is_gathered(quirk):
    split(model := SmallGPT(quirk))
    block = model.layers[0]
    assert block.attention.out.weight.shape == (WIDTH // 3, WIDTH)
    assert block.down.weight.shape == (WIDTH, 7)


def test_keys_that_other_code_uses_are_whole():
    split(model := SmallGPT("uses the keys"))
    _, keys = model.layers[0].attention(torch.randn(2, 5, WIDTH))
    assert keys.shape == (2, 3, 5, 4)
    assert keys.isfinite().all()


@pytest.mark.parametrize("quirk", ["reads a weight", "measures a weight"])
def test_a_weight_that_other_code_needs_stays_whole(quirk):
    split(model := SmallGPT(quirk))
    assert model.layers[0].attention.qkv.weight.shape == (3 * WIDTH, WIDTH)


def test_absent_weights_are_paired_in_place_and_get_no_memory():
    model = SmallGPT()
    for weight in model.parameters():
        weight.data = absent(weight.shape, weight.dtype, weight.device)
    before = [(name, id(weight)) for name, weight in model.named_parameters()]
    shards = split(model)
    assert shards[model.layers[1].attention.out.weight].dim == 1
    assert all(map(is_absent, model.parameters()))
    assert [(name, id(weight)) for name, weight in model.named_parameters()] == before


def test_a_word_outside_the_vocabulary_still_fails():
    split(model := SmallGPT())
    with pytest.raises(IndexError):
        model.words(torch.tensor([5000]))


def test_sharded_features_have_a_mask_for_each_rank_and_others_share_theirs():
    inner, outer, states = [], [], []
    for rank in (0, 1):
        split(model := SmallGPT(dropout=0.5), rank)
        block = model.layers[0]
        assert block.down.weight.shape == (WIDTH, 7)
        block.down.register_forward_pre_hook(lambda _, args: inner.append(args[0]))
        block.attention.register_forward_hook(lambda _, args, out: (out[0] * 0, out[1]))
        torch.manual_seed(0)
        outer.append(block(x := torch.randn(4, 9, WIDTH)) == x)
        states.append(torch.get_rng_state())
    assert not torch.equal(*(each == 0 for each in inner))
    assert outer[0].any()
    assert torch.equal(*outer)
    assert torch.equal(*states)
