"""Trains a small GPT twice from the same start, with fusestep and with torch.optim, and compares the two."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

import fusestep
from examples.gpt import GPT, batch, read_text

MARKS = {(False, False): " ", (True, False): "f", (False, True): "t", (True, True): "*"}


class Run(NamedTuple):
    losses: list[float]
    milliseconds: float  # that clipping and stepping take
    state_bytes: int


def train(name: str, text: torch.Tensor, steps: int, device: torch.device) -> Run:
    torch.manual_seed(0)
    model = GPT().to(device)
    if name == "fusestep":
        optimizer = fusestep.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)
        print(optimizer.explain(), end="\n\n")
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    def clock() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    losses, times = [], []
    for step in range(1, steps + 1):
        loss = model(batch(text, step).to(device))
        loss.backward()
        start = clock()
        if name == "torch":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(clock() - start)
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == steps or step % (5 if sys.stdout.isatty() else 100) == 0:
            end = "\r" if sys.stdout.isatty() and step < steps else "\n"
            print(f"{name:9} step {step:4}/{steps}  loss {losses[-1]:.3f}", end=end, flush=True)
    state = sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())
    return Run(losses, 1e3 * statistics.median(times), state)


def draw(ours: list[float], theirs: list[float], width: int = 64, height: int = 14) -> None:
    curves = [[part.mean().item() for part in torch.tensor(losses).chunk(width)] for losses in (ours, theirs)]
    high, low = max(map(max, curves)), min(map(min, curves))
    rows = [[round((high - loss) / (high - low or 1) * (height - 1)) for loss in curve] for curve in curves]
    print("\nloss: f fusestep, t torch, * both")
    for row in range(height):
        marks = "".join(MARKS[a == row, b == row] for a, b in zip(*rows, strict=True))
        print(f"{high - row * (high - low) / (height - 1):5.2f} |{marks}")
    print(f"      +{'-' * len(curves[0])} step {len(ours)}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a text file; by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", default=str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = read_text(args.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    runs = {name: train(name, text, args.steps, torch.device(args.device)) for name in ("fusestep", "torch")}
    ours, theirs = runs["fusestep"].losses, runs["torch"].losses
    draw(ours, theirs)
    print(f"{'':9} {'last loss':>10} {'clip and step':>14} {'optimizer state':>16}")
    for name, run in runs.items():
        print(f"{name:9} {run.losses[-1]:10.4f} {run.milliseconds:11.3f} ms {run.state_bytes / 1e6:13.1f} MB")
    gap = max(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
    print(f"\nThe losses differ by at most {gap:.4%}.")
    if not gap < 0.02:
        sys.exit("That is more than rounding explains. Please report it, with the output of `python -m fusestep`.")


if __name__ == "__main__":
    main()
