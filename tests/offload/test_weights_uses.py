"""Offloaded weights under the rarer uses of autograd, of modules and of the optimizer."""

import copy
import gc
import pickle
import sys
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import fusestep
from fusestep.offload import methods, prefetcher
from fusestep.offload.weights import host_weight
from tests.support.blocks import WIDTH, Block, Model, assert_trains_alike, optimizers, pair, tokens, train
from tests.support.delayed_link import offloading
from tests.support.offloaded import DEVICE
from tests.support.table import bits, needs_gpu

pytestmark = pytest.mark.usefixtures("link")
autocast = partial(torch.autocast, DEVICE, torch.bfloat16)


def weights(model):
    return list(map(bits, model.parameters()))


def test_backward_with_inputs():
    models = pair(Model())
    for model, optimizer in zip(models, optimizers(models), strict=True):
        before = weights(model)
        model(tokens(0)).backward(inputs=[model.blocks[1].up.weight, model.head.bias])
        optimizer.step()
        assert sum(old != new for old, new in zip(before, weights(model), strict=True)) == 2
    assert weights(models[0]) == weights(models[1])


def test_autograd_grad():
    found = []
    for model in pair(Model()):
        model.order, params = range(5), list(model.parameters())
        model.blocks[2].gain.register_hook(lambda grad: grad * 2)
        loss = model(tokens(0)) + model.blocks[1].gain.square()  # which uses the parameter itself too
        with pytest.raises(RuntimeError, match="allow_unused"):
            torch.autograd.grad(loss, params, retain_graph=True)
        grads = torch.autograd.grad(loss, params, allow_unused=True)
        assert all(p.grad is None and (g is None or g.device == p.device) for p, g in zip(params, grads, strict=True))
        found.append([grad if grad is None else bits(grad) for grad in grads])
    assert found[0] == found[1] and found[0].count(None) == 6


@pytest.mark.parametrize("context", [torch.enable_grad, autocast], ids=["plain", "autocast"])
def test_a_gradient_penalty(context):
    models = pair(Model())
    for model, optimizer in zip(models, optimizers(models), strict=True):
        with context():
            loss = model(tokens(0))
        (grad,) = torch.autograd.grad(loss, model.embed.weight, create_graph=True)
        (loss + grad.square().sum()).backward()
        optimizer.step()
    assert weights(models[0]) == weights(models[1])


class WritesThroughData(Block):
    def forward(self, x):
        self.up.weight.data.mul_(0.9)
        return super().forward(x)


class AssignsData(Block):
    def forward(self, x):
        self.up.weight.data = self.up.weight.data * 0.9
        return super().forward(x)


class ReplacesAParameter(Block):
    def forward(self, x):
        if self.gain.requires_grad:
            self.gain = nn.Parameter(self.gain * 2, requires_grad=False)
        return super().forward(x)


class TiesParameters(Block):
    def forward(self, x):
        self.norm.bias = self.norm.weight
        return super().forward(x)


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("block", [WritesThroughData, AssignsData, ReplacesAParameter, TiesParameters])
def test_a_forward_that_changes_its_weights(block, reentrant):
    model = Model(block)
    model.reentrant = reentrant
    assert_trains_alike(pair(model))


def test_a_forward_that_changes_a_weights_dtype_is_refused():
    model = fusestep.offload_weights(Model(), DEVICE)
    model.blocks[1].up.register_forward_hook(lambda layer, *_: setattr(layer.bias, "data", layer.bias.data.double()))
    with pytest.raises(RuntimeError, match="another shape or dtype"):
        model(tokens(0))


class ReturnsAWeight(Model):
    class Block(Block):
        def forward(self, x):
            return super().forward(x), self.norm.weight

    def forward(self, tokens):
        x, scales = self.embed(tokens), []
        for block in self.blocks:
            x, scale = block(x)
            scales.append(scale)
        return self.head(x * scales[0]).square().mean()


def test_a_block_that_returns_a_weight():
    assert_trains_alike(pair(ReturnsAWeight(ReturnsAWeight.Block)))


class CallsLayers(Model):
    def forward(self, tokens):
        x = self.blocks[4].norm(self.embed(tokens))
        for block in self.blocks:
            x = block(x)
        return self.blocks[0].up(x).float().square().mean()


@pytest.mark.parametrize("context", [torch.enable_grad, autocast], ids=["plain", "autocast"])
def test_a_model_that_calls_its_blocks_layers(context):
    models = pair(CallsLayers())
    assert_trains_alike(models, context=context)
    assert not any("forward" in vars(block.up) for block in models[0].blocks)


def test_an_edit_between_a_forward_with_no_backward_and_the_step():
    models = pair(Model())
    for model, optimizer in zip(models, optimizers(models), strict=True):
        model(tokens(0)).backward()
        model(tokens(1))
        model.blocks[-1].up.weight.data.mul_(0.5)
        optimizer.step()
    assert weights(models[0]) == weights(models[1])


def test_weights_that_are_computed_on_the_host_are_refused():
    model = fusestep.offload_weights(Model(), DEVICE)
    with pytest.raises(RuntimeError, match="functional_call"):
        torch.func.functional_call(model, {"blocks.1.gain": model.blocks[1].gain * 2}, tokens(0))


