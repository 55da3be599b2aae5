"""Muon on sharded matrices."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusestep
from fusestep.linalg.newton_schulz import NewtonSchulz
from tests.support.setups import every_layout, mesh, pair, step_together, whole
from tests.support.table import assert_close, needs_gpu, params_of


def muon(layout, device="cpu"):
    _, (ours, single) = pair(layout, fusestep.Muon, device=device, lr=0.02, max_grad_norm=1)
    with mock.patch.object(NewtonSchulz, "calls", autospec=True, side_effect=NewtonSchulz.calls) as orthogonalise:
        step_together(ours, steps=2)
    step_together(single, steps=2)
    assert_close(map(whole, params_of(ours)), params_of(single), 2e-4)
    shapes, batches = [None] * dist.get_world_size(), [call.args[1] for call in orthogonalise.call_args_list]
    dist.all_gather_object(shapes, [each for batch in batches for each in [batch.shape[1:]] * len(batch)])
    if layout in ("fsdp", "hsdp", "zero1", "zero2"):
        assert sorted(shape for own in shapes for shape in own) == sorted([(37, 20), (64, 37), (37, 64)] * 2)
        assert max(map(len, shapes)) == 2 * math.ceil(3 / len(shapes))


@every_layout
def test_muon_orthogonalises_each_matrix_whole_on_one_rank(size, layout, on_ranks):
    on_ranks(size, muon, layout)


@needs_gpu
@pytest.mark.parametrize("layout", ["fsdp", "tp", "zero1", "zero2"])
def test_muon_exchanges_its_matrices_over_nccl(layout, on_ranks):
    on_ranks(2, muon, layout, "cuda", backend="nccl")


def muon_on_stacks():
    for matrices in ("stack", "flatten"):
        for placements in ([Shard(0), Shard(0)], [Shard(0), Shard(2)], [Replicate(), Shard(1)]):
            values = torch.randn(3, 9, 21)
            params = (
                nn.Parameter(distribute_tensor(values.clone(), mesh("cpu", 2, 2), placements)),
                nn.Parameter(values),
            )
            step_together(*(fusestep.Muon([{"params": [p], "matrices": matrices}], lr=0.02) for p in params))
            assert_close([whole(params[0])], params[1:], 2e-4)


def test_muon_on_sharded_experts_and_kernels(on_ranks):
    on_ranks(4, muon_on_stacks)


def muon_with_a_gradient_missing_on_one_rank():
    _, (ours, _) = pair("fsdp", fusestep.Muon)
    step_together(ours, steps=1)
    for param in params_of(ours):
        param.grad = None if dist.get_rank() and param is params_of(ours)[0] else torch.ones_like(param)
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        ours.step()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(whole(param).isfinite().all() for param in params_of(ours))


def test_muon_never_reads_scratch_that_nothing_wrote(on_ranks):
    on_ranks(2, muon_with_a_gradient_missing_on_one_rank)


def muon_with_memory_reused_on_one_rank():
    values = torch.randn(3, 8, 8)
    sharded = [nn.Parameter(distribute_tensor(each.clone(), mesh("cpu", 2), [Shard(0)])) for each in values]
    ours, single = fusestep.Muon(sharded, lr=0.02), fusestep.Muon([nn.Parameter(each) for each in values], lr=0.02)
    step_together(ours, single, steps=1)
    for optimizer in (ours, single):
        idle, *busy = params_of(optimizer)
        freed, entry = optimizer.state.pop(idle)["momentum_buffer"], optimizer.state[busy[dist.get_rank()]]
        entry["momentum_buffer"] = freed.copy_(entry["momentum_buffer"])  # as each rank's allocator might
        for param in busy:
            param.grad = param.detach().sin()
        optimizer.step()
    assert_close(map(whole, sharded), params_of(single), 2e-4)


def test_ranks_exchange_the_same_matrices_wherever_freed_state_has_gone(on_ranks):
    on_ranks(2, muon_with_memory_reused_on_one_rank)


def with_first_gradients_that_differ_by_rank():
    values, grads = torch.randn(2, 4, 8, 8)

    def sharded(tensor):
        return distribute_tensor(tensor.clone(), mesh("cpu", 2), [Shard(0)], src_data_rank=None)

    params, singles = ([nn.Parameter(make(each)) for each in values] for make in (sharded, torch.clone))
    for index, grad in enumerate(grads):
        params[index].grad = None if index == (0, 3)[dist.get_rank()] else sharded(grad)
        singles[index].grad = grad
    fusestep.Muon(params, lr=0.02).step(), fusestep.Muon(singles, lr=0.02).step()
    assert_close(map(whole, params[1:3]), singles[1:3], 2e-4)


def test_a_first_gradient_that_one_rank_lacks_spoils_no_other_matrix(on_ranks):
    on_ranks(2, with_first_gradients_that_differ_by_rank)
