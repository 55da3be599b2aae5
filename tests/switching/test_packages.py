"""After twenty steps by a package's optimizer, our next five are its own: live, from its checkpoint, and converted."""

import copy
import io
import itertools
import subprocess
import sys

import pytest
import torch

import fusestep
from fusestep.__main__ import main
from tests.support import bitsandbytes_cuda, flashoptim_on_cpu, oracles
from tests.support.offloaded import DEVICE
from tests.support.table import give_gradients, make_params, params_of

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers are not supported")

SHAPES = [(64, 80), (67, 65), (37,)]  # quantised by all; with a ragged last block; by none
# With a ragged block, no two GPU runs of bitsandbytes' 8-bit AdEMAMix need agree. That has tests of its own.
WHOLE_BLOCKS = [(64, 80), (68, 64), (37,)]
ADEMAMIX_8_BIT = "bitsandbytes.optim.AdEMAMix8bit"
COMMON = {"lr": 0.01, "weight_decay": 0.1}
MOMENTUM = {"momentum": 0.9}
OPTIMI = {"triton": DEVICE == "cuda", "foreach": False}
FLASH = {"fused": DEVICE == "cuda", "master_weight_bits": None}
FLASH_PLAIN = FLASH | {"quantize": False}
SAME = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Adafactor")

PLAIN = [
    *((f"torch.optim.{name}", {}, name) for name in SAME),
    ("torch.optim.AdamW", {"amsgrad": True, "maximize": True, "fused": True, "betas": (0.8, 0.9)}, "AdamW"),
    ("torch.optim.SGD", MOMENTUM | {"dampening": 0.5}, "SGD"),
    ("torch.optim.Rprop", {"weight_decay": None}, "Rprop"),
    ("bitsandbytes.optim.Adam", {}, "AdamW"),
    ("bitsandbytes.optim.PagedAdamW32bit", {}, "AdamW"),
    ("bitsandbytes.optim.AdEMAMix", {"t_alpha": 30, "t_beta3": 30}, "AdEMAMix"),
    ("bitsandbytes.optim.Lion32bit", {}, "Lion"),
    ("bitsandbytes.optim.SGD", MOMENTUM, "SGD"),
    ("bitsandbytes.optim.RMSprop", {}, "RMSprop"),
    ("bitsandbytes.optim.Adagrad", {}, "Adagrad"),
    ("torchao.optim._AdamW", {}, "AdamW"),
    ("flashoptim.FlashAdam", FLASH_PLAIN, "Adam"),
    ("flashoptim.FlashAdamW", FLASH_PLAIN, "AdamW"),
    ("flashoptim.FlashLion", FLASH_PLAIN, "Lion"),
    ("flashoptim.FlashSGD", FLASH_PLAIN | MOMENTUM, "SGD"),
    ("optimi.Adam", OPTIMI, "Adam"),
    ("optimi.AdamW", OPTIMI, "AdamW"),
    ("optimi.RAdam", OPTIMI, "RAdam"),
    ("optimi.Adan", OPTIMI, "Adan"),
    ("optimi.Adan", OPTIMI | {"adam_wd": True}, "Adan"),
    ("optimi.Lion", OPTIMI, "Lion"),
    ("optimi.SGD", OPTIMI | MOMENTUM | {"dampening": True}, "SGD"),
    ("optimi.SGD", OPTIMI, "SGD"),
    ("optimi.StableAdamW", OPTIMI, "StableAdamW"),
    ("timm_optim.adamw.AdamWLegacy", {}, "AdamW"),
    ("timm_optim.adan.Adan", {}, "Adan"),
    ("timm_optim.lamb.Lamb", {"max_grad_norm": 3.0}, "Lamb"),
    ("timm_optim.lars.Lars", MOMENTUM, "Lars"),
    ("timm_optim.lion.Lion", {}, "Lion"),
    ("timm_optim.nadam.NAdamLegacy", {}, "NAdam"),
    ("timm_optim.radam.RAdamLegacy", {}, "RAdam"),
    ("timm_optim.sgdw.SGDW", MOMENTUM | {"weight_decay": 0}, "SGD"),
    ("transformers.optimization.Adafactor", {"lr": None}, "AdafactorHF"),
    ("transformers.optimization.Adafactor", {"relative_step": False, "beta1": 0.9}, "AdafactorHF"),
    ("prodigyopt.Prodigy", {"lr": 1.0, "d0": 1e-3}, "Prodigy"),
    ("schedulefree.AdamWScheduleFree", {"warmup_steps": 22}, "AdamWScheduleFree"),
    ("came_pytorch.CAME", {}, "CAME"),
]
# With how far five steps may differ, as a share of their length.
QUANTISED = [
    ("bitsandbytes.optim.AdamW8bit", {}, "AdamW", 0.05),
    ("bitsandbytes.optim.PagedAdamW8bit", {}, "AdamW", 0.05),
    ("bitsandbytes.optim.AdamW", {"optim_bits": 8}, "AdamW", 0.05),
    (ADEMAMIX_8_BIT, {"weight_decay": 0.02}, "AdEMAMix", 0.05),  # a GPU decays the update too, by lr * weight_decay
    ("bitsandbytes.optim.RMSprop8bit", {"weight_decay": 0}, "RMSprop", 0.05),  # decay has tests of its own
    ("bitsandbytes.optim.Adagrad8bit", {"weight_decay": 0}, "Adagrad", 0.05),
    ("bitsandbytes.optim.Lion8bit", {}, "Lion", 0.15),  # a sign that flips is a whole step
    ("torchao.optim.AdamW8bit", {}, "AdamW", 0.05),
    ("torchao.optim.Adam8bit", {}, "Adam", 0.05),
    ("torchao.optim.AdamWFp8", {}, "AdamW", 0.08),
    ("torchao.optim.AdamW4bit", {}, "AdamW", 0.3),
    ("flashoptim.FlashAdamW", FLASH, "AdamW", 0.05),
    ("flashoptim.FlashSGD", FLASH | MOMENTUM | {"nesterov": True}, "SGD", 0.05),
]


