"""What `from_optimizer` does around the state: schedulers, hooks, keywords, refusals and memory."""

import copy
import gc
import weakref

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import fusestep
from fusestep.state.conversion import Converter
from tests.support import flashoptim_on_cpu, oracles
from tests.support.delayed_link import offloading
from tests.support.offloaded import DEVICE
from tests.support.table import assert_close, assert_same_bits, make_params, params_of, snapshot, train

SHAPES = [(64, 80), (64, 80), (37,), (64, 80)]


def adamw(cls=torch.optim.AdamW, dtype=torch.float32, device="cpu", **options):
    params = make_params(SHAPES, device, dtype)
    groups = [{"params": params[:2]}, {"params": params[2:3], "weight_decay": 0.0}, {"params": params[3:], "lr": 0.1}]
    return cls(groups, **{"lr": 0.01, "weight_decay": 0.2} | options)


def bitsandbytes(name="AdamW8bit", **options):
    return adamw(getattr(pytest.importorskip("bitsandbytes.optim"), name), **options)


def values(optimizer, key):
    return [group[key] for group in optimizer.param_groups]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 4])
def test_the_old_scheduler_and_hooks_act_on_the_new_optimizer(steps):
    theirs, ours = adamw(), adamw()
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, [0.1, 0.2, 0.3], total_steps=12) for each in (theirs, ours)]
    calls = []
    handle = ours.register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
    for step in range(8):
        if step == steps:
            ours = fusestep.from_optimizer(ours)
        train(theirs, ours, steps=1, start=step)
        for scheduler in schedulers:
            scheduler.step()
    assert_close(params_of(ours), params_of(theirs), 1e-5)
    handle.remove()
    train(ours, steps=1)
    assert (len(calls), calls[-1]) == (8, ours)


@pytest.mark.parametrize("optimizer_class", [None, fusestep.Adam])
def test_passing_the_runs_own_rate_leaves_its_schedule_alone(optimizer_class):
    theirs, ours = adamw(), adamw()
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, 6) for each in (theirs, ours)]
    for step in range(5):
        if step == 3:
            ours = fusestep.from_optimizer(ours, optimizer_class, lr=0.01)
        assert values(ours, "lr") == values(theirs, "lr")
        train(theirs, ours, steps=1, start=step)
        for scheduler in schedulers:
            scheduler.step()


def test_a_scheduler_cannot_undo_a_new_rate():
    scheduler = torch.optim.lr_scheduler.LambdaLR(old := adamw(), lambda step: 0.5)
    ours = fusestep.from_optimizer(old, lr=0.03)
    assert values(ours, "initial_lr") == [0.03, 0.03, 0.1]
    with pytest.raises(RuntimeError, match="make a scheduler"):
        scheduler.step()


@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)], ids=["float", "tensor"])
def test_a_scheduler_follows_a_second_switch_or_says_that_it_cannot(lr):
    scheduler = torch.optim.lr_scheduler.StepLR(old := adamw(lr=copy.copy(lr)), 1, 0.5)
    ours = fusestep.from_optimizer(fusestep.from_optimizer(old), state_format="int8")
    scheduler.step()
    assert list(map(float, values(ours, "lr"))) == pytest.approx([0.005, 0.005, 0.05])
    fusestep.from_optimizer(ours, lr=0.03)
    for each in (scheduler, copy.deepcopy(scheduler)):
        with pytest.raises(RuntimeError, match="make a scheduler"):
            each.step()


def test_a_plateau_lowers_a_new_rate():
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(old := adamw(), factor=0.5, patience=0)
    ours = fusestep.from_optimizer(old, lr=0.04)
    for loss in (1, 2):
        scheduler.step(loss)
    assert values(ours, "lr") == [0.02, 0.02, 0.05]


@pytest.mark.parametrize("steps", [0, 2])
def test_adafactors_schedule_goes_on(steps):
    package = pytest.importorskip("transformers.optimization")
    theirs, ours = (package.Adafactor(make_params(SHAPES), warmup_init=True) for _ in range(2))
    schedulers = [package.AdafactorSchedule(each) for each in (theirs, ours)]
    for step in range(4):
        if step == steps:
            ours = fusestep.from_optimizer(ours, backend="torch")
        train(theirs, ours, steps=1, start=step)
        for scheduler in schedulers:
            scheduler.step()
    wanted, found = (float(scheduler.get_last_lr()[0]) for scheduler in schedulers)
    assert found == pytest.approx(wanted, rel=1e-5)
    assert_close(params_of(ours), params_of(theirs))


