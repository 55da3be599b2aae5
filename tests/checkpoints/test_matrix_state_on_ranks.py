"""The state of matrix ops, which lies on one rank, by each route by which sharded state is saved or moved."""

import copy
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from fusestep.checkpoints.dcp_folder import Folder
from tests.support.checkpoints import through_a_file
from tests.support.matrix_state import KINDS, assert_near, every_kind, make, with_the_weights_of
from tests.support.setups import GPU_LAYOUTS, on_all_ranks, step_together, whole
from tests.support.table import assert_same_bits, flat_entry, needs_gpu, params_of, sample, snapshot


def local_bytes(tensors):
    return sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in tensors)


def leg(kind, layout, folder, number, device="cpu"):
    """Resumes the leg before in both ways, takes two steps, saves, and compares with a run that never stopped."""
    warnings.filterwarnings("ignore", "torch.distributed is")
    _, steady = make(kind, "single", device)
    step_together(steady, steps=2 * number)
    (model, ours), (other_model, other) = (with_the_weights_of(steady, *make(kind, layout, device)) for _ in range(2))
    if number:
        state = {"optimizer": get_optimizer_state_dict(model, ours)}
        dcp.load(state, checkpoint_id=folder / str(number - 1))
        set_optimizer_state_dict(model, ours, state["optimizer"])
        with mock.patch.object(Folder, "fill", autospec=True, side_effect=Folder.fill) as fill:
            other.load_dcp(other_model, folder / str(number - 1))
        own = (tensor for entry in other.state.values() for tensor in flat_entry(entry).values())
        assert local_bytes(fill.call_args.args[1].values()) == local_bytes(own)
        assert state_bits(other) == state_bits(ours) == pickle.loads((folder / f"{number - 1}.bits").read_bytes())
    step_together(ours, steady, steps=2, start=2 * number)
    assert_near(ours, steady, 2e-3 if device == "cpu" else 0.03)
    bits = state_bits(ours)
    if not dist.is_initialized() or dist.get_rank() == 0:
        (folder / f"{number}.bits").write_bytes(pickle.dumps(bits))
    dcp.save({"optimizer": get_optimizer_state_dict(model, ours)}, checkpoint_id=folder / str(number))


def state_bits(optimizer):
    return {key: value for key, value in snapshot(optimizer).items() if key[1]}


@pytest.mark.parametrize("kind", list(sample(KINDS, 4, 1)))
def test_a_run_moves_between_ranks_and_layouts(kind, on_ranks, tmp_path):
    legs = [(1, "single"), (2, "fsdp"), (3, "zero1"), (4, "fsdp+tp"), (3, "fsdp"), (1, "single")]
    for number, (size, layout) in enumerate(legs):
        if size == 1:
            leg(kind, layout, tmp_path, number)
        else:
            on_ranks(size, leg, kind, layout, tmp_path, number)


@needs_gpu
@every_kind
def test_a_run_moves_between_layouts_over_nccl(kind, on_ranks, tmp_path):
    for number, layout in enumerate([*GPU_LAYOUTS, "fsdp"]):
        on_ranks(2, leg, kind, layout, tmp_path, number, "cuda", backend="nccl")


# Each route takes a trained model and optimizer, a fresh pair with the same weights, and a folder.


def through_full_state_dicts(saving, loading):
    def route(source, target, folder):
        saved = get_optimizer_state_dict(*source, options=StateDictOptions(full_state_dict=True, **saving))
        saved = through_a_file(saved)
        set_optimizer_state_dict(*target, saved, options=StateDictOptions(full_state_dict=True, **loading))

    return route


def through_a_folder(save, **options):
    def route(source, target, folder):
        chosen = StateDictOptions(**options)
        save({"optimizer": get_optimizer_state_dict(*source, options=chosen)}, checkpoint_id=folder)
        target[1].load_dcp(target[0], folder)
        assert_same_bits(snapshot(target[1]), snapshot(source[1]))
        target[1].state.clear()
        state = {"optimizer": get_optimizer_state_dict(*target, options=chosen)}
        dcp.load(state, checkpoint_id=folder)
        set_optimizer_state_dict(*target, state["optimizer"], options=chosen)

    return route


