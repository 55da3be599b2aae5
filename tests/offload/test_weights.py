"""With its weights offloaded, a model trains to the same bits."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusestep
from tests.support.blocks import WIDTH, Block, Model, assert_trains_alike, optimizers, pair, tokens, train
from tests.support.offloaded import DEVICE
from tests.support.table import BY_NAME, FORMATS, assert_same_bits, bits, every_algorithm, needs_gpu, snapshot

pytestmark = pytest.mark.usefixtures("link")
both_steps = pytest.mark.parametrize("in_backward", [True, False], ids=["in_backward", "ordinary"])
autocast = partial(torch.autocast, DEVICE, torch.bfloat16)


@both_steps
@pytest.mark.parametrize("formats", FORMATS[:4], ids=str)
@every_algorithm
def test_every_class_and_format(algorithm, formats, in_backward):
    models = pair(Model(count=2).to(formats.dtype))
    both = optimizers(models, algorithm, **formats.options)
    assert_trains_alike(models, both, in_backward=in_backward and algorithm.name != "prodigy")


@both_steps
@pytest.mark.parametrize("offload", [None, "all"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_each_kind_of_kernel_with_the_state_anywhere(backend, offload, in_backward):
    models = pair(Model(count=2).bfloat16())
    both = optimizers(models, offload=offload, backend=backend, weight_format="stochastic", state_format="int8")
    assert_trains_alike(models, both, in_backward=in_backward, steps=range(2))


def test_muon():
    models = pair(Model())
    both = [fusestep.Muon(fusestep.muon_groups(model), offload="state") for model in models]
    assert_trains_alike(models, both, in_backward=False)


@both_steps
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("context", [torch.enable_grad, autocast], ids=["plain", "autocast"])
def test_checkpointing_dropout_and_autocast(context, reentrant, in_backward):
    model = Model(dropout=0.2)
    model.reentrant = reentrant
    assert_trains_alike(pair(model), in_backward=in_backward, context=context)


@both_steps
def test_micro_batches_with_a_global_clip(in_backward):
    models = pair(Model().bfloat16())
    both = optimizers(models, max_grad_norm=float("inf") if in_backward else 0.01)
    assert_trains_alike(models, both, in_backward=in_backward, micro_batches=3)
    assert both[0].grad_norm == both[1].grad_norm > 0.01


@settings(max_examples=12)
@given(
    orders=st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=9), min_size=3, max_size=3),
    reentrant=st.sampled_from([None, False]),
    context=st.sampled_from([torch.enable_grad, autocast]),
    in_backward=st.booleans(),
    keep=st.integers(0, 2),
)
def test_blocks_that_are_skipped_repeated_or_out_of_order(orders, reentrant, context, in_backward, keep):
    torch.manual_seed(0)
    model = Model()
    model.reentrant = reentrant

    def choose(model, step):
        model.order = orders[step]

    assert_trains_alike(pair(model, keep=keep), in_backward=in_backward, context=context, before=choose)


@both_steps
def test_tied_and_frozen_weights(in_backward):
    model = Model()
    model.head.weight = model.embed.weight
    model.blocks[4].up.weight = model.blocks[0].up.weight
    model.blocks[2].norm = model.blocks[1].norm
    model.blocks[5].norm.bias = model.outside = nn.Parameter(torch.ones(WIDTH))
    model.blocks[3].requires_grad_(False)
    models = pair(model)
    assert model.outside.device.type == DEVICE

    def unfreeze(model, step):
        model.blocks[3].up.requires_grad_(step == 2)

    assert_trains_alike(models, in_backward=in_backward, before=unfreeze)


class CheckpointsInside(Block):
    def forward(self, x):
        return x + checkpoint(lambda x: self.gain * self.mlp(x), x, use_reentrant=False)


class KeepsItsWeight(Block):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.weight = weight
            return x * weight

        @staticmethod
        def backward(context, grad):
            return grad * context.weight, None

    def forward(self, x):
        return self.Scale.apply(super().forward(x), self.frozen)

    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.rand(WIDTH) + 0.5, requires_grad=False)


class EditsItsWeight(Block):
    def forward(self, x):
        with torch.no_grad():
            self.up.weight.clamp_(-0.1, 0.1)
        return super().forward(x)


class Convolves(Block):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):  # whose sums come in any order
            return super().forward(x + self.conv(x.reshape(2, 4, -1, 8)).reshape(x.shape))


@both_steps
@pytest.mark.parametrize("block", [CheckpointsInside, KeepsItsWeight, EditsItsWeight, Convolves])
def test_unusual_blocks(block, in_backward):
    assert_trains_alike(pair(Model(block)), in_backward=in_backward)


class WithASideLoss(Model):
    """Backward enters the blocks through tensors that they do not return."""

    class Block(Block):
        def forward(self, x):
            self.side_loss = self.up(x).square().mean()
            return super().forward(x)

    def forward(self, tokens):
        super().forward(tokens)
        return sum(block.side_loss for block in self.blocks[::2])


class InSegments(Model):
    def forward(self, tokens):
        def policy(context, operation, *args, **kwargs):
            saves = operation in (torch.ops.aten.mm.default, torch.ops.aten.empty_strided.default)
            return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

        x, contexts = self.embed(tokens), partial(create_selective_checkpoint_contexts, policy)
        x = checkpoint(nn.Sequential(*self.blocks[:5]), x, use_reentrant=False)
        return self.head(checkpoint(self.blocks[5], x, use_reentrant=False, context_fn=contexts)).square().mean()


@both_steps
@pytest.mark.parametrize("make", [partial(WithASideLoss, WithASideLoss.Block), InSegments], ids=["side", "segments"])
def test_unusual_models(make, in_backward):
    assert_trains_alike(pair(make()), in_backward=in_backward)


def compiled_repeatably(graph, inputs):
    """Otherwise each compilation times its sums, and may choose another order, for a resident model too."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    # As torch.compile passes its `options`. Set in the config, `deterministic` is undone after the first frame.
    options = {"deterministic": True} if hasattr(config, "deterministic") else {"triton.autotune_pointwise": False}
    return compile_fx(graph, inputs, config_patches=options)


