"""skip_nonfinite="tensor" and max_grad_spike, against a float64 transcription."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusestep
from fusestep import State, ops
from fusestep.options import Config
from tests.support import offloaded
from tests.support.guards import BATCHES, BOTH, Guards, assign, gradients
from tests.support.muon import MATRICES
from tests.support.table import (
    ADAMW,
    BY_NAME,
    FORMATS,
    NATIVE,
    SHAPES,
    Algorithm,
    assert_close,
    assert_same_bits,
    every_algorithm,
    every_format,
    make_params,
    needs_gpu,
    params_of,
    sample,
    snapshot,
    twins,
)

MUON, NORMUON = (Algorithm(each.__name__, each, None, {"lr": 0.01}) for each in (fusestep.Muon, fusestep.NorMuon))
CLIPS = {"max_grad_value": 9.0, "max_tensor_grad_norm": 100.0, "max_grad_norm": 25.0}


def assert_as_transcribed(algorithm, target, options):
    params = make_params(device=target.device)
    exact = twins(params, torch.float64)
    ours = algorithm.build([{"params": params[:2]}, {"params": params[2:]}], target, **options)
    # Several packages keep one count for a group, so each parameter has an oracle unless they share sums.
    lists = [exact] if algorithm.name == "prodigy" else [[param] for param in exact if param.numel()]
    oracles, guards = list(map(algorithm.build_oracle, lists)), Guards(exact, **options)
    for step in range(len(BATCHES)):
        grads = gradients(step, params)
        assign(params, [4 * grad for grad in grads])
        assign(exact, grads)
        ours.step(grad_scale=4)
        guards()
        for oracle in oracles:
            if any(param.grad is not None for param in params_of(oracle)):
                oracle.step()
    assert guards.skipped_steps == 3 and (guards.spikes > 2 or "max_grad_spike" not in options)
    guards.assert_agrees_with(ours, params)
    assert_close(params, exact, 1e-5)


@pytest.mark.only_with_all
@every_algorithm
def test_every_algorithm_has_both_guards_before_a_global_clip(algorithm, target):
    assert_as_transcribed(algorithm, target, BOTH | {"max_grad_norm": 25.0})


def test_every_back_end_has_both_guards_before_a_global_clip(target):
    assert_as_transcribed(BY_NAME["sgd"], target, BOTH | {"max_grad_norm": 25.0})


@pytest.mark.parametrize(
    ("name", "options"), [("prodigy", BOTH), ("sgd", {"skip_nonfinite": "tensor", "max_grad_norm": 25.0})], ids=str
)
def test_a_skipped_tensor_is_in_no_sum_for_the_others(name, options, native):
    assert_as_transcribed(BY_NAME[name], native, options)


def assert_skipped_is_absent(algorithm, target, formats, shapes=SHAPES):
    """The other optimizer gets no gradient in the place of a bad one."""
    options = {"max_grad_spike": 1.5, "ema_decay": 0.9, "track_norms": True, **formats.options}
    ours, other = (
        algorithm.build(make_params(shapes, target.device, formats.dtype), target, **options, skip_nonfinite=each)
        for each in ("tensor", False)
    )
    ours.init_state()
    other.init_state()
    for step in range(3):
        grads = gradients(step, params_of(ours))
        assign(params_of(ours), grads)
        assign(params_of(other), [g if g.isfinite().all() else None for g in grads])
        ours.step()
        other.step()
        assert_same_bits(snapshot(ours), snapshot(other))
        for name in ("update", "weight"):
            assert_close([ours.tensor_norms[name]], [other.tensor_norms[name]], 0.01)
        assert ours.tensor_norms["grad"].isfinite().tolist() == [bool(grad.isfinite().all()) for grad in grads]


@pytest.mark.only_with_all
@every_algorithm
@every_format
def test_a_skipped_tensor_keeps_every_bit(algorithm, formats, native):
    assert_skipped_is_absent(algorithm, native, formats)


def test_a_skipped_tensor_keeps_its_codes_its_count_and_its_average(native):
    assert_skipped_is_absent(ADAMW, native, FORMATS[2])


@pytest.mark.only_with_all
@pytest.mark.parametrize("algorithm", [MUON, NORMUON], ids=str)
def test_a_skipped_matrix_leaves_its_batch_alone(algorithm, target):
    assert_skipped_is_absent(algorithm, target, FORMATS[2], MATRICES[1:5])


@pytest.mark.only_with_all
def test_every_back_end_skips_narrow_formats(target):
    assert_skipped_is_absent(ADAMW, target, FORMATS[2], [(133,), (7, 37)])


SIZES = st.sampled_from([None, 0, 1e-3, 0.3, 1, 1, 3, 1e4, math.nan, math.inf])


@given(
    sizes=st.lists(st.tuples(SIZES, SIZES, SIZES), min_size=3, max_size=12),
    k=st.floats(1, 4),
    clips=st.sampled_from([{}, {"max_grad_norm": 9.0}, CLIPS]),
    target=st.sampled_from(NATIVE),
)
def test_any_run_of_gradients(sizes, k, clips, target):
    """The float64 parameter has a bucket of its own."""
    params = [*make_params([(133,), (3, 7)], target.device), *make_params([(19,)], target.device, torch.float64)]
    exact, options = twins(params, torch.float64), {"skip_nonfinite": "tensor", "max_grad_spike": k, **clips}
    ours, oracle = fusestep.SGD(params, 0.01, 0.9, **options), torch.optim.SGD(exact, 0.01, 0.9)
    guards = Guards(exact, **options)
    for row in [(1, 1, 0), *sizes]:
        row = row if row != (None,) * 3 else (0, None, None)
        grads = [None if size is None else size * torch.randn(p.shape) for size, p in zip(row, params, strict=True)]
        assign(params, grads)
        assign(exact, grads)
        norm = torch.cat([param.grad.flatten() for param in exact if param.grad is not None]).norm()
        ours.step()
        guards()
        oracle.step()
        assert torch.isclose(ours.grad_norm.cpu(), norm) if norm.isfinite() else not ours.grad_norm.isfinite()
    guards.assert_agrees_with(ours, params)
    assert_close(params, exact, 1e-4)


def test_the_mean_forgets_after_fifty_norms_and_leaves_out_those_that_are_not_finite():
    params = make_params([(5,)])
    exact = twins(params, torch.float64)
    ours, guards = fusestep.SGD(params, 0, max_grad_spike=2), Guards(exact, max_grad_spike=2)
    for size in [0, *[1] * 60, math.inf, math.nan, *[5] * 60]:
        for each in (params, exact):
            assign(each, [torch.full((5,), size)])
        ours.step()
        guards()
    assert guards.counts == [120] and ours.grad_norm is None
    guards.assert_agrees_with(ours, params)


@pytest.mark.parametrize(("dtype", "huge"), [(torch.float32, 3e38), (torch.float64, 1e308)], ids=str)
def test_a_norm_past_the_range_of_its_dtype(dtype, huge, native):
    first, later = params = [torch.zeros(400, dtype=dtype, device=native.device, requires_grad=True) for _ in range(2)]
    ours = fusestep.SGD(params, 1e-3, **BOTH)
    for sizes in ((huge, 1), (1, huge)):
        assign(params, [torch.full((400,), size, dtype=dtype) for size in sizes])
        ours.step()
    assert later[0].item() == pytest.approx(-2.5e-3) and ours.skipped_steps == 0
    assert ours.state[first]["grad_norm_mean"].item() == pytest.approx(torch.finfo(dtype).max / 2)


def test_a_mean_that_vanishes_starts_again():
    (param,) = params = make_params([(4,)])
    ours = fusestep.SGD(params, max_grad_spike=2)
    for size, scale in ((1e-44, 1e6), (1.0, 1)):
        param.grad = torch.full((4,), size)
        ours.step(grad_scale=scale)
    assert ours.state[param] == {"grad_norm_mean": 2, "grad_norm_count": 1}


@fusestep.rule([State("steps", per="all"), State("largest", per="all")])
def with_shared_state(p, g, steps, largest, *, lr):
    return p - lr * (g - ops.mean(g, per="all")), steps + 1, ops.amax(g, per="all")


def test_shared_state_moves_unless_every_tensor_is_skipped(native):
    params = [torch.zeros(2, device=native.device, requires_grad=True) for _ in range(2)]
    ours = fusestep.Fused(params, with_shared_state, lr=1, skip_nonfinite="tensor")
    for second in ([-3.0, -1.0], [math.nan, 0]):
        assign(params, [torch.tensor([5, math.inf]), torch.tensor(second)])
        ours.step()
        assert (ours.param_groups[0]["steps"], ours.param_groups[0]["largest"]) == (1, -1)
        assert [param.tolist() for param in params] == [[0, 0], [1, -1]]


@pytest.mark.parametrize("name", list(sample(["adamw", "adafactor"], 2)))
@pytest.mark.parametrize("offload", [None, "state", "all"])
def test_the_bits_are_the_same_in_backward_and_offloaded(name, offload, link):
    shapes = [(70, 48), (90, 37), (3, 40, 32), (5,), (3001,)]
    ours, plain = offloaded.pair(BY_NAME[name], offload, shapes=shapes, **BOTH)
    in_backward, _ = offloaded.pair(BY_NAME[name], offload, shapes=shapes, **BOTH)
    for step in range(len(BATCHES)):
        grads = [grad.to(offloaded.DEVICE) for grad in gradients(step, params_of(ours))]
        for each in (ours, plain):
            torch.autograd.backward(params_of(each), grads)
            each.step(grad_scale=3)
            each.zero_grad()
        with in_backward.step_in_backward(grad_scale=3):
            torch.autograd.backward(params_of(in_backward), grads)
    for each in (ours, in_backward):
        each.state_dict()  # which waits for the copies
        assert_same_bits(snapshot(each), snapshot(plain))
        assert each.skipped_steps == 3
        assert_close([each.grad_norm], [plain.grad_norm], 1e-12)


def test_in_backward_only_a_bad_batch_may_be_cleared():
    """The first parameter is unused, so its neighbours' gradients are still waiting when backward ends."""
    params = make_params([(4,)] * 40)
    start, ours = twins(params), fusestep.SGD(params, skip_nonfinite="tensor")

    def backward_and_clear(factor):
        with ours.step_in_backward():
            (factor * torch.cat(params[1:]).sum()).backward()
            assert params[1].grad is not None
            ours.zero_grad()

    backward_and_clear(math.nan)
    assert_close(params, start, 0)
    assert ours.skipped_steps == 1
    with pytest.raises(RuntimeError, match="were cleared"):
        backward_and_clear(1)


