"""load_dcp in one process."""

import copy
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import fusestep
from tests.support import oracles
from tests.support.setups import make_model, step_together
from tests.support.table import FORMATS, assert_close, assert_moved_alike, assert_same_bits, params_of, snapshot, twins

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
FORMS = {
    "named": get_optimizer_state_dict,
    "flat": lambda model, optimizer: get_optimizer_state_dict(model, optimizer, options=FLAT),
    "numbered": lambda model, optimizer: optimizer.state_dict(),
}
by_name = pytest.mark.parametrize("form", ["named", "flat"])


def save(model, optimizer, folder, form="named"):
    dcp.save({"model": model.state_dict(), "optimizer": FORMS[form](model, optimizer)}, checkpoint_id=folder)


def trained(folder, make=torch.optim.AdamW, form="named", dtype=torch.float32):
    """Saves a run. Returns its optimizer, and a copy of its model."""
    model = make_model(dtype)
    step_together(optimizer := make(model.parameters()))
    save(model, optimizer, folder, form)
    return optimizer, copy.deepcopy(model)


def two_groups(model):
    matrices, vectors = ([p for p in model.named_parameters() if p[1].dim() == dim] for dim in (2, 1))
    return [{"params": matrices, "lr": 0.01}, {"params": vectors, "lr": 0.02, "weight_decay": 0.0}]


def assert_same_state(ours, model, theirs, their_model):
    for param, twin in zip(model.parameters(), their_model.parameters(), strict=True):
        found, wanted = ours.state.get(param, {}), theirs.state.get(twin, {})
        assert found.keys() == wanted.keys()
        assert_close([found[key] for key in wanted], wanted.values(), tolerance=0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("formats", FORMATS, ids=str)
def test_a_run_resumes_bit_for_bit(formats, form, tmp_path):
    options = {"ema_decay": 0.9, **formats.options}
    first, model = trained(tmp_path, lambda p: fusestep.AdamW(p, 0.01, amsgrad=True, **options), form, formats.dtype)
    second = fusestep.AdamW(model.parameters(), **options)  # plain DCP would leave out amsgrad's state
    second.load_dcp(model, tmp_path)
    step_together(first, second, steps=2, start=3)
    assert_same_bits(snapshot(second), snapshot(first))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["AdamW", "SGD", "NAdam", "Adafactor"])
def test_a_run_of_torchs_goes_on(name, form, tmp_path):
    options = {"lr": 0.02, "momentum": 0.9} if name == "SGD" else {"lr": 0.02}
    theirs, model = trained(tmp_path, lambda params: getattr(torch.optim, name)(params, **options), form)
    ours = getattr(fusestep, name)(model.parameters())
    ours.load_dcp(model, str(tmp_path))
    step_together(theirs, ours, start=3)
    assert_close(params_of(ours), params_of(theirs), 1e-5)


def test_torchs_bf16_state_is_widened_or_encoded(tmp_path):
    theirs, model = trained(tmp_path, dtype=torch.bfloat16)
    for state_format, allowed in ("fp32", 0), ("int8", 0.03):
        ours = fusestep.AdamW(model.parameters(), state_format=state_format)
        ours.load_dcp(model, tmp_path)
        for param, twin in zip(params_of(ours), params_of(theirs), strict=True):
            wanted = theirs.state[twin]["exp_avg"].float()
            assert (ours.decoded_state(param)["exp_avg"] - wanted).norm() <= allowed * wanted.norm()


def test_an_fp32_model_gets_the_hidden_bits(tmp_path):
    first, model = trained(tmp_path, fusestep.AdamW, dtype=torch.bfloat16)
    second = fusestep.AdamW(model.float().parameters())
    second.load_dcp(model, tmp_path)
    for optimizer in (first, second):
        optimizer.param_groups[0]["lr"] = 0.0
        step_together(optimizer, steps=1)
    masters = list(map(first.master_weight, params_of(first)))
    assert not torch.equal(masters[0], params_of(first)[0].float())
    assert_close(params_of(second), masters, tolerance=0)


