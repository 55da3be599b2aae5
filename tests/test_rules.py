"""Users' own rules."""

import copy
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusestep
from fusestep import ops
from tests.table import FORMATS, NATIVE, assert_close, assert_same_bits, bits, make_params, snapshot, train, twins


@fusestep.rule(state=["exp_avg"])
def signum(p, g, m, *, lr, beta):
    m = beta * m + (1 - beta) * g
    return p - lr * ops.sign(m), m


def test_a_rule_trains_as_its_equations_say(target):
    params = make_params(device=target.device)
    exact = twins(params)
    ours = fusestep.Fused(params, signum, lr=0.1, beta=0.9, maximize=True, backend=target.backend)
    train(ours, steps=1)
    assert_close(params, [p + 0.1 * mine.grad.cpu().sign() for p, mine in zip(exact, params, strict=True)])
    assert ours.state[params[0]].keys() == {"exp_avg"}
    assert ours.param_groups[0].keys() == {"params", "lr", "beta", "maximize"}


EXPRESSIONS = {
    "abs": (lambda p, g: ops.abs(g) + abs(p), lambda p, g: g.abs() + p.abs()),
    "sign": (lambda p, g: ops.sign(g), lambda p, g: torch.where(g.isnan(), g, g.sign())),
    "roots": (lambda p, g: ops.sqrt(g) + ops.rsqrt(p), lambda p, g: g.sqrt() + p.rsqrt()),
    "minimum": (ops.minimum, torch.minimum),
    "maximum": (ops.maximum, torch.maximum),
    "clamp": (lambda p, g: ops.clamp(g, -0.5, 1) + ops.clamp(p, max=0), lambda p, g: g.clamp(-0.5, 1) + p.clamp(max=0)),
    "lerp": (lambda p, g: ops.lerp(p, 2, 0.75) + ops.lerp(1, g, 0.25), lambda p, g: p / 4 + 2.25 + g / 4),
    "where": (lambda p, g: ops.where((g > 0) & ~(p <= g) | (p != p), 1, g),
              lambda p, g: torch.where((g > 0) & ~(p <= g) | (p != p), 1, g)),
    "mask": (lambda p, g: (g >= p) * np.float64(2) - (g == p), lambda p, g: (g >= p) * 2.0 - (g == p) * 1.0),
    "powers": (lambda p, g: g**3 + p**-2 + abs(g) ** 0.75 + 2**p, lambda p, g: g**3 + p**-2 + g.abs() ** 0.75 + 2**p),
    "exp and log": (lambda p, g: ops.exp(g) + ops.log(p), lambda p, g: g.exp() + p.log()),
    "floor": (lambda p, g: ops.floor(g), lambda p, g: g.floor()),
    "tanh": (lambda p, g: ops.tanh(g) + 1e6 * ops.tanh(p / 1e6), lambda p, g: g.tanh() + 1e6 * (p / 1e6).tanh()),
    "atan2": (ops.atan2, torch.atan2),
    "constant": (lambda p, g: 1.5, lambda p, g: torch.full_like(p, 1.5)),
}  # fmt: skip


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_each_operation_on_ordinary_and_special_values(name, target):
    values = torch.tensor([0.0, -0.0, 1, -1, 0.3, -2.5, 7, math.inf, -math.inf, math.nan])
    p, g = torch.cartesian_prod(values, values).t().contiguous()
    symbolic, oracle = EXPRESSIONS[name]
    param = torch.nn.Parameter(p.to(target.device, copy=True))
    param.grad = g.to(target.device)
    fusestep.Fused([param], fusestep.rule()(lambda p, g, *, lr: symbolic(p, g)), lr=1, backend=target.backend).step()
    torch.testing.assert_close(param.detach().cpu(), oracle(p, g), equal_nan=True)


def test_tanh_and_atan2_have_the_precision_of_float64():
    p, g = torch.randn(2, 5000, dtype=torch.float64) * torch.logspace(-3, 1, 5000)
    param = torch.nn.Parameter(p.clone())
    param.grad = g
    ours = fusestep.Fused([param], fusestep.rule(["m"])(lambda p, g, m, *, lr: (ops.atan2(p, g), ops.tanh(g))), lr=1)
    ours.step()
    torch.testing.assert_close([param.data, ours.state[param]["m"]], [p.atan2(g), g.tanh()], rtol=2e-15, atol=0)