@pytest.mark.parametrize(("offload", "reads"), [(None, 2), ("all", 1)])
def test_the_guards_and_a_global_clip_share_one_norm(offload, reads, link):
    ours, _ = offloaded.pair(ADAMW, offload, shapes=[(70, 48)], **BOTH, max_grad_norm=1)
    offloaded.steps(ours, count=1)
    passes = ours._stepper.plan.params[0].schedule.passes
    assert sum(program.bytes_moved > 0 for program in passes) == reads


@pytest.mark.parametrize("name", list(sample(["SparseAdam", "SGD", "Adagrad"], 3)))
def test_sparse_gradients(name, native):
    params = make_params([(9, 20)] * 2, native.device)
    exact = twins(params, torch.float64)
    ours, oracle = getattr(fusestep, name)(params, 0.1, **BOTH), getattr(torch.optim, name)(exact, 0.1)
    guards = Guards(exact, **BOTH)
    for step, size in enumerate((1, 9, 1, 9)):
        values = size * torch.randn(2, 3, 20)
        values[0, 0, 0] = math.nan if step in (0, 3) else 1
        grads = [torch.sparse_coo_tensor([[step, 7, 7]], each, (9, 20), check_invariants=True) for each in values]
        assign(params, grads)
        assign(exact, [grad.to_dense() for grad in grads])
        guards()
        assign(exact, [None if param.grad is None else param.grad.to_sparse(1) for param in exact])
        with torch.sparse.check_sparse_tensor_invariants():
            ours.step()
            oracle.step()
    guards.assert_agrees_with(ours, params)
    assert_close(params, exact, 1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_the_whole_step_and_the_mean_is_unscaled(fused):
    params = make_params()
    exact, scaler = twins(params, torch.float64), torch.amp.GradScaler("cpu")
    ours, oracle, guards = ADAMW.build(params, fused=fused, **BOTH), ADAMW.build_oracle(exact), Guards(exact, **BOTH)
    for step, (_, poisons) in enumerate(BATCHES):
        grads = gradients(step, params)
        assign(params, [scaler.scale(grad) for grad in grads])
        assign(exact, grads)
        scaler.step(ours)
        scaler.update()
        if not poisons:
            guards()
            oracle.step()
    guards.skipped_steps = 3 if fused else 0
    guards.assert_agrees_with(ours, params)
    assert_close(params, exact)


def test_a_global_skip_leaves_the_mean():
    params = make_params()
    ours = ADAMW.build(params, max_grad_spike=2, skip_nonfinite=True)
    assign(params, gradients(1, params))
    ours.step()
    before = snapshot(ours)
    assign(params, gradients(2, params))
    ours.step()
    assert_same_bits(snapshot(ours), before)


@needs_gpu
def test_replays_of_a_graph_are_guarded_and_a_step_does_not_wait():
    ours, plain = (
        ADAMW.build(make_params(device="cuda"), lr=torch.tensor(0.01, device="cuda"), max_grad_norm=25.0, **BOTH)
        for _ in range(2)
    )
    for each in (ours, plain):
        assign(params_of(each), gradients(1, params_of(each)))
        each.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for step in range(len(BATCHES)):
        for each in (ours, plain):
            for param, grad in zip(params_of(each), gradients(step, params_of(each)), strict=True):
                param.grad.copy_(grad)
        torch.cuda.set_sync_debug_mode("error")
        try:
            graph.replay()
            plain.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(snapshot(ours), snapshot(plain))
    assert ours.skipped_steps == plain.skipped_steps == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"skip_nonfinite": "true"}, "or 'tensor', but it is the str 'true'.*without quotes"),
        ({"skip_nonfinite": "tensors"}, "or 'tensor'"),
        ({"max_grad_spike": 0.5}, "max_grad_spike.*shrink every gradient.*at least 1"),
        ({"max_grad_spike": torch.tensor(0.5)}, "at least 1"),
        ({"max_grad_spike": -2}, "Invalid max_grad_spike"),
        ({"max_grad_spike": math.nan}, "Invalid max_grad_spike"),
        ({"max_grad_spike": True}, "max_grad_spike must be a number"),
        ({"max_grad_spike": "2"}, "max_grad_spike must be a number.*YAML"),
    ],
    ids=str,
)
def test_bad_values_are_told_why(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        fusestep.AdamW(make_params(), **options)


def test_values_from_config_files():
    config = Config.parse("AdamW", {"skip_nonfinite": np.str_("tensor"), "max_grad_spike": np.int64(2)}, ())
    assert config.given == {"skip_nonfinite": "tensor", "max_grad_spike": 2.0}
    assert Config.parse("AdamW", {"skip_nonfinite": 1, "max_grad_spike": 0}, ()) == Config(skip_nonfinite=True)


def test_a_tensor_is_read_on_every_step():
    param, k = torch.zeros((), requires_grad=True), torch.tensor(2.0)
    ours = fusestep.SGD([param], 1, max_grad_spike=k)
    for value, grad, position in ((2, 1, -1), (3, 50, -4), (0, 50, -54)):
        k.fill_(value)
        param.grad = torch.tensor(float(grad))
        ours.step()
        assert param.item() == pytest.approx(position)
    k.fill_(0.5)
    with pytest.raises(ValueError, match="at least 1"):
        ours.step()


def test_a_config_that_was_pickled_without_the_option_opens(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Config, "__getstate__", lambda self: {"skip_nonfinite": True, "max_grad_norm": 1.0})
        pickled = pickle.dumps(Config())
    assert pickle.loads(pickled).transforms == Config(skip_nonfinite=True, max_grad_norm=1.0).transforms
