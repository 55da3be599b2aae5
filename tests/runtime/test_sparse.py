"""Sparse gradients, against torch.optim and against the same steps on dense ones."""

import math
import warnings

import pytest
import torch

import fusestep
from tests.support import oracles
from tests.support.checkpoints import through_a_file
from tests.support.delayed_link import offloading
from tests.support.table import (
    ALGORITHMS,
    FORMATS,
    NATIVE,
    TARGETS,
    assert_close,
    make_params,
    needs_gpu,
    params_of,
    twins,
)

NAMES = ["SGD", "Adagrad", "SparseAdam"]
listed_rows_only = pytest.mark.parametrize("target", [t for t in TARGETS if t.backend in ("cpu", "triton")], ids=str)


def give_rows(step, params, count, dims=1):
    """With repeats, and with a listed row of zeros of either sign. Sums of these values are exact."""
    generator, shape = torch.Generator().manual_seed(step), params[0].shape
    indices = torch.stack([torch.randint(size, (count,), generator=generator) for size in shape[:dims]])
    values = torch.randint(-8, 9, (count, *shape[dims:]), generator=generator) / 8
    values[:1] *= 0
    for param in params:
        param.grad = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).to(
            param.device, param.dtype
        )


def step_all(*optimizers):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse invariant")
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("shape", "dims"), [((50, 32), 1), ((9, 3, 7), 1), ((6, 5), 2)])
def test_as_torch_takes_them(name, shape, dims, target):
    params = make_params([shape], target.device)
    exact = twins(params, torch.float64)
    ours, oracle = getattr(fusestep, name)(params, 0.1, backend=target.backend), getattr(torch.optim, name)(exact, 0.1)
    for step, count in enumerate((12, 0, 700, 5)):
        give_rows(step, params + exact, count, dims)
        step_all(ours, oracle)
    assert_close(params, exact, 1e-5)
    assert ("the rows that the gradient lists" in ours.explain()) == (target.backend in ("cpu", "triton"))


@listed_rows_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_many_rows_of_which_some_are_listed_very_often(dtype, target, monkeypatch):
    count = 300_001 if target.device == "cuda" else 1100
    if target == ("triton", "cpu"):  # so that so few rows are merged twice, and cut into segments
        monkeypatch.setattr("fusestep.backends.triton.merging._MOST_IN_ONE_SEGMENT", 1)
        monkeypatch.setattr("fusestep.backends.triton.merging._MOST_COMPARISONS", 1)
    rows = (torch.rand(count) ** 8 * 50).long() if target.device == "cpu" else (torch.rand(count) ** 20 * 1e5).long()
    values = torch.randint(-8, 9, (count, 133)).to(dtype)
    table = torch.nn.Parameter(torch.zeros(int(rows.max()) + 2, 133, dtype=dtype, device=target.device))
    table.grad = torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=True).to(target.device)
    fusestep.SGD([table], lr=1, backend=target.backend).step()
    assert torch.equal(table.cpu(), torch.zeros(table.shape, dtype=dtype).index_add(0, rows, -values))
    assert torch.equal(table.grad._values().cpu(), values)


@needs_gpu
@pytest.mark.parametrize("count", [1, 255, 8192, 8193, 70_000, 262_144])
def test_the_same_rows_give_the_same_bits(count):
    rows, values = (torch.rand(1, count, device="cuda") ** 4 * count).long(), torch.randn(count, 16, device="cuda")
    tables = [torch.nn.Parameter(torch.zeros(count + 1, 16, device="cuda")) for _ in range(3)]
    for table in tables:
        table.grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=True)
    fusestep.SGD(tables, lr=1).step()
    assert all(torch.equal(table, tables[0]) for table in tables)
    torch.testing.assert_close(tables[0].double(), -tables[0].grad.double().to_dense(), rtol=1e-5, atol=1e-3)


@listed_rows_only
def test_values_that_are_expanded_or_at_an_odd_address(target):
    memory = torch.arange(3 * 16 + 1.0, device=target.device)
    for values in (memory[1:].view(3, 16), memory[:16].expand(3, 16)):
        table = torch.nn.Parameter(torch.zeros(4, 16, device=target.device))
        rows = torch.tensor([[2, 9, 0, 9, 2, 9]], device=target.device)[:, ::2]
        table.grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=False)
        fusestep.SGD([table], lr=1, backend=target.backend).step()
        assert torch.equal(table, torch.zeros_like(table).index_add(0, rows[0], -values))