@pytest.fixture(autouse=True)
def packages_run_here(request, monkeypatch):
    if "flashoptim" in request.node.name:
        flashoptim_on_cpu.interpret(monkeypatch)
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step
        yield


def build(path, options, dtype=torch.float32):
    """Two groups, with values of their own."""
    params = make_params(WHOLE_BLOCKS if (path, DEVICE) == (ADEMAMIX_8_BIT, "cuda") else SHAPES, DEVICE, dtype)
    options = {key: value for key, value in (COMMON | options).items() if value is not None or key != "weight_decay"}
    own = {"weight_decay": 0.0} if "weight_decay" in options else {}
    groups = [{"params": params[:2]}, {"params": params[2:], "name": "vectors", **own}]
    return oracles._from_package(*path.rsplit(".", 1))(groups, **options)


def run(optimizer, steps):
    for step in steps:
        give_gradients(step, params_of(optimizer))
        optimizer.step()


def weights(optimizer):
    return [param.detach().clone() for param in params_of(optimizer)]


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def like(ours, values, **options):
    """A new optimizer for copies of the weights, with the options of ours and none of its state."""
    copies = iter(torch.nn.Parameter(value.clone()) for value in values)
    kinds = [{key: group[key] for key in group.keys() & {"algorithm"}} for group in ours.param_groups]
    groups = [kind | {"params": [next(copies) for _ in each["params"]]} for kind, each in zip(kinds, ours.param_groups)]  # noqa: B905
    return type(ours)(groups, **ours.defaults | options)


def worst_difference(found, wanted, start):
    return max(((a - b).norm() / (b - first).norm()).item() for a, b, first in zip(found, wanted, start, strict=True))