def operations(graph):
    """Returns what a graph computes, whatever the names and the order of its inputs."""
    numbers = {}

    def described(node):
        tensor, marks = node.meta["example_value"], node.meta.get("tensor_dict")  # which say if it is static
        kind = isinstance(tensor, nn.Parameter), tensor.requires_grad, tensor.dtype, tensor.shape, tensor.stride()
        return numbers.setdefault(node, len(numbers)), kind, marks

    nodes = [node for node in graph.graph.nodes if node.op != "placeholder"]
    return [(node.target, torch.fx.map_arg((node.args, node.kwargs), described)) for node in nodes]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("how", ["method", "wrapper"])
def test_compiled_blocks(how, when):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(operations(graph))
        return (compiled_repeatably if DEVICE == "cuda" else torch._dynamo.lookup_backend("aot_eager"))(graph, inputs)

    def compile_blocks(model):
        for index, block in enumerate(model.blocks):
            if how == "method":
                block.compile(backend=backend)
            else:
                model.blocks[index] = torch.compile(block, backend=backend)

    model = Model()
    model.reentrant = False
    resident = copy.deepcopy(model).to(DEVICE)
    steps = [compile_blocks, partial(fusestep.offload_weights, device=DEVICE)]
    for step in steps if when == "before" else reversed(steps):
        step(model)
    model(tokens(0))
    assert len(graphs) == 1 and "tanh" in dict(graphs[0])
    compile_blocks(resident)
    assert_trains_alike((model, resident))
    assert len(graphs) <= 2 and graphs[0] == graphs[-1]


def test_forwards_with_no_backward_and_edits_between():
    def interlude(model, step):
        for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            with mode():
                model(tokens(99))
            for block in model.blocks:
                block.down.weight.data.mul_(0.5)  # which no version counter sees
        x = model.embed(tokens(99))
        for block in model.blocks:
            block.gain.data.add_(0.25)
            x = block(x)
        seen.append(bits(x))

    seen = []
    assert_trains_alike(pair(Model()), before=interlude)
    assert seen[:3] == seen[3:]


def test_the_parameters_hooks_run():
    models = pair(Model())
    norms = [[], []]
    for model, own in zip(models, norms, strict=True):
        model.blocks[1].up.weight.register_hook(lambda grad: grad * (grad > 0))
        model.blocks[1].gain.register_post_accumulate_grad_hook(lambda p, own=own: own.append(p.grad.norm().item()))
    assert_trains_alike(models, in_backward=False)
    assert norms[0] == pytest.approx(norms[1]) and len(norms[0]) == 3