@listed_rows_only
def test_a_table_with_no_columns_has_a_norm_of_zero(target):
    params = make_params([(1, 0)], target.device)
    give_rows(0, params, 3)
    fusestep.SGD(params, backend=target.backend).step()
    (ours := fusestep.SGD(params, max_grad_norm=1, backend=target.backend)).step()
    assert ours.grad_norm == 0


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("formats", FORMATS[1:4], ids=str)
def test_narrow_tables_have_the_values_of_a_dense_step(name, formats, native):
    optimizers = [
        getattr(fusestep, name)(
            make_params([(70, 40)], native.device, formats.dtype), 0.1, backend=backend, **formats.options
        )
        for backend in (native.backend, "torch")
    ]
    for step in range(3):
        give_rows(step, [each.param_groups[0]["params"][0] for each in optimizers], 30)
        step_all(*optimizers)
    found, wanted = ([each.master_weight(params_of(each)[0]), each.torch_state_dict()["state"]] for each in optimizers)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_clipping_and_skipping_see_the_merged_rows(name, native):
    clips = {"max_grad_value": 1.5, "max_tensor_grad_norm": 9, "max_grad_norm": 8}
    params = make_params([(20, 300)], native.device)
    exact = twins(params, torch.float64)
    ours, oracle = (
        getattr(fusestep, name)(params, 0.1, skip_nonfinite=True, **clips),
        getattr(torch.optim, name)(exact, 0.1),
    )
    for step in range(3):
        give_rows(step, params + exact, 900)
        merged = exact[0].grad.coalesce()
        (stand_in := torch.zeros_like(merged.values())).grad = merged.values()
        norm = merged.values().norm()
        oracles.clip([stand_in], **clips)
        exact[0].grad = merged
        step_all(ours, oracle)
        assert_close([ours.grad_norm], [norm])
    params[0].grad = params[0].grad * math.inf
    ours.step()
    assert_close(params, exact, 1e-5)
    assert ours.skipped_steps == 1


@pytest.mark.parametrize("options", [{"ema_decay": 0.5}, {"offload": "all"}], ids=str)
def test_sparse_adam_leaves_other_rows_alone_where_the_step_is_dense(options):
    params = make_params([(50, 32)], NATIVE[-1].device)
    exact = twins(params)
    with offloading(NATIVE[-1].device):
        ours, oracle = fusestep.SparseAdam(params, 0.1, **options), torch.optim.SparseAdam(exact, 0.1)
        for step in range(3):
            give_rows(step, params + exact, 12)
            step_all(ours, oracle)
    assert_close(params, exact, 1e-5)


def test_sparse_adams_checkpoints_go_both_ways_and_dense_gradients_are_refused():
    first, params = torch.optim.SparseAdam(make_params([(9, 4)]), 0.1), make_params([(9, 4)])
    for step, optimizer_class in enumerate((fusestep.SparseAdam, torch.optim.SparseAdam, fusestep.SparseAdam)):
        saved = getattr(second, "torch_state_dict", second.state_dict)() if step else first.state_dict()  # noqa: F821
        (second := optimizer_class(params)).load_state_dict(through_a_file(saved))
        give_rows(step, params + first.param_groups[0]["params"], 5)
        step_all(first, second)
    assert_close(params, first.param_groups[0]["params"])
    params[0].grad = torch.ones(9, 4)
    with pytest.raises(RuntimeError, match=r"SparseAdam does not support dense gradients.*parameter 0"):
        second.step()


@listed_rows_only
def test_a_row_outside_the_table_touches_no_memory(target, monkeypatch):
    memory = torch.zeros(6, 16, device=target.device)
    param = torch.nn.Parameter(memory[2:4])
    grad = torch.sparse_coo_tensor([[-1, 1, 2, 2**62, 1, -1]], torch.ones(6, 16), (2, 16), check_invariants=False)
    param.grad = grad.to(target.device)
    if target.device == "cpu":
        with pytest.raises(IndexError, match=r"parameter 0.*out of range"):
            fusestep.SGD([param], lr=1, backend=target.backend).step()
        assert not memory.any()
        monkeypatch.setattr("fusestep.runtime.sparse.check_indices", lambda *_: None)  # as on a GPU
    fusestep.SGD([param], lr=1, backend=target.backend).step()
    assert memory.sum(1).tolist() == [0, 0, 0, -32, 0, 0]


def test_more_rows_than_a_kernel_can_count_are_refused(native, monkeypatch):
    monkeypatch.setattr("fusestep.runtime.sparse.check_indices", lambda *_: None)  # which would take seconds
    dense, table = params = make_params([(3,), (4, 1)], native.device)
    before = twins(params)
    rows, values = torch.zeros(1, 1, dtype=torch.int64, device=native.device), table.new_ones(1, 1)
    dense.grad = torch.ones_like(dense)
    table.grad = torch.sparse_coo_tensor(rows.expand(1, 2**31), values.expand(2**31, 1), (4, 1), check_invariants=False)
    with pytest.raises(ValueError, match=r"parameter 1.*2\*\*31 or more rows: coalesce"):
        fusestep.SGD(params, lr=1).step()
    assert_close(params, before, 0)