def three_ways(make, tmp_path, **options):
    """Returns the weights after twenty of their steps, after five more, and ours after those five by each route."""
    theirs, twin = make(), make()
    for each in (theirs, twin):
        run(each, range(20))
    start = weights(theirs)
    torch.save(theirs.state_dict(), tmp_path / "theirs")
    assert main(["convert", str(tmp_path / "theirs"), str(tmp_path / "plain")]) == 0
    routes = {"live": fusestep.from_optimizer(twin, **options)}
    is_read_as_adam = type(theirs).__module__ == "optimi.radam"  # their checkpoints are alike
    for name in ["theirs"] if is_read_as_adam else ["theirs", "plain"]:
        routes[name] = like(routes["live"], start)
        routes[name].load_state_dict(torch.load(tmp_path / name))
    for each in (theirs, *routes.values()):
        run(each, range(20, 25))
    for ours in routes.values():  # none of their keys makes our own checkpoint look like another's
        like(ours, start).load_state_dict(through_a_file(ours.state_dict()))
    return start, weights(theirs), routes


@pytest.mark.parametrize(("path", "options", "name"), PLAIN, ids=str)
def test_plain_state(path, options, name, tmp_path):
    start, wanted, routes = three_ways(lambda: build(path, options), tmp_path, backend="torch")
    assert type(routes["live"]) is getattr(fusestep, name)
    assert routes["live"].param_groups[1]["name"] == "vectors"
    assert "state_format" not in routes["live"].defaults
    for route, ours in routes.items():
        assert worst_difference(weights(ours), wanted, start) < 1e-3, route


@pytest.mark.parametrize(
    ("path", "options", "name"),
    # The checkpoint of timm's RAdam does not say that its decay is decoupled.
    [row for row in PLAIN if row[2] in (*SAME, "SGD") and not row[0].startswith(("torch.", "timm_optim.radam"))],
    ids=str,
)
def test_torch_goes_on_from_a_converted_file(path, options, name, tmp_path):
    run(theirs := build(path, options), range(8))
    torch.save(theirs.state_dict(), tmp_path / "theirs")
    assert main(["convert", str(tmp_path / "theirs"), str(tmp_path / "plain")]) == 0
    start, torchs = weights(theirs), build(f"torch.optim.{name}", {})
    for param, values in zip(params_of(torchs), start, strict=True):
        param.data.copy_(values)
    torchs.load_state_dict(torch.load(tmp_path / "plain"))
    for group in torchs.param_groups:  # as on a GPU. It is stricter about the counts
        group["foreach"] = isinstance(group["lr"], float)
    for each in (theirs, torchs):
        run(each, range(8, 10))
    assert worst_difference(weights(torchs), weights(theirs), start) < 1e-3


@pytest.mark.parametrize(("path", "options", "name"), PLAIN, ids=str)
def test_before_the_first_step(path, options, name):
    theirs, twin = build(path, options), build(path, options)
    start = weights(theirs)
    if options.get("dampening") is True:
        with pytest.raises(ValueError, match="does not dampen the first step"):
            fusestep.from_optimizer(twin)
        return
    ours = fusestep.from_optimizer(twin, backend="torch")
    for each in (theirs, ours):
        run(each, range(3))
    assert worst_difference(weights(ours), weights(theirs), start) < 1e-3


@pytest.mark.parametrize(("path", "options", "name", "rounding"), QUANTISED, ids=str)
def test_quantised_state(path, options, name, rounding, tmp_path):
    start, wanted, routes = three_ways(lambda: build(path, options), tmp_path, backend="torch")
    live = routes["live"]
    assert type(live) is getattr(fusestep, name)
    assert (live.defaults["state_format"], live.defaults["weight_format"]) == ("int8", "stochastic")
    assert live.defaults.get("offload") == ("state" if "Paged" in path else None)
    assert any(key.endswith("int8_v1") for key in live.state[params_of(live)[0]])
    for route, ours in routes.items():
        assert worst_difference(weights(ours), wanted, start) < rounding, route


@pytest.mark.parametrize(("path", "options", "name", "rounding"), QUANTISED, ids=str)
def test_quantised_state_is_decoded_exactly(path, options, name, rounding):
    """The next step reads the same numbers, before either side rounds them again."""
    theirs, twin = build(path, options), build(path, options)
    for each in (theirs, twin):
        run(each, range(3))
    start, ours = weights(theirs), fusestep.from_optimizer(twin, state_format="fp32", backend="torch")
    for each in (theirs, ours):
        run(each, [3])
    assert worst_difference(weights(ours), weights(theirs), start) < 1e-3


