"""Whole training steps of models that do not fit with an ordinary step. Run it through benchmarks.training."""

from __future__ import annotations

import gc
import re
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import fusestep

TOKENS, LR = 2048, 1e-5
NARROW = {"weight_format": "master24", "state_format": "int8"}
GROUPED = {"num_key_value_heads": 8, "use_cache": False}
MODELS = {
    "llama8b": dict(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32
    ),
    "qwen14b": dict(
        vocab_size=152064, hidden_size=5120, intermediate_size=13824, num_hidden_layers=48, num_attention_heads=40
    ),
    "qwen32b": dict(
        vocab_size=152064, hidden_size=5120, intermediate_size=27648, num_hidden_layers=64, num_attention_heads=40
    ),
}
Backward = Callable[[], None]
Trainer = tuple[Any, Callable[[Backward], None]]  # an optimizer, and what does one step around a backward pass


narrow_adamw = partial(fusestep.AdamW, **NARROW)


def alone(model: torch.nn.Module) -> Trainer:
    return None, lambda backward: (backward(), model.zero_grad())


def ordinary(model: torch.nn.Module, **options: Any) -> Trainer:
    optimizer = narrow_adamw(model.parameters(), LR, **options)
    return optimizer, lambda backward: (backward(), optimizer.step(), optimizer.zero_grad())


def clipped_by_torch(model: torch.nn.Module, **options: Any) -> Trainer:
    optimizer = narrow_adamw(model.parameters(), LR, **options)

    def step(backward: Backward) -> None:
        backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()

    return optimizer, step


def in_backward(model: torch.nn.Module, make: Callable = narrow_adamw, **options: Any) -> Trainer:
    optimizer = make(model.parameters(), LR, **options)

    def step(backward: Backward) -> None:
        with optimizer.step_in_backward():
            backward()

    return optimizer, step


def flashoptim(model: torch.nn.Module) -> Trainer:
    from flashoptim import FlashAdamW, enable_gradient_release

    handle = enable_gradient_release(model, FlashAdamW(model.parameters(), LR))
    return handle, lambda backward: backward()


def torchao(model: torch.nn.Module) -> Trainer:
    from torchao.optim import CPUOffloadOptimizer

    optimizer = CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, offload_gradients=True, lr=LR, fused=True)
    return optimizer, lambda backward: (backward(), optimizer.step(), optimizer.zero_grad())


ADAFACTOR = {"relative_step": False, "scale_parameter": False}


def transformers_in_hooks(model: torch.nn.Module) -> Trainer:
    from transformers.optimization import Adafactor

    optimizers = {param: Adafactor([param], LR, **ADAFACTOR) for param in model.parameters()}
    for param, optimizer in optimizers.items():
        param.register_post_accumulate_grad_hook(lambda _, each=optimizer: each.step() or each.zero_grad())
    return optimizers, lambda backward: backward()


class SetUp(NamedTuple):
    name: str
    make: Callable[[torch.nn.Module], Trainer]
    batches: tuple[int, ...] = (1,)
    cap_gb: float | None = None  # of the allocator, at a batch of 1
    resumes: bool = False


