"""How `muon_groups` splits a model between Muon and AdamW."""

import pytest
import torch
from torch import nn

import fusestep
from tests.support.trainers import llama


def split(model, **options):
    names = {id(param): name for name, param in model.named_parameters()}
    groups = fusestep.muon_groups(model, **options)
    fusestep.Muon(fusestep.muon_groups(model, **options))
    return {g.get("algorithm") or g.get("matrices", "muon"): {names[id(p)] for p in g["params"]} for g in groups}


def test_muon_groups_makes_the_usual_split():
    block = nn.ModuleDict(
        {"out": nn.Linear(8, 8), "norm": nn.LayerNorm((4, 8), bias=False), "conv": nn.Conv1d(8, 8, 3, bias=False)}
    )
    block.experts, block.frozen = nn.Parameter(torch.ones(2, 8, 8)), nn.Parameter(torch.ones(8, 8), requires_grad=False)
    model = nn.ModuleDict(
        {"lm_head": nn.Linear(8, 5, bias=False), "table": nn.Embedding(9, 8), "h": nn.ModuleList([block])}
    )
    model.pos_embed = nn.Parameter(torch.ones(1, 4, 8))
    assert split(model) == {
        "muon": {"h.0.out.weight"},
        "flatten": {"h.0.conv.weight"},
        "stack": {"h.0.experts"},
        "adamw": {"lm_head.weight", "table.weight", "pos_embed", "h.0.out.bias", "h.0.norm.weight"},
    }
    assert split(nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 2, bias=False))) == {
        "muon": {"0.weight"},
        "adamw": {"1.weight"},
    }


def test_muon_groups_asks_about_what_is_ambiguous():
    model = nn.ModuleDict({"a": nn.Linear(4, 4, bias=False), "b": nn.Linear(4, 4, bias=False)})
    model.mystery = nn.Parameter(torch.ones(2, 3, 4))
    with pytest.raises(ValueError, match=r"head=model.get_submodule\('b'\)"):
        split(model)
    with pytest.raises(ValueError, match=r"assign=\{'mystery'"):
        split(model, head=model.b)
    with pytest.raises(ValueError, match="matches no trainable parameter"):
        split(model, head=(), assign={"mistery": "stack"})
    assert split(model, head=model.b, assign={"mys*": "stack"}) == {
        "muon": {"a.weight"},
        "stack": {"mystery"},
        "adamw": {"b.weight"},
    }


def test_muon_groups_checks_the_head_and_prefers_an_exact_name():
    model = layers(a=linear(), b=linear())
    for stranger in (linear(), "b", [model.a, None]):
        with pytest.raises(ValueError, match="this model's own modules"):
            split(model, head=stranger)
    assert split(model, assign={"*.weight": "flatten", "b.weight": "adamw"}) == {
        "muon": {"a.weight"},
        "adamw": {"b.weight"},
    }


@pytest.mark.parametrize("splits", [False, True])
def test_a_vector_that_a_pattern_gives_to_muon_is_refused_by_name(splits):
    with pytest.raises(ValueError, match=r"parameter 0 of group 1 \(4,\) is no matrix"):
        split(layers(a=nn.Linear(4, 4), head=linear()), assign={"a.*": "flatten"}, split=splits)


def layers(**modules):
    return nn.ModuleDict(modules)


def linear():
    return nn.Linear(4, 4, bias=False)


@pytest.mark.parametrize(
    ("model", "heads"),
    [
        (layers(body=linear(), head=nn.Conv2d(4, 2, 1, bias=False)), {"head"}),
        (layers(body=linear(), fc=linear()), {"fc"}),
        (
            layers(policy_head=nn.Sequential(linear(), linear()), value_head=nn.Sequential(linear(), linear())),
            {"policy_head.1", "value_head.1"},
        ),
        (layers(body=linear(), heads=nn.ModuleList([linear(), linear()])), {"heads.0", "heads.1"}),
        (layers(table=nn.Embedding(4, 4), body=linear(), last=linear()), {"table", "last"}),
        (layers(heads=nn.ModuleList([layers(key=linear(), value=linear())]), final=linear()), None),
        (layers(fc=linear(), middle=linear(), projection=linear()), None),
        (layers(table=nn.Embedding(4, 4), output=linear(), blocks=nn.ModuleList([layers(down=linear())])), None),
    ],
)
def test_muon_groups_finds_every_head_or_asks(model, heads):
    if heads is None:
        with pytest.raises(ValueError, match="which layer is the output head"):
            split(model)
    else:
        assert split(model)["adamw"] == {f"{name}.weight" for name in heads}