def test_another_optimizer_gets_sparse_gradients():
    models = pair(nn.ModuleList(nn.Embedding(50, 8, sparse=True) for _ in range(2)))
    for model in models:
        sum(table(tokens(0)).square().sum() for table in model).backward()
        assert model[0].weight.grad.is_sparse
    assert bits(models[0][0].weight.grad.to_dense()) == bits(models[1][0].weight.grad.to_dense())


def _zero_is_refused():
    with offloading("cpu"):
        model = fusestep.offload_weights(Model(), "cpu")
        for stage in (1, 2):
            with pytest.raises(RuntimeError, match="Zero cannot shard"):
                fusestep.Zero(model.parameters(), fusestep.AdamW, stage=stage)


def test_zero_is_refused(on_ranks):
    on_ranks(1, _zero_is_refused)


def test_share_memory_is_refused():
    model = fusestep.offload_weights(Model(), DEVICE)
    with pytest.raises(RuntimeError, match="pinned memory cannot be shared"):
        fusestep.AdamW(model.blocks.parameters()).share_memory()


def test_the_functional_forms_update_them_as_cpu_tensors():
    model = fusestep.offload_weights(Model(), DEVICE)
    model(tokens(0)).backward()
    params = list(model.blocks.parameters())
    plain, grads = [param.detach().clone() for param in params], [param.grad for param in params]
    before = list(map(bits, params))
    for each in (params, plain):
        options = dict(weight_decay=0.1, momentum=0.9, lr=0.1, dampening=0, nesterov=False, maximize=False)
        fusestep.functional.sgd(each, grads, [None] * len(each), **options)
    assert list(map(bits, params)) == list(map(bits, plain)) != before


def test_an_interruption_at_any_line_of_a_forward():
    model = Model(count=2)
    models = pair(model)
    files = {methods.__file__, prefetcher.__file__}

    def is_interrupted(lines):
        def trace(frame, event, _):
            nonlocal lines
            if event == "line":
                lines -= 1
                if lines == 0:
                    raise KeyboardInterrupt
            return trace if frame.f_code.co_filename in files else None

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            with torch.no_grad():
                model(tokens(0))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(earlier)
        return False

    lines = 1
    while is_interrupted(lines):
        assert not any({"weight", "forward"} & vars(block.up).keys() for block in model.blocks), lines
        for each in models:
            each.blocks[1].gain.data.add_(0.01)
        assert bits(models[0](tokens(0))) == bits(models[1](tokens(0))), lines
        lines += 7
    assert lines > 100


def test_a_grad_scaler_and_torchs_clip():
    models = pair(Model())
    start = weights(models[1])
    for model, optimizer in zip(models, optimizers(models), strict=True):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**30, backoff_factor=2.0**-22)
        for step in range(3):
            with torch.autocast(DEVICE, torch.float16):
                loss = model(tokens(step))
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1e6)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        assert scaler.get_scale() == 2.0**8  # only the first step overflowed
    assert weights(models[0]) == weights(models[1]) != start


class Recurrent(Block):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(self.lstm(x)[0])


@needs_gpu
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_cudnn_may_move_a_recurrent_layers_weights():
    assert_trains_alike(pair(Model(Recurrent)))


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_forward_with_other_weights_before_the_backward(reentrant, in_backward):
    models = pair(Model(count=8))
    for model, optimizer in zip(models, optimizers(models), strict=True):
        model.reentrant = reentrant
        for step in range(2):
            loss = model(tokens(step))
            teacher = {name: param.detach() / 2 for name, param in model.named_parameters()}
            with warnings.catch_warnings(action="ignore"):  # a reentrant checkpoint's, that nothing needs a gradient
                target = torch.func.functional_call(model, teacher, tokens(step))
            with optimizer.step_in_backward() if in_backward else nullcontext():
                (loss - target).square().backward()
            optimizer.step(), optimizer.zero_grad()
    assert weights(models[0]) == weights(models[1])
    assert not any(getattr(host_weight(param), "copy", None) is not None for param in models[0].parameters())


@pytest.mark.parametrize("context", [torch.enable_grad, autocast], ids=["plain", "autocast"])
def test_one_backward_through_two_sets_of_weights(context):
    found = []
    for model in pair(Model(count=8)):
        others = {name: (param.detach() / 2).requires_grad_() for name, param in model.named_parameters()}
        with context():
            loss = torch.func.functional_call(model, others, tokens(0)) * model(tokens(1))
        loss.backward()
        found.append([bits(each.grad) for each in (*others.values(), *model.parameters())])
    assert found[0] == found[1]


def test_weights_come_back_from_their_averages_after_a_forward_has_pinned_them():
    model, _ = pair(Model())
    train(model, optimizer := fusestep.AdamW(model.parameters(), 0.1, ema_decay=0.9))
    for param in model.parameters():
        param.data = param.data.clone()
    trained = weights(model)
    with optimizer.ema_weights(), torch.no_grad():
        model(tokens(0))
        assert weights(model) != trained
    assert weights(model) == trained


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_deep_model_keeps_few_blocks_on_the_device(duplicate):
    model = fusestep.offload_weights(Model(count=130), DEVICE)
    del model.blocks[3]
    gc.collect()
    model.order = range(129)
    (twin := duplicate(model))(tokens(0))
    on_device = [block for block in twin.blocks if host_weight(block.gain).copy is not None]
    assert len(on_device) == prefetcher.BLOCKS_ON_DEVICE
