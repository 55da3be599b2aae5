"""A matrix op's state under the options, and when a step leaves some parameters out."""

import math
import time

import pytest
import torch

import fusestep
from fusestep import ops
from fusestep.algorithms import kl_shampoo
from fusestep.state.decoding import master_weight
from tests.support.interruptions import at_each_line, interrupt
from tests.support.matrix_ops import OPTIMIZERS, SHAPES, every_optimizer, hide_numbers_from_the_host
from tests.support.muon import DEVICE
from tests.support.table import (
    assert_close,
    assert_moved_alike,
    bits,
    give_gradients,
    make_params,
    needs_gpu,
    params_of,
    train,
    twins,
)


@pytest.fixture(autouse=True)
def few_first_roots(monkeypatch):
    monkeypatch.setattr(kl_shampoo, "_FIRST_ROOTS", 2)


def by_parameter(optimizer):
    """The bits of each weight with its state."""
    entries = ({"": param, **optimizer.state[param]} for param in params_of(optimizer))
    return [
        {key: list(map(bits, value if type(value) is list else [value])) for key, value in entry.items()}
        for entry in entries
    ]


@every_optimizer
@pytest.mark.parametrize("polls", [None, 0, 3], ids=["as it is", "prompt copies", "late copies"])
def test_a_skipped_step_is_as_if_it_had_not_been(make, polls, monkeypatch):
    plain = make(make_params(SHAPES, DEVICE))
    train(plain, steps=8)
    if polls is not None:
        hide_numbers_from_the_host(monkeypatch, polls)
    skipping = make(make_params(SHAPES, DEVICE), skip_nonfinite=True)
    for step in range(8):
        if step in (0, 3, 5):
            train(skipping, steps=1 + step % 2, scale=math.nan)
        train(skipping, steps=1, start=step)
    assert by_parameter(skipping) == by_parameter(plain)


@every_optimizer
@pytest.mark.parametrize("how", ["no gradient", "skipped", "skipped on a GPU"])
def test_parameters_that_sit_steps_out_keep_their_own_counts(make, how, monkeypatch):
    if how == "skipped on a GPU":
        hide_numbers_from_the_host(monkeypatch, polls=1)
    params, alone = make_params(SHAPES, DEVICE), make_params(SHAPES, DEVICE)
    together, others = make(params, skip_nonfinite="tensor"), [make([param]) for param in alone]
    for step in range(9):
        give_gradients(step, params, alone)
        for index, optimizer in enumerate(others):
            if (step + index) % (2 + index) or index == 1:
                optimizer.step()
            else:
                params[index].grad = None if how == "no gradient" else params[index].grad * math.inf
        together.step()
    assert_close(params, alone, 2e-5 if DEVICE == "cpu" else 1e-3)


@every_optimizer
def test_clipping_the_average_and_groups(make):
    params, plain = make_params(SHAPES, DEVICE), make_params(SHAPES, DEVICE)

    def groups(params):
        return [
            {"params": params[:2]},
            {"params": params[2:], "lr": 0.03, "beta": 0.5, "beta2": 0.5, "shampoo_beta": 0.5},
        ]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fusestep.optimizer.base.check_keys", lambda *_: None)
        ours, others = (
            make(groups(params), max_grad_norm=1.0, ema_decay=0.5),
            [make([group]) for group in groups(plain)],
        )
    average = twins(plain)
    for step in range(4):
        give_gradients(step, params, plain, scale=1 + step)
        torch.nn.utils.clip_grad_norm_(plain, 1.0)
        for optimizer in (ours, *others):
            optimizer.step()
        average = [torch.lerp(mean, param.cpu(), 0.5) for mean, param in zip(average, plain, strict=True)]
    assert_close(params[::2], plain[::2], 1e-3)  # SOAP's first basis for the others depends on rounding
    assert_close([ours.state[param]["ema"] for param in params[::2]], average[::2], 1e-3)


@every_optimizer
@pytest.mark.parametrize(
    ("weight_format", "state_format", "allowed"), [("master", "fp32", 1e-3), ("master24", "int8", 0.1)]
)
def test_formats(make, weight_format, state_format, allowed, native):
    params = make_params([(32, 32)] * 2, native.device, torch.bfloat16)
    wide = [torch.nn.Parameter(param.detach().float()) for param in params]
    start, ours = twins(wide), make(params, weight_format=weight_format, state_format=state_format)
    train(ours, make(wide), steps=5)
    assert_moved_alike([master_weight(param, ours.state[param]) for param in params], twins(wide), start, allowed)


