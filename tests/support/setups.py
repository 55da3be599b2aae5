"""One small model under each kind of sharding."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusestep
from tests.support.table import assert_close, flat_entry, give_gradients, params_of, twins

LAYOUTS = [(2, "fsdp"), (3, "fsdp"), (2, "tp"), (4, "hsdp"), (4, "fsdp+tp"), (3, "zero1"), (2, "zero2")]
GPU_LAYOUTS = ["fsdp", "offload", "tp", "zero1", "zero2"]
every_layout = pytest.mark.parametrize(("size", "layout"), LAYOUTS)
every_gpu_layout = pytest.mark.parametrize("layout", GPU_LAYOUTS)


class Model(nn.Module):
    """Its shards are uneven, and some of the head's are empty."""

    def __init__(self):
        super().__init__()
        self.first, self.up, self.down, self.head = (
            nn.Linear(20, 37),
            nn.Linear(37, 64),
            nn.Linear(64, 37),
            nn.Linear(37, 1),
        )

    def forward(self, x):
        return self.head(self.down(self.up(self.first(x).tanh()).tanh())).square().mean()


def make_model(dtype=torch.float32, device="cpu", seed=0):
    torch.manual_seed(seed)
    return Model().to(device, dtype)


@cache
def mesh(device, *shape):
    return init_device_mesh(device, shape or (dist.get_world_size(),), mesh_dim_names=("dp", "tp")[: len(shape) or 1])


def shard(model, layout, device="cpu"):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if layout in ("fsdp", "offload"):
        fully_shard(
            model,
            mesh=mesh(device),
            **({"offload_policy": CPUOffloadPolicy(device != "cpu")} if layout == "offload" else {}),
        )
    elif layout == "hsdp":
        fully_shard(model, mesh=mesh(device, 2, 2))
    elif layout == "tp":
        parallelize_module(model, mesh(device), plan)
    elif layout == "fsdp+tp":
        parallelize_module(model, mesh(device, 2, 2)["tp"], plan)
        fully_shard(model, mesh=mesh(device, 2, 2)["dp"])
    if device == "cpu" and torch.__version__ < "2.10" and hasattr(model, "unshard"):
        model.set_force_sum_reduction_for_comms(True)  # gloo's reduce-scatter sums when it is asked to average
    return model


def build(model, layout, optimizer_class, **options):
    """`layout` is one of `shard`'s, "zero1", "zero2" or "single"."""
    params = fusestep.muon_groups(model) if optimizer_class._in_trainers.groups else model.parameters()
    if layout.startswith("zero"):
        return fusestep.Zero(params, optimizer_class, stage=int(layout[-1]), **options)
    return optimizer_class(params, **options)


def on_all_ranks(value):
    """Lists each rank's value."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu()
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor().cpu()


def like(param, tensor):
    """This rank's share of a tensor that all ranks have."""
    tensor = tensor.to(param.device, param.dtype)
    if not isinstance(param, DTensor):
        return tensor.clone()
    sharded = torch.distributed.tensor.distribute_tensor(
        tensor, param.device_mesh, param.placements, src_data_rank=None
    )
    return sharded.to(param.device)


def step_together(*optimizers, steps=3, start=0):
    """With the same gradients, so that the results can be compared bit for bit."""
    stand_ins = twins([torch.zeros(p.shape, dtype=p.dtype) for p in params_of(optimizers[0])])
    for step in range(start, start + steps):
        give_gradients(step, stand_ins)
        for optimizer in optimizers:
            for param, stand_in in zip(params_of(optimizer), stand_ins, strict=True):
                param.grad = like(param, stand_in.grad)
            optimizer.step()
            optimizer.zero_grad()


def pair(layout, optimizer_class, dtype=torch.float32, device="cpu", **options):
    """A sharded model and a whole one, whose optimizers step on the same kind of device."""
    single = make_model(dtype, "cpu" if layout == "offload" else device)
    models = shard(make_model(dtype, device), layout, device), single
    return models, [
        build(m, each, optimizer_class, **options) for m, each in zip(models, (layout, "single"), strict=True)
    ]


def batch(step, dtype, device="cpu"):
    return torch.randn(4, 20, generator=torch.Generator().manual_seed(10 * step + dist.get_rank())).to(device, dtype)


def assert_alike(ours, single, tolerance=2e-5):
    for param, twin in zip(params_of(ours), params_of(single), strict=True):
        found, wanted = flat_entry(ours.state[param]), flat_entry(single.state[twin])
        assert found.keys() == wanted.keys()
        assert_close(map(whole, [param, *map(found.get, wanted)]), [twin, *wanted.values()], tolerance)
