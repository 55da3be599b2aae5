"""A model's state dict with the master weights, out and in."""

import pytest
import torch
from torch import nn

import fusestep
from tests.support.table import BY_NAME, assert_close, assert_same_bits, give_gradients, snapshot, train


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.frozen = nn.Embedding(9, 20), nn.BatchNorm1d(20), nn.Linear(20, 20)
        self.head = nn.Linear(20, 9, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen.requires_grad_(False)


def trained_params(model):
    return [param for param in model.parameters() if param.requires_grad]


def step_alike(*models_and_optimizers, steps):
    for step in steps:
        give_gradients(step, *(trained_params(model) for model, _ in models_and_optimizers))
        for _, optimizer in models_and_optimizers:
            optimizer.step()


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("name", ["adamw", "schedule_free", "prodigy"])
def test_an_fp32_run_moves_to_bf16_with_all_its_bits(name, steps_before, native):
    wide, narrow = Tied().to(native.device), Tied().to(native.device, torch.bfloat16)
    first, second = (BY_NAME[name].build(model.parameters(), ema_decay=0.5) for model in (wide, narrow))
    step_alike((wide, first), steps=range(steps_before))
    second.load_state_dict(first.state_dict())
    saved = {key: value.cpu() for key, value in wide.state_dict().items() if key != "head.weight"}  # as safetensors
    second.load_master_state_dict(narrow, Tied().state_dict())  # which must leave no trace
    second.load_master_state_dict(narrow, saved)
    step_alike((narrow, second), (wide, first), steps=range(2, 4))
    if name == "schedule_free":
        first.eval()
        second.eval()
    for ema in (False, True):
        ours, wanted = second.master_state_dict(narrow, ema=ema), first.master_state_dict(wide, ema=ema)
        assert list(ours) == list(wide.state_dict()) and ours["head.weight"] is ours["embedding.weight"]
        for key in ("head.weight", "norm.weight", "norm.bias"):
            assert torch.equal(ours[key], wanted[key]) and ours[key].dtype is torch.float32
        assert torch.equal(ours["head.weight"], first.state[wide.head.weight]["ema"] if ema else wide.head.weight)
        assert torch.equal(ours["frozen.weight"], wide.frozen.weight.bfloat16())
        assert ours["norm.num_batches_tracked"].dtype is torch.int64
        assert not any(value.requires_grad for value in ours.values())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda given: given.pop("norm.bias"), "lacks 'norm.bias'"),
        (lambda given: given.update({"embedding.weight": torch.ones(9, 20)}), "are tied, but their values differ"),
        (lambda given: given.update(other=torch.ones(1)), "has 'other'"),
        (lambda given: given.update({"frozen.bias": torch.ones(3)}), r"'frozen.bias' must be .* \(20,\)"),
    ],
)
def test_master_weights_that_do_not_fit_change_nothing(change, words):
    model, given = Tied().bfloat16(), Tied().state_dict()
    optimizer = fusestep.AdamW(model.parameters())
    before = snapshot(optimizer)
    change(given)
    with pytest.raises(ValueError, match=words):
        optimizer.load_master_state_dict(model, given)
    assert_same_bits(snapshot(optimizer), before)
    with pytest.raises(ValueError, match="none of this optimizer's"):
        optimizer.master_state_dict(Tied())
    with pytest.raises(RuntimeError, match="pass ema_decay"):
        optimizer.master_state_dict(model, ema=True)


@pytest.mark.xdist_group("trainers")
def test_master_weights_save_with_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=20, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, **sizes)).bfloat16()
    train(optimizer := fusestep.AdamW(model.parameters()))
    model.save_pretrained(tmp_path, state_dict=optimizer.master_state_dict(model))
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(loaded.parameters(), map(optimizer.master_weight, model.parameters()), 0)
