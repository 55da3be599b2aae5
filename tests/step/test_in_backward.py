"""The step inside backward gives the bits of an ordinary step, or is refused."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusestep
from tests.support.delayed_link import offloading
from tests.support.interruptions import at_each_line, by_parameter, interrupt
from tests.support.table import (
    ALGORITHMS,
    BY_NAME,
    FORMATS,
    NATIVE,
    assert_close,
    assert_same_bits,
    params_of,
    snapshot,
)

DEVICE = NATIVE[-1].device


class Model(nn.Module):
    """With a tied head, a frozen layer and an unused one."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.unused, self.frozen = nn.Embedding(40, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(8))
        self.frozen.requires_grad_(False)
        self.to(DEVICE, dtype)

    def forward(self, step, order=range(8), reentrant=None):
        x = self.frozen(self.table(torch.arange(step, step + 8, device=DEVICE)))
        for block in map(self.blocks.__getitem__, order):
            x = x + (block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant))
        return (x @ self.table.weight.T).float().logsumexp(1).mean()


def pair(algorithm=BY_NAME["adamw"], dtype=torch.float32, offload=None, **options):
    models = Model(dtype), Model(dtype)
    return models, [
        algorithm.build(m.parameters(), offload=o, **options) for m, o in zip(models, (offload, None), strict=True)
    ]


def step_both(models, optimizers, step, grad_scale=None, **forward):
    with optimizers[0].step_in_backward(grad_scale=grad_scale):
        models[0](step, **forward).backward()
    models[1](step, **forward).backward()
    optimizers[1].step(grad_scale=grad_scale), optimizers[1].zero_grad()
    assert all(param.grad is None for param in models[0].parameters())
    assert_same_bits(*map(snapshot, optimizers))


@pytest.mark.turn(3)
@pytest.mark.parametrize("algorithm", [each for each in ALGORITHMS if each.name != "prodigy"], ids=str)
def test_every_algorithm(algorithm):
    both = pair(algorithm, torch.bfloat16, **FORMATS[2].options)
    for step in range(2):
        step_both(*both, step)