@pytest.mark.parametrize("name", ["RMSprop", "Adagrad"])
def test_8_bit_decay_switches_on_a_cpu_and_is_refused_on_a_gpu(name):
    theirs, twin = (build(f"bitsandbytes.optim.{name}8bit", {}) for _ in range(2))
    for each in (theirs, twin):
        run(each, range(3))
    start = weights(theirs)
    if DEVICE == "cuda":
        with pytest.raises(ValueError, match=rf"{name}8bit.*weight_decay=0\.1.*CUDA kernel.*optimizer_class"):
            fusestep.from_optimizer(twin)
    else:
        twin = fusestep.from_optimizer(twin, state_format="fp32", backend="torch")
    for each in (theirs, twin):
        run(each, [3])
    assert worst_difference(weights(twin), weights(theirs), start) < 1e-3


class OnAGpu(torch.nn.Parameter):
    """bitsandbytes goes by `device`, so it still steps here."""

    is_cuda = True


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("name", ["RMSprop", "Adagrad"])
@pytest.mark.parametrize(
    ("bits", "options", "override", "is_refused"),
    [
        ("8bit", {}, {}, True),
        ("32bit", {}, {"optim_bits": 8}, True),
        ("32bit", {}, {}, False),
        ("8bit", {"weight_decay": 0}, {}, False),
        ("8bit", {"min_8bit_size": 10_000}, {}, False),
        ("8bit", {}, {"optim_bits": 32}, False),
    ],
    ids=str,
)
def test_a_gpus_decay_is_refused_only_with_8_bit_state(bits, options, override, is_refused, name, steps):
    package = pytest.importorskip("bitsandbytes.optim")
    param = OnAGpu(make_params(SHAPES[:1], DEVICE)[0].data)
    theirs = getattr(package, name + bits)([param], **COMMON | options)
    package.GlobalOptimManager.get_instance().override_config(param, key_value_dict=override)
    run(theirs, range(steps))
    if is_refused:
        with pytest.raises(ValueError, match=rf"{name}{bits}.*weight_decay=0\.1.*CUDA kernel.*optimizer_class"):
            fusestep.from_optimizer(theirs)
    ours = fusestep.from_optimizer(theirs, getattr(fusestep, name) if is_refused else None, backend="torch")
    assert type(ours) is getattr(fusestep, name)
    assert ours.param_groups[0]["weight_decay"] == (COMMON | options)["weight_decay"]
    assert ours.state[param].get("step", 0) == steps


@pytest.mark.parametrize("name", ["RMSprop", "Adagrad"])
def test_a_checkpoint_with_8_bit_decay_is_refused_until_the_change_is_accepted(name, tmp_path, capsys):
    run(theirs := build(f"bitsandbytes.optim.{name}8bit", {}), range(3))
    start, saved = weights(theirs), through_a_file(theirs.state_dict())
    params = [torch.nn.Parameter(each.clone()) for each in start]
    ours = getattr(fusestep, name)([{"params": params[:2]}, {"params": params[2:]}], backend="torch")
    with pytest.raises(ValueError, match=r"8-bit RMSprop or Adagrad.*weight_decay=0\.1.*CUDA kernel.*weight_decay=0 "):
        ours.load_state_dict(saved)
    assert not ours.state
    torch.save(saved, tmp_path / "theirs")
    assert main(["convert", str(tmp_path / "theirs"), str(tmp_path / "plain")]) != 0
    assert "CUDA kernel" in capsys.readouterr().err and not (tmp_path / "plain").exists()

    saved["param_groups"][0]["weight_decay"] = 0
    ours.load_state_dict(saved)
    ours.param_groups[0]["weight_decay"] = 0.1
    for each in (theirs, ours):
        run(each, [3])
    assert (worst_difference(weights(ours), weights(theirs), start) < 1e-3) == (DEVICE != "cuda")


