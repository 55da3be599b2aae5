"""The optimizers whose matrix ops have state, and a GPU's way of running them where there is none."""

import itertools
from functools import partial

import pytest
import torch

import fusestep
from fusestep import State, ops
from fusestep.runtime import function_ops, known_counts
from tests.support.muon import DEVICE
from tests.support.shampoo import root


@fusestep.matrix_op(
    [
        State("cov", shape=lambda rows, columns: (columns, columns)),
        State("root", shape=lambda rows, columns: (columns, columns)),
    ]
)
def whitened(g, cov, inverse_root, *, beta, refresh):
    cov = torch.lerp(cov, g.mT @ g, 1 - beta)
    inverse_root = refresh(lambda: torch.stack([root(each, 0.01) for each in cov]), inverse_root)
    return g @ inverse_root, cov, inverse_root


@fusestep.rule(["exp_avg"])
def whitening(p, g, m, *, lr, beta, step):
    m = 0.9 * m + g
    return p - lr * whitened(m, beta=beta, refresh=ops.due(step % 3 == 1)), m


OPTIMIZERS = {
    # Its tests shorten the first run of roots, so no others may share its traces: they differ in the damping.
    "kl_shampoo": partial(fusestep.KLShampoo, lr=0.01, block_size=16, root_every=3, damping=4e-5),
    "soap": partial(fusestep.SOAP, lr=0.01, precondition_frequency=3),
    "users": partial(fusestep.Fused, rule=whitening, lr=0.01, beta=0.9),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
SHAPES = [(20, 20), (12, 32), (20, 20), (20, 20)]


class LateCopies:
    """Stands in for copies to the host, each of which finishes after the host has asked so many times."""

    def __init__(self, polls):
        self.polls = polls

    def __call__(self, values):
        asked = itertools.count()
        event = type("Event", (), {"query": lambda _: next(asked) >= self.polls})()
        return event, values.cpu().clone()


def hide_numbers_from_the_host(monkeypatch, polls=0):
    """Makes the host go by what it can know of a GPU's counts and skips."""
    monkeypatch.setattr(function_ops, "is_on_the_host", lambda numbers: False)
    if DEVICE == "cpu" or polls:
        monkeypatch.setattr(known_counts, "copy_to_host", LateCopies(polls))