@pytest.mark.parametrize("offload", [None, "state", "all"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_any_order_checkpointing_accumulation_and_local_clips(reentrant, offload):
    options = {"max_tensor_grad_norm": 0.1, "max_grad_value": 0.05, "max_grad_norm": math.inf, "ema_decay": 0.5}
    with offloading(DEVICE):
        models, optimizers = pair(offload=offload, **options)
        for step, order in enumerate([range(8), [3, 7, 0, 5], range(7, -1, -1), [6, 1, 4, 2, 0]]):
            if step % 2:
                for model in models:
                    model(20, [2, 3]).backward()
            step_both(models, optimizers, step, grad_scale=2, order=order, reentrant=reentrant)
            assert_close([optimizers[0].grad_norm], [optimizers[1].grad_norm], 1e-12)


@pytest.mark.parametrize("order", [range(8), [0, 2, 4, 6, 1, 3, 5, 7]])
def test_gradients_are_freed_as_backward_goes(order):
    model, held = Model(), []
    for block in model.blocks:
        block.register_parameter("spare", nn.Parameter(torch.zeros(1, device=DEVICE)))
        block[0].weight.register_hook(lambda _: held.append(sum(p.grad is not None for p in model.parameters())))
    with fusestep.AdamW(model.parameters()).step_in_backward():
        model(0, order).backward()
    assert len(held) == 8 and max(held) <= 7


@pytest.mark.parametrize("steps_before", [0, 1])
def test_parameters_that_share_memory_wait_for_the_end(steps_before):
    models, optimizers = pair(BY_NAME["sgd"])
    for step in range(steps_before):
        step_both(models, optimizers, step)
    for model in models:
        model.blocks[6][0].weight.data = model.blocks[1][0].weight.data
    step_both(models, optimizers, 0)


def test_clearing_the_gradients_inside_raises():
    model = nn.ParameterList([torch.ones(size, device=DEVICE) for size in (1, 1, 100)])
    with pytest.raises(RuntimeError, match="cleared inside"), fusestep.SGD(model.parameters()).step_in_backward():
        model[0].sum().backward()
        model.zero_grad()


@pytest.mark.filterwarnings("ignore:fusestep. this model is compiled whole")
def test_muon_and_a_compiled_model():
    models = Model(), Model()
    optimizers = [fusestep.Muon(fusestep.muon_groups(model, head=())) for model in models]
    compiled = torch.compile(models[0], backend="aot_eager")
    for step in range(2):
        with optimizers[0].step_in_backward():
            compiled(0).backward()
        models[1](0).backward(), optimizers[1].step(), optimizers[1].zero_grad()
        assert_close(*map(params_of, optimizers), 1e-4 * (1 + step))


def test_hooks_and_schedulers_see_one_step_and_a_later_step_says_nothing():
    model, calls = Model(), []
    ours = fusestep.AdamW(model.parameters(), max_grad_norm=math.inf)
    (
        ours.register_step_pre_hook(lambda *_: calls.append("pre")),
        ours.register_step_post_hook(lambda *_: calls.append("post")),
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(ours, 0.5)
    with warnings.catch_warnings(action="error"):
        with ours.step_in_backward():
            model(0).backward()
        scheduler.step()
        before = snapshot(ours)
        ours.step()
    assert calls == ["pre", "post"] and ours.grad_norm > 0
    assert_same_bits(snapshot(ours), before)
    model(0).backward(), ours.step()
    assert len(calls) == 4 and ours.state[model.table.weight]["step"] == 2

    def closure():
        with ours.step_in_backward():
            model(0).backward()

    ours.step(closure), closure(), ours.step(lambda: model(0).backward())
    assert calls == ["pre", "post"] * 5 and ours.state[model.table.weight]["step"] == 5


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("AdamW", {"max_grad_norm": 1}, "max_grad_norm needs them all.*max_grad_spike"),
        ("AdamW", {"skip_nonfinite": True}, "skip_nonfinite=True needs them all.*skip_nonfinite='tensor'"),
        ("Lamb", {}, "max_grad_norm needs them all"),
        ("Prodigy", {}, "Prodigy's sum over all parameters"),
    ],
)
def test_what_needs_all_gradients_is_refused(name, options, message):
    ours = getattr(fusestep, name)(Model().parameters(), **options)
    with pytest.raises(ValueError, match=message), ours.step_in_backward():
        pytest.fail("the block has begun")


def test_a_grad_scaler_is_refused():
    model, scaler = Model(), torch.amp.GradScaler(DEVICE)
    ours = fusestep.AdamW(model.parameters())
    before = snapshot(ours)
    with pytest.raises(RuntimeError, match="cannot work with a GradScaler"), ours.step_in_backward():
        (scaler.scale(model(0)) / 2).backward()
    assert_same_bits(snapshot(ours), before)
    for factor, options in ((1000, {}), (torch.tensor(20.0), {}), (torch.tensor(1000.0), {"grad_scale": 1})):
        ours = fusestep.AdamW(model.parameters())
        with ours.step_in_backward(**options):
            (model(0) * factor).backward()
        assert ours.state


@pytest.mark.parametrize("how", ["two passes", "reentrant", "step", "nested"])
def test_a_second_gradient_or_step_inside_raises(how):
    model = Model()
    ours = fusestep.AdamW(model.parameters())
    with pytest.raises(RuntimeError, match=r"second gradient|whole step"), ours.step_in_backward():
        if how == "reentrant":
            model(0, [0, *range(8)], reentrant=True).backward()
        else:
            model(0).backward()
        if how == "nested":
            ours.step_in_backward().__enter__()
        if how == "step":
            ours.step()
        else:
            model(1).backward()


@pytest.mark.parametrize("offload", [None, "state"])
def test_an_exception_leaves_nothing_armed(offload):
    def fail(_):
        raise torch.OutOfMemoryError

    with offloading(DEVICE):
        models, (ours, plain) = pair(offload=offload)
        hook = models[0].blocks[3][0].weight.register_hook(fail)
        with pytest.raises(torch.OutOfMemoryError, match="the step was partial"), ours.step_in_backward():
            models[0](0).backward()
        hook.remove()
        assert 0 < len(ours.state) < 16 and all(param.grad is None for param in models[0].parameters())
        models[1].load_state_dict(models[0].state_dict()), plain.load_state_dict(ours.state_dict())
        for model in models:
            model(5).backward()
        assert_same_bits(snapshot(ours), snapshot(plain))
        step_both(models, (ours, plain), 1)


def test_an_interruption_at_each_line_splits_no_parameter():
    def start():
        params = [nn.Parameter(torch.full((3,), 1.0 + index)) for index in range(2)]
        step(ours := fusestep.SGD(params, momentum=0.5))
        return ours

    def step(optimizer):
        with optimizer.step_in_backward():
            sum(param.square().sum() for param in params_of(optimizer)).backward()

    reference, outcomes = start(), []
    for _ in range(3):
        outcomes.append(by_parameter(reference)), step(reference)
    for run in at_each_line(interrupt, step):
        run(ours := start())
        done = [[each[index] for each in outcomes].index(found) for index, found in enumerate(by_parameter(ours))]
        ours.zero_grad()  # if it came before any gradient was seen, they are still there
        step(ours)
        assert by_parameter(ours) == [outcomes[count + 1][index] for index, count in enumerate(done)]


def test_a_model_that_is_compiled_whole_is_told_to_compile_each_block():
    whole, by_block = Model(), Model()
    for block in by_block.blocks:
        block.compile(backend="aot_eager")
    with warnings.catch_warnings(action="error"), fusestep.SGD(by_block.parameters()).step_in_backward():
        by_block(0).backward()
    with pytest.warns(UserWarning, match="Compile each block"), fusestep.SGD(whole.parameters()).step_in_backward():
        torch.compile(whole, backend="aot_eager")(0).backward()


@pytest.mark.filterwarnings("ignore:fusestep. this model is compiled whole")
@pytest.mark.parametrize("offload", [None, "all"])
def test_the_block_is_opaque_to_the_compiler(offload, monkeypatch):
    def train(step):
        with optimizers[0].step_in_backward():
            models[0](step).backward()

    torch._dynamo.reset()
    compile_frame, files = torch._dynamo.convert_frame._compile, []

    def watched(code, *args, **kwargs):
        files.append(code.co_filename)
        return compile_frame(code, *args, **kwargs)

    monkeypatch.setattr(torch._dynamo.convert_frame, "_compile", watched)
    with offloading(DEVICE):
        models, optimizers = pair(offload=offload)
        for _ in range(2):
            torch.compile(train, backend="eager")(0)
            models[1](0).backward(), optimizers[1].step(), optimizers[1].zero_grad()
        assert_same_bits(*map(snapshot, optimizers))
    assert __file__ in files and not [file for file in files if file.startswith(fusestep.__path__[0])]


def test_a_subclass_with_its_own_step_is_refused():
    class Clipping(fusestep.SGD):
        def step(self, closure=None):
            nn.utils.clip_grad_norm_(params_of(self), 1)
            return super().step(closure)

    class Inheriting(Clipping):
        pass

    with pytest.raises(RuntimeError, match=r"bypass Inheriting's own step"):
        Inheriting(Model().parameters()).step_in_backward().__enter__()


@pytest.mark.parametrize("what", ["ema_weights", "load_state_dict"])
def test_what_a_step_guards_against_is_refused_inside_the_block_too(what):
    models, (ours, _) = both = pair(ema_decay=0.5)
    step_both(*both, 0)
    before = snapshot(ours)
    with pytest.raises(RuntimeError, match=r"inside ema_weights|out of its block"), ours.step_in_backward():
        if what == "load_state_dict":
            ours.load_state_dict(ours.state_dict())
        with ours.ema_weights():
            models[0](1).backward()
    assert_same_bits(snapshot(ours), before)


def test_looking_for_a_grad_scaler_unpacks_no_offloaded_activation():
    model, packed = Model(), {}

    def pack(tensor):
        packed[key := object()] = tensor
        return key

    ours = fusestep.SGD(model.parameters())
    with ours.step_in_backward(), torch.autograd.graph.saved_tensors_hooks(pack, packed.pop):
        (model.table.weight[0] * torch.ones(32, device=DEVICE)).sum().backward()
    assert not torch.equal(model.table.weight, Model().table.weight)