@every_optimizer
@pytest.mark.parametrize("offload", [None, "state", "all"])
def test_offloading_and_the_step_in_backward_give_the_same_bits(make, offload, link):
    def run(in_backward, **options):
        optimizer = make(params := make_params(SHAPES, DEVICE), skip_nonfinite="tensor", **options)
        for step in range(5):
            loss = sum((param * (step + 1)).sin().sum() for param in params)
            if in_backward:
                with optimizer.step_in_backward():
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return optimizer

    assert_close(params_of(run(True))[::2], params_of(run(False))[::2], 1e-3)
    for in_backward in (False, True) if offload else ():
        optimizer = run(in_backward, offload=offload)
        assert by_parameter(optimizer) == by_parameter(run(in_backward))
        tensors = torch.utils._pytree.tree_leaves(dict(optimizer.state[params_of(optimizer)[0]]))
        assert all(tensor.is_cpu and link.is_pinned(tensor) for tensor in tensors if tensor.dim())


@every_optimizer
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_an_interrupted_step_leaves_each_parameter_before_or_after(make, backend):
    def started():
        optimizer = make(make_params([(6, 6), (6, 6), (3, 5)], DEVICE), backend=backend)
        train(optimizer, steps=2)
        give_gradients(2, params_of(optimizer))
        return optimizer

    optimizer = started()
    before, saved = (
        by_parameter(optimizer),
        torch.utils._pytree.tree_map_only(
            torch.Tensor,
            torch.clone,
            ([p.data for p in params_of(optimizer)], [dict(optimizer.state[p]) for p in params_of(optimizer)]),
        ),
    )
    optimizer.step()
    after = by_parameter(optimizer)
    for run in at_each_line(interrupt, optimizer.step, one_in=37):
        live = [p.data for p in params_of(optimizer)], [dict(optimizer.state[p]) for p in params_of(optimizer)]
        torch.utils._pytree.tree_map(torch.Tensor.copy_, live, saved)
        run()
        assert all(found in pair for found, *pair in zip(by_parameter(optimizer), before, after, strict=True))


def counted_work(calls):
    @fusestep.matrix_op(["kept"])
    def remembered(g, kept, *, refresh):
        return refresh(lambda: calls.append(1) or (g, g), (kept, kept))

    @fusestep.rule()
    def rule(p, g, *, lr, every, step):
        return p - lr * remembered(g, refresh=ops.due(step % every == 0))

    return rule


@pytest.mark.parametrize(
    ("options", "polls", "wanted"), [({}, 0, [0, 3, 7, 11]), ({"skip_nonfinite": True}, 0, [0, 3, 7, 11])]
)
def test_work_that_is_not_due_does_not_run(options, polls, wanted, monkeypatch):
    hide_numbers_from_the_host(monkeypatch, polls)
    calls, steps = [], []
    optimizer = fusestep.Fused(make_params([(4, 4)] * 2, DEVICE), counted_work(calls), lr=1.0, every=4, **options)
    for step in range(12):
        train(optimizer, steps=1)
        torch.get_device_module(DEVICE).synchronize()
        steps += [step] * len(calls)
        calls.clear()
    assert steps == wanted  # on the first step the host has not yet seen the count


@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}], ids=["plain", "skipping"])
def test_a_step_counts_once_however_many_ops_have_work_due(options, monkeypatch):
    @fusestep.matrix_op()
    def doubled(g, *, when):
        return when(lambda: 2 * g, g)

    @fusestep.rule()
    def rule(p, g, *, lr, step):
        return p - lr * doubled(doubled(g, when=ops.due(step % 3 == 0)), when=ops.due(step % 4 == 0))

    hide_numbers_from_the_host(monkeypatch)
    param = torch.nn.Parameter(torch.zeros(2, 2, device=DEVICE))
    param.grad = -torch.ones_like(param)
    optimizer, moves = fusestep.Fused([param], rule, lr=1.0, **options), []
    for _ in range(12):
        optimizer.step()
        moves.append(param[0, 0].item() - sum(moves))
    assert moves == [1, 1, 2, 2, 1, 2, 1, 2, 2, 1, 1, 4]


