"""`assign="auto"` and `adamw_lr`: the groups that they make, and how those last."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

import fusestep
from tests.support import oracles
from tests.support.muon import tolerance
from tests.support.setups import assert_alike, make_model, shard, step_together
from tests.support.table import assert_close, assert_moved_alike, make_params, train, twins

both_classes = pytest.mark.parametrize("optimizer_class", [fusestep.Muon, fusestep.NorMuon])
SHAPES = [(200, 16), (48, 16), (48,), (16, 48), (16,), (200, 16)]


def outline(optimizer, *keys):
    return [(g["algorithm"], len(g["params"]), *(g.get(key) for key in keys)) for g in optimizer.param_groups]


@both_classes
def test_a_plain_list_with_adamws_keywords_trains_as_two_optimizers_would(optimizer_class):
    params = make_params(SHAPES)
    start, exact = twins(params), twins(params, torch.float64)
    adamws = dict(betas=(0.8, 0.9), eps=1e-3, weight_decay=0.3, amsgrad=False)
    train(optimizer_class(iter(params), 0.02, adamw_lr=0.003, assign="auto", foreach=False, fused=True, **adamws))
    hidden, rest = slice(1, 4, 2), [0, 2, 4, 5]
    pair = (
        getattr(oracles, optimizer_class.__name__)(exact[hidden], lr=0.02, weight_decay=0.3),
        torch.optim.AdamW([exact[i] for i in rest], 0.003, **adamws),
    )
    # train() gives gradients by place, so both go through one optimizer's list.
    driver = torch.optim.SGD([*exact[hidden], *(exact[i] for i in rest)], lr=0)
    driver.register_step_post_hook(lambda *_: [optimizer.step() for optimizer in pair])
    train(driver)
    assert_moved_alike(params[hidden], exact[hidden], start[hidden], tolerance("cpu"))
    assert_close([params[i] for i in rest], [exact[i] for i in rest])


def test_groups_keep_their_places_keys_and_proportions():
    first, second, vectors, chosen = (make_params(shapes) for shapes in ([(8, 8), (8,)],) * 2 + ([(8,)], [(8, 8)]))
    groups = [
        {"params": iter(first), "lr": 0.04, "weight_decay": 0.5, "tag": "a", "betas": (0.5, 0.6), "momentum": 0.7},
        {"params": second},
        {"params": vectors[0], "weight_decay": 0.0},
        {"params": chosen, "algorithm": "adamw", "lr": 0.3},
    ]
    optimizer = fusestep.Muon(groups, lr=0.02, adamw_lr=0.001, assign="auto")
    assert outline(optimizer, "lr", "weight_decay", "tag", "betas", "momentum") == [
        ("muon", 1, 0.04, 0.5, "a", None, 0.7),
        ("muon", 1, 0.02, 0.1, None, None, 0.95),
        ("adamw", 1, 0.001, 0.0, None, (0.9, 0.999), None),
        ("adamw", 1, 0.3, 0.1, None, (0.9, 0.999), None),
        ("adamw", 1, 0.002, 0.5, "a", (0.5, 0.6), None),
        ("adamw", 1, 0.001, 0.1, None, (0.9, 0.999), None),
    ]
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    assert [group["lr"] for group in optimizer.param_groups] == [0.02, 0.01, 0.0005, 0.15, 0.001, 0.0005]


def test_other_muons_keys_name_the_algorithm():
    keys = [{"use_muon": True}, {"use_muon": False, "lr": 0.5}, {"use_fallback": True}]
    groups = [{"params": make_params([(200, 8)]), **each} for each in keys]
    optimizer = fusestep.Muon(groups, lr=0.02, adamw_lr=0.001, assign="auto")
    assert outline(optimizer, "lr") == [("muon", 1, 0.02), ("adamw", 1, 0.5), ("adamw", 1, 0.001)]


def test_adamw_lr_needs_no_assign_and_may_be_zero():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    assert [g["lr"] for g in fusestep.Muon(fusestep.muon_groups(model), 0.02, adamw_lr=0).param_groups] == [0.02, 0]


@both_classes
def test_the_keywords_and_the_groups_last_through_copies(optimizer_class):
    first = optimizer_class(make_params(SHAPES), 0.02, adamw_lr=0.001, assign="auto", state_format="bf16")
    train(first, steps=1)
    again = type(first)([dict(group) for group in first.param_groups], **first.defaults)
    again.load_state_dict(first.state_dict())
    for optimizer in (pickle.loads(pickle.dumps(first)), copy.deepcopy(first), again, first):
        assert optimizer.defaults == first.defaults
        optimizer.add_param_group({"params": make_params([(48, 16), (48,), (3, 16)]), "lr": 0.04})
        assert outline(optimizer, "lr") == [
            ("muon", 2, 0.02),
            ("adamw", 4, 0.001),
            ("muon", 1, 0.04),
            ("adamw", 2, 0.002),
        ]
        train(optimizer, steps=1)


def test_a_group_is_added_whole_or_not_at_all():
    optimizer = fusestep.Muon(params := make_params(SHAPES), assign="auto")
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [*make_params([(16, 16)]), params[2]]})
    assert outline(optimizer) == [("muon", 2), ("adamw", 4)]
    train(optimizer, steps=1)


def test_explain_lists_what_went_to_adamw():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    text = fusestep.Muon(model.named_parameters(), adamw_lr=0.25, assign="auto").explain()
    listed = text.partition("group 1 runs AdamW, at lr 0.25, on:")[2]
    assert [name for name, _ in model.named_parameters() if repr(name) not in listed] == ["1.weight"]


def test_flattened_parameters_get_a_warning():
    with pytest.warns(UserWarning, match="no hidden matrix.*FSDP2"):
        fusestep.Muon(make_params([(64,), (64,)]), assign="auto")


@pytest.mark.parametrize(
    ("keys", "options", "error", "message"),
    [
        ({}, {"assign": "Auto"}, ValueError, "Invalid assign: 'Auto'"),
        ({}, {"assign": {"*": "adamw"}}, TypeError, "muon_groups"),
        ({}, {"adamw_lr": -1}, ValueError, "adamw_lr must be"),
        ({}, {"adamw_lr": "1e-4"}, TypeError, "adamw_lr must be a number.*YAML"),
        ({"lr": "1e-4"}, {}, TypeError, "lr must be a number.*YAML"),
        ({"lr": 0.1}, {"lr": 0}, ValueError, "ratio to the constructor's lr"),
        ({"params": [1.0]}, {}, TypeError, "can only optimize Tensors"),
        ({"params": set()}, {}, TypeError, "ordered collections"),
    ],
)
def test_bad_input_is_refused_by_name(keys, options, error, message):
    with pytest.raises(error, match=message):
        fusestep.Muon([{"params": make_params(SHAPES), **keys}], **{"assign": "auto", "adamw_lr": 0.1, **options})


def sharded_as_whole(layout):
    options = dict(lr=0.02, adamw_lr=0.001, assign="auto")
    params, twins = (list(model.named_parameters()) for model in (shard(make_model(), layout), make_model()))
    single = fusestep.Muon(twins[:4], **options)
    if layout == "fsdp":
        ours = fusestep.Muon(params[:4], **options)
    else:
        ours = fusestep.Zero(iter(params[:4]), fusestep.Muon, stage=int(layout[-1]), **options)
    ours.add_param_group({"params": iter(params[4:])})
    single.add_param_group({"params": twins[4:]})
    assert outline(ours, "lr", "param_names") == outline(single, "lr", "param_names")
    assert "'head.weight' (1, 37)" in ours.explain().partition("runs AdamW")[2]
    step_together(ours, single)
    assert_alike(ours, single, max(2e-5, tolerance("cpu") / 10))


@pytest.mark.parametrize("layout", ["fsdp", "zero1", "zero2"])
def test_shards_are_sorted_by_their_whole_shapes(layout, on_ranks):
    on_ranks(2, sharded_as_whole, layout)


def shards_that_are_no_dtensors():
    from torch.distributed.optim import ZeroRedundancyOptimizer  # it warns on import

    with pytest.raises(ValueError, match=r"only some of the parameters.*muon_groups"):
        ZeroRedundancyOptimizer(make_model().parameters(), fusestep.Muon, assign="auto")
    for use_orig_params in (False, True):
        with warnings.catch_warnings(action="ignore"):
            model = FullyShardedDataParallel(
                make_model(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
            )
        with pytest.raises(ValueError, match=r"FSDP1 has flattened.*FSDP2"):
            fusestep.Muon(model.parameters(), assign="auto")


def test_wrappers_that_hide_shapes_or_groups_are_refused(on_ranks):
    on_ranks(2, shards_that_are_no_dtensors)
