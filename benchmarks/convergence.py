"""Does each format train as fp32 AdamW does? Saves validation losses as JSON.

pretrain: an 11M-parameter GPT on the source of Python's standard library. It needs a CUDA device.
algorithms: the same, with Adafactor, CAME and Prodigy in the narrowest formats beside their own fp32 runs.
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
ALGORITHMS = {"Adafactor": 1e-2, "CAME": 2e-4, "Prodigy": 1.0}  # with their peak learning rates
NARROWEST = ("fp32", "master24, int8", "stochastic, int8")


def is_fp32(name: str) -> bool:
    return name == REFERENCE or name.endswith(": fp32")


def make_step(name: str, model: torch.nn.Module, lr: float | torch.Tensor) -> Callable[[], object]:
    """Casts the model to bf16, unless it is an fp32 run."""
    params = list(model.parameters())
    if name == MASTER_COPIES:
        return torch_with_master_copies(list(model.bfloat16().parameters()), lr)
    if name == REFERENCE:
        optimizer = torch.optim.AdamW(params, lr, fused=True, capturable=params[0].is_cuda)
        return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())
    algorithm, _, formats = name.rpartition(": ")
    options = {} if is_fp32(name) else dict(zip(("weight_format", "state_format"), formats.split(", "), strict=True))
    model.to(torch.float32 if is_fp32(name) else torch.bfloat16)
    return getattr(fusestep, algorithm or "AdamW")(
        params, lr, max_grad_norm=1.0, seed=torch.initial_seed(), **options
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
        with torch.autocast("cuda", torch.bfloat16, enabled=is_fp32(name), cache_enabled=False):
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
        lr.fill_(
            ALGORITHMS.get(name.partition(":")[0], 1e-3)
            * min(index / 100, 0.55 + 0.45 * math.cos(math.pi * index / steps))
        )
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
    parser.add_argument("task", choices=["pretrain", "algorithms", "finetune"])
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if args.task != "finetune" and device.type != "cuda":
        parser.error(f"{args.task} needs a CUDA device")
    run, seeds, steps = (finetune, 1, 100) if args.task == "finetune" else (pretrain, 3, 1000)
    names = [REFERENCE, *FORMATS, *[MASTER_COPIES] * (args.task == "finetune")]
    curves = {}
    for name in [f"{a}: {b}" for a in ALGORITHMS for b in NARROWEST] if args.task == "algorithms" else names:
        curves[name] = [run(name, seed, steps, device) for seed in range(seeds)]
        last = [curve[steps] for curve in curves[name]]
        print(f"{name:36} {statistics.mean(last):.4f}  from {min(last):.4f} to {max(last):.4f}", flush=True)
    path = args.json or Path(f"out/{args.task}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": measure.machine(device), "curves": curves}) + "\n")


if __name__ == "__main__":
    main()
