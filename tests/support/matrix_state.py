"""A model for optimizers that keep matrix state, under each kind of sharding."""

import pytest
import torch
from torch import nn

import fusestep
from fusestep import State, ops
from tests.support.matrix_ops import whitening
from tests.support.setups import like, shard, whole
from tests.support.table import flat_entry, params_of


@fusestep.matrix_op([State("overlap", 0.5, shape=lambda rows, columns: (rows, rows)), "mean"])
def mixed(g, p, overlap, mean):
    overlap, mean = (overlap + g @ p.mT) / 2, (mean + g) / 2
    return overlap @ mean, overlap, mean


@fusestep.rule()
def normalised_mixing(p, g, *, lr):
    """Its op has two matrices and all of the state, and a reduction follows it."""
    update = mixed(g, p)
    return p - lr * update / ops.sqrt(ops.mean(update * update))


# SOAP's covariances have full rank. Otherwise rounding would choose some of the eigenvectors.
KINDS = {
    "kl_shampoo": (fusestep.KLShampoo, {"block_size": 16, "root_every": 3}),
    "soap": (fusestep.SOAP, {"precondition_frequency": 2, "max_precondition_dim": 12}),
    "users": (fusestep.Fused, {"rule": whitening, "beta": 0.9}),
    "two matrices": (fusestep.Fused, {"rule": normalised_mixing}),
}
OF_THE_RULES = {"step", "exp_avg", "exp_avg_sq", "momentum_buffer"}  # the keys that are no matrix op's
every_kind = pytest.mark.parametrize("kind", KINDS)


class Model(nn.Module):
    """Some shards are uneven, and some empty. `Zero` cuts one stack between its matrices, and one through them."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(11, 11), nn.Linear(11, 11)
        self.up, self.down = nn.Linear(11, 28), nn.Linear(28, 11)
        self.tiny = nn.Parameter(torch.randn(2, 2))
        self.experts, self.few_experts = nn.Parameter(torch.randn(6, 5, 5)), nn.Parameter(torch.randn(1, 6, 6))

    def forward(self, x):
        x = self.down(self.up(self.second(self.first(x).tanh()).tanh()).tanh())
        return x.square().mean() + sum(each.sin().sum() for each in (self.tiny, self.experts, self.few_experts))


def make(kind, layout="single", device="cpu", dtype=torch.float32, **options):
    """Returns the model and its optimizer. A user's rule leaves the vectors alone."""
    torch.manual_seed(0)
    model = shard(Model().to(device, dtype), layout, device)
    optimizer_class, arguments = KINDS[kind]
    by_dims = {dims: [param for param in model.parameters() if param.dim() == dims] for dims in (1, 2, 3)}
    if optimizer_class is fusestep.Fused:
        groups = [{"params": by_dims[2] + by_dims[3]}]
        for param in by_dims[1]:
            param.requires_grad_(False)
    else:
        groups = [{"params": by_dims[2]}, {"params": by_dims[3], "matrices": "stack"}]
        groups.append({"params": by_dims[1], "algorithm": "adamw"})
    arguments = arguments | {"lr": 0.01} | options
    if layout.startswith("zero"):
        return model, fusestep.Zero(groups, optimizer_class, stage=int(layout[-1]), **arguments)
    return model, optimizer_class(groups, **arguments)


def with_the_weights_of(source, model, optimizer):
    for param, values in zip(params_of(optimizer), params_of(source), strict=True):
        param.detach().copy_(like(param, whole(values)))
    return model, optimizer


def assert_near(ours, single, tolerance=2e-3):
    """Compares the weights, and each tensor of the state by its norm."""
    for param, twin in zip(params_of(ours), params_of(single), strict=True):
        torch.testing.assert_close(whole(param), twin.detach().cpu(), rtol=0, atol=tolerance / 20)
        found, wanted = flat_entry(ours.state[param]), flat_entry(single.state[twin])
        assert found.keys() == wanted.keys()
        for key in wanted:
            a, b = whole(found[key]).double(), wanted[key].cpu().double()
            if key.startswith("Q"):  # an eigenvector's sign means nothing
                a, b = a.abs(), b.abs()
            assert a.shape == b.shape and (a - b).norm() <= tolerance * b.norm(), (key, tuple(param.shape))
