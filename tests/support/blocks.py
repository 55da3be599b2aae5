"""A small model of repeated blocks, with its weights offloaded and with them on the device."""

import copy
from contextlib import nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusestep
from tests.support.offloaded import DEVICE
from tests.support.table import ADAMW, assert_same_bits, bits, snapshot

WIDTH, VOCABULARY = 32, 50


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 80), nn.Linear(80, WIDTH, bias=False)
        self.dropout, self.gain = nn.Dropout(dropout), nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.full((WIDTH,), 0.1))

    def mlp(self, x):
        return self.down(self.dropout(self.up(self.norm(x)).tanh()))

    def forward(self, x):
        return x + self.gain * self.mlp(x) + self.shift


class Model(nn.Module):
    def __init__(self, block=Block, count=6, **options):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(block(**options) for _ in range(count))
        self.order, self.reentrant = range(count), None

    def forward(self, tokens):
        x = self.embed(tokens)
        for index in self.order:
            block = self.blocks[index]
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x).float().logsumexp(-1).mean()


def pair(model, **options):
    """Returns the model with its weights offloaded, and a copy with them on the device."""
    resident = copy.deepcopy(model).to(DEVICE)
    return fusestep.offload_weights(model, DEVICE, **options), resident


def tokens(step):
    # None comes twice, or a GPU would add up the embedding's gradient in any order.
    return torch.randperm(VOCABULARY, generator=torch.Generator().manual_seed(step))[:24].view(2, -1).to(DEVICE)


def train(model, optimizer, steps=range(3), in_backward=True, micro_batches=1, context=nullcontext, before=None):
    losses = []
    for step in steps:
        torch.manual_seed(step)
        if before:
            before(model, step)
        for left in reversed(range(micro_batches)):
            with context():
                loss = model(tokens(10 * step + left))
            with optimizer.step_in_backward() if in_backward and not left else nullcontext():
                loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        model.zero_grad()
    return list(map(bits, losses))


def optimizers(models, algorithm=ADAMW, offload="state", **options):
    return [
        algorithm.build(models[0].parameters(), offload=offload, **options),
        algorithm.build(models[1].parameters(), **options),
    ]


def assert_trains_alike(models, both=None, **options):
    both = both or optimizers(models)
    start = snapshot(both[1])
    found, wanted = (train(model, optimizer, **options) for model, optimizer in zip(models, both, strict=True))
    weights = list(map(bits, models[0].parameters()))  # with no call of ours that could wait for the copies
    assert found == wanted
    assert weights == list(map(bits, models[1].parameters()))
    assert_same_bits(*map(snapshot, both))
    assert snapshot(both[1]) != start
    assert all(param.isfinite().all() for param in models[1].parameters())
