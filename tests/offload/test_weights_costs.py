"""What offloaded weights copy and hold."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch

import fusestep
from fusestep.offload.prefetcher import BLOCKS_ON_DEVICE
from tests.support.blocks import Model, optimizers, pair, tokens, train
from tests.support.offloaded import DEVICE
from tests.support.table import BY_NAME

COUNT = 10


@pytest.fixture
def copied(link, monkeypatch):
    """The bytes that each stream has been asked to copy."""
    counts, copies = dict.fromkeys(("ahead", "inward", "outward"), 0), link.copies

    def counted(stream, pairs):
        name = next(name for name in counts if getattr(link, name) is stream)
        counts[name] += sum(target.nbytes for target, _ in pairs)
        return copies(stream, pairs)

    monkeypatch.setattr(link, "copies", counted)
    return counts


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("name", ["adamw", "adafactor_hf", "frozen"])
def test_in_backward_a_weight_comes_twice_and_goes_back_once(name, reentrant, copied):
    model = fusestep.offload_weights(Model(count=COUNT).bfloat16(), DEVICE)
    model.reentrant = reentrant
    model.blocks.requires_grad_(name != "frozen")
    train(model, BY_NAME.get(name, BY_NAME["sgd"]).build(model.parameters(), weight_format="stochastic"), [0])
    block = sum(param.nbytes for param in model.blocks[0].parameters())
    wanted = {
        "ahead": (2 * COUNT - BLOCKS_ON_DEVICE) * block,
        "inward": 0,
        "outward": 0 if name == "frozen" else COUNT * block,
    }
    assert copied == wanted


@pytest.mark.parametrize("reentrant", [None, False])
@pytest.mark.parametrize("casts", [False, True])
def test_few_blocks_are_on_the_device_at_once(casts, reentrant, link):
    model = fusestep.offload_weights(Model(count=COUNT), DEVICE)
    model.reentrant = reentrant
    storages, most = [], [0]

    def note(layer, inputs):
        storages.append(weakref.ref(layer.weight.untyped_storage()))
        if casts:
            with fusestep.torch_compat.seen_tensors() as seen:
                torch.nn.functional.linear(inputs[0], layer.weight)
            storages.extend(weakref.ref(t.untyped_storage()) for t in seen if t.shape == layer.weight.shape)
        if DEVICE == "cpu":
            link.wait()  # a copy that is still to come holds its tensors
        most[0] = max(most[0], len({id(each()) for each in storages if each() is not None and each().nbytes()}))

    for block in model.blocks:
        block.up.register_forward_pre_hook(note)
    optimizer = fusestep.AdamW(model.parameters())
    train(model, optimizer, [0], context=lambda: torch.autocast(DEVICE, torch.bfloat16, enabled=casts))
    assert 0 < most[0] <= BLOCKS_ON_DEVICE * (1 + casts)
    assert not any(each() is not None and each().nbytes() for each in storages)


def test_a_recomputation_frees_its_activations_at_once(link):
    model = fusestep.offload_weights(Model(), DEVICE)
    model.reentrant = False
    inputs = []
    for block in model.blocks:
        block.norm.register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    gc.disable()
    try:
        model(tokens(0)).backward()
        assert [each() is None for each in inputs] == [True] * 12
    finally:
        gc.enable()


def test_deleting_the_model_frees_its_weights_at_once(link):
    models = pair(Model())
    both = optimizers(models)
    train(models[0], both[0])
    models[0](tokens(0))
    link.wait()
    weight = weakref.ref(models[0].blocks[0].up.weight.untyped_storage())
    gc.collect()
    del both
    gc.collect()  # an optimizer has cycles of its own
    del models
    assert weight() is None


_LOADING = """
import resource, torch, fusestep
from tests.support.delayed_link import offloading
torch.ones(2**23).sum()  # freeing this raises glibc's threshold, so that the weights go on its heap
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(64)))
pins_the_heap = bytearray(2**20)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with offloading("cpu"):
    fusestep.offload_weights(model, "cpu")
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**18)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's units")
def test_the_host_never_holds_the_model_twice():
    share = subprocess.run([sys.executable, "-c", _LOADING], capture_output=True, text=True, check=True).stdout
    assert float(share) < 0.15
