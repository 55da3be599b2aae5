"""Times what the host pays for: the first step, first gradients, a user's keys in the state, and many groups."""

from __future__ import annotations

import argparse
import itertools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import fusestep
from benchmarks import measure
from benchmarks.workloads import WORKLOADS
from fusestep.runtime.guard import native

CONTENDERS = {
    "fusestep": fusestep.AdamW,
    "torch": torch.optim.AdamW,
    "torch fused": partial(torch.optim.AdamW, fused=True),
}


def params_for(shapes: list[tuple[int, ...]], device: torch.device) -> list[torch.nn.Parameter]:
    params = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def optimizer_for(shapes: list[tuple[int, ...]], device: torch.device) -> fusestep.AdamW:
    return fusestep.AdamW(params_for(shapes, device))


def experts(make: Callable, device: torch.device, size: int) -> float:
    """100 steps from the first, each with gradients for another 2% of 2,000 tensors."""
    params, chooser = params_for([(size, size)] * 2000, device), random.Random(0)
    optimizer, grads, total = make(params), [param.grad for param in params], 0.0
    measure.Memory.release()  # or some contenders would reuse pages that another had to fault in
    for _ in range(100):
        optimizer.zero_grad()
        for index in chooser.sample(range(2000), 40):
            params[index].grad = grads[index]
        start = time.perf_counter()
        optimizer.step()
        measure.synchronize(device)
        total += time.perf_counter() - start
    return 1e3 * total


def counters(make: Callable, device: torch.device) -> float:
    """A step on 500 tensors, each with a counter of the user's in its state."""
    optimizer, counts = make(params_for([(64,)] * 500, device)), itertools.count()
    optimizer.step()

    def count() -> None:
        for entry in optimizer.state.values():
            entry["seen"] = next(counts)

    return measure.time_steps(optimizer.step, device, count)["alone_ms"]


def checked_in_python(make: Callable, device: torch.device) -> float:
    """A step on 450 tensors, where the native check of tensors is not available."""
    with mock.patch.object(native, "functions", lambda: None):
        optimizer = make(params_for([(64,)] * 450, device))
        optimizer.step()
        return measure.time_steps(optimizer.step, device)["alone_ms"]


def many_groups(make: Callable, device: torch.device) -> float:
    """The constructor, with 2,000 groups."""
    groups = [{"params": [param]} for param in params_for([(64,)] * 2000, device)]
    start = time.perf_counter()
    make(groups)
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--first-step-of", choices=list(WORKLOADS), help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("out/overheads.json"))
    args = parser.parse_args()
    device = torch.device(args.device)
    if args.first_step_of:
        optimizer = optimizer_for(WORKLOADS[args.first_step_of], device)
        measure.synchronize(device)
        start = time.perf_counter()
        optimizer.step()
        measure.synchronize(device)
        print(round(1e3 * (time.perf_counter() - start)))
        return

    results = []
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"FUSESTEP_CACHE_DIR": f"{folder}/ours", "TRITON_CACHE_DIR": f"{folder}/triton"}
        command = [sys.executable, "-m", __spec__.name, "--device", args.device, "--first-step-of", "resnet50"]
        for caches in ("empty", "filled"):
            milliseconds = float(subprocess.check_output(command, env=environment))
            results.append({"case": f"first step on resnet50, caches {caches}", "ms": {"fusestep": milliseconds}})
            print(results[-1], flush=True)
    cases = {f"experts of {size} x {size}": partial(experts, size=size) for size in (64, 256)}
    for title, case in (cases | {each.__name__: each for each in (counters, checked_in_python, many_groups)}).items():
        rounds = [{name: case(make, device) for name, make in CONTENDERS.items()} for _ in range(args.rounds)]
        medians = {name: round(statistics.median(each[name] for each in rounds), 2) for name in CONTENDERS}
        results.append({"case": title, "ms": medians})
        print(results[-1], flush=True)
    measure.save(args.json, {"machine": measure.machine(device)}, results)


if __name__ == "__main__":
    main()
