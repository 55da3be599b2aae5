"""Matrix ops with state on shards: each matrix's work and state are on one rank, and results match one process."""

import math
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fusestep
from benchmarks.workloads import WORKLOADS
from fusestep.runtime.function_ops import FunctionLaunch
from fusestep.sharding import owners
from tests.support.delayed_link import offloading
from tests.support.matrix_state import KINDS, OF_THE_RULES, assert_near, every_kind, make
from tests.support.setups import GPU_LAYOUTS, LAYOUTS, like, mesh, on_all_ranks, step_together, whole
from tests.support.table import assert_same_bits, flat_entry, needs_gpu, params_of, sample, snapshot

GUARDS = {"max_grad_norm": 1, "skip_nonfinite": True}


def step_with(edit, *optimizers):
    """Steps on gradients that `edit` has changed. It is given the whole ones, in a list."""
    grads = [torch.randn(param.shape) for param in params_of(optimizers[0])]
    edit(grads)
    for optimizer in optimizers:
        for param, grad in zip(params_of(optimizer), grads, strict=True):
            param.grad = None if grad is None else like(param, grad)
        optimizer.step()
        optimizer.zero_grad()


def leave_out_two(grads):
    grads[1] = grads[5] = None


def overflow(grads):
    grads[2][-1, -1] = math.inf


def matches_one_process(kind, layout, device="cpu"):
    _, ours = make(kind, layout, device, **GUARDS)
    _, single = make(kind, "single", device, **GUARDS)
    step_with(leave_out_two, ours, single)
    step_together(ours, single, steps=2)
    before = snapshot(ours)
    step_with(overflow, ours, single)
    assert_same_bits(snapshot(ours), before)
    step_with(leave_out_two, ours, single)
    step_together(ours, single, steps=1, start=2)
    assert_near(ours, single, 2e-3 if device == "cpu" else 0.03)

    with mock.patch.object(FunctionLaunch, "_batch", autospec=True, side_effect=FunctionLaunch._batch) as run:
        step_together(ours, steps=1)
    worked = Counter(call.args[0]._params[row].index for call in run.call_args_list for row in call.args[2])
    for index, (param, twin) in enumerate(zip(params_of(ours), params_of(single), strict=True)):
        is_sharded = isinstance(param, DTensor) or layout.startswith("zero")
        if param.dim() < 2 or not is_sharded:
            continue
        # Replicas of a stack that is cut between its matrices each do their own.
        copies = 2 if param.dim() == 3 and layout == "hsdp" else 1
        if isinstance(param, DTensor):
            copies *= dist.get_world_size() // param.device_mesh.size()
        matrices_here = worked[index]
        assert sum(on_all_ranks(matrices_here)) == copies * math.prod(param.shape[:-2])
        for key, tensor in flat_entry(ours.state[param]).items():
            if key not in OF_THE_RULES:
                each = flat_entry(single.state[twin])[key].numel() // math.prod(param.shape[:-2])
                assert tensor.to_local().numel() == matrices_here * each


def cases(layouts):
    """Each layout with one kind in turn, or with --all with every kind."""
    return [(kind, *each) for turn, each in enumerate(layouts) for kind in sample(KINDS, len(KINDS), turn)]


@pytest.mark.parametrize(("kind", "size", "layout"), cases([*LAYOUTS, (2, "offload")]))
def test_each_matrix_is_on_one_rank_and_results_match_one_process(kind, size, layout, on_ranks):
    on_ranks(size, matches_one_process, kind, layout)


@needs_gpu
@every_kind
@pytest.mark.parametrize("layout", GPU_LAYOUTS)
def test_results_match_one_process_over_nccl(kind, layout, on_ranks):
    on_ranks(2, matches_one_process, kind, layout, "cuda", backend="nccl")


def on_stacks(kind):
    optimizer_class, arguments = KINDS[kind]
    keys = {} if optimizer_class is fusestep.Fused else {"matrices": "stack"}
    for placements in ([Shard(0), Shard(0)], [Shard(0), Shard(2)], [Replicate(), Shard(1)], [Replicate()] * 2):
        values = torch.randn(3, 9, 9)
        params = nn.Parameter(distribute_tensor(values.clone(), mesh("cpu", 2, 2), placements)), nn.Parameter(values)
        ours, single = (optimizer_class([{"params": [p], **keys}], lr=0.01, **arguments) for p in params)
        step_together(ours, single)
        assert_near(ours, single)


@pytest.mark.parametrize("kind", list(sample(KINDS, 4, 1)))
def test_experts_that_are_cut_either_way(kind, on_ranks):
    on_ranks(4, on_stacks, kind)