BINARY = [lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / (abs(b) + 1)]
trees = st.recursive(
    st.sampled_from("pg"), lambda inner: st.tuples(st.sampled_from(BINARY), inner, inner), max_leaves=8
)


@given(tree=trees, target=st.sampled_from(NATIVE))
def test_any_arithmetic_has_torchs_bits(tree, target):
    def value(node, **leaves):
        return leaves[node] if isinstance(node, str) else node[0](value(node[1], **leaves), value(node[2], **leaves))

    p, g = torch.randn(2, 133)
    param = torch.nn.Parameter(p.to(target.device, copy=True))
    param.grad = g.to(target.device)
    fusestep.Fused([param], fusestep.rule()(lambda p, g, *, lr: value(tree, p=p, g=g)), lr=1).step()
    assert bits(param) == bits(value(tree, p=p, g=g))


def test_a_rule_may_chain_thousands_of_operations(native):
    @fusestep.rule()
    def long(p, g, *, lr):
        for _ in range(1500):
            p = p + 1
        return p

    params = [torch.nn.Parameter(torch.zeros(133, device=native.device))]
    train(fusestep.Fused(params, long, lr=1), steps=1)
    assert params[0].tolist() == [1500] * 133


def test_states_keywords_and_the_step(target):
    @fusestep.rule([fusestep.State("total", init=2.0), fusestep.State("last", when="remember"), "old"])
    def busy(p, g, total, last, old, *, lr, step, seed, remember=False, pair=(1.0, 2.0)):
        return p + lr * seed * pair[1] * (-1) ** step, total + step, g if remember else None, p

    params = make_params([(20,), (20,)], target.device)
    start = twins(params)
    groups = [{"params": params[:1]}, {"params": params[1:], "remember": True}]
    ours = fusestep.Fused(groups, busy, lr=1, seed=0.25, backend=target.backend)
    train(ours)
    assert_close(params, [p - 0.5 for p in start])
    assert [ours.state[p].keys() for p in params] == [{"step", "total", "old"}, {"step", "total", "old", "last"}]
    assert_close([ours.state[params[1]][key] for key in ("total", "old")], [torch.full((20,), 8.0), start[1]])


def test_a_rules_keyword_wins_over_a_format_option():
    params = make_params([(5,)])
    wanted = params[0] - 0.5
    train(
        fusestep.Fused(
            params, fusestep.rule()(lambda p, g, *, lr, state_format: p - state_format), lr=1, state_format=0.5
        ),
        steps=1,
    )
    assert_close(params, [wanted])


def test_numbers_never_recompile_and_bools_do():
    traces = []

    @fusestep.rule()
    def counting(p, g, *, lr, flip):
        traces.append(flip)
        return p + lr * g if flip else p - lr * g

    ours = fusestep.Fused(make_params(), counting, lr=1, flip=False)
    train(ours, steps=1)
    traces.clear()
    for lr in (0.5, 0, 3, torch.tensor(2.0), np.float32(1)):
        ours.param_groups[0]["lr"] = lr
        train(ours, steps=1)
    assert traces == []
    ours.param_groups[0]["flip"] = True
    train(ours, steps=1)
    assert set(traces) == {True}


def branches(p, g, *, lr):
    if g > 0:  # here
        return p
    return p - lr


def calls_torch(p, g, *, lr):
    return p - torch.sign(g)  # here


def calls_math(p, g, *, lr):
    return p - math.sqrt(lr)  # here


def calls_numpy(p, g, *, lr):
    return p - np.sqrt(g)  # here


def reduces(p, g, *, lr):
    return p - g.mean()  # here


def indexes(p, g, *, lr):
    return p - g[0]  # here


def captures(p, g, *, lr):
    return p - g * torch.ones(3)  # here


def returns_two(p, g, *, lr):  # here
    return p, g


def returns_nothing(p, g, *, lr):  # here
    p -= lr * g