def save_in_the_background(*args, **kwargs):
    dcp.async_save(*args, **kwargs).result()


def through_a_file_for_each_rank(source, target, folder):
    with torch.serialization.safe_globals([_StridedShard]):  # which torch 2.11 does not allow by itself
        files = on_all_ranks(through_a_file(source[1].state_dict()))
    with pytest.raises(ValueError, match=r"cannot load.*load_dcp"):
        target[1].load_state_dict(files[dist.get_rank() - 1])
    target[1].load_state_dict(files[dist.get_rank()])


def mapped(function, state_dict):
    """Applies it to each DTensor."""
    return torch.utils._pytree.tree_map_only(DTensor, function, state_dict)


def through_a_users_loops(source, target, folder):
    """As torchtune does."""
    gathered = mapped(lambda value: value.detach().float().full_tensor().cpu(), source[1].state_dict())
    saved = on_all_ranks(gathered)[0]
    target[1].init_state()

    def distributed(own, value):
        return distribute_tensor(value, own.device_mesh, own.placements) if isinstance(own, DTensor) else value

    for index, entry in target[1].state_dict()["state"].items():
        for key, own in entry.items():
            saved["state"][index][key] = torch.utils._pytree.tree_map(distributed, own, saved["state"][index][key])
    target[1].load_state_dict(saved)


def through_the_host_and_back(source, target, folder):
    """As verl does between its phases, and then as accelerate does."""
    target[1].load_state_dict(source[1].state_dict())
    device = params_of(target[1])[0].device
    for move in (lambda value: value.to("cpu", copy=True), lambda value: value.data.to(device, non_blocking=True)):
        for entry in target[1].state.values():
            entry.update({key: move(value) for key, value in entry.items() if isinstance(value, torch.Tensor)})
    gathered = mapped(whole, target[1].state_dict())
    target[1].load_state_dict(mapped(lambda value: value.to(device), target[1].state_dict()))
    torch.testing.assert_close(gathered["state"], mapped(whole, source[1].state_dict())["state"], rtol=0, atol=0)


def through_copies(source, target, folder):
    for each in (copy.deepcopy(source[1]), pickle.loads(pickle.dumps(source[1]))):
        assert state_bits(each) == state_bits(source[1])
    target[1].load_state_dict(copy.deepcopy(each.state_dict()))


def through_torch_state_dict(source, target, folder):
    target[1].load_state_dict(source[1].torch_state_dict())
    for param, twin in zip(params_of(source[1]), params_of(target[1]), strict=True):
        found, wanted = flat_entry(source[1].decoded_state(param)), flat_entry(target[1].state[twin])
        assert all(torch.equal(whole(found[key]), whole(wanted[key]).float()) for key in wanted)


def through_consolidating(source, target, folder):
    source[1].consolidate_state_dict(to=1)
    saved = on_all_ranks(through_a_file(source[1].state_dict()) if dist.get_rank() == 1 else None)[1]
    assert not any(isinstance(each, DTensor) for each in torch.utils._pytree.tree_leaves(saved))
    target[1].load_state_dict(saved)


def through_a_folder_after_consolidating(source, target, folder):
    source[1].consolidate_state_dict(to=0)
    dcp.save({"state": source[1].state_dict()["state"]}, checkpoint_id=folder)
    target[1].init_state()
    target[1].consolidate_state_dict(to=1)
    loaded = target[1].state_dict()
    dcp.load({"state": loaded["state"]}, checkpoint_id=folder)
    target[1].load_state_dict(loaded)