def on_vectors_and_kernels():
    values = [torch.randn(shape) for shape in [(4, 3, 2, 2), (1,), (13,)]]
    sharded = [nn.Parameter(distribute_tensor(each.clone(), mesh("cpu"), [Shard(0)])) for each in values]
    options = KINDS["soap"][1] | {"precondition_1d": True}
    ours, single = (fusestep.SOAP(params, **options) for params in (sharded, map(nn.Parameter, values)))
    step_together(ours, single)
    assert_near(ours, single)


def test_soap_on_sharded_vectors_and_kernels(on_ranks):
    on_ranks(3, on_vectors_and_kernels)


def in_backward_and_offloaded(kind, layout, device="cpu"):
    with offloading(device) as link:
        (model, ours), (twin, plain) = (make(kind, layout, device, offload=each) for each in ("state", None))
        for step in range(4):
            x = torch.randn(40, 11, generator=torch.Generator().manual_seed(10 * step + dist.get_rank())).to(device)
            with ours.step_in_backward() if layout == "fsdp" else nullcontext():
                model(x).backward()
            twin(x).backward()
            for optimizer in (ours, plain):
                optimizer.step()
                optimizer.zero_grad()
        assert_same_bits(snapshot(ours), snapshot(plain))
        state = flat_entry(ours.state[model.up.weight])
        shards = [value.to_local() for key, value in state.items() if key != "step"]
        assert all(each.is_cpu and link.is_pinned(each) for each in shards)


@pytest.mark.parametrize(("kind", "layout"), cases([("fsdp",), ("zero2",)]))
def test_the_step_in_backward_and_offloaded_state_change_no_bit(kind, layout, on_ranks):
    on_ranks(2, in_backward_and_offloaded, kind, layout)


@needs_gpu
@every_kind
@pytest.mark.parametrize("layout", ["fsdp", "zero2"])
def test_the_step_in_backward_and_offloaded_state_over_nccl(kind, layout, on_ranks):
    on_ranks(2, in_backward_and_offloaded, kind, layout, "cuda", backend="nccl")


def fails_on_one_rank(device="cpu"):
    failing = {1}

    @fusestep.matrix_op(["sum"])
    def summed(g, total):
        if dist.get_rank() in failing:
            raise ZeroDivisionError
        return total + g, total + g

    rule = fusestep.rule()(lambda p, g, *, lr: p - lr * summed(g))
    zeros = [torch.zeros(4, 4, device=device) for _ in range(2)]
    params = [nn.Parameter(distribute_tensor(each, mesh(device), [Shard(0)])) for each in zeros]
    ours = fusestep.Fused(params, rule, lr=1)
    for param in params:
        param.grad = torch.ones_like(param)

    def fails():
        with pytest.raises(ZeroDivisionError) if dist.get_rank() else pytest.raises(RuntimeError, match="another rank"):
            ours.step()

    fails()
    failing.clear()
    ours.step()
    if device == "cpu":  # through a GPU, only the first step votes
        failing.add(1)
        fails()
        failing.clear()
    ours.step()
    assert all(whole(param).eq(-3).all() for param in params)


def test_an_error_in_a_users_op_reaches_all_ranks_and_changes_nothing(on_ranks):
    on_ranks(2, fails_on_one_rank)


@needs_gpu
def test_an_error_in_a_users_op_reaches_all_ranks_over_nccl(on_ranks):
    on_ranks(2, fails_on_one_rank, "cuda", backend="nccl")


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("name", ["gpt2", "llama1b"])
def test_the_ranks_are_balanced(name, ranks):
    hidden = [
        torch.empty(shape, device="meta") for shape in WORKLOADS[name][2 if name == "gpt2" else 1 :] if len(shape) == 2
    ]
    with mock.patch.object(owners, "Sharding"), mock.patch.object(owners, "ranks_of", return_value=range(ranks)):
        found = owners.owners_of((weight, "rule") for weight in hidden)
    for cost in (math.prod, lambda shape: sum(side**2 for side in shape)):  # KLShampoo's state, and SOAP's
        loads = [sum(cost(w.shape) for w, owner in zip(hidden, found, strict=True) if owner == r) for r in range(ranks)]
        assert max(loads) <= 1.12 * sum(loads) / ranks
    # The ranks wait for each other after each shape.
    for shape in {weight.shape for weight in hidden}:
        counts = Counter(owner for weight, owner in zip(hidden, found, strict=True) if weight.shape == shape)
        assert max(counts.values()) == math.ceil(counts.total() / ranks)
