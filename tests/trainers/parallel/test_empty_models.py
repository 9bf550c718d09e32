"""Where a model that was built without memory gets its values."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

from rungway.trainers.parallel.tracing.skeleton import is_absent
from rungway.trainers.parallel.weights.empty_model import EmptyModel, fill

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "vocab_size": 31}
SIZES |= {"num_attention_heads": 4}


def llama(**changes):
    return hf.LlamaConfig(**SIZES, tie_word_embeddings=True, **changes)


def filled(model, source=None):
    empty = EmptyModel(model, torch.device("cpu"), source)
    fill(model, empty.sources(is_resumed=False), absent_too=True)
    return model


def on_meta(build, *arguments):
    with torch.device("meta"):
        return build(*arguments)


def pretrained_on_meta(folder):
    # With `kernels` installed, transformers would look for the meta device's kernels, and fail.
    return hf.AutoModelForCausalLM.from_pretrained(folder, device_map="meta", use_kernels=False)


def tensors(model):
    return model.state_dict() | dict(model.named_buffers())


def assert_same(model, expected):
    torch.testing.assert_close(tensors(model), tensors(expected), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["device_map", "meta", "accelerate", "memory"])
def test_every_way_to_build_gets_the_stored_weights_and_keeps_the_ties(tmp_path, way):
    (whole := hf.LlamaForCausalLM(llama())).save_pretrained(tmp_path, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    if way == "device_map":
        model = filled(pretrained_on_meta(tmp_path))
    else:
        builds = {"meta": torch.device("meta"), "accelerate": accelerate.init_empty_weights()}
        with builds.get(way, torch.device("cpu")):
            model = hf.LlamaForCausalLM(llama())
        weight = model.model.norm.weight
        assert filled(model, tmp_path).model.norm.weight is weight
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model, whole)


def test_nothing_has_memory_or_is_read_until_it_is_asked_for(tmp_path):
    model = on_meta(hf.LlamaForCausalLM, llama())
    empty = EmptyModel(model, torch.device("cpu"), tmp_path / "gone")
    assert all(map(is_absent, model.parameters()))
    assert {name.rpartition("_")[2] for name in empty.sources(is_resumed=True)} == {"freq"}
    with pytest.raises(FileNotFoundError, match="no file or folder of weights"):
        empty.sources(is_resumed=False)


def test_keys_are_renamed_merged_and_prefixed_as_from_pretrained_does(tmp_path, capsys):
    experts = hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=11)
    hf.MixtralForCausalLM(experts).save_pretrained(tmp_path)
    model = filled(on_meta(hf.MixtralForCausalLM, experts), tmp_path)
    assert_same(model, hf.MixtralForCausalLM.from_pretrained(tmp_path))

    body = hf.BertModel(config := hf.BertConfig(**SIZES))
    old = {k.replace("Norm.weight", "Norm.gamma"): v for k, v in body.state_dict().items()}
    save_file(old, file := tmp_path / "bert.safetensors")
    model = filled(on_meta(hf.BertForSequenceClassification, config), file)
    assert_same(model.bert, body)
    assert 0 < model.classifier.weight.abs().max() < 0.2
    assert "classifier.weight is not among the pretrained" in capsys.readouterr().out


def test_a_wrapped_model_is_loaded_and_its_adapters_start_at_no_change(tmp_path):
    (whole := hf.LlamaForCausalLM(llama())).save_pretrained(tmp_path)
    base = pretrained_on_meta(tmp_path)
    model = filled(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])))
    words = torch.randint(31, (2, 5))
    assert torch.equal(model(words).logits, whole(words).logits)
    assert all(w.any() == ("lora_B" not in n) for n, w in model.named_parameters())


def test_a_configuration_alone_is_initialized_by_the_models_own_rules(tmp_path):
    config = hf.GPT2Config(vocab_size=64, n_positions=8, n_embd=64, n_layer=8, n_head=2)
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    config = hf.AutoConfig.from_pretrained(tmp_path)

    def build(seed):
        torch.manual_seed(seed)
        return filled(on_meta(hf.AutoModelForCausalLM.from_config, config))

    first, second = (block.mlp for block in build(0).transformer.h[:2])
    assert first.c_fc.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert first.c_proj.weight.std().item() == pytest.approx(0.02 / 4, rel=0.05)
    assert not torch.equal(first.c_fc.weight, second.c_fc.weight)
    assert_same(build(0), build(0))
    assert not torch.equal(build(0).lm_head.weight, build(1).lm_head.weight)


def layers():
    return nn.ModuleList([nn.LSTM(3, 4), nn.BatchNorm1d(4), nn.MultiheadAttention(4, 2)])


@pytest.mark.filterwarnings("error")
def test_torchs_layers_are_initialized_or_loaded_from_a_state_dict(tmp_path):
    model = filled(on_meta(layers))
    assert_same(model[1], nn.BatchNorm1d(4))
    assert model[0](torch.ones(2, 3))[0].isfinite().all() and not model[2].out_proj.bias.any()
    torch.save(model.state_dict(), file := tmp_path / "layers.pt")
    assert_same(filled(on_meta(layers), file), model)
    assert_same(filled(on_meta(layers).double(), file), copy.deepcopy(model).double())


@pytest.mark.parametrize(
    "add",
    [
        lambda layer: setattr(layer, "extra", nn.Parameter(torch.ones(3))),
        lambda layer: layer.register_buffer("extra", torch.arange(3), persistent=False),
        lambda layer: layer.register_buffer("extra", torch.ones(3, dtype=torch.bool)),
        lambda layer: setattr(layer, "extra", torch.ones(3)),
    ],
)
def test_what_nothing_fills_is_refused_by_name(add):
    with torch.device("meta"):
        add((model := nn.Sequential(nn.Linear(2, 2)))[0])
    with pytest.raises(ValueError, match=r"0\.extra was built without memory"):
        filled(model)


def test_an_initialization_that_cannot_be_run_again_is_warned_of():
    nn.init.zeros_((layer := on_meta(nn.Linear, 2, 2)).weight)
    with pytest.warns(UserWarning, match="^weight was set while it had no memory"):
        filled(layer)


def test_the_weights_of_another_model_are_refused(tmp_path):
    hf.LlamaForCausalLM(llama()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no weights for the model's .*0\.mlp\.gate_proj\.bias"):
        filled(on_meta(hf.LlamaForCausalLM, llama(mlp_bias=True)), tmp_path)
    with pytest.raises(ValueError, match=r"k_proj.weight has the shape \(8, 16\)"):
        filled(on_meta(hf.LlamaForCausalLM, llama(num_key_value_heads=2)), tmp_path)
    with pytest.raises(ValueError, match=r"no weights for the model's 0\.weight_ih_l0"):
        filled(on_meta(layers), tmp_path)
