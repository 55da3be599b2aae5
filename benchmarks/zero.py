"""Zero's step beside torch's ZeroRedundancyOptimizer: torchrun --standalone --nproc-per-node 2 -m benchmarks.zero"""

from __future__ import annotations

import os
import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import fusestep
from benchmarks import measure
from benchmarks.workloads import WORKLOADS


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    if dist.get_rank() == 0:
        print(measure.machine(device), f"{dist.get_world_size()} ranks")
    for workload in ("gpt2", "resnet50", "lora"):
        params = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in WORKLOADS[workload]]
        for param in params:
            param.grad = torch.randn_like(param)
        ours = fusestep.Zero(params, fusestep.AdamW)
        theirs = ZeroRedundancyOptimizer(params, torch.optim.AdamW, fused=True)
        times: dict[object, list[float]] = {ours: [], theirs: []}
        for _ in range(9):
            for optimizer, taken in times.items():
                dist.barrier()
                start = time.perf_counter()
                optimizer.step()
                measure.synchronize(device)
                dist.barrier()
                taken.append(1e3 * (time.perf_counter() - start))
        held = [
            sum(entry["exp_avg"].to_local().numel() for entry in ours.state.values()),
            sum(entry["exp_avg"].numel() for entry in theirs.optim.state.values()),
        ]
        shares = torch.tensor(held, device=device) / sum(param.numel() for param in params)
        dist.all_reduce(shares, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            for name, taken, share in zip(("fusestep", "torch"), times.values(), shares, strict=True):
                print(f"{workload:9} {name:9} {statistics.median(taken[2:]):8.1f} ms, most state on a rank {share:.1%}")
    dist.barrier()  # lets gloo's threads finish before Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
