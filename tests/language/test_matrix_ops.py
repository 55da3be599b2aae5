"""A user's matrix op: what it is given, and what it is told of its mistakes."""

import pytest
import torch

import fusestep
from fusestep import State, ops
from tests.support import oracles
from tests.support.matrix_ops import OPTIMIZERS
from tests.support.muon import DEVICE, tolerance
from tests.support.shampoo import root
from tests.support.table import (
    assert_close,
    assert_moved_alike,
    assert_same_bits,
    give_gradients,
    make_params,
    snapshot,
    train,
    twins,
)


def test_against_the_same_in_plain_torch(target):
    params = make_params([(9, 5), (2, 9, 5), (4, 7), (0, 3)], target.device)
    exact, state = twins(params, torch.float64), {}
    optimizer = OPTIMIZERS["users"](params, backend=target.backend)
    for step in range(5):
        give_gradients(step, params, exact)
        optimizer.step()
        for index, param in enumerate(exact[:3]):
            m, cov, roots = state.get(index, (0, 0, None))
            m = 0.9 * m + param.grad
            cov = 0.9 * cov + 0.1 * m.mT @ m
            if step % 3 == 0:
                roots = torch.stack([root(each, 0.01) for each in cov.view(-1, *cov.shape[-2:])]).view(cov.shape)
            param.data -= 0.01 * m @ roots
            state[index] = m, cov, roots
    assert_close(params, exact, 1e-5)
    assert_close([optimizer.state[param]["cov"] for param in params[:3]], [cov for _, cov, _ in state.values()], 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_what_it_is_given(dtype):
    seen = []

    @fusestep.matrix_op(
        [
            "zeros",
            State("ones", 1.0, shape=lambda rows, columns: (rows,)),
            State("named", "start", shape=lambda rows, columns: ()),
        ]
    )
    def op(a, b, zeros, ones, named, *, number, pair, is_first, flag, name, nothing, default=7):
        seen.append(dict(locals()))
        return a + b, zeros, ones, named

    @fusestep.rule()
    def rule(p, g, *, lr, start, step):
        keywords = dict(number=ops.norm(g), pair=(lr, 2), is_first=step == 1, flag=True, name="x", nothing=None)
        return p - op(g, 2 * g, **keywords) + 0 * start

    params = make_params([(2, 3, 4), (2, 3, 4)], DEVICE, dtype)
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.25}]
    train(optimizer := fusestep.Fused(groups, rule, lr=0.5, start=3.0), steps=1)
    (given,) = seen
    work = torch.promote_types(dtype, torch.float32)
    gradients = torch.cat([param.grad for param in params]).to(work)

    def each(*values):
        return torch.tensor(values, dtype=work).repeat_interleave(2).view(4, 1, 1)

    norms = each(*(float(param.grad.double().norm()) for param in params))
    wanted = dict(a=gradients, b=2 * gradients, zeros=0 * gradients, ones=torch.ones(4, 3, dtype=work), number=norms)
    wanted |= dict(named=each(3, 3).view(4), is_first=each(1, 1) == 1, default=each(7, 7))
    for name, value in wanted.items():
        torch.testing.assert_close(given[name].cpu(), value.cpu())
    torch.testing.assert_close([value.cpu() for value in given["pair"]], [each(0.5, 0.25), each(2, 2)])
    assert (given["flag"], given["name"], given["nothing"]) == (True, "x", None)
    assert optimizer.state[params[0]]["ones"].shape == (2, 3)


def test_it_may_write_to_its_arguments_and_return_them_or_a_tensor_that_it_keeps():
    kept = torch.zeros(1, 3, 4, device=DEVICE)

    @fusestep.matrix_op(["total", "last"])
    def op(g, total, last):
        return last.neg_(), total.add_(g), kept.copy_(g)

    @fusestep.rule()
    def rule(p, g, *, lr):
        return p + lr * op(g)

    (param,) = params = make_params([(3, 4)], DEVICE)
    optimizer, wanted = fusestep.Fused(params, rule, lr=1.0, skip_nonfinite=True), param.detach().clone()
    for value in (1.0, torch.nan, 2.0, 4.0):
        param.grad = torch.full_like(param, value)
        optimizer.step()
    assert_close(
        [param, *map(optimizer.state[param].get, ("total", "last"))], [wanted - 3, 0 * wanted + 7, 0 * wanted + 4]
    )


def test_ops_in_a_row_with_a_sum_over_all_between_them():
    gram = fusestep.matrix_op()(lambda x: x @ x.mT @ x)
    running = fusestep.matrix_op(["total"])(lambda x, total: (total + x, total + x))

    @fusestep.rule()
    def rule(p, g, *, lr):
        x = running(g)
        return p - lr * gram(x / ops.norm(x, per="all"))

    params = make_params([(3, 4), (5, 2)], DEVICE)
    wanted, optimizer, totals = twins(params), fusestep.Fused(params, rule, lr=1.0), [0, 0]
    for step in range(2):
        train(optimizer, steps=1, start=step)
        totals = [total + param.grad.cpu() for total, param in zip(totals, params, strict=True)]
        norm = torch.cat([total.flatten() for total in totals]).norm()
        wanted = [each - x @ x.T @ x / norm**3 for each, x in zip(wanted, totals, strict=True)]
    assert_close(params, wanted)


