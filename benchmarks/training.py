"""Steps a second and peak memory of whole training steps on a GPU. It needs transformers and peft.

The models have random weights, and on the small ones every set-up clips by the global norm unless it says not.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import fusestep
from benchmarks import large, measure
from benchmarks.suites import Contender, peer, torch_clipped, torch_with_master_copies

LLAMA = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def ours(params: list, name: str = "AdamW", **options: object) -> Callable[[], object]:
    options |= {"relative_step": False} if name == "AdafactorHF" else {}
    return getattr(fusestep, name)(params, 1e-5, max_grad_norm=1.0, **options).step


def build(task: str, dtype: torch.dtype) -> torch.nn.Module:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(GPT2Config() if task == "gpt2" else LLAMA, dtype=dtype)
        return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")) if task == "lora" else model


def clipped(contender: Contender) -> Callable[[list], Callable[[], object]]:
    def make(params: list) -> Callable[[], object]:
        step = contender.make(params)
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), step())

    return make


_AUTOCAST = {
    "torch, fp32 weights with autocast": (torch.float32, torch_clipped),
    "fusestep, fp32 weights with autocast": (torch.float32, ours),
}
_BF16 = {
    "torch, bf16, which loses small updates": torch_clipped,
    "torch, bf16 with fp32 master copies": torch_with_master_copies,
    "flashoptim": clipped(peer("", "flashoptim.FlashAdamW", lr=1e-5)),
    "bitsandbytes 8-bit": clipped(peer("", "bitsandbytes.optim.AdamW8bit", lr=1e-5)),
    "fusestep, bf16: master, fp32": ours,
    "fusestep, bf16: master24, int8": partial(ours, weight_format="master24", state_format="int8"),
    "fusestep, bf16: stochastic, int8": partial(ours, weight_format="stochastic", state_format="int8"),
}
SET_UPS = {"gpt2": _AUTOCAST, "llama1b": _AUTOCAST | {name: (torch.bfloat16, make) for name, make in _BF16.items()}}
LORA_SET_UPS = [
    Contender("torch AdamW", torch_clipped),
    Contender("fusestep AdamW", ours),
    *(
        Contender(f"fusestep {name}", partial(ours, name=name))
        for name in ("Adafactor", "AdafactorHF", "Lamb", "Prodigy", "CAME", "StableAdamW")
    ),
    peer("torch Adafactor, no clip", "torch.optim.Adafactor", lr=1e-5),
    peer("prodigyopt, no clip", "prodigyopt.Prodigy", lr=1e-5),
    peer("came_pytorch, no clip", "came_pytorch.CAME", lr=1e-5),
]
BATCHES = {"gpt2": (16, 1024), "llama1b": (4, 1024), "lora": (4, 1024)}


def run(task: str, dtype: torch.dtype, make_step: Callable[[list], Callable[[], object]]) -> tuple[float, float, list]:
    """Returns the steps a second, the peak in gigabytes, and the first and last loss on its one batch."""
    held_by_others = torch.cuda.memory_allocated()
    torch.manual_seed(0)
    model = build(task, dtype).train()
    update = make_step([param for param in model.parameters() if param.requires_grad])
    tokens = torch.randint(50_000, BATCHES[task], device="cuda")

    def step() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.float32):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        update()
        model.zero_grad()
        return loss.detach()

    first_loss = step()
    step()
    torch.cuda.reset_peak_memory_stats()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        last_loss = step()
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
    peak = (torch.cuda.max_memory_allocated() - held_by_others) / 1e9
    return 1e3 / milliseconds, peak, [round(loss.item(), 3) for loss in (first_loss, last_loss)]


def in_rounds(task: str, rounds: int = 3) -> Iterable[dict[str, object]]:
    """Each set-up is built afresh in each round, so that its peak is its own."""
    found: dict[str, list[tuple]] = collections.defaultdict(list)
    for name, set_up in [*SET_UPS[task].items()] * rounds:
        gc.collect()
        with contextlib.suppress(ModuleNotFoundError):
            result = run(task, *set_up)
            found[name].append(result)
    for name, results in found.items():
        rates, peaks, losses = zip(*results, strict=True)
        rates = sorted(round(rate, 3) for rate in rates)
        yield {
            "task": task,
            "set_up": name,
            "steps_per_second": rates,
            "peak_gb": round(max(peaks), 2),
            "losses": losses,
        }


def in_turns(steps: dict[str, Callable[[], torch.Tensor]], task: str, rounds: int = 15) -> list[dict[str, object]]:
    """The machine's speed drifts, so the set-ups take turns to step one model. A step returns its loss."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    losses: dict[str, list[float]] = {name: [] for name in steps}
    for name, step in [*steps.items()] * (rounds + 1):
        start = time.perf_counter()
        loss = step()
        torch.cuda.synchronize()
        times[name].append(1e3 * (time.perf_counter() - start))
        losses[name].append(round(loss.item(), 3))
    quartiles = {name: [round(each, 1) for each in statistics.quantiles(found[1:])] for name, found in times.items()}
    return [
        {"task": task, "set_up": name, "quartiles_ms": quartiles[name], "losses": [losses[name][0], losses[name][-1]]}
        for name in steps
    ]


def run_in_backward() -> list[dict[str, object]]:
    """What stepping in backward costs the 1B model."""
    model, tokens = build("llama1b", torch.bfloat16).train(), torch.randint(50_000, BATCHES["llama1b"], device="cuda")

    def train(step: Callable) -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        step(loss.backward)
        return loss

    ways = {way.__name__: partial(train, way(model)[1]) for way in (large.ordinary, large.in_backward)}
    return in_turns(ways, "in_backward")


def run_lora() -> list[dict[str, object]]:
    model, tokens = build("lora", torch.bfloat16).train(), torch.randint(50_000, BATCHES["lora"], device="cuda")
    params = [param for param in model.parameters() if param.requires_grad]

    def train(update: Callable[[], object]) -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        update()
        model.zero_grad()
        return loss

    return in_turns({each.name: partial(train, each.make(params)) for each in LORA_SET_UPS}, "lora")


def run_task(task: str, only: str, resume: bool) -> Iterable[dict[str, object]]:
    if task in large.MODELS:
        return large.run(task, only, resume)
    if task in ("lora", "in_backward"):
        return run_lora() if task == "lora" else run_in_backward()
    return in_rounds(task)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=[*BATCHES, "in_backward", *large.MODELS], default=list(BATCHES))
    parser.add_argument("--only", default="", help="a pattern that a large model's set-ups must contain")
    parser.add_argument("--resume", action="store_true", help="also save and resume those that fit a 24 GB card")
    parser.add_argument("--json", type=Path, default=Path("out/training.json"))
    args = parser.parse_args()
    report, rows = {"machine": measure.machine(torch.device("cuda"))}, []
    for row in (row for task in args.tasks for row in run_task(task, args.only, args.resume)):
        print(row, flush=True)
        rows.append(row)
        measure.save(args.json, report, rows)
        gc.collect()


if __name__ == "__main__":
    main()
