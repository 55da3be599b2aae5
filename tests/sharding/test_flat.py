"""FSDP1 and ZeroRedundancyOptimizer, whose shards are not DTensors."""

import os
import pickle
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy

import fusestep
from tests.support import oracles
from tests.support.setups import make_model
from tests.support.table import assert_close, assert_same_bits, make_params, snapshot, train, twins


@contextmanager
def without_offloading():
    """FSDP1 counts on .cpu() to copy what it saves, which it does not do on a CPU."""
    never = property(lambda _: False, lambda *_: None)
    with (
        mock.patch.object(fsdp.FullStateDictConfig, "offload_to_cpu", never),
        mock.patch.object(fsdp.FullOptimStateDictConfig, "offload_to_cpu", never),
    ):
        yield


def fsdp1(dtype=torch.float32, **options):
    with warnings.catch_warnings(action="ignore"):
        return FSDP(make_model(dtype), device_id=torch.device("cpu"), **options)


def fsdp1_refusals(use_orig_params):
    model = fsdp1(use_orig_params=use_orig_params)
    model(torch.randn(4, 20)).backward()
    for options, remedy in [
        ({"max_grad_norm": 0.01}, "norm_group"),
        ({"skip_nonfinite": True}, "norm_group"),
        ({"max_tensor_grad_norm": 1, "norm_group": dist.group.WORLD}, "needs whole tensors"),
    ]:
        ours = fusestep.AdamW(model.parameters(), **options)
        with pytest.raises(ValueError, match=f"FSDP1.*{remedy}"):
            ours.step()
        assert not ours.state

    model = fsdp1(use_orig_params=use_orig_params, sharding_strategy=ShardingStrategy.NO_SHARD)
    model(torch.randn(4, 20)).backward()
    ours = fusestep.AdamW(model.parameters(), max_grad_norm=0.01)
    ours.step()
    assert_close([ours.grad_norm], [torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])])


def fsdp1_formats(use_orig_params):
    for weight_format in ("master", "master24", "stochastic"):
        model = fsdp1(torch.bfloat16, use_orig_params=use_orig_params)
        first, second = (
            fusestep.AdamW(model.parameters(), weight_format=weight_format, state_format="int8") for _ in range(2)
        )
        model(torch.randn(4, 20, dtype=torch.bfloat16)).backward()
        if weight_format != "stochastic":
            before = [param.detach().clone() for param in model.parameters()]
            with pytest.raises(ValueError, match="Use weight_format='stochastic'"):
                first.step()
            assert not first.state and all(map(torch.equal, before, model.parameters()))
            continue
        first.step()
        with warnings.catch_warnings(action="ignore"), without_offloading():
            saved = FSDP.optim_state_dict(model, first)
            second.load_state_dict(FSDP.optim_state_dict_to_load(model, second, saved))
        assert_same_bits(snapshot(second), snapshot(first))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="FSDP1 would want a device for each rank")
@pytest.mark.parametrize("case", [fsdp1_refusals, fsdp1_formats])
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1(case, use_orig_params, on_ranks):
    on_ranks(2, case, use_orig_params)


def fsdp1_through_accelerate(folder):
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState, PartialState

    def prepared():
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = Accelerator(cpu=True)
        # accelerate switches FSDP on only for GPUs.
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(use_orig_params=True, sync_module_states=False)
        PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
        PartialState().device = accelerator.state.device = torch.device("cpu")  # FSDP1 refuses "cpu:0"
        model = make_model()
        ours = fusestep.AdamW(model.parameters(), lr=0.01, max_grad_norm=0.01, norm_group=dist.group.WORLD)
        return accelerator, *accelerator.prepare(model, ours)

    rank, single = dist.get_rank(), make_model()
    oracle = torch.optim.AdamW(single.parameters(), lr=0.01)
    launch = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with mock.patch.dict(os.environ, launch, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"), without_offloading():
        for leg, batches in enumerate(torch.randn(2, 2, 8, 20)):
            accelerator, model, ours = prepared()
            assert isinstance(model, FSDP)
            if leg:
                accelerator.load_state(folder)
            for batch in batches:
                accelerator.backward(model(batch.chunk(2)[rank]))
                single(batch).backward()
                norm = torch.nn.utils.clip_grad_norm_(single.parameters(), 0.01)
                ours.step()
                ours.zero_grad()
                oracle.step()
                oracle.zero_grad()
                assert_close([ours.optimizer.grad_norm], [norm], 1e-5)
            accelerator.save_state(folder)
            dist.barrier()
        AcceleratorState._reset_state(reset_partial_state=True)
    with torch.no_grad():
        assert_close([model(batch)], [single(batch)], 1e-5)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="accelerate would want a device for each rank")
def test_fsdp1_through_accelerate_clips_saves_and_resumes(on_ranks, tmp_path):
    pytest.importorskip("accelerate")
    on_ranks(2, fsdp1_through_accelerate, str(tmp_path))


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    params = make_params([(5,), (7,), (9,)])
    exact = twins(params)
    with pytest.raises(ValueError, match=r"norms would differ between.*norm_group"):
        ZeroRedundancyOptimizer(params, fusestep.SGD, lr=1, max_grad_norm=1)
    ours = ZeroRedundancyOptimizer(params, partial(fusestep.SGD, norm_group=dist.group.WORLD), lr=1, max_grad_norm=1)
    train(ours, steps=1)
    for param, twin in zip(params, exact, strict=True):
        twin.grad = param.grad.clone()
    oracles.clip(exact, max_grad_norm=1)
    assert_close(params, [twin - twin.grad for twin in exact])
    ours.consolidate_state_dict()
    assert dist.get_rank() or pickle.dumps(ours.state_dict())


def test_a_clip_that_would_be_local_to_a_rank_is_refused(on_ranks):
    on_ranks(2, zero_redundancy)


def flat_shards():
    model = fsdp1(use_orig_params=True)
    model(torch.randn(4, 20)).backward()
    by_ndim = fusestep.rule()(lambda p, g, *, lr: p - lr * g * p.ndim)
    for ours, remedy in [
        (fusestep.Adafactor(model.parameters()), "needs whole tensors"),
        (fusestep.Fused(model.parameters(), by_ndim, lr=1), "needs whole tensors"),
        (fusestep.Prodigy(model.parameters()), "norm_group"),
    ]:
        with pytest.raises(ValueError, match=f"FSDP1.*{remedy}"):
            ours.step()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="FSDP1 would want a device for each rank")
def test_flat_shards_are_refused(on_ranks):
    on_ranks(2, flat_shards)