def test_orthogonalize_takes_steps_and_coefficients():
    rule = fusestep.rule()(
        lambda p, g, *, lr: p - lr * ops.orthogonalize(g, steps=3, coefficients=[(3, -3, 1), (2, -1.5, 0.5)])
    )
    (param,) = params = make_params([(12, 30)], DEVICE)
    start = twins(params)
    train(fusestep.Fused(params, rule, lr=1.0), steps=1)
    wanted = oracles.newton_schulz(param.grad.cpu(), [(3, -3, 1), (2, -1.5, 0.5), (2, -1.5, 0.5)])
    assert_moved_alike(params, [start[0] - wanted], start, tolerance(DEVICE))


SQUARE = [State("cov", shape=lambda rows, columns: (columns, columns))]


def fails(g, cov):
    raise ArithmeticError("its own")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g, cov: g, r"returns 1 value\(s\), but must return 2: its result, the new 'cov'"),
        (lambda g, cov: (g, cov, cov), r"returns 3 value\(s\), but must return 2"),
        (
            lambda g, cov: (g.mT, cov),
            r"shape \(1, 4, 3\) for its result, which must have shape \(1, 3, 4\).*parameter 0",
        ),
        (lambda g, cov: (g, cov[0]), r"shape \(4, 4\) for the new 'cov', which must have shape \(1, 4, 4\)"),
        (lambda g, cov: (g, None), "returns NoneType for the new 'cov'"),
        (lambda g, cov: (g > 0, cov), "returns torch.bool for its result"),
        (fails, r"(?s)its own.*fails was given a batch of shape \(1, 3, 4\), with parameter 0"),
    ],
)
def test_a_wrong_result_is_explained_and_changes_nothing(function, message):
    op = fusestep.matrix_op(SQUARE)(function)
    rule = fusestep.rule(["m"])(lambda p, g, m, *, lr: (p - lr * op(m + g), m + g))
    optimizer = fusestep.Fused(make_params([(3, 4)], DEVICE), rule, lr=1.0)
    optimizer.init_state()
    before = snapshot(optimizer)
    with pytest.raises((TypeError, ArithmeticError), match=message):
        train(optimizer)
    assert_same_bits(snapshot(optimizer), before)


plain = fusestep.matrix_op()(lambda x, *, beta: x)
stateful = fusestep.matrix_op(["m"])(lambda x, m: (x, m))


def with_state(state):
    return fusestep.matrix_op([state])(lambda x, state: (x, state))


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda g, lr: plain(g), "needs the keyword 'beta'"),
        (lambda g, lr: plain(g, lr), "takes 1 positional argument.*numbers as keywords"),
        (lambda g, lr: plain(g, beta=1, bta=1), "no keyword 'bta'"),
        (lambda g, lr: plain(g, beta=g), "beta has a value for each element.*positional"),
        (lambda g, lr: plain(g, beta=torch.ones(1)), "beta is a Tensor"),
        (lambda g, lr: plain(g, beta=ops.due(lr)), "ops.due takes a comparison"),
        (lambda g, lr: stateful(g) + stateful(2 * g), "keeps the state 'm'.*once"),
        (lambda g, lr: with_state("ema")(g), "keeps the state 'ema', and so does"),
        (lambda g, lr: with_state("step")(g), "'step' is taken"),
        (lambda g, lr: with_state(State("x", init="first"))(g), "refers to 'first'"),
        (lambda g, lr: with_state(State("x", per="row"))(g), "no `when`, `per` or `weights`"),
        (lambda g, lr: with_state(State("x", shape=(3, 3)))(g), "must be a function"),
        (lambda g, lr: with_state(State("x", shape=lambda shape: shape))(g), "must take rows and columns"),
        (lambda g, lr: with_state(State("x", shape=lambda rows, columns: (rows / 2,)))(g), r"shape \(1.5,\)"),
        (lambda g, lr: fusestep.matrix_op(["a"])(lambda x: x)(g), "at least 2 positional"),
        (lambda g, lr: fusestep.matrix_op(lambda x: x)(g), "with brackets"),
        (lambda g, lr: ops.orthogonalize(g, steps=lr), "Invalid steps: a keyword of the rule"),
        (lambda g, lr: ops.orthogonalize(g, coefficients=(1, 2)), "Invalid coefficients"),
    ],
)
def test_a_wrong_declaration_or_call(update, message):
    rule = fusestep.rule()(lambda p, g, *, lr: p - update(g, lr))
    with pytest.raises(TypeError, match=message):
        train(fusestep.Fused(make_params([(3, 4)]), rule, lr=1.0))


def test_outside_its_place():
    with pytest.raises(TypeError, match="only inside a rule"):
        plain(torch.ones(1, 2, 2), beta=1)
    with pytest.raises(TypeError, match=r"declare it in a @fusestep\.matrix_op"):
        fusestep.rule(SQUARE)(lambda p, g, cov, *, lr: (p, cov))
    with pytest.raises(RuntimeError, match=r"does not support vectors.*branch on p\.ndim"):
        train(OPTIMIZERS["users"](make_params([(4,)])))
