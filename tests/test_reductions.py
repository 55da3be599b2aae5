"""Rules that see rows, columns, matrices and tensors, against the same arithmetic in float64."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusestep
from fusestep import State, ops
from tests import oracles
from tests.table import FORMATS, assert_close, assert_same_bits, give_gradients, make_params, snapshot, train, twins

PERS = ("row", "column", "matrix", "tensor", "all")
DIMS = {"row": (-1,), "column": (-2,), "matrix": (-2, -1)}
REDUCTIONS = ("sum", "mean", "norm", "amax")


def reduced(name, values, per):
    """`values` has a tensor for each parameter, with size 1 where it does not vary, or is one for all of them."""

    def along(x, dims):
        if name == "amax":
            return x.amax(dims, keepdim=True) if x.numel() else x.sum(dims, keepdim=True) - math.inf
        total = (x.square() if name == "norm" else x).sum(dims, keepdim=True)
        count = max(math.prod(x.shape[dim] for dim in dims), 1)
        return total.sqrt() if name == "norm" else total / count if name == "mean" else total

    if not isinstance(values, list):
        return along(values.view(1), (0,))[0]
    if per == "all":
        return along(torch.cat([x.flatten() for x in values]), (0,))[0]
    return [along(x, DIMS.get(per, tuple(range(x.dim())))) for x in values]


def evaluate(tree, p, g, exact=False):
    if isinstance(tree, str):
        return {"p": p, "g": g}[tree]
    if tree[0] in REDUCTIONS:
        name, per, x = *tree[:2], evaluate(tree[2], p, g, exact)
        return reduced(name, x, per) if exact else getattr(ops, name)(x, per=per)
    combine = {"+": lambda a, b: a + b, "*": lambda a, b: a * b, "/": lambda a, b: a / (abs(b) + 1)}[tree[0]]
    a, b = (evaluate(each, p, g, exact) for each in tree[1:])
    if not isinstance(a, list) and not isinstance(b, list):
        return combine(a, b)
    return list(map(combine, *(x if isinstance(x, list) else [x] * len(p) for x in (a, b))))


def assert_matches(tree, params, backend, tolerance=2e-5):
    """The leaves are positive, so that no sum cancels."""
    give_gradients(0, params)
    for param in params:
        param.data.abs_().add_(0.5), param.grad.abs_().add_(0.5)
    p, g = ([torch.atleast_2d(t.detach().cpu().double()) for t in each] for each in (params, [x.grad for x in params]))
    wanted = evaluate(tree, p, g, exact=True)
    rule = fusestep.rule()(lambda p, g, *, lr: evaluate(tree, p, g))
    fusestep.Fused(params, rule, lr=1, backend=backend).step()
    for index, param in enumerate(params):
        exact = (wanted[index] if isinstance(wanted, list) else wanted).expand(p[index].shape).reshape(param.shape)
        torch.testing.assert_close(param.detach().cpu(), exact.to(param.dtype), rtol=tolerance, atol=0)


EVERY_PER = (
    "+",
    ("+", ("sum", "row", "g"), ("norm", "column", "p")),
    ("/", ("mean", "matrix", "g"), ("amax", "row", "p")),
)
SHAPES = {
    "square": [(300, 272), (65, 257)],
    "wide and tall": [(16, 4112), (4100, 16), (3, 5000)],
    "experts": [(3, 70, 48), (5, 2, 300), (130, 3, 17)],
    "convolutions": [(40, 33, 3, 3), (70, 40, 1, 1), (2, 3, 4, 2, 5)],
    "degenerate": [(), (37,), (0, 5), (5, 0), (2, 0, 3), (1, 1)],
}


@pytest.mark.parametrize("kind", SHAPES)
def test_tiles_follow_the_shape(kind, target):
    assert_matches(EVERY_PER, make_params(SHAPES[kind], target.device), target.backend)


def test_channels_last_needs_no_copy(target):
    params = make_params([(40, 33, 3, 3), (5, 7, 2, 19), (70, 40, 1, 1)], target.device)
    for param in params:
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    assert_matches(EVERY_PER, params, target.backend)
    ours = fusestep.CAME(params, lr=1e-3, backend=target.backend)
    train(ours, steps=1)
    assert "through a copy" not in ours.explain()


trees = st.recursive(
    st.sampled_from("pg"),
    lambda inner: (
        st.tuples(st.sampled_from(REDUCTIONS), st.sampled_from(PERS), inner)
        | st.tuples(st.sampled_from("+*/"), inner, st.tuples(st.sampled_from(REDUCTIONS), st.sampled_from(PERS), inner))
    ),
    max_leaves=4,
)
shapes = st.lists(st.lists(st.sampled_from([1, 2, 3, 16, 19]), max_size=3).map(tuple), min_size=1, max_size=2)


def test_random_rules(target):
    @settings(max_examples=30 if target.backend in ("cpu", "torch") else 8)
    @given(tree=trees.filter(lambda tree: not isinstance(tree, str)), shapes=shapes)
    def check(tree, shapes):
        assert_matches(tree, make_params(shapes, target.device), target.backend)

    check()


@pytest.mark.parametrize("per", PERS)
def test_the_largest_value_keeps_a_nan_and_may_be_negative(per, target):
    params = make_params([(2, 70, 300), (3, 5)], target.device)
    give_gradients(0, params)
    params[0].grad.abs_().neg_()[1, 69, 299] = math.nan
    wanted = reduced("amax", [param.grad.cpu() for param in params], per)
    fusestep.Fused(params, fusestep.rule()(lambda p, g, *, lr: ops.amax(g, per)), lr=1, backend=target.backend).step()
    for index, param in enumerate(params):
        exact = (wanted if per == "all" else wanted[index]).expand(param.shape)
        torch.testing.assert_close(param.detach().cpu(), exact, rtol=0, atol=0, equal_nan=True)


def test_sums_do_not_depend_on_threads_or_addresses(native, two_threads):
    def run(offset):
        params = make_params([(300, 528), (40, 16)], native.device)
        ours = fusestep.CAME(params, lr=0.01)
        for step in range(2):
            give_gradients(step, params)
            for param in params:
                param.grad = param.new_empty(offset + param.numel())[offset:].view_as(param).copy_(param.grad)
            ours.step()
        return snapshot(ours)

    first = run(0)
    torch.set_num_threads(1)
    assert_same_bits(run(1), first)


def test_sums_are_accurate_on_a_large_tensor(native):
    shape = (32_768, 16_384) if native.device == "cuda" else (4096, 4112)
    param = torch.nn.Parameter(torch.zeros(shape, device=native.device))
    param.grad = torch.full_like(param, 0.1)

    @fusestep.rule([State(per, per=per) for per in PERS[:4]])
    def means(p, g, row, column, matrix, tensor, *, lr):
        return p, *(ops.mean(g, per) for per in PERS[:4])

    ours = fusestep.Fused([param], means, lr=1)
    ours.step()
    assert all((value / 0.1 - 1).abs().max() < 3e-6 for value in ours.state[param].values())


@fusestep.rule(
    [State(per, 0.5, per=per) for per in PERS]
    + [State("start", weights=True), State("big", when=lambda shape: 40 in shape)]
)
def every_state(p, g, row, column, matrix, tensor, everyone, start, big, *, lr, mode="up"):
    if p.ndim >= 2:
        row, column, matrix = row + ops.mean(g, "row"), column + ops.mean(g, "column"), matrix + ops.mean(g, "matrix")
    tensor, everyone = tensor + p.numel(), everyone * lr + ops.sum(g, "all")
    return (
        p + (lr if mode == "up" else -lr),
        row,
        column,
        matrix,
        tensor,
        everyone,
        start,
        None if big is None else big + 1,
    )


@pytest.mark.parametrize("formats", [FORMATS[0], FORMATS[2]], ids=str)
def test_states_of_every_kind(formats, target):
    params = make_params([(40,), (2, 3, 32), (4, 5)], target.device, formats.dtype)
    start = twins(params, torch.float32)
    groups = [{"params": params[:2]}, {"params": params[2:], "mode": "down"}]
    ours = fusestep.Fused(groups, every_state, lr=0.5, backend=target.backend, **formats.options)
    train(ours, steps=1)
    grads = [param.grad.cpu().float() for param in params]
    vector, stack, matrix = (ours.state[param] for param in params)
    assert {"row", "column", "matrix"}.isdisjoint(vector) and "big" in vector and "big" not in stack
    for entry, grad in ((stack, grads[1]), (matrix, grads[2])):
        assert_close([entry[per] for per in DIMS], [0.5 + grad.mean(dims, keepdim=True) for dims in DIMS.values()])
    for param, before, sign in zip(params, start, (1, 1, -1), strict=True):
        entry = ours.state[param]
        assert entry["tensor"].shape == () and entry["tensor"] == 0.5 + param.numel()
        assert entry["start"].dtype is torch.float32 and torch.equal(entry["start"].cpu(), before)
        assert_close([ours.master_weight(param)], [before + sign / 2], 1e-4)
    wanted = 0.25 + sum(grad.double().sum().item() for grad in grads)
    assert [float(group["all"]) for group in ours.param_groups] == pytest.approx([wanted] * 2)

    other = copy.deepcopy(ours)
    other.load_state_dict(ours.state_dict())
    train(ours, other, steps=1)
    assert_same_bits(snapshot(other), snapshot(ours))
    assert other.param_groups[1]["all"] == ours.param_groups[0]["all"] != wanted


def test_a_sum_over_all_is_the_same_one_after_any_branch():
    @fusestep.rule()
    def branching(p, g, *, lr):
        extra = ops.sum(g * 10, "all") if p.ndim == 2 else 0
        return extra + ops.sum(g, "all")

    params = make_params([(3,), (2, 2)])
    for param in params:
        param.grad = torch.ones_like(param)
    fusestep.Fused(params, branching, lr=1).step()
    assert [param.unique().item() for param in params] == [7, 47]


def test_a_parameter_that_adds_a_constant_to_a_total_gets_the_total():
    @fusestep.rule([State("seen", per="all")])
    def matrices_only(p, g, seen, *, lr):
        return ops.sum(ops.where(p.ndim == 2, g, 0), "all") + ops.mean(p.ndim, "all"), seen if p.ndim < 2 else seen + 1

    params = make_params([(3,), (2, 2)])
    for param in params:
        param.grad = torch.ones_like(param)
    (ours := fusestep.Fused(params, matrices_only, lr=1)).step()
    assert [param.unique().item() for param in params] == [5.5, 5.5] and ours.param_groups[0]["seen"] == 1


def test_orthogonalize_works_on_each_matrix(native):
    (param,) = params = make_params([(3, 12, 20)], native.device)
    train(fusestep.Fused(params, fusestep.rule()(lambda p, g, *, lr: ops.orthogonalize(g)), lr=1), steps=1)
    assert_close([param], [torch.stack([oracles.newton_schulz(grad.cpu()) for grad in param.grad])], 0.03)


@pytest.mark.parametrize(
    ("state", "function", "message"),
    [
        ([], lambda p, g, *, lr: ops.sin(g), r"test_reductions.py:\d+.*has no sin. It has abs, amax.*tanh"),
        ([], lambda p, g, *, lr: ops.sum(g, per="rows"), "per must be 'row', 'column'"),
        ([], lambda p, g, *, lr, beta="1e-4": beta * g, "YAML"),
        ([State("r", per="row")], lambda p, g, r, *, lr: (p, g), "each element for 'r'.*ops.mean"),
        ([State("r", per="row")], lambda p, g, r, *, lr: (p, ops.sum(g, "column")), "each column for 'r'"),
        ([State("d", per="all")], lambda p, g, d, *, lr: (p, ops.sum(g)), "each tensor for 'd'"),
        ([State("r", per="row")], lambda p, g, r, *, lr: (p, r + ops.sum(g, "row") + r), "under two dimensions"),
        ([State("r", when=lambda shape: shape[1])], lambda p, g, r, *, lr: (p, r), r"'r' must take any shape.*\(5,\)"),
        ([State("r", per="rows")], lambda p, g, r, *, lr: (p, r), "use one of"),
        ([State("lr", per="all")], lambda p, g, r, *, lr: (p, r), "kept in every parameter group"),
        ([State("z", weights=True, per="row")], lambda p, g, z, *, lr: (p, z), "leave out `per`"),
    ],
)
def test_mistakes_with_reductions_name_their_remedy(state, function, message):
    with pytest.raises(TypeError, match=message):
        fusestep.Fused(make_params([(3, 4), (5,)]), fusestep.rule(state)(function), lr=1)


@pytest.mark.parametrize(
    ("name", "options", "moved"),
    [
        ("Adafactor", {}, 24),
        ("AdafactorHF", {}, 24),
        ("AdafactorHF", {"scale_parameter": False}, 20),
        ("Lamb", {}, 44),
        ("Prodigy", {}, 52),
        ("CAME", {"lr": 1e-3}, 32),
        ("StableAdamW", {"lr": 1e-3}, 36),
    ],
)
def test_the_bytes_that_a_step_moves(name, options, moved):
    assert f" {moved} moved" in getattr(fusestep, name)(make_params([(64, 64)]), **options).explain()