CARD = 23 * 2**30 / 1e9
_STATE_IN_BACKWARD = "fusestep, state on the host, in backward", partial(in_backward, offload="state")
SET_UPS = {
    "llama8b": [
        SetUp("forward and backward alone", alone, (1, 4)),
        SetUp("fusestep, ordinary", ordinary),
        SetUp("fusestep, in backward", in_backward),
        SetUp("fusestep, state on the host, clipped", partial(ordinary, offload="state", max_grad_norm=1.0)),
        SetUp(*_STATE_IN_BACKWARD, (1, 4), CARD, resumes=True),
        SetUp(
            "fusestep, all on the host, clipped", partial(ordinary, offload="all", max_grad_norm=1.0), (1,), CARD, True
        ),
        SetUp("fusestep, all on the host, clip_grad_norm_", partial(clipped_by_torch, offload="all"), cap_gb=CARD),
        SetUp(
            "fusestep AdafactorHF, stochastic, in backward",
            partial(in_backward, make=fusestep.AdafactorHF, weight_format="stochastic", **ADAFACTOR),
            cap_gb=CARD,
            resumes=True,
        ),
        SetUp("transformers' Adafactor in hooks", transformers_in_hooks),
        SetUp("flashoptim's gradient release", flashoptim),
        SetUp("torchao's offload", torchao),  # last, because torch keeps the memory that it pins
    ],
    "qwen14b": [SetUp(*_STATE_IN_BACKWARD)],
    "qwen32b": [SetUp(*_STATE_IN_BACKWARD, cap_gb=80)],
}


def cap(gigabytes: float | None) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1e9 * gigabytes / total, 1.0) if gigabytes else 1.0)


def _train(model: torch.nn.Module, step: Callable[[Backward], None], batch: int, steps: int) -> dict[str, Any]:
    """On one batch of random tokens, so that the loss falls if the steps are right. The first is not timed."""
    tokens = torch.randint(50_000, (batch, TOKENS), generator=torch.Generator().manual_seed(batch)).cuda()
    losses, times = [], []
    for _ in range(steps):
        start = time.perf_counter()
        loss = model(input_ids=tokens, labels=tokens).loss
        step(loss.backward)
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
        losses.append(round(loss.item(), 3))
    peak = round(torch.cuda.max_memory_allocated() / 1e9, 2)
    return {"batch": batch, "ms": round(statistics.median(times[1:]), 1), "peak_gb": peak, "losses": losses}


def _run(task: str, set_up: SetUp, resume: bool) -> Iterator[dict[str, Any]]:
    cap(set_up.cap_gb)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**MODELS[task], **GROUPED), dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer, step = set_up.make(model)
    torch.cuda.reset_peak_memory_stats()
    yield _train(model, step, 1, steps=5)
    if set_up.resumes and resume:
        with tempfile.NamedTemporaryFile() as file:
            torch.save(optimizer.state_dict(), file.name)
            del optimizer, step
            optimizer, step = set_up.make(model)
            optimizer.load_state_dict(torch.load(file.name, map_location="cpu", mmap=True))
        yield _train(model, step, 1, steps=2) | {"resumed": True}
    for batch in set_up.batches[1:]:
        cap(None)
        yield _train(model, step, batch, steps=4)
    for param in model.parameters():  # the peers' hooks keep them alive, which would count in the next peak
        param.data = param.new_empty(0)
    getattr(optimizer, "remove", lambda: None)()


def link_rates() -> dict[str, Any]:
    """Gigabytes a second between pinned memory and the GPU, which bound the offloaded set-ups."""
    on_host, on_gpu = (
        torch.empty(2, 2**29, dtype=torch.uint8, **where) for where in ({"pin_memory": True}, {"device": 0})
    )
    inward, outward = (torch.cuda.Stream(), on_gpu[0], on_host[0]), (torch.cuda.Stream(), on_host[1], on_gpu[1])
    rates = {}
    for name, ways in {"inward": [inward], "outward": [outward], "each way at once": [inward, outward]}.items():
        start = time.perf_counter()
        for stream, target, source in ways * 8:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        rates[name] = round(8 * 2**29 / 1e9 / (time.perf_counter() - start), 1)
    return rates


def run(task: str, only: str, resume: bool) -> Iterator[dict[str, Any]]:
    yield {"task": task, "link_gb_per_second": link_rates()}
    for set_up in (each for each in SET_UPS[task] if re.search(only, each.name)):
        try:
            yield from ({"task": task, "set_up": set_up.name, **row} for row in _run(task, set_up, resume))
        except Exception:  # a peer that is missing must not cost the others their figures
            traceback.print_exc()
    cap(None)
