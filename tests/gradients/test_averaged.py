"""Zero's stage 1, which needs other code to have averaged the gradients."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusestep
from tests.support.setups import batch, make_model
from tests.support.table import assert_same_bits, needs_gpu, snapshot


def assert_refused(ours):
    before = snapshot(ours)
    with pytest.raises(RuntimeError, match=r"gradients differ.*DistributedDataParallel.*stage=2"):
        ours.step()
    assert_same_bits(snapshot(ours), before)


def unaveraged(device):
    model = make_model(device=device)
    ours = fusestep.Zero(model.parameters(), fusestep.AdamW)
    model(batch(0, torch.float32, device)).backward()
    assert_refused(ours)
    for param in model.parameters():
        dist.all_reduce(param.grad)
    ours.step()
    assert ours.state
    ours.add_param_group({"params": [later := nn.Parameter(torch.ones(3, device=device))]})
    later.grad = torch.full_like(later, dist.get_rank())
    assert_refused(ours)
    later.grad = torch.ones_like(later)
    ours.step()
    ours.state.pop(later), ours.param_groups.pop()
    ours.step()
    ours.add_param_group({"params": [later]})  # as a new parameter would be, that has the id of one that is gone
    later.grad = torch.full_like(later, dist.get_rank())
    assert_refused(ours)

    rank = dist.get_rank()
    for grad in (torch.eye(8)[rank], torch.full((8,), 2.0 * rank - 1), torch.ones(8) if rank else None):
        param = nn.Parameter(torch.ones(8, device=device))
        ours = fusestep.Zero([param], fusestep.SGD, skip_nonfinite=True)
        for says_nothing in (0, math.nan):
            param.grad = torch.full_like(param, says_nothing)
            ours.step()
        param.grad = None if grad is None else grad.to(device)
        assert_refused(ours)


def test_gradients_that_nothing_has_averaged_are_refused(on_ranks):
    on_ranks(2, unaveraged, "cpu")


@needs_gpu
def test_gradients_that_nothing_has_averaged_are_refused_over_nccl(on_ranks):
    on_ranks(2, unaveraged, "cuda", backend="nccl")