def test_muon_groups_finds_fused_and_transposed_matrices():
    transformers = pytest.importorskip("transformers")
    tokens = dict(vocab_size=50, bos_token_id=0, eos_token_id=0, pad_token_id=0)

    def found(model, **options):
        names = {param: name.split(".")[-2:] for name, param in model.named_parameters()}
        groups = [group for group in fusestep.muon_groups(model, **options) if "algorithm" not in group]
        fusestep.NorMuon(groups)
        return {".".join(names[p]): (g.get("split"), g.get("transposed", False)) for g in groups for p in g["params"]}

    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, **tokens))
    assert found(gpt2, split=True) == {
        "c_attn.weight": (3, True),
        "c_proj.weight": (None, True),
        "c_fc.weight": (None, True),
    }
    assert set(found(gpt2).values()) == {(None, False)}
    sizes = dict(
        hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2
    )
    phi = found(transformers.Phi3ForCausalLM(transformers.Phi3Config(**sizes, **tokens)), split=True)
    assert [phi[f"{name}_proj.weight"][0] for name in ("qkv", "gate_up", "down")] == [(16, 8, 8), 2, None]
    assert found(nn.TransformerEncoderLayer(8, 2, 16), head=(), split=True)["self_attn.in_proj_weight"] == (3, False)


@pytest.mark.xdist_group("trainers")
def test_muon_groups_knows_adapters_on_embeddings_and_a_second_head():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["embed_tokens", "q_proj"])
    model = torch.nn.ModuleDict(
        {"backbone": peft.get_peft_model(llama(transformers), config), "value_head": torch.nn.Linear(32, 5)}
    )
    hidden = {id(param) for param in fusestep.muon_groups(model)[0]["params"]}
    assert hidden == {id(param) for name, param in model.named_parameters() if "q_proj.lora" in name}


def with_two_adapters(model, active, **options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options), adapter_name="first")
    model.add_adapter("second", peft.LoraConfig(r=2, **options))
    model.set_adapter(active)
    return model


@pytest.mark.xdist_group("trainers")
@pytest.mark.parametrize("active", ["first", "second"])
def test_muon_groups_finds_the_head_of_whichever_adapter_is_active(active):
    transformers = pytest.importorskip("transformers")
    classifier = transformers.LlamaForSequenceClassification(llama(transformers).config)
    found = split(with_two_adapters(classifier, active, task_type="SEQ_CLS"))
    assert found["adamw"] == {f"base_model.model.score.modules_to_save.{active}.weight"}


@pytest.mark.xdist_group("trainers")
@pytest.mark.parametrize("active", ["first", "second"])
@pytest.mark.parametrize(
    ("name", "head", "copied", "wanted"),
    [
        ("fc", linear, True, {"fc.modules_to_save.{}"}),
        ("last", linear, True, {"last.modules_to_save.{}"}),  # told by the vocabulary
        ("head", lambda: nn.Sequential(linear(), linear()), True, {"head.modules_to_save.{}.1"}),
        (
            "heads",
            lambda: nn.Sequential(linear(), linear()),
            False,
            {"heads.1.lora_A.{}", "heads.1.lora_B.{}"},
        ),
        ("score", linear, False, {"score.lora_A.{}", "score.lora_B.{}"}),
        ("last", linear, False, {"last.lora_A.{}", "last.lora_B.{}"}),
    ],
)
def test_a_heads_copies_and_adapters_count_as_the_head(name, head, copied, wanted, active):
    model = layers(table=nn.Embedding(4, 4), body=linear(), **{name: head()})
    everything = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    options = dict(target_modules=["body"], modules_to_save=[name]) if copied else dict(target_modules=everything)
    found = split(with_two_adapters(model, active, **options))
    assert found["adamw"] == {f"base_model.model.{each.format(active)}.weight" for each in wanted}