def with_a_kernel(path, options, memory_format):
    """Its channels differ in the size of their gradients, so a block with another's scale shows."""
    (kernel,) = make_params([(16, 32, 3, 3)], DEVICE)
    kernel.data = kernel.data.contiguous(memory_format=memory_format)
    optimizer = oracles._from_package(*path.rsplit(".", 1))([kernel], **COMMON | options)
    run_on_a_kernel(optimizer, range(3))
    return optimizer


def run_on_a_kernel(optimizer, steps):
    (kernel,) = params_of(optimizer)
    for step in steps:
        give_gradients(step, [kernel])
        kernel.grad = torch.empty_like(kernel).copy_(kernel.grad * torch.arange(1, 33, device=DEVICE)[:, None, None])
        optimizer.step()


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("flashoptim.FlashAdamW", FLASH | {"fused": False}),
        ("flashoptim.FlashSGD", FLASH | MOMENTUM | {"fused": False}),
        ("bitsandbytes.optim.AdamW8bit", {}),
        ("bitsandbytes.optim.AdamW32bit", {}),
    ],
    ids=str,
)
def test_channels_last(path, options):
    theirs, twin = (with_a_kernel(path, options, torch.channels_last) for _ in range(2))
    start, ours = weights(theirs), fusestep.from_optimizer(twin, state_format="fp32", backend="torch")
    for each in (theirs, ours):
        run_on_a_kernel(each, [3])
    assert worst_difference(weights(ours), weights(theirs), start) < 1e-3


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW32bit"])
def test_bitsandbytes_checkpoint_of_a_channels_last_parameter(name):
    """As a GPU leaves it: the strides are channels_last, and the memory is that of a contiguous run."""
    theirs = with_a_kernel(f"bitsandbytes.optim.{name}", {}, torch.contiguous_format)
    start, saved = weights(theirs), through_a_file(theirs.state_dict())
    entry = saved["state"][0].get("__bnb_optimizer_quant_state__", saved["state"][0])
    for key in ("state1", "state2"):
        entry[key] = entry[key].as_strided((16, 32, 3, 3), (288, 1, 96, 32))
    ours = fusestep.AdamW([torch.nn.Parameter(start[0].clone())], backend="torch")
    ours.load_state_dict(saved)
    for each in (theirs, ours):
        run_on_a_kernel(each, [3])
    assert worst_difference(weights(ours), weights(theirs), start) < 1e-3


@pytest.mark.parametrize(
    ("path", "options", "state_format"),
    [("torchao.optim._AdamW", {}, None), ("bitsandbytes.optim.AdamW", {"optim_bits": 8}, "int8")],
    ids=str,
)
def test_a_copy_keeps_its_precision(path, options, state_format):
    run(theirs := build(path, options), range(1))
    assert fusestep.from_optimizer(copy.deepcopy(theirs)).defaults.get("state_format") == state_format


