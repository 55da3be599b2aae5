"""Zero as an optimizer: each rank's share, the usual methods, and what it refuses."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusestep
from tests.support.rules import signum
from tests.support.setups import make_model, shard, step_together
from tests.support.table import assert_same_bits, make_params, needs_gpu, params_of, snapshot


def balanced(shapes, device="cpu"):
    params = make_params(shapes, device)
    ours, single = fusestep.Zero(params, fusestep.AdamW), fusestep.AdamW(make_params(shapes, device))
    step_together(ours, single, steps=2)
    assert_same_bits(snapshot(ours), snapshot(single))
    held = sum(ours.state[param]["exp_avg"].to_local().untyped_storage().nbytes() for param in params)
    assert held == pytest.approx(sum(param.nbytes for param in params) / dist.get_world_size(), rel=0.05)


@pytest.mark.parametrize(
    "shapes", [[(5003, 64), (64,), (), (0, 2)], [(1, 30_001), (7,)], [(2, 5000)], [(4, 100)] * 30, [(300, 700)] * 26]
)
def test_each_rank_holds_its_share_whatever_the_shapes(shapes, on_ranks):
    on_ranks(3, balanced, shapes)


@needs_gpu
def test_each_rank_holds_its_share_over_nccl(on_ranks):
    on_ranks(2, balanced, [(5003, 64), (64,)], "cuda", backend="nccl")


def protocol(stage):
    options = {"lr": 0.1, "beta": 0.9, "max_grad_norm": 1e9}
    ours = fusestep.Zero(make_params(dtype=torch.bfloat16), fusestep.Fused, stage=stage, rule=signum, **options)
    single = fusestep.Fused(make_params(dtype=torch.bfloat16), signum, **options)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, single)]
    for step in range(3):
        step_together(ours, single, steps=1, start=step)
        for optimizer, scheduler in zip((ours, single), schedulers, strict=True):
            scheduler.step()
            optimizer.add_param_group({"params": make_params([(3, 3)], dtype=torch.bfloat16), "initial_lr": 0.1})
            params_of(optimizer)[0].data = params_of(optimizer)[0].data.clone()
            scheduler.base_lrs.append(0.1)
    other = copy.deepcopy(ours)
    step_together(ours, single, other, start=3)
    assert_same_bits(snapshot(ours), snapshot(single))
    assert_same_bits(snapshot(other), snapshot(single))
    assert torch.equal(ours.master_weight(params_of(ours)[1]), single.master_weight(params_of(single)[1]))
    torch.testing.assert_close(ours.torch_state_dict()["state"], single.torch_state_dict()["state"])
    assert f"stage {stage} over 2" in ours.explain()
    ours.state["epoch"] = 7
    other.load_state_dict(ours.state_dict())
    assert other.state["epoch"] == other.torch_state_dict()["state"]["epoch"] == ours.state["epoch"] == 7
    assert isinstance(ours, fusestep.Fused) and not hasattr(ours, "restart_opt") and not hasattr(ours, "train")
    assert type(copy.deepcopy(ours)) is type(ours)

    param = params_of(ours)[0]
    del ours, schedulers, optimizer, scheduler
    gc.collect()
    param.sum().backward()
    assert param.grad is not None


@pytest.mark.parametrize("stage", [1, 2])
def test_rules_schedulers_new_groups_copies_and_deletion(stage, on_ranks):
    on_ranks(2, protocol, stage)


def tied_and_moved():
    memory = torch.ones(4, 4)
    first, second = nn.Parameter(memory), nn.Parameter(memory)
    ours = fusestep.Zero([first, second], fusestep.SGD)
    step_together(ours, steps=1)
    for shape in [(4, 4), (1, 6)]:  # the second is cut along another dimension
        first.data = second.data = torch.full(shape, 3.0)
        assert torch.equal(ours.master_weight(first), torch.full(shape, 3.0))
    second.data = first.data.t()
    with pytest.raises(ValueError, match="shares memory with another"):
        ours.master_weight(second)


def test_parameters_that_share_memory_may_move_together(on_ranks):
    on_ranks(2, tied_and_moved)


def refusals():
    class Normalising(fusestep.SGD):
        def step(self):
            raise NotImplementedError

    muon = [torch.optim.Muon] if hasattr(torch.optim, "Muon") else []  # from 2.9
    for wrong in (torch.optim.LBFGS, *muon, torch.optim.Adafactor, Normalising):
        with pytest.raises(TypeError, match=f"Zero cannot shard .*{wrong.__name__}"):
            fusestep.Zero(make_params(), wrong)
    square = torch.ones(4, 4)
    with pytest.raises(ValueError, match="shares memory with another"):
        fusestep.Zero([nn.Parameter(square), nn.Parameter(square.t())], fusestep.SGD).step()
    with pytest.raises(ValueError, match="stage: 3"):
        fusestep.Zero(make_params(), fusestep.SGD, stage=3)
    with pytest.raises(TypeError, match="sharded already"):
        fusestep.Zero(shard(make_model(), "fsdp").parameters(), fusestep.SGD)


def test_what_would_be_wrong_on_a_fragment_is_refused_by_name(on_ranks):
    on_ranks(2, refusals)
