"""The first step with empty caches, and how host time grows with the number of tensors."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import fusestep
from benchmarks import measure
from benchmarks.workloads import WORKLOADS


def optimizer_for(shapes: list[tuple[int, ...]], device: torch.device) -> fusestep.AdamW:
    params = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return fusestep.AdamW(params)


def one_bucket(count: int, device: torch.device) -> Callable[[], None]:
    """Steps a bucket of one bf16 tensor, in an optimizer that has `count` in all. It uses internal names."""
    optimizer = optimizer_for([(64,)] * (count - 1), device)
    alone = torch.nn.Parameter(torch.randn(64, device=device, dtype=torch.bfloat16))
    alone.grad = torch.randn_like(alone)
    optimizer.add_param_group({"params": [alone]})
    optimizer.step()
    bucket, tensors = optimizer._stepper.plan.buckets[-1], optimizer._tensors()
    tensors.grads[-1] = alone.grad
    _, hyperparameters = optimizer._stepper.read(optimizer.param_groups, optimizer._rules())
    return lambda: bucket.check(tensors) or bucket.run(0, tensors, hyperparameters, capturing=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--first-step-of", choices=list(WORKLOADS), help=argparse.SUPPRESS)
    args = parser.parse_args()
    device = torch.device(args.device)
    if args.first_step_of:
        optimizer = optimizer_for(WORKLOADS[args.first_step_of], device)
        measure.synchronize(device)
        start = time.perf_counter()
        optimizer.step()
        measure.synchronize(device)
        print(f"{time.perf_counter() - start:.2f} s")
        return

    print(measure.machine(device))
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"FUSESTEP_CACHE_DIR": f"{folder}/ours", "TRITON_CACHE_DIR": f"{folder}/triton"}
        for caches in ("empty", "filled"):
            print(f"first step on resnet50, caches {caches}: ", end="", flush=True)
            command = [sys.executable, "-m", __spec__.name, "--device", args.device, "--first-step-of", "resnet50"]
            subprocess.run(command, env=environment, check=True)
    for count in (200, 2000, 20000):
        optimizer = optimizer_for([(64,)] * count, device)
        optimizer.step()
        print(f"host time for {count} tensors: {measure.time_steps(optimizer.step, device)['host_ms']:.3f} ms")
    for count in (20, 2000):
        times = measure.time_steps(one_bucket(count, device), device)
        print(f"host time for one bucket among {count} tensors: {times['host_ms']:.4f} ms")


if __name__ == "__main__":
    main()