def test_an_average_is_not_dropped_silently(tmp_path):
    _, model = trained(tmp_path, lambda params: fusestep.AdamW(params, ema_decay=0.9))
    with pytest.warns(UserWarning, match="Pass ema_decay to keep it"):
        fusestep.AdamW(model.parameters()).load_dcp(model, tmp_path)


@pytest.mark.parametrize("form", ["named", "numbered"])
@pytest.mark.parametrize(("name", "allowed"), [("AdamW", 0.001), ("AdamW8bit", 0.05)])
def test_a_run_of_bitsandbytes_goes_on(name, allowed, form, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    theirs, model = trained(tmp_path, lambda params: getattr(bnb.optim, name)(params, 0.01, min_8bit_size=512), form)
    assert (theirs.state[params_of(theirs)[2]]["state1"].dtype is torch.uint8) == name.endswith("8bit")
    start, ours = twins(params_of(theirs)), fusestep.AdamW(model.parameters())
    ours.load_dcp(model, tmp_path)
    step_together(theirs, ours, start=3)
    assert_moved_alike(params_of(ours), params_of(theirs), start, allowed)


@pytest.mark.parametrize("name", ["Prodigy", "AdamWScheduleFree", "Lamb"])
@by_name
def test_a_run_with_other_keys_or_shapes_goes_on(name, form, tmp_path):
    model = make_model()
    theirs = getattr(oracles, name)(model.parameters())
    if hasattr(theirs, "train"):
        theirs.train()
    step_together(theirs)
    save(model, theirs, tmp_path, form)
    model = copy.deepcopy(model)
    ours = getattr(fusestep, name)(model.parameters())
    ours.load_dcp(model, tmp_path)
    step_together(theirs, ours, start=3)
    assert_close(params_of(ours), params_of(theirs), 1e-6)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_tensor_classes_are_decoded(name, tmp_path):
    model = nn.Linear(64, 64)
    theirs = getattr(pytest.importorskip("torchao.optim"), name)(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        step_together(theirs)
    save(model, theirs, tmp_path)
    ours = fusestep.AdamW(model.parameters())
    ours.load_dcp(model, tmp_path)
    for key in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(ours.state[model.weight][key], theirs.state[model.weight][key].dequantize())


@pytest.mark.parametrize("form", FORMS)
def test_nested_keys(form, tmp_path):
    model = make_model()
    step_together(theirs := torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.25)))
    saved = FORMS[form](model, theirs)
    other = {"state": {"0": {"step": 1}}, "param_groups": [{"params": [0]}]}
    trees = {
        "app.optim": {"app": {"optim": saved, "optim2": other}},
        "a.b.1": {"a.b": [other, saved]},
        "optimizer_0": {"state_dict": model.state_dict(), "optimizer_0": saved},  # as Lightning has it
        "": saved,
    }
    for key, tree in trees.items():
        dcp.save(tree, checkpoint_id=tmp_path / f"at {key}")
        ours = fusestep.AdamW(model.parameters())
        ours.load_dcp(model, tmp_path / f"at {key}", key)
        assert_same_state(ours, model, theirs, model)
        assert ours.param_groups[0]["lr"] == 0.25


@by_name
def test_names_match_through_wrappers_and_in_any_order(form, tmp_path):
    first = make_model()
    step_together(theirs := torch.optim.AdamW(two_groups(first)))
    save(first, theirs, tmp_path, form)
    model = make_model()
    groups = [{"params": group["params"][::-1]} for group in two_groups(model)[::-1]]
    ours = fusestep.AdamW(groups)
    model.up, model.down = checkpoint_wrapper(model.up), torch.compile(checkpoint_wrapper(model.down))
    ours.load_dcp(torch.compile(model), tmp_path)
    assert_same_state(ours, model, theirs, first)
    assert [(group["lr"], group["weight_decay"]) for group in ours.param_groups] == [(0.02, 0), (0.01, 0.01)]
    assert ours.param_groups[0]["param_names"][0] == "head.bias"