def their_masters(optimizer):
    if "Flash" in type(optimizer).__name__:
        from flashoptim import reconstruct_fp32_param

        return [reconstruct_fp32_param(p.detach(), optimizer.state[p]["error_bits"]) for p in params_of(optimizer)]
    return [p.detach().float() + optimizer.state[p]["kahan_comp"].float() for p in params_of(optimizer)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("path", "options", "weight_format", "places"),
    [
        ("flashoptim.FlashAdamW", FLASH | {"master_weight_bits": 24}, "master24", 2**-7),
        ("flashoptim.FlashAdamW", FLASH | {"master_weight_bits": 32}, "master", 2**-12),
        ("optimi.AdamW", OPTIMI, "master", 2**-7),
        ("optimi.SGD", OPTIMI, "master", 2**-7),
    ],
    ids=str,
)
def test_hidden_bits_come_along_in_any_order(path, options, weight_format, places, dtype):
    run(theirs := build(path, options | {"weight_decay": 0, "lr": 1e-3}, dtype), range(4))
    visible, wanted, saved = weights(theirs), their_masters(theirs), through_a_file(theirs.state_dict())
    live = fusestep.from_optimizer(theirs, backend="torch")
    assert live.defaults.get("weight_format", "master") == weight_format
    early, late = like(live, visible), like(live, [-3 * each for each in visible])
    wide = like(live, [each.float() for each in visible])
    for ours in (early, late, wide):
        ours.load_state_dict(saved)
    late.load_state_dict(through_a_file(copy.deepcopy(late).state_dict()))
    for param, values in zip(params_of(late), visible, strict=True):
        param.data.copy_(values)
    for ours in (live, early, late, wide):
        for is_converted in (False, True):
            for param, seen, whole in zip(params_of(ours), visible, wanted, strict=True):
                last_place = seen.float().abs().clamp(min=2**-14) * torch.finfo(dtype).eps
                assert ((whole - seen).abs() > last_place / 8).any()
                assert ((ours.master_weight(param) - whole).abs() <= places * last_place).all(), is_converted
                assert is_converted or torch.equal(param, seen)
            ours.init_state()
        kept = {key for entry in ours.state.values() for key in entry if key.startswith("weight")}
        assert kept == (set() if ours is wide else {f"weight_{weight_format}_v1"})
    early.load_state_dict(saved)
    model, new = torch.nn.ParameterList(params_of(early)), [each * 1.01 for each in wanted]
    early.load_master_state_dict(model, {str(index): each for index, each in enumerate(new)})
    torch.testing.assert_close([*map(early.master_weight, model)], new, rtol=2**-14, atol=2**-30)


def keller_jordans_muon(name="SingleDeviceMuonWithAuxAdam"):
    package = pytest.importorskip("muon")
    *matrices, vector = make_params(SHAPES, DEVICE)
    if "Adam" not in name:
        return getattr(package, name)(matrices, weight_decay=0.1)
    groups = [dict(params=[vector], use_muon=False, lr=0.01), dict(params=matrices, use_muon=True, weight_decay=0.1)]
    return getattr(package, name)(groups)


@pytest.mark.parametrize("name", ["SingleDeviceMuonWithAuxAdam", "SingleDeviceMuon"])
def test_keller_jordans_muon(name, tmp_path):
    """Its iteration rounds to bf16, and that alone is a difference of about 1%."""
    start, wanted, routes = three_ways(lambda: keller_jordans_muon(name), tmp_path)
    for route, ours in routes.items():
        assert type(ours) is fusestep.Muon
        assert worst_difference(weights(ours), wanted, start) < 0.02, route
        if "Adam" in name:
            assert worst_difference(weights(ours)[:1], wanted[:1], start[:1]) < 1e-3, route


@pytest.mark.parametrize(
    ("keywords", "rates"),
    [({"lr": 0.5}, [0.01, 0.5]), ({"adamw_lr": 0.3}, [0.3, 0.02]), ({"lr": 0.5, "adamw_lr": 0.3}, [0.3, 0.5])],
    ids=str,
)
def test_each_rate_goes_to_its_kind_of_group(keywords, rates):
    ours = fusestep.from_optimizer(keller_jordans_muon(), **keywords)
    assert [group["lr"] for group in ours.param_groups] == rates


def _each_rank_has_some_momentum():
    theirs, twin = keller_jordans_muon("MuonWithAuxAdam"), keller_jordans_muon("MuonWithAuxAdam")
    for optimizer in (theirs, twin):
        params = optimizer.param_groups[1]["params"]  # it gathers only tensors of one shape
        params[:] = make_params([SHAPES[0]] * 3)
        run(optimizer, range(20))
    start, saved = weights(theirs), theirs.state_dict()
    ours = fusestep.from_optimizer(twin)
    with pytest.raises(ValueError, match="one of several ranks"):
        like(ours, start).load_state_dict(saved)
    for each in (theirs, ours):
        run(each, range(20, 25))
    assert worst_difference(weights(ours), weights(theirs), start) < 0.02


@pytest.mark.skipif(DEVICE != "cpu", reason="the ranks use gloo")
def test_keller_jordans_muon_on_ranks(on_ranks):
    pytest.importorskip("muon")
    on_ranks(2, _each_rank_has_some_momentum)


