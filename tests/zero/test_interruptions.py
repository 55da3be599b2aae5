"""Exceptions and signals during a Zero's step."""

import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusestep
from fusestep.zero import strategy as zero
from tests.support.defaults import assert_defaults_make_the_same_optimizer
from tests.support.interruptions import assert_averages_are_taken_out, assert_survives
from tests.support.table import make_params, train, twins


def interrupted_zero(stage):
    def build(**options):
        return fusestep.Zero(make_params([(5,), (2, 3)]), fusestep.AdamW, stage=stage, **options)

    handler = signal.getsignal(signal.SIGINT)
    assert_survives(build, turn=stage)
    assert_survives(build, saving=True, turn=5 + stage)
    assert_averages_are_taken_out(build(ema_decay=0.9))
    assert signal.getsignal(signal.SIGINT) is handler
    if stage == 1:
        assert_defaults_make_the_same_optimizer(
            lambda params: fusestep.Zero(params, fusestep.Lion, fused=True, max_grad_norm=1)
        )


@pytest.mark.parametrize("stage", [1, 2])
def test_a_zero_is_interrupted_at_each_line(stage, on_ranks):
    on_ranks(1, interrupted_zero, stage)


def signalled():
    ours, single = fusestep.Zero(make_params(), fusestep.AdamW), fusestep.AdamW(make_params())
    gather, seen = zero.gather_weights, []

    def gather_after_a_signal(*args):
        if dist.get_rank():
            signal.raise_signal(signal.SIGUSR1)
        gather(*args)

    def save(*_):
        seen.extend([len(ours.state_dict()["state"]), twins(ours.param_groups[0]["params"])])

    previous = signal.signal(signal.SIGUSR1, save)
    with mock.patch.object(zero, "gather_weights", gather_after_a_signal):
        train(ours, single, steps=1)
    assert signal.signal(signal.SIGUSR1, previous) is save
    if dist.get_rank():
        assert seen[0] == 5 and all(map(torch.equal, seen[1], single.param_groups[0]["params"]))


def test_a_signal_handler_sees_a_zeros_whole_step(on_ranks):
    on_ranks(2, signalled)
