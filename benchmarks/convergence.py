"""Does each format train as fp32 AdamW does? Saves validation losses as JSON.

pretrain: an 11M-parameter GPT on the source of Python's standard library. It needs a CUDA device.
finetune: distilgpt2 at lr 1e-5 on Python's language reference. It needs transformers.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch

import fusestep
from benchmarks import measure
from benchmarks.suites import torch_with_master_copies
from examples.gpt import GPT, batch, read_text

REFERENCE, MASTER_COPIES = "torch fp32", "torch, bf16 with fp32 master copies"
FORMATS = ("master, fp32", "master24, fp32", "stochastic, bf16", "master24, int8", "nearest, fp32")


def make_step(name: str, model: torch.nn.Module, lr: float | torch.Tensor) -> Callable[[], object]:
    """Casts the model to bf16, unless it is the reference."""
    params = list(model.parameters())
    if name == MASTER_COPIES:
        return torch_with_master_copies(list(model.bfloat16().parameters()), lr)
    if name == REFERENCE:
        optimizer = torch.optim.AdamW(params, lr, fused=True, capturable=params[0].is_cuda)
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())
    model.bfloat16()
    weights, state = name.split(", ")
    return fusestep.AdamW(
        params, lr, max_grad_norm=1.0, weight_format=weights, state_format=state, seed=torch.initial_seed()
    ).step


def pretrain(name: str, seed: int, steps: int, device: torch.device) -> dict[int, float]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out, text = (
        torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, chosen))), dtype=torch.uint8).to(device)
        for chosen in (files[::10], [file for index, file in enumerate(files) if index % 10])
    )
    torch.manual_seed(seed)
    model, lr = GPT(width=384, layers=6, context=256).to(device), torch.zeros((), device=device)
    step, inputs = make_step(name, model, lr), batch(text, -1, 16, 256)
    starts = torch.randint(len(text) - 257, (steps, 16, 1), device=device)
    window = torch.arange(257, device=device)

    def loss(inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=name == REFERENCE, cache_enabled=False):
            return model(inputs)

    def train_step() -> None:
        model.zero_grad()
        loss(inputs).backward()
        step()

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        train_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        train_step()
    curve = {}
    for index in range(1, steps + 1):
        lr.fill_(1e-3 * min(index / 100, 0.55 + 0.45 * math.cos(math.pi * index / steps)))
        inputs.copy_(text[starts[index - 1] + window])
        graph.replay()
        if index % (steps // 10) == 0:
            with torch.no_grad():
                curve[index] = loss(batch(held_out, 0, 512, 256)).item()
    return curve


def finetune(name: str, seed: int, steps: int, device: torch.device) -> dict[int, float]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(seed)
    source = "distilbert/distilgpt2"
    words = " ".join(read_text().numpy().tobytes().decode().split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(source)(words, verbose=False)["input_ids"])
    text, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
    # Every run starts from the same bf16 values, and has no dropout.
    model = AutoModelForCausalLM.from_pretrained(source).bfloat16().float().to(device).eval()
    step = make_step(name, model, 1e-5)

    def loss(inputs: torch.Tensor) -> torch.Tensor:
        # Forward and backward run in fp32, which most CPUs do far faster. The gradients are rounded to bf16.
        weights = {key: param.float() for key, param in model.named_parameters()}
        return torch.func.functional_call(model, weights, inputs.to(device), {"labels": inputs.to(device)}).loss

    curve = {}
    for index in range(steps + 1):
        if index:
            model.zero_grad()
            loss(batch(text, 1000 * seed + index, 2, 47)).backward()
            step()
        if index % (steps // 4) == 0:
            with torch.no_grad():
                curve[index] = loss(batch(held_out, 0, 12, 47)).item()
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["pretrain", "finetune"])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if args.task == "pretrain" and device.type != "cuda":
        parser.error("pretrain needs a CUDA device")
    run, seeds, steps = (pretrain, 3, 1000) if args.task == "pretrain" else (finetune, 1, 100)
    curves = {}
    for name in (REFERENCE, *FORMATS, *[MASTER_COPIES] * (args.task == "finetune")):
        curves[name] = [run(name, seed, steps, device) for seed in range(seeds)]
        last = [curve[steps] for curve in curves[name]]
        print(f"{name:36} {statistics.mean(last):.4f}  from {min(last):.4f} to {max(last):.4f}", flush=True)
    path = args.json or Path(f"out/{args.task}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": measure.machine(device), "curves": curves}) + "\n")


if __name__ == "__main__":
    main()
