"""`offload_weights`: which modules it takes, what it refuses, and real models."""

import copy

import pytest
import torch
from torch import nn

import fusestep
from fusestep.offload import host
from fusestep.offload.finding import repeated_blocks
from fusestep.offload.weights import host_weight
from tests.support.blocks import Block, Model, assert_trains_alike, optimizers, pair, tokens
from tests.support.offloaded import DEVICE
from tests.support.table import bits


def on_host(model):
    return [name for name, param in model.named_parameters() if host_weight(param)]


def holding(**modules):
    model = Model(count=0)
    for name, module in modules.items():
        model.add_module(name, module)
    return model


def blocks(count):
    return [Block() for _ in range(count)]


@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        (lambda: nn.Sequential(nn.Embedding(5, 8), *blocks(2), nn.ReLU(), nn.Linear(8, 8)), "1 2"),
        (lambda: holding(a=nn.ModuleList(blocks(2)), b=nn.ModuleList(blocks(2))), "a.0 a.1 b.0 b.1"),
        (
            lambda: holding(a=nn.ModuleList(nn.ModuleList([Block(), nn.Linear(8, 8)]) for _ in "12")),
            "a.0.0 a.0.1 a.1.0 a.1.1",
        ),
        (lambda: holding(a=nn.ModuleDict(dict(zip("xy", blocks(2), strict=True)))), "a.x a.y"),
        (lambda: holding(a=nn.ModuleList([Model(count=2), Model(count=2)])), "a.0 a.1"),
        (lambda: holding(a=nn.ModuleList(blocks(2)), time=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))), "a.0 a.1"),
    ],
)
def test_it_finds_the_outermost_repeated_blocks(make, wanted):
    model = make()
    names = {module: name for name, module in model.named_modules()}
    assert [names[block] for block in repeated_blocks(model)] == wanted.split()


def test_blocks_and_keep_choose_and_may_be_changed(link):
    model = Model()
    assert fusestep.offload_weights(model, DEVICE, keep=2) is model
    assert {name.split(".")[1] for name in on_host(model)} == {*"1245"}
    resident = copy.deepcopy(Model()).to(DEVICE)
    resident.load_state_dict(model.state_dict())
    fusestep.offload_weights(model, DEVICE, blocks=[block.up for block in model.blocks[:2]])
    assert on_host(model) == [f"blocks.{index}.up.{name}" for index in "01" for name in ("weight", "bias")]
    assert {buffer.device.type for buffer in model.buffers()} == {DEVICE}
    assert_trains_alike((model, resident))


def test_with_a_cpu_it_changes_nothing():
    model = Model()
    before = [(param.data_ptr(), bits(param)) for param in model.parameters()], dict(vars(model.blocks[0]))
    fusestep.offload_weights(model, "cpu")
    assert ([(param.data_ptr(), bits(param)) for param in model.parameters()], vars(model.blocks[0])) == before


class Quantised(nn.Parameter):
    pass


def with_a_subclass(model):
    model.blocks[1].up.weight = Quantised(model.blocks[1].up.weight)
    return {}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda model: {"keep": -1}, "keep is"),
        (lambda model: {"keep": "2"}, "keep is"),
        (lambda model: {"blocks": ["blocks.0"]}, "own modules"),
        (lambda model: {"blocks": [Block()]}, "own modules"),
        (lambda model: {"blocks": [model.blocks[0], model.blocks[0].up]}, "'blocks.0.up', which is inside"),
        (lambda model: {"model": model.head}, "Pass blocks="),
        (lambda model: {"model": model.parameters()}, "must be a torch.nn.Module"),
        (lambda model: {"model": copy.deepcopy(model).to("meta")}, "meta device"),
        (lambda model: {"device": "meta"}, "only a CUDA GPU"),
        (with_a_subclass, "'blocks.1.up.weight', which is a Quantised"),
    ],
)
def test_refusals_change_nothing(arguments, words, link):
    model = Model()
    with pytest.raises((TypeError, ValueError), match=words):
        fusestep.offload_weights(**{"model": model, "device": DEVICE} | arguments(model))
    assert on_host(model) == [] and not any("forward" in vars(module) for module in model.modules())


