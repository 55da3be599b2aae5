"""The state of matrix ops in one process's checkpoints and copies."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import fusestep
from fusestep.__main__ import main
from fusestep.algorithms import soap
from fusestep.checkpoints import loading
from fusestep.state.matrices import MatrixStates
from tests.support.checkpoints import through_a_file
from tests.support.matrix_ops import hide_numbers_from_the_host
from tests.support.matrix_state import OF_THE_RULES, every_kind, make, with_the_weights_of
from tests.support.muon import DEVICE
from tests.support.table import (
    assert_same_bits,
    flat_entry,
    give_gradients,
    make_params,
    needs_gpu,
    params_of,
    snapshot,
    train,
)

A_KEY = {"kl_shampoo": "left_root", "soap": "Q", "users": "cov", "two matrices": "overlap"}


def trained(kind, steps=4, **options):
    train(ours := make(kind, device=DEVICE, **options)[1], steps=steps)
    return ours


def fresh(kind, source, **options):
    return with_the_weights_of(source, *make(kind, device=DEVICE, **options))[1]


def state_tensors(optimizer):
    return [tensor for param in params_of(optimizer) for tensor in flat_entry(optimizer.state[param]).values()]


@every_kind
def test_each_route_resumes_exactly_between_roots(kind, tmp_path):
    steps = 34 if kind == "kl_shampoo" else 4  # which takes a root on each of its first 30
    ours = trained(kind, steps)
    torch.save(ours.state_dict(), tmp_path / "saved")
    assert main(["convert", str(tmp_path / "saved"), str(tmp_path / "converted")]) == 0
    files = [torch.load(tmp_path / name, weights_only=True) for name in ("saved", "converted")]
    resumed = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    for saved in (*files, ours.state_dict(), through_a_file(ours.torch_state_dict())):
        resumed.append(fresh(kind, ours))
        resumed[-1].load_state_dict(saved)
    for each in (ours, *resumed):  # one after another, so that shared memory would show
        train(each, start=steps)
    for each in resumed:
        assert_same_bits(snapshot(each), snapshot(ours))


@pytest.mark.parametrize("kind", ["kl_shampoo", "soap"])
def test_narrow_formats_resume_exactly(kind):
    options = {"dtype": torch.bfloat16, "weight_format": "master24", "state_format": "int8", "backend": "torch"}
    ours = trained(kind, 2, **options)
    resumed = fresh(kind, ours, **options)
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    train(ours, resumed, steps=2, start=2)
    assert_same_bits(snapshot(resumed), snapshot(ours))


@pytest.mark.parametrize("kind", ["kl_shampoo", "soap"])
def test_decoded_state_is_a_copy_in_fp32(kind):
    ours = trained(kind)
    live, decoded = (flat_entry(read(params_of(ours)[1])) for read in (ours.state.get, ours.decoded_state))
    assert decoded.keys() == live.keys()
    for key, tensor in decoded.items():
        assert torch.equal(tensor, live[key].float()) and tensor.dtype is torch.float32
        assert tensor.untyped_storage().nbytes() == tensor.nbytes and not tensor.is_set_to(live[key])


@every_kind
def test_state_from_init_state_is_that_of_the_first_step(kind):
    early, ours, resumed = (make(kind, device=DEVICE)[1] for _ in range(3))
    early.init_state()
    assert A_KEY[kind] in early.state[params_of(early)[0]]
    resumed.load_state_dict(through_a_file(early.state_dict()))
    train(early, ours, resumed)
    for each in (early, resumed):
        assert_same_bits(snapshot(each), snapshot(ours))


@every_kind
def test_shared_state_stays_in_place_through_steps_and_loading(kind):
    shared, plain = (make(kind)[1] for _ in range(2))
    train(shared, plain, steps=1)
    shared.share_memory()
    addresses = [tensor.data_ptr() for tensor in state_tensors(shared)]
    train(shared, plain, start=1)
    assert_same_bits(snapshot(shared), snapshot(plain))
    train(plain, start=4)
    with_the_weights_of(plain, None, shared)[1].load_state_dict(plain.state_dict())
    assert_same_bits(snapshot(shared), snapshot(plain))
    assert [tensor.data_ptr() for tensor in state_tensors(shared)] == addresses
    assert all(tensor.is_shared() for tensor in state_tensors(shared) if tensor.numel())


def test_shared_state_is_never_replaced():
    shared = make("kl_shampoo")[1]
    shared.share_memory()
    before = snapshot(shared)
    train(other := make("kl_shampoo", block_size=4)[1], steps=1)
    with pytest.raises(ValueError, match=r"other shapes.*another process"):
        shared.load_state_dict(other.state_dict())
    assert_same_bits(snapshot(shared), before)
    entry = shared.state[params_of(shared)[0]]
    entry["left"] = entry["left"].double()
    with pytest.raises(ValueError, match="shared memory, but 'left'"):
        train(shared)


@needs_gpu
def test_a_captured_graph_goes_on_from_what_is_loaded():
    source = trained("two matrices")
    ours = trained("two matrices", 1, lr=torch.tensor(0.01, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    with_the_weights_of(source, None, ours)[1].load_state_dict(source.state_dict())
    give_gradients(9, params_of(source))
    for param, twin in zip(params_of(ours), params_of(source), strict=True):
        param.grad.copy_(twin.grad)
    graph.replay(), source.step()
    torch.testing.assert_close(state_tensors(ours), state_tensors(source))
    torch.testing.assert_close(params_of(ours), params_of(source))


def edit(value, change):
    return [change(value[0]), *value[1:]] if isinstance(value, list) else change(value)


@every_kind
def test_wrong_state_is_refused_with_nothing_changed(kind):
    ours, source = trained(kind, 1), trained(kind, 2)
    before, key = snapshot(ours), A_KEY[kind]
    right = source.state_dict()["state"][2]
    cases = [
        (right | {key: edit(right[key], lambda tensor: tensor[..., 1:])}, f"{key!r} has shape"),
        (right | {key: edit(right[key], torch.Tensor.int)}, f"{key!r} is torch.int32"),
        (right | {key: edit(right[key], lambda tensor: tensor.to("meta"))}, f"{key!r} has no storage"),
        (right | {key: [right[key]] * 3}, f"{key!r} (is a list|must be a list of 2)"),
        ({name: value for name, value in right.items() if name != key}, f"needs {key!r}"),
    ]
    if kind != "two matrices":
        cases.append(({name: right[name] for name in right.keys() & OF_THE_RULES}, "is missing"))
    for wrong, message in cases:
        saved = source.state_dict()
        saved["state"][2] = wrong
        with pytest.raises(ValueError, match=f"parameter 2 of group 0.*{message}"):
            ours.load_state_dict(saved)
        assert_same_bits(snapshot(ours), before)


def test_another_block_size_comes_with_its_state_or_is_refused():
    source = trained("kl_shampoo", block_size=8)
    ours = fresh("kl_shampoo", source)
    saved = source.state_dict()
    saved["param_groups"][0]["block_size"] = 16
    with pytest.raises(ValueError, match=r"'left' has shape.*other settings"):
        ours.load_state_dict(saved)
    assert not ours.state
    ours.load_state_dict(source.state_dict())  # as in torch, the checkpoint's hyperparameters win
    train(ours, source, start=4)
    assert_same_bits(snapshot(ours), snapshot(source))


def test_a_rule_whose_op_has_all_its_state_refuses_another_rules():
    source = fusestep.Fused(make_params([(4, 4)]), fusestep.rule(["m"])(lambda p, g, m, *, lr: (p - lr * m, g)), lr=1)
    train(source, steps=1)
    rule = make("two matrices")[1].defaults["rule"]
    with pytest.raises(ValueError, match="'m' and none of the states of normalised_mixing"):
        fusestep.Fused(make_params([(4, 4)]), rule, lr=1).load_state_dict(source.state_dict())


def test_a_users_key_does_not_make_matrix_state_look_like_another_algorithms():
    source = trained("kl_shampoo")
    source.param_groups[0]["eps"] = 1e-8
    (ours := fresh("kl_shampoo", source)).load_state_dict(source.state_dict())
    assert_same_bits(snapshot(ours), snapshot(source))


@pytest.mark.parametrize("make_optimizer", [fusestep.KLShampoo, fusestep.SOAP])
def test_loading_holds_about_one_batch_twice(make_optimizer):
    ours, source = (make_optimizer(make_params([(side, 2) for side in (36, 37, 38, 39)] * 3)) for _ in range(2))
    train(ours, source, steps=2)
    storages = [tensor.untyped_storage() for tensor in state_tensors(ours) if tensor.dim() > 1]
    old = {torch.multiprocessing.reductions.StorageWeakRef(each): each.nbytes() for each in storages}
    del storages
    made, held = [], []

    def converted(self, *args, original=MatrixStates.converted):
        made.append(self.local_bytes)
        held.append(sum(made) + sum(size for storage, size in old.items() if not storage.expired()))
        return original(self, *args)

    # Only the matrix state can reach this limit within a batch.
    with (
        mock.patch.object(loading, "_MOST_BYTES_HELD_TWICE", 5000),
        mock.patch.object(MatrixStates, "converted", converted),
    ):
        ours.load_state_dict(source.state_dict())
    assert max(held) <= sum(old.values()) + 0.4 * sum(made)


@pytest.mark.parametrize("route", ["load_state_dict", "from_optimizer"])
def test_the_step_after_loading_does_only_the_work_that_is_due(route, monkeypatch):
    source = trained("soap", 3)
    hide_numbers_from_the_host(monkeypatch, polls=100)
    if route == "from_optimizer":
        ours = fusestep.from_optimizer(source)
    else:
        (ours := fresh("soap", source)).load_state_dict(source.state_dict())
    with mock.patch.object(soap, "_first_basis") as first, mock.patch.object(soap, "_next_basis") as refreshed:
        train(ours, steps=1, start=3)
    assert (first.call_count, refreshed.call_count) == (0, 0)


@pytest.mark.parametrize("kind", ["kl_shampoo", "soap"])
def test_accelerate_and_lightning_move_the_state(kind):
    accelerate = pytest.importorskip("accelerate.optimizer")
    lightning = pytest.importorskip("lightning.fabric.utilities.optimizer")
    ours, steady = trained(kind), trained(kind)
    ours.load_state_dict(accelerate.move_to_device(ours.state_dict(), DEVICE))
    for device in ("cpu", DEVICE):
        lightning._optimizer_to_device(ours, torch.device(device))
    train(ours, steady, start=4)
    assert_same_bits(snapshot(ours), snapshot(steady))
