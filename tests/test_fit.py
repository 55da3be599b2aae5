"""`python -m fusestep fit`, against real optimizers and against the measured steps of large models."""

import copy
import itertools
import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import fusestep
from fusestep import fit
from fusestep.__main__ import main
from fusestep.offload.weights import host_weight
from tests.support.blocks import Model, tokens
from tests.support.offloaded import DEVICE

RESULTS = Path(__file__).parents[1] / "benchmarks" / "results"
SET_UPS = [*fit.RESIDENT, *fit.OFFLOADED, fit.LORA]
SMALL = dict(vocab_size=1000, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=8)


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def with_adapters(model):
    def adapt(layer, inputs, output):
        return output + inputs[0] @ layer.lora_a.T @ layer.lora_b.T

    layers = [module for module in model.blocks.modules() if isinstance(module, nn.Linear)]
    fit.add_lora(model, layers)
    for layer in layers:
        layer.register_forward_hook(adapt)


@pytest.mark.parametrize("set_up", SET_UPS, ids=lambda each: each.name)
def test_it_gives_what_a_real_step_holds(set_up, link):
    model = Model(count=8).bfloat16()
    if set_up is fit.LORA:
        with_adapters(model)
    found = fit.estimate(copy.deepcopy(model).to("meta"), set_up)

    model = fusestep.offload_weights(model, DEVICE) if set_up.offloads_weights else model.to(DEVICE)
    params = list(model.parameters())
    trained = [param for param in params if param.requires_grad]
    optimizer = set_up.make(trained, offload=set_up.offload)
    weights, gradients = [], []

    def note(arriving):
        weights.append(size(host_weight(p).copy if host_weight(p) else p for p in params) + size(model.buffers()))
        gradients.append(arriving.nbytes + size(param for param in trained if param.grad is not None))

    for param in trained:
        param.register_hook(note)
    with optimizer.step_in_backward() if set_up.in_backward else nullcontext():
        model(tokens(0)).backward()
    held = [param.grad.held.stored for param in trained if hasattr(param.grad, "held")]
    optimizer.step()

    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    assert found.host == size(filter(link._pool.owns, [*params, *state, *held]))
    assert found.state == size(itertools.filterfalse(link._pool.owns, state))
    assert found.weights == max(weights)
    ring = size(slot.memory for slot in optimizer._stepper.staging.ring(link)._slots)
    assert bool(found.staging) == bool(ring)
    # A CPU's work item outgrows so small a slot. On a GPU, a slot holds only one of the buckets that it adds up.
    assert found.staging <= (ring if DEVICE == "cpu" else 3 * ring)
    assert max(gradients) / 2 <= found.gradients <= max(gradients)  # in backward, a chunk may wait for another


@pytest.mark.parametrize("tied", [False, True])
def test_it_gives_the_peak_of_the_gradients_in_backward(tied):
    model = nn.Sequential(nn.Embedding(20_000, 64), nn.Linear(64, 64), nn.Linear(64, 20_000, bias=False))
    if tied:
        model[2].weight = model[0].weight
    set_up = fit.SetUp("in backward", in_backward=True)
    found = fit.estimate(model, set_up)
    optimizer = set_up.make(model.parameters())
    optimizer.init_state()
    on_cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=on_cpu, profile_memory=True) as profile, optimizer.step_in_backward():
        model(torch.tensor([1])).sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert found.gradients == pytest.approx(peak, rel=0.05)


@pytest.fixture
def transformers(monkeypatch):
    module = pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return module


def printed(config, folder, capsys):
    """Returns the command's text for a folder with no weights, and each row's GPU and host gigabytes."""
    config.save_pretrained(folder)
    assert main(["fit", str(folder)]) == 0
    text = capsys.readouterr().out
    return text, [tuple(map(float, row)) for row in re.findall(r"^  .*?  +(\d+\.\d\d) +(\d+\.\d\d)", text, re.M)]


@pytest.mark.xdist_group("trainers")
def test_it_is_within_a_tenth_of_the_measured_steps(transformers, tmp_path, capsys):
    from benchmarks import large

    results = json.loads((RESULTS / "large.json").read_text())["results"]
    peaks = {(row["task"], row["set_up"], row["batch"]): row["peak_gb"] for row in results if "peak_gb" in row}
    streamed = "fusestep, state on the host, in backward"
    peaks["qwen32b", streamed, 1] = 72.17  # from `python -m benchmarks.training --tasks qwen32b` on an H100
    activations = (peaks["llama8b", streamed, 4] - peaks["llama8b", streamed, 1]) / 3
    # Where all gradients stay on the GPU, the peak comes when the activations are gone.
    measured = {
        "llama8b": [
            (1, "fusestep, ordinary", 0),
            (2, "fusestep, in backward", activations),
            (3, "fusestep, state on the host, clipped", 0),
            (4, streamed, activations),
            (5, "fusestep, all on the host, clipped", activations),
            (6, "fusestep AdafactorHF, stochastic, in backward", activations),
        ],
        "qwen32b": [(4, streamed, activations)],
    }
    for task, each in measured.items():
        text, rows = printed(transformers.LlamaConfig(**large.MODELS[task], **large.GROUPED), tmp_path, capsys)
        assert "leaves out the activations" in text
        for index, name, less in each:
            assert rows[index][0] == pytest.approx(peaks[task, name, 1] - less, rel=0.1), name


@pytest.mark.xdist_group("trainers")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}),
        ("MixtralForCausalLM", {}),
        ("BertModel", {}),
        ("BertForSequenceClassification", {"architectures": ["BertForSequenceClassification"]}),
    ],
)
def test_kinds_of_model(kind, options, transformers, tmp_path, capsys):
    model_class = getattr(transformers, kind)
    config = model_class.config_class(**SMALL, **options)
    if kind == "BertModel":
        config.architectures = ["NotInTransformers", kind]
    text, rows = printed(config, tmp_path, capsys)
    assert text.startswith(f"{kind}: {model_class(config).num_parameters():,} parameters in bf16, 2 repeated blocks")
    assert len(rows) == len(SET_UPS)


@pytest.mark.xdist_group("trainers")
def test_the_adapters_are_as_large_as_pefts(transformers, tmp_path, capsys):
    peft = pytest.importorskip("peft")
    with mock.patch.object(fit, "estimate", wraps=fit.estimate) as estimate:
        printed(config := transformers.LlamaConfig(**SMALL), tmp_path, capsys)
    ours, _ = estimate.call_args.args
    theirs = transformers.LlamaForCausalLM(config)
    peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), theirs)
    assert ours.num_parameters(only_trainable=True) == theirs.num_parameters(only_trainable=True)


@pytest.mark.xdist_group("trainers")
@pytest.mark.parametrize("config", [None, "{", "{}", '{"model_type": "unheard of"}'])
def test_a_bad_model_gets_one_line(config, transformers, tmp_path, capsys):
    if config:
        (tmp_path / "config.json").write_text(config)
    for name in (str(tmp_path), str(tmp_path / "missing"), "not a name"):
        assert main(["fit", name]) == 1
        out, error = capsys.readouterr()
        assert not out and error.startswith(f"cannot make a model from {name!r}: ") and error.count("\n") == 1


def test_without_transformers(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["fit", "anything"]) == 1
    assert "pip install transformers" in capsys.readouterr().err