def needs_beta(p, g, *, lr, beta):  # here
    return p - beta


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (branches, "ops.where"),
        (calls_torch, "torch.sign cannot.*fusestep.ops"),
        (calls_math, "fusestep.ops"),
        (calls_numpy, "fusestep.ops"),
        (reduces, "one element at a time"),
        (indexes, "one element at a time"),
        (captures, "pass numbers as keywords"),
        (returns_two, "must return 1"),
        (returns_nothing, "return the new value"),
        (needs_beta, "pass beta="),
    ],
)
def test_a_mistake_is_reported_at_its_line_with_a_remedy(function, remedy):
    with pytest.raises(TypeError, match=remedy) as caught:
        fusestep.Fused(make_params(), fusestep.rule()(function), lr=1)
    line = int(re.search(r"test_rules\.py:(\d+)", str(caught.value))[1])
    assert Path(__file__).read_text().splitlines()[line - 1].endswith("# here")
    assert 0 <= line - function.__code__.co_firstlineno <= 1


@pytest.mark.parametrize(
    ("state", "function", "message"),
    [
        (["m"], lambda p, g, *, lr: p, "must take 3 positional"),
        ([], lambda p, g, *, rate: p, "keyword `lr`"),
        (["step"], lambda p, g, s, *, lr: p, "is taken"),
        (["m", "m"], lambda p, g, a, b, *, lr: p, "is taken"),
        ([fusestep.State("m", when="beta")], lambda p, g, m, *, lr: p, "not one of its keywords"),
        ("momentum", lambda p, g, m, *, lr: p, "state is a list"),
    ],
)
def test_a_bad_declaration_is_refused(state, function, message):
    with pytest.raises(TypeError, match=message):
        fusestep.rule(state)(function)


def test_names_never_reach_a_kernel(target):
    def hostile(p, g, m, *, lr):
        return p - lr * g, m + g

    hostile.__name__ = name = 'x"); poison() #\n'
    params = make_params([(20,)], target.device)
    ours = fusestep.Fused(params, fusestep.rule([name])(hostile), lr=1, backend=target.backend)
    train(ours, steps=1)
    assert_close([ours.state[params[0]][name]], [params[0].grad])
    sources = [Path(path).read_text() for path in re.findall(r"kernel: (.*)", ours.explain())]
    assert len(sources) == (target.backend != "torch")
    assert not any("poison" in source for source in sources)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_rules_optimizer_can_be_copied_in_any_format(duplicate):
    ours = fusestep.Fused(make_params(dtype=torch.bfloat16), signum, lr=0.1, beta=0.9, **FORMATS[2].options)
    train(ours)
    other = duplicate(ours)
    train(ours, other, start=3)
    assert_same_bits(snapshot(other), snapshot(ours))


@pytest.mark.parametrize("saved_as", [False, True])
def test_int8_codes_are_never_read_with_the_other_sign_rule(saved_as):
    def build(nonnegative):
        @fusestep.rule([fusestep.State("size", nonnegative=nonnegative)])
        def squares(p, g, size, *, lr):
            return p, size + g * g

        return fusestep.Fused(make_params([(4, 32)]), squares, lr=1, state_format="int8")

    old, new = build(saved_as), build(not saved_as)
    train(old)
    with pytest.raises(ValueError, match=f"'size' was saved with nonnegative={saved_as}.*torch_state_dict"):
        new.load_state_dict(old.state_dict())
    new.load_state_dict(old.torch_state_dict())
    torch.testing.assert_close(new.torch_state_dict()["state"], old.torch_state_dict()["state"], rtol=0.1, atol=0)


def test_a_rules_count_runs_on_when_its_only_state_is_switched_on():
    @fusestep.rule([fusestep.State("velocity", when="momentum")])
    def decaying(p, g, velocity, *, lr, momentum, step):
        return p - lr / step, velocity

    (param,) = params = [torch.nn.Parameter(torch.zeros(133))]
    ours = fusestep.Fused(params, decaying, lr=1, momentum=0)
    train(ours, steps=3)
    ours.param_groups[0]["momentum"] = 0.5
    train(ours, steps=1)
    assert_close([param], [torch.full((133,), -(1 + 1 / 2 + 1 / 3 + 1 / 4))])