def test_too_little_host_memory_gives_the_bytes(link, monkeypatch, tmp_path):
    torch.save((model := Model()).state_dict(), tmp_path / "model")
    model.load_state_dict(torch.load(tmp_path / "model", mmap=True), assign=True)
    needed = sum(param.nbytes for param in model.blocks.parameters())
    monkeypatch.setattr(host, "available_bytes", lambda: needed - 1)
    with pytest.raises(MemoryError, match=f"{needed:,} more bytes"):
        fusestep.offload_weights(model, DEVICE)
    assert on_host(model) == []


def _is_refused():
    with pytest.raises(RuntimeError, match="CPUOffloadPolicy"):
        fusestep.offload_weights(Model(), "cpu")


def test_several_ranks_are_refused(on_ranks):
    on_ranks(2, _is_refused)


def test_a_grad_scaler_is_refused_in_backward_if_only_blocks_train(link):
    model = fusestep.offload_weights(Model().requires_grad_(False), DEVICE)
    optimizer = fusestep.SGD(model.blocks.requires_grad_().parameters())
    with pytest.raises(RuntimeError, match="GradScaler"), optimizer.step_in_backward():
        torch.amp.GradScaler(DEVICE).scale(model(tokens(0))).backward()


class LanguageModel(nn.Module):
    def __init__(self, kind="Llama", **options):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=5, num_attention_heads=2)
        config = getattr(transformers, f"{kind}Config")(**sizes, num_key_value_heads=1, **options)
        self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").train()

    def forward(self, tokens):
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Llama", {"tie_word_embeddings": True, "attention_dropout": 0.1}),
        ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 1, "output_router_logits": True}),
    ],
    ids=["llama", "experts"],
)
def test_transformers_models_train_generate_and_save(kind, options, checkpoints, link, tmp_path):
    models = pair(LanguageModel(kind, **options).bfloat16())
    assert len({name.split(".")[3] for name in on_host(models[0])}) == 5
    if checkpoints:
        for each in models:
            each.model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_alike(models)
    for each in models:
        each.model.config.output_router_logits = False
    assert torch.equal(*(each.model.eval().generate(tokens(0), max_new_tokens=3) for each in models))
    models[0].model.save_pretrained(tmp_path)
    loaded = type(models[0].model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert list(map(bits, loaded.parameters())) == list(map(bits, models[1].parameters()))


@pytest.mark.parametrize("in_backward", [True, False])
@pytest.mark.parametrize("adapters_first", [True, False])
def test_lora_on_frozen_weights(adapters_first, in_backward, link):
    peft = pytest.importorskip("peft")

    def add_adapters(model):
        torch.manual_seed(1)
        model.model = peft.get_peft_model(model.model, peft.LoraConfig(r=4, target_modules="all-linear"))
        return model

    model = LanguageModel().bfloat16()
    models = pair(add_adapters(model)) if adapters_first else tuple(map(add_adapters, pair(model)))
    assert_trains_alike(models, optimizers(models, max_grad_norm=float("inf")), in_backward=in_backward)


@pytest.mark.parametrize("in_backward", [True, False])
def test_the_trainer_trains_evaluates_and_resumes(in_backward, link, tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": row, "labels": row, "unused": 0} for step in range(8) for row in tokens(step).cpu()[:1]]

    def run(folder, offloads, resume=None):
        torch.manual_seed(0)
        model = LanguageModel().model.bfloat16()
        if offloads:
            fusestep.offload_weights(model, DEVICE)
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            bf16=True,
            use_cpu=DEVICE == "cpu",
            learning_rate=0.01,
            max_grad_norm=0 if in_backward else 0.1,
            max_steps=4,
            save_steps=2,
            report_to=[],
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        fusestep.hf.configure(trainer, step_in_backward=in_backward, offload="state" if offloads else None)
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-2"))
        assert bool(on_host(model)) == offloads
        return list(map(bits, model.parameters())), trainer.evaluate()["eval_loss"]

    wanted = run("resident", False)
    assert run("offloaded", True) == wanted
    assert run("resumed", True, resume="offloaded") == wanted
