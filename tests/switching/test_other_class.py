"""`from_optimizer` with another class: the groups carry over, and each argument keeps its meaning."""

import pytest
import torch

import fusestep
from tests.support.table import assert_close


def make_groups():
    torch.manual_seed(0)
    first, second, bias = (torch.nn.Parameter(torch.randn(shape)) for shape in [(256, 256), (256, 256), (133,)])
    return [
        {"params": [("layers.0.mlp.weight", first)], "name": "usual"},
        {"params": [("layers.1.mlp.weight", second), ("layers.1.mlp.bias", bias)], "lr": 4e-3, "weight_decay": 0.0},
    ]


def adamw(**arguments):
    return torch.optim.AdamW(make_groups(), **dict(lr=1e-3, weight_decay=0.1, betas=(0.8, 0.9), eps=1e-12) | arguments)


def values(optimizer, key):
    return [group.get(key) for group in optimizer.param_groups]


def params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run(optimizer, steps, scale=1.0):
    """Returns how far each parameter moved."""
    start, generator = [p.detach().clone() for p in params(optimizer)], torch.Generator().manual_seed(1)
    for _ in range(steps):
        for param in params(optimizer):
            param.grad = scale * torch.randn(param.shape, generator=generator)
        optimizer.step()
    return [p.detach() - before for p, before in zip(params(optimizer), start, strict=True)]


@pytest.mark.parametrize("name", ["Lion", "SGD", "AdEMAMix", "CAME", "Adan", "AdafactorHF", "Lamb", "RMSprop"])
def test_groups_keep_their_rates_decay_names_and_the_users_keys(name):
    ours = fusestep.from_optimizer(adamw(), getattr(fusestep, name))
    assert (values(ours, "lr"), values(ours, "weight_decay")) == ([1e-3, 4e-3], [0.1, 0])
    assert values(ours, "name") == ["usual", None] and values(ours, "param_names")[0] == ["layers.0.mlp.weight"]
    assert values(ours, "amsgrad") == [None, None]
    betas = {"Lion": (0.8, 0.9), "Lamb": (0.8, 0.9), "Adan": (0.98, 0.92, 0.99)}
    betas |= dict.fromkeys(("AdEMAMix", "CAME"), (0.8, 0.9, 0.9999))
    assert values(ours, "betas") == [betas.get(name)] * 2
    assert all(moved.any() for moved in run(ours, 1))


def test_keywords_replace_the_usual_values_and_leave_a_groups_own():
    ours = fusestep.from_optimizer(adamw(), fusestep.Lion, lr=1e-4, weight_decay=1.0, betas=(0.5, 0.6), seed=3)
    assert (values(ours, "lr"), values(ours, "weight_decay")) == ([1e-4, 4e-3], [1.0, 0])
    assert values(ours, "betas") == [(0.5, 0.6)] * 2 and ours.defaults["seed"] == 3
    with pytest.raises(TypeError, match="YAML"):
        fusestep.from_optimizer(adamw(), fusestep.Prodigy, lr="1e-4")


def test_adamw_tf_decays_as_adamw_does_in_both_directions():
    theirs, ours = adamw(), fusestep.from_optimizer(adamw(), fusestep.AdamWTF)
    assert_close(run(ours, 30), run(theirs, 30), 2e-5)
    assert values(fusestep.from_optimizer(ours, fusestep.AdamW), "weight_decay") == pytest.approx([0.1, 0])
    assert values(fusestep.from_optimizer(adamw(), fusestep.AdamWTF, lr=0.5), "weight_decay") == [0.05, 0]
    assert values(fusestep.from_optimizer(adamw(), fusestep.AdamWTF, weight_decay=0.01), "weight_decay") == [0.01, 0]


@pytest.mark.parametrize("name", ["NAdam", "RAdam"])
def test_decay_stays_decoupled_where_the_class_has_the_choice(name):
    ours = fusestep.from_optimizer(adamw(), getattr(fusestep, name))
    assert_close(run(ours, 3, scale=0), run(adamw(), 3, scale=0), 1e-6)
    assert not fusestep.from_optimizer(torch.optim.Adam(make_groups()), type(ours)).defaults["decoupled_weight_decay"]