def test_torchaos_checkpoint_converts_without_torchao(tmp_path):
    run(theirs := build("torchao.optim.AdamW4bit", {}), range(2))
    torch.save(theirs.state_dict(), tmp_path / "in")
    program = "import runpy, sys; sys.modules['torchao'] = None; runpy.run_module('fusestep', run_name='__main__')"
    subprocess.run([sys.executable, "-c", program, "convert", tmp_path / "in", tmp_path / "out"], check=True)
    wanted = theirs.state[params_of(theirs)[0]]["exp_avg"].dequantize()
    assert torch.equal(torch.load(tmp_path / "out")["state"][0]["exp_avg"], wanted.cpu())


def ademamix_after_three_steps(device, size, used):
    """Returns theirs, and its averages in float64. The blocks' gradients differ in size, so a wrong scale shows."""
    (param,) = make_params([(size,)], device)
    theirs = pytest.importorskip("bitsandbytes.optim").AdEMAMix8bit([param], min_8bit_size=0)
    places = torch.arange(size, device=device)
    exact = {"exp_avg_fast": 0, "exp_avg_slow": 0}
    for step in range(3):
        give_gradients(step, [param])
        param.grad *= 2.0 ** (places // 256 % 3) * (places < used)
        theirs.step()
        for key, beta in zip(exact, (0.9, 0.9999), strict=True):
            exact[key] = beta * exact[key] + (1 - beta) * param.grad.cpu().double()
    return theirs, exact


def assert_averages_come_along(theirs, exact, route, tmp_path):
    if route == "live":
        (entry,) = fusestep.from_optimizer(theirs, state_format="fp32", backend="torch").state.values()
    elif route == "loaded":
        ours = fusestep.AdEMAMix(params_of(theirs), backend="torch")
        ours.load_state_dict(through_a_file(theirs.state_dict()))
        (entry,) = ours.state.values()
    else:
        torch.save(theirs.state_dict(), tmp_path / "theirs")
        assert main(["convert", str(tmp_path / "theirs"), str(tmp_path / "plain")]) == 0
        entry = torch.load(tmp_path / "plain")["state"][0]
    for key, values in exact.items():
        for found, wanted in zip(entry[key].cpu().split(256), values.split(256), strict=True):
            assert (found - wanted).norm() <= 0.05 * wanted.norm(), key


every_route = pytest.mark.parametrize("route", ["live", "loaded", "converted"])
# With how many elements get gradients, as the last rows of an embedding may not.
RAGGED = [(4355, 4355), (4355, 3000), (100, 100)]


@every_route
@pytest.mark.parametrize("last_writer", ["fast", "slow"])
@pytest.mark.parametrize(("size", "used"), RAGGED)
def test_ademamix_restarts_blocks_that_share_a_scale_on_a_gpu(size, used, last_writer, route, monkeypatch, tmp_path):
    if DEVICE != "cuda":
        bitsandbytes_cuda.use_on_the_cpu(monkeypatch, itertools.repeat(last_writer))
    theirs, exact = ademamix_after_three_steps(DEVICE, size, used)
    exact["exp_avg_slow"][:256] = exact["exp_avg_fast"][-(size % 256) :] = 0
    with pytest.warns(UserWarning, match=rf"shape \({size},\).*first 256 .*last {size % 256} start again"):
        assert_averages_come_along(theirs, exact, route, tmp_path)


@every_route
@pytest.mark.parametrize("used", [4352, 3000])
def test_ademamix_loses_nothing_with_whole_blocks_on_a_gpu(used, route, monkeypatch, tmp_path):
    if DEVICE != "cuda":
        bitsandbytes_cuda.use_on_the_cpu(monkeypatch, iter([]))
    assert_averages_come_along(*ademamix_after_three_steps(DEVICE, 4352, used), route, tmp_path)


@every_route
@pytest.mark.parametrize(("size", "used"), RAGGED)
def test_ademamix_loses_nothing_on_a_cpu(size, used, route, tmp_path):
    assert_averages_come_along(*ademamix_after_three_steps("cpu", size, used), route, tmp_path)