def test_clearing_the_old_state_leaves_the_new():
    train(old := adamw())
    ours = fusestep.from_optimizer(old)
    old.state.clear()
    assert len(ours.state) == len(SHAPES)


def test_hooks_still_save_and_load_what_they_did():
    old, loaded = adamw(), []
    old.register_state_dict_post_hook(lambda optimizer, saved: saved | {"tokens": 7})
    old.register_load_state_dict_pre_hook(lambda optimizer, saved: loaded.append(saved["tokens"]))
    ours = fusestep.from_optimizer(old)
    ours.load_state_dict(ours.state_dict())
    assert loaded == [7]


def test_a_packages_own_hooks_stay_behind():
    train(old := from_package("optimi.StableAdamW", device=DEVICE)())  # it runs Triton, wherever the weights are
    ours = fusestep.from_optimizer(old)
    before = snapshot(ours)
    ours.load_state_dict(ours.state_dict())
    assert_same_bits(snapshot(ours), before)


def backward(optimizer):
    sum(param.square().sum() for param in params_of(optimizer)).backward()


@pytest.mark.parametrize("offload", ["all", None])
def test_gradients_that_wait_on_the_host_are_not_lost(offload):
    with offloading("cpu"):
        theirs, old = adamw(), adamw(fusestep.AdamW, offload="all")
        for each in (theirs, old):
            backward(each)
        if offload is None:
            with pytest.raises(ValueError, match="switch after the next step"):
                fusestep.from_optimizer(old, offload=None)
            for each in (theirs, old):
                backward(each)
                each.step()
                each.zero_grad()
        ours = fusestep.from_optimizer(old, offload=offload)
        for _ in range(2):
            for each in (theirs, ours):
                backward(each)
                each.step()
            theirs.zero_grad()
            old.zero_grad()
        assert_close(params_of(ours), params_of(theirs))
        assert_close([ours.state[params_of(ours)[0]]["exp_avg"]], [theirs.state[params_of(theirs)[0]]["exp_avg"]])


def test_a_switch_in_the_middle_of_a_step_is_refused():
    old = adamw(fusestep.AdamW)
    with old.step_in_backward():
        backward(old)
        with pytest.raises(RuntimeError, match="out of its block"):
            fusestep.from_optimizer(old)
    assert [entry["step"] for entry in old.state.values()] == [1] * len(SHAPES)


def test_fused_wins_over_foreach():
    assert all(values(fusestep.from_optimizer(adamw(foreach=True), fused=True), "fused"))


def test_keywords_win_and_groups_keep_values_of_their_own():
    ours = fusestep.from_optimizer(bitsandbytes(), lr=0.03, weight_decay=0.5, state_format="bf16", max_grad_norm=1.0)
    assert (values(ours, "lr"), values(ours, "weight_decay")) == ([0.03, 0.03, 0.1], [0.5, 0, 0.5])
    train(ours, steps=1)
    assert ours.state[params_of(ours)[0]]["exp_avg"].dtype is torch.bfloat16
    assert ours.grad_norm > 0


@pytest.mark.parametrize(("own", "default"), [((0.0, 0.1), 0.0), ((0.1, 0.0), 0.01)], ids=["timm", "transformers"])
def test_a_group_without_decay_stays_so(own, default):
    groups = [{"params": [param], "weight_decay": decay} for param, decay in zip(make_params(), own, strict=False)]
    ours = fusestep.from_optimizer(torch.optim.AdamW(groups, weight_decay=default), weight_decay=0.3)
    assert values(ours, "weight_decay") == [0.3 if decay else 0 for decay in own]


def test_the_old_optimizer_cannot_start_afresh():
    train(old := adamw())
    fusestep.from_optimizer(old)
    for use in (old.step, old.state_dict):
        with pytest.raises(RuntimeError, match="use the one that it returned"):
            use()
    with pytest.raises(ValueError, match="an earlier call"):
        fusestep.from_optimizer(old)


