"""Zero's own state dicts."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor

import fusestep
from tests.support.setups import build, make_model, step_together
from tests.support.table import assert_same_bits, make_params, params_of, snapshot

OPTIONS = {"ema_decay": 0.9, "weight_format": "master24", "state_format": "int8"}


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def saves_from_one_rank(layout, optimizer_class, options):
    ours, resumed = (build(make_model(torch.bfloat16), layout, optimizer_class, **options) for _ in range(2))
    step_together(ours, steps=2)
    with pytest.raises(ValueError, match="Invalid to: 3"):
        ours.consolidate_state_dict(3)
    ours.consolidate_state_dict(to=1)
    with ours.ema_weights():  # trainers evaluate before they save
        pass
    files = [through_a_file(ours.state_dict()) if dist.get_rank() == 1 else None]
    dist.broadcast_object_list(files, src=1)
    for theirs, own in zip(params_of(resumed), params_of(ours), strict=True):
        theirs.detach().copy_(own)
    resumed.load_state_dict(files[0])
    step_together(ours, resumed, steps=1, start=2)
    assert_same_bits(snapshot(resumed), snapshot(ours))

    outdated_by_the_step = ours.state_dict()
    for saved in (ours, outdated_by_the_step, copy.deepcopy(outdated_by_the_step), {**outdated_by_the_step}):
        with pytest.raises(RuntimeError, match=r"one rank's shards.*consolidate_state_dict.*each_rank_saves=True"):
            through_a_file(saved)


@pytest.mark.parametrize(("layout", "optimizer_class"), [("zero1", fusestep.AdamW), ("zero2", fusestep.Muon)])
def test_zero_saves_whole_from_one_rank_or_refuses(layout, optimizer_class, on_ranks):
    on_ranks(3, saves_from_one_rank, layout, optimizer_class, OPTIONS)


def trained_and_fresh(**options):
    ours, resumed = (build(make_model(torch.bfloat16), "zero1", fusestep.AdamW, **OPTIONS, **options) for _ in range(2))
    step_together(ours, steps=2)
    for theirs, own in zip(params_of(resumed), params_of(ours), strict=True):
        theirs.detach().copy_(own)
    return ours, resumed


def each_rank_saves():
    ours, resumed = trained_and_fresh(each_rank_saves=True)
    resumed.consolidate_state_dict()
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    assert isinstance(resumed.state_dict()["state"][0]["ema"], DTensor)
    assert_same_bits(snapshot(resumed), snapshot(ours))

    pickles = [None] * dist.get_world_size()
    dist.all_gather_object(pickles, pickle.dumps(ours))
    assert_same_bits(snapshot(pickle.loads(pickles[dist.get_rank()])), snapshot(ours))
    with pytest.raises(RuntimeError, match="another rank's shards"):
        pickle.loads(pickles[dist.get_rank() - 1])


def test_each_rank_may_save_a_file_of_its_own(on_ranks):
    on_ranks(3, each_rank_saves)


def saves_shards_after_consolidating(folder, waits):
    ours, resumed = trained_and_fresh()
    ours.consolidate_state_dict()
    if waits:
        dcp.save({"state": ours.state_dict()["state"]}, checkpoint_id=folder)
    else:
        dcp.async_save({"state": ours.state_dict()["state"]}, checkpoint_id=folder).result()
    resumed.init_state()
    resumed.consolidate_state_dict(to=1)
    loaded = resumed.state_dict()
    dcp.load({"state": loaded["state"]}, checkpoint_id=folder)
    resumed.load_state_dict(loaded)
    assert_same_bits(snapshot(resumed), snapshot(ours))


@pytest.mark.parametrize("waits", [True, False])
def test_distributed_checkpoint_takes_a_consolidated_state_dict(waits, on_ranks, tmp_path):
    if not waits and torch.__version__ < "2.11":
        pytest.skip("async_save copies a tensor's subclass into a plain tensor")
    on_ranks(3, saves_shards_after_consolidating, tmp_path, waits)


def from_rank_0():
    models = [torch.nn.ParameterList(make_params([(4, 29)])) for _ in range(2)]  # cut between its columns
    ours, resumed = (fusestep.Zero(model.parameters(), fusestep.AdamW) for model in models)
    step_together(ours, steps=1)
    saved = get_optimizer_state_dict(models[0], ours, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(models[1], resumed, through_a_file(saved), options=options)
    models[1].load_state_dict(models[0].state_dict())
    assert_same_bits(snapshot(resumed), snapshot(ours))


def test_state_that_is_cut_unevenly_survives_a_broadcast_from_rank_0(on_ranks):
    on_ranks(3, from_rank_0)


def other_formats():
    first = fusestep.Zero(make_params([(37, 64)]), fusestep.Adan)
    second = fusestep.Zero(make_params([(37, 64)]), fusestep.Adan, state_format="int8")
    step_together(first)
    second.load_state_dict(first.state_dict())
    wanted, found = (each.torch_state_dict()["state"][0]["exp_avg"] for each in (first, second))
    assert (found - wanted).norm() < 0.03 * wanted.norm()
    second.restart_opt()
    assert not second.torch_state_dict()["state"][0]["exp_avg"].any()


def test_a_format_that_cuts_elsewhere_still_loads(on_ranks):
    on_ranks(2, other_formats)