def test_the_choice_between_adam_and_adamw_is_the_classes():
    assert values(fusestep.from_optimizer(adamw(), fusestep.Adam), "decoupled_weight_decay") == [False] * 2
    ours = fusestep.from_optimizer(torch.optim.Adam(make_groups(), amsgrad=True), fusestep.AdamW)
    assert values(ours, "decoupled_weight_decay") == values(ours, "amsgrad") == [True] * 2


@pytest.mark.parametrize("optimizer_class", [fusestep.Muon, fusestep.NorMuon, fusestep.KLShampoo])
def test_muon_keeps_the_size_of_adamws_updates(optimizer_class):
    settings = dict(weight_decay=0, betas=(0.9, 0.95))
    theirs, ours = adamw(**settings), fusestep.from_optimizer(adamw(**settings), optimizer_class)
    run(theirs, 20), run(ours, 20)
    *matrices, (bias, their_bias) = zip(run(ours, 1), run(theirs, 1), strict=True)
    assert all(0.5 < found.norm() / wanted.norm() < 1.5 for found, wanted in matrices)
    assert_close([bias], [their_bias], 1e-6)


def test_a_rate_that_is_meant_for_muon_is_left_as_it_is():
    ours = fusestep.from_optimizer(adamw(), fusestep.Muon, lr=0.02)
    assert (ours.defaults["lr"], ours.defaults["adjust_lr_fn"]) == (0.02, None)
    relative = fusestep.from_optimizer(ours, fusestep.NorMuon)
    assert values(relative, "lr") == [0.02, 4e-3, 4e-3] and values(relative, "beta2") == [0.95, 0.95, None]
    with pytest.raises(ValueError, match="pass lr="):
        fusestep.from_optimizer(relative, fusestep.AdamW)
    ours = fusestep.from_optimizer(relative, fusestep.AdamW, lr=1e-3)
    assert values(ours, "eps") == [1e-8, 1e-8, 1e-12] and not any("ns_steps" in group for group in ours.param_groups)


def test_soap_takes_adamws_betas_and_eps():
    theirs = adamw()
    theirs.param_groups[1]["betas"] = (0.5, 0.6)
    ours = fusestep.from_optimizer(theirs, fusestep.SOAP)
    assert values(ours, "algorithm") == ["soap", "soap", "adamw"] and values(ours, "eps") == [1e-12] * 3
    assert values(ours, "betas") == [(0.8, 0.9), (0.5, 0.6), (0.5, 0.6)] and values(ours, "lr") == [1e-3, 4e-3, 4e-3]


def sorted_groups():
    hidden, experts, head = (torch.nn.Parameter(torch.randn(shape)) for shape in [(12, 4), (2, 4, 4), (4, 4)])
    return [
        {"params": [head], "algorithm": "adamw", "betas": (0.5, 0.6), "eps": 1e-12},
        {"params": [hidden], "split": 3, "weight_decay": 0.0},
        {"params": [experts], "matrices": "stack", "lr": 4e-3},
    ]


def test_muon_kl_shampoo_and_soap_keep_each_others_groups_and_the_meaning_of_the_rates():
    ours = fusestep.Muon(sorted_groups(), lr=2e-3, momentum=0.8, adamw_lr=5e-4, adjust_lr_fn="match_rms_adamw")
    run(ours, 2)
    for number, optimizer_class in enumerate([fusestep.KLShampoo, fusestep.Muon, fusestep.SOAP, fusestep.KLShampoo]):
        ours = fusestep.from_optimizer(ours, optimizer_class)
        assert values(ours, "lr") == [5e-4, 2e-3, 4e-3] and values(ours, "weight_decay") == [0.1, 0, 0.1]
        assert values(ours, "matrices") == [None, None, "stack"] and ours.defaults["adamw_lr"] == 5e-4
        assert (values(ours, "betas")[0], values(ours, "eps")[0]) == ((0.5, 0.6), 1e-12)
        if number < 2:  # SOAP has neither
            assert values(ours, "split") == [None, 3, None] and values(ours, "momentum") == [None, 0.8, 0.8]
        if optimizer_class is fusestep.Muon:
            assert values(ours, "adjust_lr_fn")[1:] == ["match_rms_adamw"] * 2
        if optimizer_class is fusestep.SOAP:
            assert values(ours, "eps")[1:] == [1e-8] * 2  # and not that of Muon's iteration
        assert [*ours.state] == params(ours)[:1] and ours.state[params(ours)[0]]["step"] == 2 + number
        run(ours, 1)


