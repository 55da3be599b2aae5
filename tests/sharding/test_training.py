"""Training on shards is training on one process."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import fusestep
from tests.support import oracles
from tests.support.setups import (
    LAYOUTS,
    build,
    every_gpu_layout,
    every_layout,
    like,
    make_model,
    pair,
    shard,
    step_together,
    whole,
)
from tests.support.table import (
    ALGORITHMS,
    FORMATS,
    WITH_FUNCTIONS,
    assert_close,
    assert_same_bits,
    needs_gpu,
    params_of,
    sample,
    snapshot,
)

CLIPS = {"max_grad_value": 0.05, "max_tensor_grad_norm": 0.3, "max_grad_norm": 0.4}


def same_bits(layout, cases, device="cpu"):
    for algorithm, formats in cases:
        options = algorithm.options | formats.options | {"ema_decay": 0.5}
        _, optimizers = pair(layout, algorithm.ours, formats.dtype, device, **options)
        step_together(*optimizers)
        assert_same_bits(*map(snapshot, optimizers))


@every_layout
def test_every_algorithm_and_format_has_the_bits_of_one_process(size, layout, on_ranks):
    cases = [(algorithm, FORMATS[2]) for algorithm in WITH_FUNCTIONS] + [
        (ALGORITHMS[2], formats) for formats in FORMATS
    ]
    if layout.startswith("zero"):  # it may cut another dimension, which in int8 is compared under checkpoints
        cases = [(algorithm, formats._replace(state_format="bf16")) for algorithm, formats in cases]
    on_ranks(size, same_bits, layout, list(sample(cases, 6, LAYOUTS.index((size, layout)))))


@needs_gpu
@every_gpu_layout
def test_shards_have_the_bits_of_one_process_over_nccl(layout, on_ranks):
    on_ranks(2, same_bits, layout, [(ALGORITHMS[2], FORMATS[3])], "cuda", backend="nccl")


def trains(layout, device="cpu"):
    model, single = shard(make_model(device=device), layout, device), make_model()
    ours = build(model, layout, fusestep.SGD, lr=0.1, momentum=0.9, ema_decay=0.5, **CLIPS)
    oracle = torch.optim.SGD(single.parameters(), lr=0.1, momentum=0.9)
    average = torch.optim.swa_utils.AveragedModel(single, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))
    average.update_parameters(single)
    forward = nn.parallel.DistributedDataParallel(model) if layout == "zero1" else model
    parts = {"tp": 1, "fsdp+tp": 2}.get(layout, dist.get_world_size())
    for _ in range(3):
        batch = 3 * torch.randn(12, 20)
        forward(batch.chunk(parts)[dist.get_rank() * parts // dist.get_world_size()].to(device)).backward()
        single(batch).backward()
        norm = torch.nn.utils.get_total_norm([param.grad for param in single.parameters()])
        oracles.clip(list(single.parameters()), **CLIPS)
        for optimizer in (ours, oracle):
            optimizer.step()
            optimizer.zero_grad()
        average.update_parameters(single)
        assert_close([ours.grad_norm], [norm], 1e-5)
    with torch.no_grad():
        model(batch.to(device))
        for given in (model, None):
            with ours.ema_weights(given):
                assert_close([model(batch.to(device))], [average(batch)], 1e-5)
            assert_close([model(batch.to(device))], [single(batch)], 1e-5)
    assert_close(map(whole, params_of(ours)), single.parameters(), 1e-5)


@pytest.mark.parametrize(("size", "layout"), [*LAYOUTS, (3, "zero2"), (2, "offload")])
def test_real_training_with_clipping_and_the_average(size, layout, on_ranks):
    if layout == "offload" and torch.cuda.is_available():
        pytest.skip("covered with NCCL")
    on_ranks(size, trains, layout)


@needs_gpu
@every_gpu_layout
def test_real_training_over_nccl(layout, on_ranks):
    on_ranks(2, trains, layout, "cuda", backend="nccl")


def skips_together(layout, device="cpu"):
    _, (ours, _) = pair(layout, fusestep.AdamW, device=device, skip_nonfinite=True, max_tensor_grad_norm=1)
    step_together(ours, steps=1)
    before = snapshot(ours)
    for param in params_of(ours):
        param.grad = like(param, torch.ones(param.shape))
    if dist.get_rank() == dist.get_world_size() - 1:
        grad = params_of(ours)[0].grad
        (grad.to_local() if isinstance(grad, DTensor) else grad).fill_(math.nan)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        ours.step()
    assert all_reduce.call_count == 1 or layout == "zero2"
    assert_same_bits(snapshot(ours), before)
    assert ours.skipped_steps == 1


@every_layout
def test_one_ranks_nan_makes_all_skip_in_one_all_reduce(size, layout, on_ranks):
    on_ranks(size, skips_together, layout)


@needs_gpu
@every_gpu_layout
def test_one_ranks_nan_makes_all_skip_over_nccl(layout, on_ranks):
    on_ranks(2, skips_together, layout, "cuda", backend="nccl")


def sharing_a_gpu():
    """Compares local shards, because DTensor's own collectives do not all run on gloo with CUDA tensors."""
    for layout in ("fsdp", "zero1", "zero2"):
        for optimizer_class, options in ((fusestep.AdamW, FORMATS[3].options), (fusestep.Muon, {})):
            _, (ours, single) = pair(layout, optimizer_class, torch.bfloat16, "cuda", max_grad_norm=1, **options)
            step_together(ours, single)
            for found, wanted in zip(params_of(ours), params_of(single), strict=True):
                pieces = [t.to_local() if isinstance(t, DTensor) else t for t in (found, like(found, wanted.detach()))]
                assert_close(pieces[:1], pieces[1:], 0 if options else 2e-3)


@needs_gpu
def test_two_ranks_over_gloo_on_one_gpu(on_ranks):
    on_ranks(2, sharing_a_gpu)
