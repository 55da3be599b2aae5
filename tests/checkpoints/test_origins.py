"""Every class's checkpoint in every one of ours: it goes on with the same maths, or is refused by name."""

import copy
import re

import pytest
import torch

import fusestep
from tests.support import oracles
from tests.support.table import assert_same_bits, give_gradients, make_params, params_of, snapshot, twins

CLASSES = {name: each for name, each in vars(fusestep).items() if hasattr(each, "_rule")}
SHAPES = [(7, 37)]
COMMON = {"lr": 0.01, "weight_decay": 0.1}
MOMENTUM = {"momentum": 0.9}
OPTIMI = {"triton": False, "foreach": False}
ADAMS = "Adam AdamW"

# The class, its options, those of ours that go on from it, and what a refusal by the nearest of ours says.
PACKAGES = [
    ("torch.optim.Adam", {}, "Adam", "AdamW: decoupled_weight_decay=False.*fusestep.Adam,"),
    ("torch.optim.Adam", {"weight_decay": 0}, ADAMS, "RAdam: Adam or AdamW"),
    ("torch.optim.RAdam", {}, "RAdam", "Adam: fusestep.RAdam"),
    ("timm_optim.adamw.AdamWLegacy", {}, ADAMS, "SparseAdam: timm's AdamW"),
    ("timm_optim.adamw.AdamWLegacy", {"caution": True}, "", "AdamW: caution=True"),
    ("timm_optim.adamw.AdamWLegacy", {"corrected_weight_decay": True}, "", "AdamW: corrected_weight_decay=True"),
    ("timm_optim.adamw.AdamWLegacy", {"clipping_threshold": 0.5}, "", "AdamW: clipping_threshold=0.5"),
    ("timm_optim.adan.Adan", {}, "Adan", "AdamW: fusestep.Adan"),
    ("timm_optim.adan.Adan", {"caution": True}, "", "Adan: caution=True"),
    ("timm_optim.lion.Lion", {}, "Lion", "AdamW: fusestep.Lion"),
    ("timm_optim.lion.Lion", {"caution": True}, "", "Lion: caution=True"),
    ("timm_optim.lion.Lion", {"corrected_weight_decay": True}, "", "Lion: corrected_weight_decay=True"),
    ("timm_optim.lamb.Lamb", {}, "Lamb", "SparseAdam: fusestep.Lamb"),
    ("timm_optim.lamb.Lamb", {"decoupled_decay": True}, "", "Lamb: decoupled_decay=True"),
    ("timm_optim.lamb.Lamb", {"max_grad_norm": None}, "", "Lamb: max_grad_norm=None"),
    ("timm_optim.lars.Lars", MOMENTUM, "Lars", "SGD: fusestep.Lars"),
    ("timm_optim.sgdw.SGDW", MOMENTUM, "", "SGD: SGDW.*weight_decay=0.1"),
    ("timm_optim.sgdw.SGDW", MOMENTUM | {"weight_decay": 0}, "SGD", "Lars: SGDW"),
    ("timm_optim.rmsprop_tf.RMSpropTF", MOMENTUM, "", "RMSprop: RMSpropTF"),
    ("timm_optim.nadam.NAdamLegacy", {}, "NAdam", "Adam: NAdamLegacy"),
    ("timm_optim.nadamw.NAdamW", {}, "", "AdamW: NAdamW"),
    ("optimi.Adam", OPTIMI | {"decouple_lr": True, "weight_decay": 1e-4}, "", "AdamW: decouple_lr"),
    ("optimi.SGD", OPTIMI | MOMENTUM, "SGD", "Lars: optimi's SGD"),
    ("optimi.SGD", OPTIMI | MOMENTUM | {"decouple_wd": True}, "", "SGD: decouple_wd=True"),
    ("optimi.Ranger", OPTIMI, "", "RAdam: optimi's Ranger"),
    ("optimi.Adan", OPTIMI, "Adan", "StableAdamW: optimi's Adan"),
    ("optimi.Lion", OPTIMI, "Lion", "StableAdamW: optimi's Lion"),
    ("optimi.StableAdamW", OPTIMI | {"gradient_release": True}, "StableAdamW", "AdamW: fusestep.StableAdamW"),
    ("optimi.StableAdamW", OPTIMI | {"decouple_lr": True, "weight_decay": 1e-4}, "", "StableAdamW: decouple_lr"),
    ("prodigyopt.Prodigy", {"slice_p": 3}, "", "Prodigy: slice_p=3"),
    ("schedulefree.AdamWScheduleFree", {}, "AdamWScheduleFree", "Adamax: fusestep.AdamWScheduleFree"),
    ("schedulefree.AdamWScheduleFreePaper", {}, "", "AdamWScheduleFree: Paper"),
    ("schedulefree.AdamWScheduleFreeReference", {"decay_at_z": True}, "", "AdamWScheduleFree: decay_at_z=True"),
    ("schedulefree.RAdamScheduleFree", {}, "", "AdamWScheduleFree: RAdamScheduleFree"),
    ("came_pytorch.CAME", {}, "CAME", "AdamW: fusestep.CAME"),
    ("bitsandbytes.optim.Adam", {}, ADAMS, "Adamax: bitsandbytes' AdamW"),
    ("bitsandbytes.optim.LAMB", {}, "", "Lamb: bitsandbytes' LAMB"),
    ("bitsandbytes.optim.Lion", {}, "Lion", "SGD: bitsandbytes' Lion"),
    ("bitsandbytes.optim.SGD", MOMENTUM, "SGD", "Lion: bitsandbytes' SGD"),
    ("bitsandbytes.optim.RMSprop", {}, "RMSprop", "Lion: bitsandbytes' RMSprop"),
    ("bitsandbytes.optim.Adagrad", {}, "Adagrad", "Lion: bitsandbytes' Adagrad"),
    ("bitsandbytes.optim.AdEMAMix", {"t_alpha": 20, "t_beta3": 20}, "AdEMAMix", "AdamW: bitsandbytes' AdEMAMix"),
    ("pytorch_optimizer.Lion", {}, "Lion", "AdamW: pytorch_optimizer's Lion"),
    ("pytorch_optimizer.Lion", {"fixed_decay": True}, "", "Lion: fixed_decay=True"),
    ("pytorch_optimizer.SGDW", MOMENTUM, "", "SGD: weight_decouple=True"),
    ("pytorch_optimizer.LARS", MOMENTUM, "", "SGD: LARS"),
    ("pytorch_optimizer.SOAP", {}, "SOAP", "AdamW: fusestep.SOAP"),
    ("pytorch_optimizer.KLSOAP", {}, "", "SOAP: another package's SOAP"),
    ("pytorch_optimizer.KLShampoo", {}, "", "KLShampoo: another package's SOAP or Shampoo"),
]


