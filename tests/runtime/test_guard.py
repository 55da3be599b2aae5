"""A kernel that is given raw addresses must never be given a wrong one."""

import gc
import weakref

import pytest
import torch

from fusestep.runtime import guard
from fusestep.runtime.guard import offsets
from tests.support.adamw import pair
from tests.support.table import ADAMW, assert_close, give_gradients, make_params, train


def replace_data(optimizer, params):
    params[0].data = params[0].data.clone()


def transpose_in_place(optimizer, params):
    params[0].data = params[0].data.t()  # the same address, size and dtype


def widen(optimizer, params):
    for param in params:
        param.data = param.data.double()
        if isinstance(optimizer, torch.optim.AdamW):
            for key in ("exp_avg", "exp_avg_sq"):
                optimizer.state[param][key] = optimizer.state[param][key].double()


def seven_dimensions(optimizer, params):
    for tensor in (params[0], *(optimizer.state[params[0]][key] for key in ("exp_avg", "exp_avg_sq"))):
        tensor.data = tensor.data.view(2, 2, 3, 2, 2, 3, 1)


def replace_state(optimizer, params):
    optimizer.state[params[0]]["exp_avg"] = torch.ones_like(params[0])


def repoint_state(optimizer, params):
    optimizer.state[params[0]]["exp_avg"].data = torch.ones_like(params[0])


def offload_state(optimizer, params):
    for entry in optimizer.state.values():
        entry.update({key: value.to("cpu", copy=True) for key, value in entry.items()})


def swap_states(optimizer, params):
    optimizer.state[params[0]], optimizer.state[params[1]] = optimizer.state[params[1]], optimizer.state[params[0]]


def clear_state(optimizer, params):
    optimizer.state.clear()


def set_count(optimizer, params):
    optimizer.state[params[0]]["step"] = torch.tensor(50.0)


def swap_parameter(optimizer, params):
    params[1] = optimizer.param_groups[0]["params"][1] = torch.nn.Parameter(params[1].detach() * 2)


def regroup(optimizer, params):
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.3})


CHANGES = [replace_data, transpose_in_place, widen, replace_state, repoint_state, offload_state, swap_states]
CHANGES += [seven_dimensions, clear_state, set_count, swap_parameter, regroup]


@pytest.mark.usefixtures("either_guard")
@pytest.mark.parametrize("change", CHANGES)
def test_the_next_step_uses_what_is_there_now(change, native):
    params = make_params([(12, 12), (12, 12)], native.device)
    ours, oracle, exact = pair(params, native)
    train(ours, oracle, steps=2)
    change(ours, params), change(oracle, exact)
    train(ours, oracle, steps=2, start=2)
    assert_close(params, exact)


@pytest.mark.usefixtures("either_guard")
def test_a_lazy_clone_keeps_its_values(native):
    params = make_params([(133,)], native.device)
    ours, oracle, exact = pair(params, native)
    train(ours, oracle, steps=2)
    lazy, before = params[0].detach()._lazy_clone(), params[0].detach().clone()
    train(ours, oracle, steps=1)
    assert torch.equal(lazy, before)
    assert_close(params, exact)


@pytest.mark.usefixtures("either_guard")
def test_nothing_keeps_freed_memory_alive(target):
    params = make_params([(133,), (5, 7)], target.device)
    params[1].data = torch.randn(5, 9, device=target.device)[:, :7]
    ours = ADAMW.build(params, target)
    train(ours)
    state = ours.state[params[0]]
    gone = [weakref.ref(t.untyped_storage()) for t in (*params, params[0].grad, state["exp_avg"])]
    state["exp_avg"] = state["exp_avg"].clone()
    for param in params:
        param.data, param.grad = param.data.clone(), None
    assert [ref() for ref in gone] == [None] * 4
    gone = weakref.ref(state["exp_avg_sq"].untyped_storage())
    del ours, state
    gc.collect()
    assert gone() is None


@pytest.mark.usefixtures("either_guard")
def test_gradients_are_read_as_python_reads_them_and_none_is_kept(native):
    class Frozen(torch.nn.Parameter):
        grad = property(lambda self: None)

    params = [*make_params([(3,)] * 30, native.device), torch.zeros(3)]
    sum(param.sum() for param in params[::2]).backward()  # whose gradients have no Python object yet
    frozen = Frozen(torch.zeros(3))
    torch.Tensor.grad.__set__(frozen, torch.ones(3))
    for listed in (params, [*params, frozen], params[:1], []):
        found = [object() for _ in listed]
        guard.read_gradients(listed, found)
        assert list(map(id, found)) == [id(param.grad) for param in listed]
    gone = weakref.ref(params[0].grad.untyped_storage())
    params[0].grad = None
    assert gone() is None


def test_the_search_of_torchs_memory_does_not_depend_on_what_was_there_before():
    wanted, litter = offsets.find_offsets(), []
    for turn in range(1500):
        litter[turn % 7 :] = [torch.zeros(3, requires_grad=True).sum() for _ in range(turn % 5)]
        assert offsets.find_offsets.__wrapped__() == wanted


def free_weights(param, state):
    param.untyped_storage().resize_(0)


def free_gradient(param, state):
    param.grad.untyped_storage().resize_(8)


def free_state(param, state):
    state["exp_avg"].untyped_storage().resize_(0)


def grow(param, state):
    param.data = param.new_zeros(200)


def shrink_state(param, state):
    state["exp_avg"] = state["exp_avg"][:100]


def expand(param, state):
    param.data = param.new_zeros(1).expand(133)


def drop_state(param, state):
    del state["exp_avg_sq"]


def alias_states(param, state):
    state["exp_avg"] = state["exp_avg_sq"]


@pytest.mark.usefixtures("either_guard")
@pytest.mark.parametrize(
    "damage", [free_weights, free_gradient, free_state, grow, shrink_state, expand, drop_state, alias_states]
)
def test_a_step_that_raises_has_changed_nothing(damage, native):
    old, bad, new = make_params([(133,)] * 3, native.device)
    ours = ADAMW.build([("old", old), ("new", new), ("bad", bad)], native)
    give_gradients(0, [old, bad])
    ours.step()
    give_gradients(1, [old, bad, new])
    before = [tensor.clone() for tensor in (old, new, *ours.state[old].values())]
    damage(bad, ours.state[bad])
    with pytest.raises(ValueError, match="parameter 'bad'"):
        ours.step()
    assert all(map(torch.equal, before, (old, new, *ours.state[old].values())))
    assert new not in ours.state