ROUTES = {
    "full": through_full_state_dicts({}, {}),
    "full, from rank 0's host": through_full_state_dicts({"cpu_offload": True}, {"broadcast_from_rank0": True}),
    "full, from rank 0": through_full_state_dicts({}, {"broadcast_from_rank0": True, "cpu_offload": True}),
    "shards on the host": through_a_folder(dcp.save, cpu_offload=True),
    "flattened": through_a_folder(dcp.save, flatten_optimizer_state_dict=True),
    "async_save": through_a_folder(save_in_the_background),
    "a file for each rank": through_a_file_for_each_rank,
    "a user's loops": through_a_users_loops,
    "to the host and back": through_the_host_and_back,
    "copies": through_copies,
    "torch_state_dict": through_torch_state_dict,
}
ZEROS_ROUTES = {"consolidated": through_consolidating, "consolidated, then DCP": through_a_folder_after_consolidating}


def resumes(route, kind, layout, folder, device="cpu"):
    options = {"each_rank_saves": True} if layout.startswith("zero") else {}
    source = make(kind, layout, device, **options)
    step_together(source[1], steps=2)
    target = with_the_weights_of(source[1], *make(kind, layout, device, **options))
    if route == "flattened" and kind == "soap" and torch.__version__ < "2.10":
        with pytest.raises(NotImplementedError, match="Flattening optimizer state_dict only supports"):
            ROUTES[route](source, target, folder)
        return
    (ROUTES | ZEROS_ROUTES)[route](source, target, folder)
    step_together(source[1], target[1], steps=1, start=2)
    assert_same_bits(snapshot(target[1]), snapshot(source[1]))


ONLY_WITH_ALL = ("full, from rank 0", "shards on the host", "copies", "consolidated, then DCP")


def cases(routes, layouts):
    """SOAP has lists and empty tensors, so it takes the routes. With --all, each kind does in each layout."""
    pairs = [(kind, *each) for each in layouts for kind in ("soap", "kl_shampoo", "users", "two matrices")]
    marks = dict.fromkeys(ONLY_WITH_ALL, pytest.mark.only_with_all)
    chosen = list(sample(pairs, len(pairs)))
    return [pytest.param(route, *each, marks=marks.get(route, ())) for route in routes for each in chosen]


def test_state_that_is_part_of_a_larger_tensor_is_saved_in_a_file_for_each_rank(on_ranks, tmp_path):
    on_ranks(2, resumes, "a file for each rank", "kl_shampoo", "fsdp", tmp_path)


@pytest.mark.parametrize(
    ("route", "kind", "size", "layout"),
    cases(ROUTES, [(2, "fsdp"), (3, "zero1"), (4, "hsdp"), (4, "fsdp+tp")]) + cases(ZEROS_ROUTES, [(3, "zero1")]),
)
def test_each_route_resumes_exactly(route, kind, size, layout, on_ranks, tmp_path):
    on_ranks(size, resumes, route, kind, layout, tmp_path)


@needs_gpu
@pytest.mark.parametrize("kind", ["soap", "kl_shampoo"])
@pytest.mark.parametrize(
    ("route", "layout"),
    [(route, "fsdp") for route in ROUTES if route != "async_save"] + [(route, "zero1") for route in ZEROS_ROUTES],
)
def test_each_route_resumes_exactly_over_nccl(route, kind, layout, on_ranks, tmp_path):
    on_ranks(2, resumes, route, kind, layout, tmp_path, "cuda", backend="nccl")


def loads_other_settings(folder):
    for name, (kind, options) in enumerate([("kl_shampoo", {"block_size": 4}), ("soap", {"merge_dims": True})]):
        model, source = make(kind, "fsdp", **options)
        step_together(source, steps=1)
        dcp.save({"optimizer": get_optimizer_state_dict(model, source)}, checkpoint_id=folder / str(name))
        model, ours = make(kind, "fsdp")
        ours.param_groups[1]["matrices"] = "flatten"
        ours.load_dcp(model, folder / str(name))
        assert state_bits(ours) == state_bits(source)


def test_load_dcp_takes_the_checkpoints_blocks_and_stacks(on_ranks, tmp_path):
    on_ranks(2, loads_other_settings, tmp_path)
