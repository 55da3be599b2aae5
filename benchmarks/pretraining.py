"""One timed run of a GPT on the corpus. The weights are fp32, and it computes in bf16."""

from __future__ import annotations

import functools
import json
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import fusestep
from benchmarks import measure
from benchmarks.corpus import VOCABULARY, Corpus

WARM_UP, DECAY = 0.05, 0.7  # shares of the steps
VALIDATION_BATCHES, CURVE_BATCHES, CURVE_POINTS = 16, 2, 12
# The embedding and the head train alike in every run, so that only the hidden matrices' optimizer differs.
TABLES = {"lr": 0.004, "betas": (0.9, 0.95), "weight_decay": 0.0}
KEYWORDS = {"AdamW": {"betas": (0.9, 0.95)}, "Muon": {"adjust_lr_fn": "match_rms_adamw"}}


class Size(NamedTuple):
    layers: int
    width: int
    head_width: int = 128
    sequences: int = 64  # in a batch
    context: int = 1024

    def tokens(self, batches: int) -> int:
        """Returns how many tokens so many batches need. The last is only a target."""
        return batches * self.sequences * self.context + 1


SIZES = {"34M": Size(8, 512), "gpt2": Size(12, 768), "tiny": Size(1, 32, head_width=16, sequences=2, context=8)}


@dataclass(frozen=True)
class Run:
    optimizer: str
    lr: float
    steps: int
    seed: int
    size: str
    options: dict[str, Any] = field(default_factory=dict)
    """More keywords for the constructor. `adamw_lr` is the rate of the embedding and the head."""

    def __str__(self) -> str:
        settings = {"lr": self.lr, "steps": self.steps, "seed": self.seed, "size": self.size} | self.options
        return " ".join([self.optimizer, *(f"{key}={value}" for key, value in settings.items())])

    def keywords(self) -> dict[str, Any]:
        common = {"lr": self.lr, "weight_decay": 0.1, "max_grad_norm": 1.0, "adamw_lr": TABLES["lr"]}
        return common | KEYWORDS.get(self.optimizer, {}) | self.options


def _norm(x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # or some versions of torch return fp32
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair of an element in a head's first half and the same element in its second."""
    halves = x.unflatten(-1, (2, -1))
    return torch.addcmul(halves * cos, halves.flip(-2), sin).flatten(-2)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_width, width = size.head_width, size.width
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = _norm(x)
        q, k, v = (layer(normed).unflatten(-1, (-1, self.head_width)) for layer in (self.q, self.k, self.v))
        q, k = _rotated(_norm(q), cos, sin), _rotated(_norm(k), cos, sin)
        mixed = functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(_norm(x))))


class GPT(nn.Module):
    """It has rotary positions, QK norm, RMS norms without weights, and GPT-2's initialisation."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, size.width)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.head = nn.Linear(size.width, VOCABULARY, bias=False)
        for name, param in self.named_parameters():
            ends_a_branch = name.endswith((".o.weight", ".down.weight"))
            nn.init.normal_(param, std=0.02 / math.sqrt(2 * size.layers) if ends_a_branch else 0.02)
        frequencies = 10_000 ** -(torch.arange(0, size.head_width, 2) / size.head_width)
        angles = torch.outer(torch.arange(size.context), frequencies)[:, None, None]  # position, head, half, pair
        self.cos = nn.Buffer(torch.cat([angles.cos(), angles.cos()], dim=2).bfloat16())
        self.sin = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], dim=2).bfloat16())

    def logits(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            x = self.embedding(tokens).bfloat16()
            for block in self.blocks:
                x = block(x, self.cos, self.sin)
            return self.head(_norm(x)).float()

    def forward(self, batch: Tensor) -> Tensor:
        """Returns the loss of predicting each token from those before it."""
        return functional.cross_entropy(self.logits(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def build(run: Run, device: torch.device) -> tuple[GPT, torch.optim.Optimizer]:
    torch.manual_seed(run.seed)
    with device:
        model = GPT(SIZES[run.size])
    hidden, tables = fusestep.muon_groups(model)
    keywords = run.keywords()
    tables |= TABLES | {"lr": keywords.pop("adamw_lr")}
    if run.optimizer == "AdamW":
        del tables["algorithm"]
    return model, getattr(fusestep, run.optimizer)([hidden, tables], **keywords)


def rate_factor(step: int, steps: int) -> float:
    return min((step + 1) / (WARM_UP * steps), 1.0, (steps - step) / (DECAY * steps))


def sequences(tokens: Tensor, size: Size, batches: int) -> Tensor:
    """Returns the first tokens as rows. Each row's last target is the next one's first input."""
    return tokens[: size.tokens(batches)].long().unfold(0, size.context + 1, size.context)


@torch.no_grad()
def _mean_loss(model: GPT, rows: Tensor, size: Size) -> float:
    return torch.stack([model(batch) for batch in rows.split(size.sequences)]).mean().item()


@functools.cache
def _compile_kernels(optimizer_name: str, size_name: str, options: str, device: torch.device) -> None:
    """Trains a model that is thrown away, once for each kind of run."""
    size = SIZES[size_name]
    model, optimizer = build(Run(optimizer_name, 1e-3, 3, 0, size_name, json.loads(options)), device)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randint(VOCABULARY, (size.sequences, size.context + 1), device=device)).backward()
        optimizer.step()
    for _ in range(30):  # these are cheap, and reach whatever an optimizer does only on later steps
        optimizer.step()


def check(run: Run) -> None:
    """Raises whatever the optimizer's constructor has against the run's settings."""
    build(replace(run, size="tiny"), torch.device("cpu"))


def train(run: Run, corpus: Corpus, device: torch.device) -> dict[str, Any]:
    """Returns the validation loss, which is None if the run diverged, and the seconds that the steps took.

    Each point of its curve has the steps, the seconds, and the loss on a part of the validation tokens.
    """
    size = SIZES[run.size]
    _compile_kernels(run.optimizer, run.size, json.dumps(run.options), device)
    rows = sequences(corpus.training.to(device), size, run.steps)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(run.seed)).to(device)
    batches = rows[order].view(run.steps, size.sequences, -1)
    validation = sequences(corpus.validation.to(device), size, VALIDATION_BATCHES)
    model, optimizer = build(run, device)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, run.steps))

    done, seconds, curve = 0, 0.0, []
    for stop in sorted({math.ceil(run.steps * point / CURVE_POINTS) for point in range(1, CURVE_POINTS + 1)}):
        measure.synchronize(device)
        start = time.perf_counter()
        for batch in batches[done:stop]:
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        measure.synchronize(device)
        done, seconds = stop, seconds + time.perf_counter() - start
        loss = _mean_loss(model, validation[:: VALIDATION_BATCHES // CURVE_BATCHES], size)
        if not math.isfinite(loss):
            break
        curve.append([done, round(seconds, 4), round(loss, 4)])
    loss = _mean_loss(model, validation, size)
    return {
        "loss": round(loss, 5) if math.isfinite(loss) else None,
        "seconds": round(seconds, 4),
        "parameters": sum(param.numel() for param in model.parameters()),
        "curve": curve,
    }
