"""Tokens a second and peak memory of whole training steps on a GPU. It needs transformers and peft.

The models have random weights, and on the small ones every set-up clips by the global norm unless it says not.
"""

from __future__ import annotations

import argparse
import gc
import json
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


SET_UPS = [
    ("gpt2", "torch, fp32 weights with autocast", torch.float32, torch_clipped),
    ("gpt2", "fusestep, fp32 weights with autocast", torch.float32, ours),
    ("llama1b", "torch, fp32 weights with autocast", torch.float32, torch_clipped),
    ("llama1b", "torch, bf16 with fp32 master copies", torch.bfloat16, torch_with_master_copies),
    ("llama1b", "fusestep, bf16: master, fp32", torch.bfloat16, ours),
    (
        "llama1b",
        "fusestep, bf16: master24, int8",
        torch.bfloat16,
        partial(ours, weight_format="master24", state_format="int8"),
    ),
]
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


def run(task: str, dtype: torch.dtype, make_step: Callable[[list], Callable[[], object]]) -> dict[str, float]:
    model = build(task, dtype).train()
    update = make_step([param for param in model.parameters() if param.requires_grad])
    tokens = torch.randint(50_000, BATCHES[task], device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype is torch.float32):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        update()
        model.zero_grad()

    step(), step()
    torch.cuda.reset_peak_memory_stats()
    milliseconds = measure.time_steps(step, tokens.device, seconds=0.6)["wall_ms"]
    return {
        "tokens_per_second": round(1e3 * tokens.numel() / milliseconds),
        "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
    }


def in_turns(steps: dict[str, Callable[[], object]], task: str, rounds: int = 15) -> list[dict[str, object]]:
    """The machine's speed drifts, so the set-ups take a step each in turn."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for name, step in [*steps.items()] * (rounds + 1):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times[name].append(1e3 * (time.perf_counter() - start))
    quartiles = {name: [round(each, 1) for each in statistics.quantiles(found[1:])] for name, found in times.items()}
    return [{"task": task, "set_up": name, "quartiles_ms": found} for name, found in quartiles.items()]


def run_in_backward() -> list[dict[str, object]]:
    """What stepping in backward costs the 1B model."""
    model, tokens = build("llama1b", torch.bfloat16).train(), torch.randint(50_000, BATCHES["llama1b"], device="cuda")

    def train(step: Callable) -> None:
        step(model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward)

    ways = {way.__name__: partial(train, way(model)[1]) for way in (large.ordinary, large.in_backward)}
    return in_turns(ways, "in_backward")


def run_lora() -> list[dict[str, object]]:
    model, tokens = build("lora", torch.bfloat16).train(), torch.randint(50_000, BATCHES["lora"], device="cuda")
    params = [param for param in model.parameters() if param.requires_grad]

    def train(update: Callable[[], object]) -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        update()
        model.zero_grad()

    return in_turns({each.name: partial(train, each.make(params)) for each in LORA_SET_UPS}, "lora")


def run_task(task: str, only: str, resume: bool) -> Iterable[dict[str, object]]:
    if task in large.MODELS:
        return large.run(task, only, resume)
    if task in ("lora", "in_backward"):
        return run_lora() if task == "lora" else run_in_backward()
    return ({"task": task, "set_up": name, **run(task, *rest)} for each, name, *rest in SET_UPS if each == task)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=[*BATCHES, "in_backward", *large.MODELS], default=list(BATCHES))
    parser.add_argument("--only", default="", help="a pattern that a large model's set-ups must contain")
    parser.add_argument("--resume", action="store_true", help="also save and resume those that fit a 24 GB card")
    parser.add_argument("--json", type=Path, default=Path("out/training.json"))
    args = parser.parse_args()
    args.json.parent.mkdir(parents=True, exist_ok=True)
    report = {"machine": measure.machine(torch.device("cuda")), "results": []}
    for row in (row for task in args.tasks for row in run_task(task, args.only, args.resume)):
        print(row, flush=True)
        report["results"].append(row)
        args.json.write_text(json.dumps(report).replace('{"task"', '\n{"task"') + "\n")
        gc.collect()


if __name__ == "__main__":
    main()
