"""NorMuon, and fused matrices that train as their parts would."""

import pytest
import torch
from torch import nn

import fusestep
from tests import oracles
from tests.table import FORMATS, assert_close, assert_moved_alike, give_gradients, make_params, train, twins


@pytest.mark.parametrize("formats", [FORMATS[0], FORMATS[2]], ids=str)
def test_normuon_follows_its_equations(formats, target):
    params = make_params([(24, 48), (70, 32)], target.device, formats.dtype)
    exact, start = twins(params, torch.float64), twins(params, torch.float64)
    ours = fusestep.NorMuon(params, lr=0.1, beta2=0.7, backend=target.backend, **formats.options)
    oracle = oracles.NorMuon(exact, lr=0.1, beta2=0.7)
    train(ours, oracle)
    assert_moved_alike(map(ours.master_weight, params), exact, start, 0.08 if formats.dtype.itemsize == 2 else 0.03)
    found, wanted = (
        each.state[p]["second_momentum_buffer"].cpu() for each, p in ((ours, params[1]), (oracle, exact[1]))
    )
    torch.testing.assert_close(found.double(), wanted, rtol=0.1, atol=0)


@pytest.mark.parametrize("optimizer_class", [fusestep.Muon, fusestep.NorMuon])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("stack", "split"), [((), None), ((), 3), ((), (32, 8, 8)), ((2,), 2), ((2,), (40, 8))])
def test_parts_train_as_separate_parameters(optimizer_class, transposed, stack, split, native):
    def pieces(tensor):
        tensor = (tensor.mT if transposed else tensor).detach().cpu().double().reshape(-1, 48, 20)
        return [
            part for matrix in tensor for part in matrix.split(split if type(split) is tuple else 48 // (split or 1))
        ]

    (fused,) = make_params([(*stack, 20, 48) if transposed else (*stack, 48, 20)], native.device)
    exact, start = twins(pieces(fused)), twins(pieces(fused))
    ours = optimizer_class([{"params": [fused], "split": split, "transposed": transposed, "matrices": "stack"}], lr=0.1)
    oracle = getattr(oracles, optimizer_class.__name__)(exact, lr=0.1)
    for step in range(3):
        give_gradients(step, [fused])
        fused.grad[..., :8, :8] *= 5
        for param, grad in zip(exact, pieces(fused.grad), strict=True):
            param.grad = grad
        ours.step(), oracle.step()
    assert_moved_alike(pieces(fused), exact, start, 0.04)


def test_normuon_leaves_a_zero_gradient_alone_and_runs_adamw_groups():
    matrix, bias = params = make_params([(4, 6), (5,)])
    before, oracle = twins(params), torch.optim.AdamW(exact := twins([bias]), weight_decay=0)
    ours = fusestep.NorMuon([{"params": [matrix]}, {"params": [bias], "algorithm": "adamw"}], weight_decay=0)
    give_gradients(0, [bias], exact)
    matrix.grad = torch.zeros_like(matrix)
    ours.step(), oracle.step()
    assert_close(params, [before[0], *exact])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": 5}, "split=5 does not fit its 12 rows"),
        ({"split": (6, 6), "transposed": True}, "does not fit its 8 columns"),
        ({"split": 0}, "Invalid split"),
        ({"split": (6.0, 6)}, "Invalid split"),
    ],
)
def test_a_split_that_does_not_fit_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        fusestep.Muon([{"params": make_params([(12, 8)]), **keys}])
    ours = fusestep.Muon(make_params([(12, 8)]))
    ours.param_groups[0].update(keys)
    with pytest.raises(ValueError, match=message):
        train(ours)


def test_muon_refuses_normuons_checkpoint():
    train(source := fusestep.NorMuon(make_params([(4, 6)])))
    with pytest.raises(ValueError, match="another algorithm"):
        fusestep.Muon(make_params([(4, 6)])).load_state_dict(source.state_dict())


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