class Clipping(torch.optim.AdamW):
    def step(self):
        torch.nn.utils.clip_grad_norm_(params_of(self), 1.0)
        super().step()


class Named(torch.optim.AdamW):
    def describe(self):
        return "mine"


class Preset(fusestep.AdamW):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, lr, weight_decay=weight_decay, backend="torch")


def patched():
    optimizer = adamw()
    optimizer.step = lambda step=optimizer.step: step()
    return optimizer


def with_a_rate_for_one_parameter():
    optimizer = bitsandbytes()
    optimizer.mng = copy.deepcopy(optimizer.mng)
    optimizer.mng.override_config(params_of(optimizer)[0], "lr", 0.5)
    return optimizer


def from_package(path, **options):
    return lambda: adamw(oracles._from_package(*path.rsplit(".", 1)), **options)


@pytest.mark.parametrize(
    ("make", "keywords", "words"),
    [
        (lambda: adamw(Clipping), {}, r"Clipping: it overrides the step\(\) of torch.AdamW"),
        (lambda: adamw(Preset), {}, "Preset: its constructor is not its base class's"),
        (patched, {}, r"step\(\) has been replaced"),
        (from_package("timm_optim.adamw.AdamWLegacy", caution=True), {}, "AdamWLegacy: its caution=True"),
        (from_package("timm_optim.adopt.Adopt"), {}, "Adopt: fusestep has no class"),
        (from_package("timm_optim.sgdw.SGDW"), {}, "SGDW: its weight_decay=0.2"),
        (from_package("optimi.AdamW", decouple_lr=True, weight_decay=1e-4), {}, "decouple_lr=True"),
        (from_package("prodigyopt.Prodigy", slice_p=3, lr=0.1), {}, "slice_p=3"),
        (from_package("schedulefree.AdamWScheduleFreePaper"), {}, "Paper"),
        (from_package("pytorch_optimizer.AdaBelief"), {}, "pytorch_optimizer.AdaBelief"),
        (lambda: bitsandbytes("LAMB"), {}, "bitsandbytes.LAMB"),
        (with_a_rate_for_one_parameter, {}, "GlobalOptimManager sets 'lr'"),
        (adamw, {"state_format": "int4"}, "state_format"),
        (adamw, {"lrr": 1}, "lrr"),
        (adamw, {"optimizer_class": torch.optim.SGD}, "optimizer_class must be"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(make, keywords, words):
    train(old := make(), twin := make())
    with pytest.raises((TypeError, ValueError), match=words):
        fusestep.from_optimizer(old, **keywords)
    train(old, twin, start=3)
    assert_close(params_of(old), params_of(twin), 0)


def test_state_that_does_not_fit_is_refused_before_any_has_moved():
    train(old := adamw())
    old.state[params_of(old)[-1]]["exp_avg"] = torch.zeros(3)
    before = snapshot(old)
    with pytest.raises(ValueError, match="has shape"):
        fusestep.from_optimizer(old, state_format="int8")
    assert_same_bits(snapshot(old), before)
    assert old.state_dict()["state"]


def test_a_wrapper_is_refused():
    # Its state is global, so this must accept the device that an earlier test has chosen.
    wrapper = pytest.importorskip("accelerate").Accelerator().prepare(adamw())
    with pytest.raises(ValueError, match="wraps another optimizer"):
        fusestep.from_optimizer(wrapper)


@pytest.mark.parametrize(("cls", "chosen"), [(Named, None), (Clipping, fusestep.AdamW)])
def test_a_subclass_goes_on_if_its_step_is_the_same_or_the_class_is_chosen(cls, chosen):
    train(old := adamw(cls))
    moments = [old.state[param]["exp_avg"].clone() for param in params_of(old)]
    ours = fusestep.from_optimizer(old, chosen)
    assert_close([ours.state[param]["exp_avg"] for param in params_of(ours)], moments, 0)


def test_plain_state_is_not_copied():
    train(old := adamw())
    addresses = [entry["exp_avg"].data_ptr() for entry in old.state.values()]
    assert [entry["exp_avg"].data_ptr() for entry in fusestep.from_optimizer(old).state.values()] == addresses


@pytest.mark.parametrize(("make", "key"), [(bitsandbytes, "state1"), (adamw, "exp_avg")])
def test_each_tensor_is_freed_before_the_next_is_converted(make, key, monkeypatch):
    train(old := make())
    theirs = [weakref.ref(old.state[param][key]) for param in params_of(old)]
    alive, convert = [], Converter.convert

    def count(*args, **kwargs):
        alive.append(sum(each() is not None for each in theirs))
        return convert(*args, **kwargs)

    monkeypatch.setattr(Converter, "convert", count)
    gc.disable()
    try:
        fusestep.from_optimizer(old, state_format="int8")
    finally:
        gc.enable()
    assert alive == [4, 3, 2, 1]


def test_a_large_tensor_is_encoded_in_parts(monkeypatch):
    train(first := adamw(), second := adamw())
    whole = fusestep.from_optimizer(first, state_format="int8")
    monkeypatch.setattr("fusestep.state.conversion._MOST_ELEMENTS_AT_ONCE", 1000)
    assert_same_bits(snapshot(fusestep.from_optimizer(second, state_format="int8")), snapshot(whole))


@pytest.mark.parametrize("make", [bitsandbytes, from_package("optimi.AdamW", dtype=torch.bfloat16)])
def test_running_out_of_memory_loses_nothing(make, monkeypatch):
    train(old := make(), twin := make())
    calls, convert = [], Converter.convert

    def fail_once(*args, **kwargs):
        calls.append(None)
        if len(calls) == 3:
            raise MemoryError
        return convert(*args, **kwargs)

    monkeypatch.setattr(Converter, "convert", fail_once)
    with pytest.raises(MemoryError):
        fusestep.from_optimizer(old)
    with pytest.raises(RuntimeError, match="call it again"):
        old.step()
    assert_same_bits(snapshot(fusestep.from_optimizer(old)), snapshot(fusestep.from_optimizer(twin)))


def test_one_of_ours_changes_its_formats_as_loading_does():
    train(old := adamw(fusestep.AdamW, torch.bfloat16, ema_decay=0.9, max_grad_norm=1.0))
    loaded = fusestep.AdamW(copy.deepcopy(old).param_groups, state_format="int8")
    loaded.load_state_dict(old.state_dict())
    ours = fusestep.from_optimizer(old, state_format="int8")
    train(ours, loaded, start=3)
    assert_same_bits(snapshot(ours), snapshot(loaded))


def test_another_class_gets_the_hidden_bits_and_no_other_state():
    train(old := from_package("optimi.AdamW", dtype=torch.bfloat16)())
    wanted = [param.float() + old.state[param]["kahan_comp"] for param in params_of(old)]
    ours = fusestep.from_optimizer(old, fusestep.Lion)
    assert_close(map(ours.master_weight, params_of(ours)), wanted, 1e-5)
    assert not any(entry["exp_avg"].any() for entry in ours.state.values())


def _on_shards(path, dtype, options):
    def make():
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(128, 129 if "torch.optim" in path else 128, dtype=dtype))
        return model, oracles._from_package(*path.rsplit(".", 1))(model.parameters(), lr=0.01, **options)

    def run(model, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            model(torch.randn(8, 128, dtype=dtype)).float().square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    with pytest.MonkeyPatch.context() as patch, torch.compiler.set_stance("force_eager"):
        if "flashoptim" in path:
            flashoptim_on_cpu.interpret(patch)
        (model, theirs), (twin, old) = make(), make()
        run(model, theirs, range(3))
        run(twin, old, range(3))
        start = model.weight.full_tensor().float()
        run(model, theirs, [3])
        run(twin, fusestep.from_optimizer(old, state_format="fp32"), [3])
    wanted, found = (each.weight.full_tensor().float() for each in (model, twin))
    assert (found - wanted).norm() < 5e-3 * (wanted - start).norm()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks use gloo")
@pytest.mark.parametrize(
    ("path", "dtype", "options"),
    [
        ("torch.optim.AdamW", torch.float32, {}),
        ("torchao.optim.AdamW8bit", torch.float32, {}),
        ("flashoptim.FlashAdamW", torch.bfloat16, {"fused": False}),
    ],
    ids=str,
)
def test_on_shards(on_ranks, path, dtype, options):
    pytest.importorskip(path.rpartition(".")[0])
    on_ranks(2, _on_shards, path, dtype, options)