def test_a_rate_that_is_meant_for_muon_does_not_go_to_kl_shampoo():
    muon = fusestep.Muon(sorted_groups(), lr=0.02, adamw_lr=5e-4)
    with pytest.raises(ValueError, match="pass lr="):
        fusestep.from_optimizer(muon, fusestep.KLShampoo)
    ours = fusestep.from_optimizer(muon, fusestep.KLShampoo, lr=5e-3, momentum=0.5, adamw_lr=1e-4)
    assert values(ours, "lr") == pytest.approx([1e-4, 5e-3, 1e-3]) and values(ours, "momentum") == [None, 0.5, 0.5]


def test_a_soap_that_has_the_vectors_too_is_sorted_for_kl_shampoo():
    ours = fusestep.from_optimizer(fusestep.SOAP(make_groups()), fusestep.KLShampoo)
    assert values(ours, "algorithm") == ["kl_shampoo", "kl_shampoo", "adamw"]


def test_prodigy_keeps_the_ratios_of_the_rates_and_gives_its_estimate_back():
    assert values(fusestep.from_optimizer(adamw(lr=0.5), fusestep.Prodigy), "lr") == [0.5, 4e-3]
    assert values(fusestep.from_optimizer(adamw(), fusestep.Prodigy, lr=0.5), "lr") == [0.5, 2]
    ours = fusestep.from_optimizer(adamw(), fusestep.Prodigy)
    assert values(ours, "lr") == [1, 4]
    with pytest.raises(ValueError, match="pass lr="):
        fusestep.from_optimizer(ours, fusestep.AdamW)
    run(ours, 3)
    d = float(ours.param_groups[0]["d"])
    back = fusestep.from_optimizer(ours, fusestep.AdamW)
    assert values(back, "lr") == pytest.approx([d, 4 * d]) and values(back, "d") == [None, None]


def test_a_schedule_keeps_its_place():
    theirs = adamw()
    torch.optim.lr_scheduler.LambdaLR(theirs, lambda _: 0.5)
    ours = fusestep.from_optimizer(theirs, fusestep.Prodigy)
    assert (values(ours, "lr"), values(ours, "initial_lr")) == (pytest.approx([0.5, 2]), pytest.approx([1, 4]))


def test_adafactor_takes_the_rate_as_it_is_unless_it_is_to_choose_one():
    ours = fusestep.from_optimizer(adamw(weight_decay=0), fusestep.AdafactorHF)
    assert [moved.square().mean().sqrt().item() for moved in run(ours, 1)] == pytest.approx([1e-3, 4e-3, 4e-3], 0.01)
    ours = fusestep.from_optimizer(adamw(), fusestep.AdafactorHF, relative_step=True)
    assert values(ours, "lr") == [None, None] and values(ours, "scale_parameter") == [True, True]


def test_what_only_shares_a_name_stays_behind():
    theirs = torch.optim.RMSprop(make_groups(), alpha=0.5, momentum=0.5, maximize=True)
    ours = fusestep.from_optimizer(theirs, fusestep.AdEMAMix)
    assert (values(ours, "alpha"), values(ours, "momentum"), values(ours, "maximize")) == (
        [5] * 2,
        [None] * 2,
        [True] * 2,
    )
    ours = fusestep.from_optimizer(torch.optim.SGD(make_groups(), momentum=0.5, nesterov=True), fusestep.Lars)
    assert (values(ours, "momentum"), values(ours, "nesterov")) == ([0.5] * 2, [True] * 2)
