"""load_dcp on several ranks."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.tensor import DTensor

import fusestep
from tests.checkpoints.test_dcp import FORMS, assert_same_state, trained
from tests.support.setups import assert_alike, build, like, make_model, pair, shard, step_together, whole
from tests.support.table import BY_NAME, FORMATS, assert_same_bits, needs_gpu, params_of, sample, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def set_up(layout, dtype=torch.float32, device="cpu", **options):
    model = shard(make_model(dtype, device), layout, device)
    ours = build(model, layout, fusestep.AdamW, **options)
    return nn.parallel.DistributedDataParallel(model) if layout in ("ddp", "zero1") else model, ours


def take_weights(ours, source):
    for param, twin in zip(params_of(ours), params_of(source), strict=True):
        param.detach().copy_(like(param, twin.detach()))


def leg(layout, form, formats, folder, number, device="cpu"):
    """Resumes the leg before, takes a step, saves, and compares with a run that never stopped."""
    options = {"ema_decay": 0.9, **formats.options}
    model, ours = set_up(layout, formats.dtype, device, **options)
    _, steady = set_up("single", formats.dtype, device, **options)
    step_together(steady, steps=number)
    if number:
        take_weights(ours, steady)
        ours.load_dcp(model, folder / str(number - 1))
    step_together(ours, steady, steps=1, start=number)
    dcp.save({"optimizer": FORMS[form](model, ours)}, checkpoint_id=folder / str(number))
    assert_same_bits(snapshot(ours), snapshot(steady))


LEGS = [
    (2, "fsdp", "named"),
    (3, "fsdp", "flat"),
    (1, "single", "numbered"),
    (3, "zero1", "named"),
    (4, "fsdp+tp", "flat"),
    (2, "ddp", "named"),
    (2, "tp", "numbered"),
    (2, "zero2", "numbered"),
    (4, "hsdp", "named"),
]


@pytest.mark.parametrize("formats", list(sample(FORMATS, 9, turn=2)), ids=str)
def test_a_run_moves_between_ranks_and_layouts_bit_for_bit(formats, on_ranks, tmp_path):
    for number, (size, layout, form) in enumerate(LEGS):
        if size == 1:
            leg(layout, form, formats, tmp_path, number)
        else:
            on_ranks(size, leg, layout, form, formats, tmp_path, number)


@needs_gpu
def test_a_run_moves_between_layouts_bit_for_bit_over_nccl(on_ranks, tmp_path):
    for number, layout in enumerate(["fsdp", "zero1", "tp", "zero2", "fsdp"]):
        on_ranks(2, leg, layout, "named", FORMATS[2], tmp_path, number, "cuda", backend="nccl")


def reads_its_share(folder):
    model, ours = set_up("fsdp", torch.bfloat16, ema_decay=0.9)
    handed = []
    ours.register_load_state_dict_pre_hook(lambda _, state_dict: handed.append(state_dict["state"][2]))
    with torch.no_grad():
        model(torch.zeros(1, 20, dtype=torch.bfloat16))  # which leaves the root's weights gathered
    ours.load_dcp(model, folder)
    large = [value for key, value in handed[0].items() if key != "step"]
    assert len(large) == 6
    assert all(isinstance(value, DTensor) and len(value.to_local()) == 32 for value in large)


def test_a_rank_reads_only_its_share(on_ranks, tmp_path):
    trained(tmp_path, lambda p: fusestep.AdamW(p, ema_decay=0.9, state_format="int8"), dtype=torch.bfloat16)
    on_ranks(2, reads_its_share, tmp_path)


def three_blocks_wide():
    return nn.Sequential(OrderedDict(up=nn.Linear(48, 48), down=nn.Linear(48, 37)))


def gets_these_moments(layout, folder, wanted):
    model = three_blocks_wide()
    ours = build(shard(model, layout), layout, fusestep.AdamW)
    ours.load_dcp(model, folder)
    for param, entry in zip(params_of(ours), wanted, strict=True):
        for key, values in entry.items():
            torch.testing.assert_close(whole(ours.state[param][key]), torch.tensor(values), rtol=0, atol=0)


@pytest.mark.parametrize("writer", ["fusestep", "bitsandbytes"])
def test_blocks_that_the_new_shards_cut_are_decoded(writer, on_ranks, tmp_path):
    model = three_blocks_wide()
    if writer == "fusestep":
        theirs = fusestep.AdamW(model.parameters(), state_format="int8")
    else:
        theirs = pytest.importorskip("bitsandbytes").optim.AdamW8bit(model.parameters(), min_8bit_size=512)
    step_together(theirs)
    dcp.save({"optimizer": get_optimizer_state_dict(model, theirs)}, checkpoint_id=tmp_path)
    (single := fusestep.AdamW(model.parameters())).load_state_dict(theirs.state_dict())
    wanted = [{key: value.tolist() for key, value in single.state[param].items()} for param in model.parameters()]
    for layout in ("tp", "zero2", "fsdp"):
        on_ranks(2, gets_these_moments, layout, tmp_path, wanted)


def leg_with_reductions(name, layout, folder, number):
    algorithm = BY_NAME[name]
    (model, _), (ours, single) = pair(layout, algorithm.ours, **algorithm.options)
    if number:
        step_together(single, steps=number)
        take_weights(ours, single)
        ours.load_dcp(model, folder / str(number - 1))
    step_together(ours, single, steps=1, start=number)
    assert_alike(ours, single)
    dcp.save({"optimizer": get_optimizer_state_dict(model, ours)}, checkpoint_id=folder / str(number))


@pytest.mark.parametrize("name", list(sample(["came", "adafactor", "prodigy"], 3)))
def test_state_for_each_row_reshards(name, on_ranks, tmp_path):
    for number, (size, layout) in enumerate([(2, "fsdp"), (2, "tp"), (3, "zero1")]):
        on_ranks(size, leg_with_reductions, name, layout, tmp_path, number)


def flashoptims_shards(folder, rows):
    """Its kernels need a GPU, so this lays the state out as it does: each shard has its own blocks of 32."""
    model = shard(nn.Linear(2, rows, bias=False), "fsdp")
    like_weight = partial(DTensor.from_local, device_mesh=model.weight.device_mesh, placements=model.weight.placements)
    entry = {
        "exp_avg::quantized": like_weight(torch.full((rows // 2, 2), 127, dtype=torch.int8)),
        "exp_avg::scales": like_weight(torch.full((2,), dist.get_rank() + 1.0, dtype=torch.float16)),
    }
    group = {"params": ["weight"], "lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0.0, "master_bytewidth": 0}
    dcp.save({"optimizer": {"state": {"weight": entry}, "param_groups": [group]}}, checkpoint_id=folder)
    ours = fusestep.Lion(model.parameters())
    if rows % 32:
        with pytest.raises(ValueError, match="no whole numbers of its blocks"):
            ours.load_dcp(model, folder)
    else:
        ours.load_dcp(model, folder)
        assert ours.state[model.weight]["exp_avg"].to_local().unique().tolist() == [dist.get_rank() + 1]


@pytest.mark.parametrize("rows", [64, 50])
def test_flashoptims_shards_load_if_their_blocks_line_up(rows, on_ranks, tmp_path):
    on_ranks(2, flashoptims_shards, tmp_path, rows)


def gets_these_masters(folder, wanted):
    model, ours = set_up("fsdp", torch.bfloat16)
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder)
    ours.load_dcp(model, folder)
    for param, values in zip(params_of(ours), wanted, strict=True):
        torch.testing.assert_close(whole(ours.master_weight(param)), torch.tensor(values), rtol=1e-6, atol=0)


def test_optimis_kahan_terms_reshard(on_ranks, tmp_path):
    optimi = pytest.importorskip("optimi")
    theirs, _ = trained(tmp_path, lambda params: optimi.AdamW(params, lr=1e-4), dtype=torch.bfloat16)
    wanted = [(p.float() + theirs.state[p]["kahan_comp"].float()).tolist() for p in params_of(theirs)]
    on_ranks(3, gets_these_masters, tmp_path, wanted)


def stages_of_a_pipeline(folder):
    stage = nn.ModuleDict({f"layer{dist.get_rank()}": nn.Linear(20, 20 + dist.get_rank())})
    step_together(theirs := torch.optim.AdamW(stage.parameters()))
    dcp.save({"optimizer": FORMS["flat"](stage, theirs)}, checkpoint_id=folder)
    ours = fusestep.AdamW(stage.parameters())
    ours.load_dcp(stage, folder)
    assert_same_state(ours, stage, theirs, stage)

    no_stage = shard(nn.Sequential(OrderedDict(layer0=nn.Linear(20, 20))), "fsdp")
    with pytest.raises(ValueError, match=r"'layer1\.bias', which the model lacks"):
        fusestep.AdamW(no_stage.parameters()).load_dcp(no_stage, folder)


def test_each_stage_of_a_pipeline_takes_its_part(on_ranks, tmp_path):
    on_ranks(2, stages_of_a_pipeline, tmp_path)


def fails_everywhere(layout, folder):
    model, ours = set_up(layout)
    step_together(ours, steps=1)
    before = snapshot(ours)
    with pytest.raises(ValueError, match="hold one are: 'optimizer'"):
        ours.load_dcp(model, folder, key="optim")
    sees_it = dist.get_rank() == 0
    with pytest.raises(ValueError, match="another rank cannot load" if sees_it else "does not exist"):
        ours.load_dcp(model, folder if sees_it else folder / "on another machine")
    assert_same_bits(snapshot(ours), before)
    ours.load_dcp(model, folder)
    assert ours.state[params_of(ours)[0]]["step"] == 3


def test_a_failure_on_one_rank_is_one_on_all(on_ranks, tmp_path):
    trained(tmp_path)
    for size, layout in (3, "fsdp"), (4, "fsdp+tp"), (2, "ddp"), (2, "zero2"):
        on_ranks(size, fails_everywhere, layout, tmp_path)


def gathers_after_consolidating():
    model, ours = set_up("zero1", torch.bfloat16)
    step_together(ours, steps=1)
    wanted = [whole(ours.state[param]["exp_avg"]) for param in params_of(ours)]
    ours.consolidate_state_dict()
    state = get_optimizer_state_dict(model, ours, options=StateDictOptions(full_state_dict=True))["state"]
    torch.testing.assert_close([entry["exp_avg"] for entry in state.values()], wanted, rtol=0, atol=0)
    if dist.get_rank() == 0:  # it still has the whole state
        assert torch.equal(ours.state_dict()["state"][0]["exp_avg"], wanted[0])


def test_dcps_getter_gathers_a_zero_that_was_consolidated(on_ranks):
    on_ranks(2, gathers_after_consolidating)