def test_another_optimizer_gets_ordinary_gradients():
    models = pair(Model())
    for model in models:
        for step in range(2):
            model(tokens(step)).backward()
    assert [bits(p.grad) for p in models[0].parameters()] == [bits(p.grad) for p in models[1].parameters()]
    assert all(param.grad.is_cpu for param in models[0].blocks.parameters())


@both_steps
def test_an_optimizer_that_was_made_first(in_backward):
    model = Model()
    resident = copy.deepcopy(model).to(DEVICE)
    both = optimizers((model, resident))
    assert_trains_alike((fusestep.offload_weights(model, DEVICE), resident), both, in_backward=in_backward)


@pytest.mark.parametrize("name", ["adamw", "schedule_free"])
def test_checkpoints_move_between_offloaded_and_not(name):
    def make():
        models = pair(Model().bfloat16())
        return models, optimizers(models, BY_NAME[name], state_format="int8", ema_decay=0.9)

    models, both = make()
    assert_trains_alike(models, both)
    files = [io.BytesIO(), io.BytesIO()]
    for model, optimizer, file in zip(models, both, files, strict=True):
        for mode in ("eval", "train"):
            getattr(optimizer, mode, lambda: None)()
        torch.save([model.state_dict(), optimizer.state_dict()], file)
    resumed, its_own = make()
    for model, optimizer, file in zip(resumed, its_own, reversed(files), strict=True):
        weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for each in ((models, both), (resumed, its_own)):
        assert_trains_alike(*each, steps=range(3, 5))
    assert_same_bits(snapshot(its_own[0]), snapshot(both[1]))
    with both[0].ema_weights(), both[1].ema_weights():
        assert bits(models[0](tokens(0))) == bits(models[1](tokens(0)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_offloaded_too_and_independent(duplicate, link):
    original, resident = pair(Model())
    before = list(map(bits, original.parameters()))
    assert_trains_alike((twin := duplicate(original), resident))
    assert list(map(bits, original.parameters())) == before
    assert all(map(link.is_pinned, twin.blocks.parameters()))


def test_casting_and_assigning_weights_afterwards():
    models = pair(Model())
    new = Model().bfloat16().state_dict()
    for model in models:
        model.to(DEVICE, torch.bfloat16)
        model.blocks[2].up.load_state_dict(
            {key: new[f"blocks.2.up.{key}"].clone() for key in ("weight", "bias")}, assign=True
        )
        model.to(DEVICE)
    assert all(param.is_cpu for param in models[0].blocks.parameters())
    assert_trains_alike(models)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward", "in_backward"])
def test_the_step_after_an_exception_is_right(where, error, link):
    def fail(*args):
        raise error

    models = pair(Model())
    both = optimizers(models)
    for model, optimizer in zip(models, both, strict=True):
        train(model, optimizer, [0])
        layer = model.blocks[3].up
        handle = layer.register_forward_hook(fail) if where == "forward" else layer.register_full_backward_hook(fail)
        with pytest.raises(error):
            train(model, optimizer, [1], in_backward=where == "in_backward")
        handle.remove()
        model.zero_grad()
        if DEVICE == "cpu" and model is models[0]:
            assert not link.ahead.queue
            assert not any("weight" in vars(module) for module in model.modules())
            assert where == "backward" or not (link.inward.queue or link.outward.queue)
    assert_trains_alike(models, both, steps=range(2, 4))


def test_a_weight_that_changed_since_the_forward_is_an_error():
    for model in pair(Model()):
        loss = model(tokens(0))
        with torch.no_grad():
            model.blocks[0].down.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@needs_gpu
@both_steps
@pytest.mark.parametrize("slow", ["inward", "outward", "ahead", "kernels"])
def test_with_one_stream_slowed(slow, in_backward, link, monkeypatch):
    copies = link.copies

    def slowed(stream, pairs):
        calls = copies(stream, pairs)
        sleeps = [partial(torch.cuda._sleep, 300_000)] if stream is getattr(link, slow, None) else []
        return [calls[0], *sleeps, *calls[1:]]

    monkeypatch.setattr(link, "copies", slowed)
    model = Model(count=8).bfloat16()
    model.reentrant = False
    if slow == "kernels":
        for block in model.blocks:
            block.norm.register_forward_hook(lambda *_: torch.cuda._sleep(10_000_000))
    assert_trains_alike(pair(model), in_backward=in_backward, micro_batches=2)