def build(name, params, /, **group):
    options = {"relative_step": False} if name == "AdafactorHF" else {}
    options |= MOMENTUM if name in ("SGD", "Lars") else {}
    options |= {"lr": 0.01} if name in ("Rprop", "SparseAdam") else COMMON
    ours = CLASSES[name]([{"params": params, **group}], backend="torch", **options)
    getattr(ours, "train", lambda: None)()
    return ours


def build_theirs(path, params, **options):
    return oracles._from_package(*path.rsplit(".", 1))(params, **COMMON | options)


def run(optimizer, steps):
    for step in steps:
        give_gradients(step, params_of(optimizer))
        if isinstance(optimizer, fusestep.SparseAdam):
            for param in params_of(optimizer):
                param.grad = param.grad.to_sparse()
        optimizer.step()


def outcomes(source):
    """Loads its checkpoint into each of our classes. Returns those that went on as it does, and the others' errors."""
    saved, start = copy.deepcopy(source.state_dict()), twins(params_of(source))
    run(source, range(7, 10))
    went_on, errors = set(), {}
    for name in CLASSES:
        ours = build(name, twins(start))
        ours.init_state()
        before = snapshot(ours), ours.state_dict()["param_groups"]
        try:
            ours.load_state_dict(saved)
        except ValueError as error:
            errors[name] = str(error)
            assert (snapshot(ours), ours.state_dict()["param_groups"]) == before
            continue
        run(ours, range(7, 10))
        for found, wanted, origin in zip(params_of(ours), params_of(source), start, strict=True):
            assert (found - wanted).norm() <= 1e-3 * (wanted - origin).norm(), name
        went_on.add(name)
    return went_on, errors


@pytest.mark.every_pair
@pytest.mark.parametrize("steps", [0, 7])
@pytest.mark.parametrize("name", CLASSES)
def test_every_pair_of_our_classes(name, steps):
    run(source := build(name, make_params(SHAPES)), range(steps))
    went_on, errors = outcomes(source)
    assert went_on == ({"Adam", "AdamW"} if name == "AdamW" else {name})
    assert [error for error in errors.values() if f"of {name}" not in error and "Adam or AdamW" not in error] == []


@pytest.mark.parametrize(("path", "options", "same", "refusal"), PACKAGES, ids=str)
def test_each_packages_classes_and_switches(path, options, same, refusal):
    if "clipping_threshold" in options and "clipping_threshold" not in build_theirs(path, make_params()).defaults:
        pytest.skip("this timm is older than that switch")
    run(source := build_theirs(path, make_params(SHAPES), **options), range(7))
    went_on, errors = outcomes(source)
    assert went_on == {*same.split()}
    name, words = refusal.split(": ")
    assert re.search(words, errors[name]), errors[name]


@pytest.mark.parametrize("constructed_with_them", [False, True])
def test_the_keys_of_users_wrappers_and_trainers_load(constructed_with_them):
    keys = {"name": "head", "lr_scale": 0.5, "initial_lr": 0.1, "is_embedding": True, "step_counter": 3, "rank": 8}
    for name in CLASSES:
        run(source := build(name, make_params(SHAPES), **keys), range(1))
        source.state[params_of(source)[0]]["slow_buffer"] = torch.ones(SHAPES[0])
        ours = build(name, twins(params_of(source)), **keys if constructed_with_them else {})
        ours.load_state_dict(source.state_dict())
        assert_same_bits(snapshot(ours), snapshot(source))
        assert ours.param_groups[0].items() >= keys.items()


@pytest.mark.parametrize("keys", [{"use_muon": False}, {"rho": 0.05}, {"bias_correction": True}], ids=str)
@pytest.mark.parametrize("name", ["Lion", "Adamax", "Adagrad", "CAME"])
def test_a_users_key_that_another_algorithm_has_loads(name, keys):
    source, ours = build(name, make_params(SHAPES), **keys), build(name, make_params(SHAPES))
    ours.load_state_dict(source.state_dict())
    assert ours.param_groups[0].items() >= keys.items()


def test_muons_adamw_group_keeps_its_kind_of_decay():
    run(source := build("Muon", make_params(SHAPES), algorithm="adamw"), range(7))
    assert outcomes(source)[0] == {"Adam", "AdamW"}


def test_an_unknown_packages_kahan_term_is_not_dropped():
    run(source := build("AdamW", make_params(SHAPES)), range(2))
    source.state[params_of(source)[0]]["kahan_comp"] = torch.ones(SHAPES[0])
    with pytest.raises(ValueError, match="'kahan_comp'"):
        build("AdamW", twins(params_of(source))).load_state_dict(source.state_dict())
