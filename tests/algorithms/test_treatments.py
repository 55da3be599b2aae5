"""What `assign="auto"` gives to AdamW in real models, from names and from shapes alone."""

import pytest
import torch
from torch import nn

import fusestep
from examples import gpt

pytestmark = pytest.mark.xdist_group("trainers")
TOKENS = dict(bos_token_id=0, eos_token_id=0, pad_token_id=0)
SIZES = dict(hidden_size=32, intermediate_size=80, num_attention_heads=4, vocab_size=100, num_hidden_layers=2)


def hf(name, config, **sizes):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, name)(getattr(transformers, config)(**SIZES | TOKENS | sizes))


def llama(name="LlamaForCausalLM", **sizes):
    return hf(name, "LlamaConfig", num_key_value_heads=2, **sizes)


def lora(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))


MODELS = {
    "gpt": lambda: gpt.GPT(width=32, layers=2),
    "llama": llama,
    "one layer": lambda: llama(num_hidden_layers=1),
    "tied": lambda: llama(tie_word_embeddings=True),
    "as wide as its vocabulary": lambda: llama(vocab_size=80),
    "classifier": lambda: llama("LlamaForSequenceClassification"),
    "phi3": lambda: hf("Phi3ForCausalLM", "Phi3Config"),
    "gpt2": lambda: hf("GPT2LMHeadModel", "GPT2Config", max_position_embeddings=20),
    "bert": lambda: hf("BertForSequenceClassification", "BertConfig", max_position_embeddings=20, num_labels=3),
    "experts": lambda: hf("MixtralForCausalLM", "MixtralConfig", num_key_value_heads=2, num_local_experts=4),
    "lora": lambda: lora(llama(), target_modules="all-linear"),
    "lora on one layer": lambda: lora(llama(num_hidden_layers=1), target_modules=["q_proj", "v_proj"]),
    "lora and a head": lambda: lora(llama("LlamaForSequenceClassification"), task_type="SEQ_CLS"),
    "resnet": lambda: hf("ResNetForImageClassification", "ResNetConfig", depths=[1, 1, 1, 1]),
    "vit": lambda: hf("ViTForImageClassification", "ViTConfig"),
    "mlp": lambda: nn.Sequential(nn.Linear(20, 64), nn.Linear(64, 64), nn.Linear(64, 10)),
    "conv1d": lambda: nn.Sequential(nn.Conv1d(4, 16, 5), nn.Conv1d(16, 16, 9), nn.Linear(16, 3)),
    "bigram": lambda: nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 64), nn.Linear(64, 100)),
}


def treatments(groups, names):
    """Leaves out `matrices` where it changes nothing."""
    return {
        names[param]: "adamw" if group.get("algorithm") == "adamw" else param.dim() == 3 and group["matrices"]
        for group in groups
        for param in group["params"]
    }


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_names_or_shapes_alone_give_what_the_layers_types_do(make):
    with torch.device("meta"):
        model = make()
    names = {param: name for name, param in model.named_parameters() if param.requires_grad}
    wanted = treatments(fusestep.muon_groups(model), names)
    for params in (list(names), [(name, param) for param, name in names.items()]):
        assert treatments(fusestep.Muon(params, assign="auto").param_groups, names) == wanted


def on_adamw(shapes):
    params = {name: nn.Parameter(torch.empty(shape, device="meta")) for name, shape in shapes.items()}
    groups = fusestep.Muon(params.items(), assign="auto").param_groups
    return {name for group in groups if group["algorithm"] == "adamw" for name in group["param_names"]}


def test_names_tell_what_shapes_cannot():
    adamws = {"wpe.weight", "h.0.attn.bias_table", "h.0.norm.weight", "value_head.weight", "output.weight"}
    order = ["wpe.weight", "fc.weight", "h.0.output.weight", *sorted(adamws - {"output.weight"}), "output.weight"]
    assert on_adamw(dict.fromkeys(order, (8, 8))) == adamws
    assert on_adamw({"h.0.up.weight": (800, 8), "h.0.mix.weight": (8, 8), "h.0.last.weight": (3, 8)}) == set()


def test_a_head_that_is_declared_early_and_a_recurrent_layer_are_told_by_their_names():
    early = {"tok.weight": (900, 8), "out.weight": (900, 8), "enc.0.up.weight": (32, 8), "enc.0.down.weight": (8, 32)}
    assert on_adamw(early) == {"tok.weight", "out.weight"}
    recurrent = {"encoder.weight": (900, 8), "rnn.weight_ih_l0": (32, 8), "decoder.weight": (900, 8)}
    assert on_adamw(recurrent) == {"encoder.weight", "decoder.weight"}


def test_a_vocabulary_is_found_between_two_towers():
    shapes = [(64, 16), (16, 64), (5000, 32), (128, 32), (32, 128)]
    assert on_adamw({f"{i}.weight": shape for i, shape in enumerate(shapes)}) == {"2.weight"}