def test_an_op_may_return_one_state_as_another():
    @fusestep.matrix_op(["last", "before_last"])
    def delayed(g, last, before_last):
        return before_last, g, last

    param = torch.nn.Parameter(torch.zeros(2, 2, device=DEVICE))
    optimizer = fusestep.Fused([param], fusestep.rule()(lambda p, g, *, lr: lr * delayed(g)), lr=1.0)
    for step in range(1, 6):
        param.grad = torch.full_like(param, step)
        optimizer.step()
        assert param[0, 0] == max(step - 2, 0)


def test_an_edited_count_is_noticed(monkeypatch):
    hide_numbers_from_the_host(monkeypatch)
    (param,) = params = make_params([(4, 4)], DEVICE)
    optimizer = fusestep.Fused(params, counted_work([]), lr=1.0, every=10)
    train(optimizer, steps=3)
    optimizer.state[param]["step"].fill_(9)
    train(optimizer, steps=1)
    assert torch.equal(optimizer.state[param]["kept"], param.grad)


@pytest.mark.parametrize("name", ["kl_shampoo", "soap"])
def test_the_state_takes_no_more_memory_than_its_tensors(name):
    optimizer = OPTIMIZERS[name](params := make_params([(16, 16)] * 4, DEVICE))
    for step in range(8):
        give_gradients(step, params)
        params[step % 4].grad = None if step > 1 else params[step % 4].grad
        optimizer.step()
    tensors = torch.utils._pytree.tree_leaves([dict(entry) for entry in optimizer.state.values()])
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    assert sum(storages.values()) <= 1.01 * sum(tensor.nbytes for tensor in tensors)


@every_optimizer
def test_autocast_and_inference_mode_change_nothing(make, monkeypatch):
    hide_numbers_from_the_host(monkeypatch)
    plain, wrapped = make(make_params(SHAPES, DEVICE)), make(make_params(SHAPES, DEVICE))
    train(plain, steps=4)
    with torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode():
        train(wrapped, steps=2)
    train(wrapped, steps=2, start=2)
    assert by_parameter(wrapped) == by_parameter(plain)


@needs_gpu
@pytest.mark.parametrize("name", ["kl_shampoo", "soap"])
@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}], ids=["plain", "skipping"])
def test_no_step_waits_for_the_gpu(name, options):
    optimizer = OPTIMIZERS[name](make_params([(640, 640)] * 2, "cuda"), **options)
    optimizer.param_groups[0] |= {"block_size": 512} if name == "kl_shampoo" else {}
    train(optimizer, steps=6)
    for _ in range(3):
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        asleep, start = torch.cuda.Event(), time.perf_counter()
        asleep.record()
        optimizer.step()
        assert not asleep.query(), time.perf_counter() - start


@needs_gpu
@pytest.mark.parametrize("absent", [[], [0]], ids=["all gradients", "one absent"])
def test_a_cuda_graph_replays_a_users_op(absent):
    @fusestep.matrix_op(["total"])
    def summed(g, total):
        return total + g, total + g

    rule = fusestep.rule()(lambda p, g, *, lr: p - lr * summed(g))
    lr = torch.tensor(0.1, device="cuda")
    captured, eager = (fusestep.Fused(make_params(SHAPES, "cuda"), rule, lr=lr) for _ in range(2))
    train(captured, eager, steps=1)
    for optimizer in (captured, eager):
        for index in absent:
            params_of(optimizer)[index].grad = None
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    others = [torch.zeros(2, dtype=torch.int64).pin_memory() for _ in range(64)]  # would take what the capture freed
    for _ in range(2):
        graph.replay()
        eager.step()
    del others
    assert by_parameter(captured) == by_parameter(eager)


@needs_gpu
def test_a_cuda_graph_is_refused_for_work_that_is_sometimes_due():
    optimizer = fusestep.KLShampoo(make_params(SHAPES, "cuda"), lr=torch.tensor(0.1, device="cuda"))
    train(optimizer, steps=1)
    with pytest.raises(RuntimeError, match="only on some steps"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