def test_a_column_outside_the_table_is_not_taken_for_the_next_rows():
    param = torch.nn.Parameter(torch.zeros(4, 2))
    param.grad = torch.sparse_coo_tensor([[0], [3]], [1.0], (4, 2), check_invariants=False)
    with pytest.raises(IndexError, match="out of range"):
        fusestep.SGD([param], lr=1).step()


def test_sparse_adam_takes_a_scalar():
    params = [torch.nn.Parameter(torch.tensor(1.0))]
    params[0].grad = torch.tensor(2.0).to_sparse()
    fusestep.SparseAdam(params, 0.25).step()
    assert params[0].item() == pytest.approx(0.75)


@needs_gpu
def test_no_sparse_step_waits_for_the_gpu():
    params = make_params([(50, 32)], "cuda")
    ours = fusestep.Adagrad(params, max_grad_norm=1)
    give_rows(0, params, 30)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours.step(), ours.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ours.state[params[0]]["step"] == 2


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(("name", "options"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1})])
def test_sparse_gradients_as_torch_takes_them(name, options, named, native):
    tables = [torch.nn.Embedding(30, 7, sparse=True) for _ in range(2)]
    tables[0].load_state_dict(tables[1].state_dict())
    tables[0].to(native.device)
    extra = {"backend": native.backend} if named else {}
    ours = getattr(fusestep, name)(tables[0].parameters(), 0.1, max_grad_norm=float("inf"), **options, **extra)
    oracle = getattr(torch.optim, name)(tables[1].parameters(), 0.1, **options)
    for count in (9, 4, 0, 12):
        rows = torch.randint(8, (count,))
        for table, optimizer in zip(tables, (ours, oracle), strict=True):
            optimizer.zero_grad()
            table(rows.to(table.weight.device)).square().sum().backward()
            with warnings.catch_warnings(action="ignore"):
                optimizer.step()
        assert_close([ours.grad_norm], [tables[1].weight.grad.to_dense().norm()])
    assert_close([tables[0].weight], [tables[1].weight])


@pytest.mark.turn(1)
@pytest.mark.parametrize("algorithm", [a for a in ALGORITHMS if a.name not in ("sgd", "adagrad")], ids=str)
def test_the_others_refuse_sparse_gradients_by_name(algorithm):
    (param,) = make_params([(4, 4)])
    param.grad = torch.eye(4).to_sparse()
    with pytest.raises(RuntimeError, match=f"{algorithm.ours.__name__} does not support sparse.*'table'"):
        algorithm.build([("table", param)]).step()


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_decay_that_starts_later_reaches_the_rows_that_a_sparse_gradient_leaves_out(name, native):
    params = make_params([(6, 133)], native.device)
    exact = twins(params)
    ours, theirs = getattr(fusestep, name)(params, lr=0.1), getattr(torch.optim, name)(exact, lr=0.1)
    for decay in (0.0, 0.5, 0.0):
        exact[0].grad = torch.randn(6, 133) * (torch.arange(6) == 2)[:, None]
        params[0].grad = exact[0].grad.to(native.device).to_sparse(1)
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["weight_decay"] = decay
            optimizer.step()
    assert_close(params, exact)


def densifying(kind, table):
    """Each makes a sparse gradient dense, in a way of its own."""
    if kind == "on the host":
        ours = fusestep.SGD([table], lr=1, offload="all")
        (0 * table.sum()).backward()
        return ours
    return fusestep.SGD([table], lr=1, **({"momentum": 0.5} if kind == "momentum" else {"backend": "torch"}))


@pytest.mark.parametrize("kind", ["momentum", "torch back end", "on the host"])
def test_a_row_that_is_listed_many_times_is_added_up_in_fp32(kind, link):
    table = torch.nn.Parameter(torch.zeros(30, 4, dtype=torch.bfloat16, device=link.device))
    ours = densifying(kind, table)
    torch.nn.functional.embedding(torch.full((4096,), 2, device=link.device), table, sparse=True).sum().backward()
    ours.step()
    assert table[2].tolist() == [-4096] * 4 and table.sum() == -4 * 4096


@pytest.mark.parametrize("index", [[1, 4], [30, 0], [2, -1]])
@pytest.mark.parametrize("name", ["SGD", "SparseAdam"])
def test_an_index_out_of_range_raises_where_the_gradient_is_made_dense(name, index, native):
    table = torch.nn.Parameter(torch.zeros(30, 4, device=native.device))
    indices = torch.tensor(index, device=native.device)[:, None]
    table.grad = torch.sparse_coo_tensor(indices, table.new_ones(1), table.shape, check_invariants=False)
    with pytest.raises(IndexError, match=r"parameter 0 .*out of range"):
        getattr(fusestep, name)([table], ema_decay=0.5).step()
    assert not table.any()