@by_name
def test_frozen_and_tied_parameters_and_empty_groups(form, tmp_path):
    model = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20), nn.Linear(20, 20))
    model[1].weight = model[0].weight
    frozen = list(model[2].requires_grad_(False).parameters())
    rest = [param for param in model.parameters() if param.requires_grad]
    step_together(first := fusestep.Prodigy(rest, d0=0.003), steps=1)
    first.param_groups[0]["d"] = 0.5
    save(model, first, tmp_path, form)
    second = fusestep.Prodigy([{"params": frozen, "weight_decay": 0.3}, {"params": []}, {"params": rest}])
    second.load_dcp(model, tmp_path)
    assert_same_state(second, model, first, model)
    assert [(group["d"], group["weight_decay"]) for group in second.param_groups] == [(0.5, 0.3), (0.5, 0), (0.5, 0)]


@by_name
def test_each_of_two_optimizers_under_one_key_takes_its_own(form, tmp_path):
    model = make_model()
    parts = [[param for _, param in group["params"]] for group in two_groups(model)]
    theirs = [torch.optim.SGD(parts[0], momentum=0.9), torch.optim.AdamW(parts[1])]
    for optimizer in theirs:
        step_together(optimizer)
    save(model, theirs, tmp_path, form)
    ours = fusestep.AdamW(parts[1])
    ours.load_dcp(model, tmp_path)
    assert_same_state(ours, model, theirs[1], model)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


MISTAKES = {
    "no folder": (lambda model, folder: {"folder": folder / "nowhere"}, "nowhere': it does not exist"),
    "a file": (lambda model, folder: {"folder": folder / ".metadata"}, "it is a file: use torch.load"),
    "its parent": (lambda model, folder: {"folder": folder.parent}, r"no \.metadata.*have one: 'step'"),
    "key": (lambda model, folder: {"key": "optim"}, "key='optim'.* one are: 'optimizer'.* are: 'model', 'optimizer'"),
    "the model's key": (lambda model, folder: {"key": "model"}, "no optimizer under key='model'"),
    "another model": (lambda model, folder: {"model": make_model()}, "'first.weight' .* is not in the model"),
    "other names": (lambda model, folder: {"model": nn.Sequential(model)}, "lack '0.first.weight'.*have 'first.weig"),
    "damaged metadata": (lambda model, folder: cut_short(folder / ".metadata"), "metadata cannot be read"),
    "damaged data": (lambda model, folder: cut_short(folder / "__0_0.distcp"), "data cannot be read"),
    "a lost file": (lambda model, folder: (folder / "__0_0.distcp").unlink(), "data cannot be read.*__0_0.distcp"),
}


def assert_refused(ours, message, **arguments):
    step_together(ours, steps=1)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=f"{message}.*The optimizer is unchanged"):
        ours.load_dcp(**arguments)
    assert_same_bits(snapshot(ours), before)
    assert ours.param_groups[0]["eps"] == 0.125


def test_a_wrong_folder_key_or_model_is_refused(tmp_path):
    _, model = trained(tmp_path / "good")
    for name, (mistake, message) in MISTAKES.items():
        folder = shutil.copytree(tmp_path / "good", tmp_path / name / "step")
        arguments = {"model": model, "folder": folder} | (mistake(model, folder) or {})
        assert_refused(fusestep.AdamW(model.named_parameters(), eps=0.125), message, **arguments)
    with pytest.raises(TypeError, match=r"call load_dcp\(model, folder\)"):
        fusestep.AdamW(model.parameters()).load_dcp(tmp_path, model)


@by_name
def test_other_layers_groups_or_algorithms_are_refused(form, tmp_path):
    model = make_model()
    save(model, torch.optim.AdamW(two_groups(model)), tmp_path, form)
    where = {"model": model, "folder": tmp_path}
    assert_refused(fusestep.AdamW(model.parameters(), eps=0.125), "lr=0.01 and 'first.bias' with 0.02", **where)
    assert_refused(fusestep.Adagrad(two_groups(model), eps=0.125), "another algorithm saved it", **where)
    model.up = nn.Linear(37, 32)
    assert_refused(fusestep.AdamW(two_groups(model), eps=0.125), r"'up.weight'.*has shape \(64, 37\)", **where)
    del model.up
    assert_refused(fusestep.AdamW(two_groups(model), eps=0.125), "'up.weight', 'up.bias', which the model", **where)
