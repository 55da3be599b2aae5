"""Times optimizer steps beside torch's and whichever peers are installed. Prints a table and saves it as JSON."""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import math
import re
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import measure
from benchmarks.suites import Contender, Race, races
from benchmarks.workloads import WORKLOADS


def shapes_for(race: Race, workload: str) -> list[tuple[int, ...]]:
    shapes = WORKLOADS[workload]
    if not race.hidden_only:
        return shapes
    embeddings = 2 if workload == "gpt2" else 1
    return [shape for shape in shapes[embeddings:] if len(shape) == 2]


def as_shards(data: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
    """As under FSDP2, a parameter's gradients share one description of their sharding."""
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    kind = data[0][0].device.type
    if not dist.is_initialized():
        dist.init_process_group("nccl" if kind == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = DeviceMesh(kind, [0])
    weights = [DTensor.from_local(tensor, mesh, [Shard(0)]) for tensor in data[0]]
    return [
        [DTensor(t, w._spec, requires_grad=False) for t, w in zip(tensors, weights, strict=True)] for tensors in data
    ]


def run(contender: Contender, data: list[list[torch.Tensor]], device: torch.device) -> dict[str, float]:
    """`data` has the weights, then two sets of gradients, which take turns so that their addresses move."""
    if "DTensors" in contender.name:
        data = as_shards(data)
    params = [torch.nn.Parameter(weight.clone()) for weight in data[0]]
    turns = itertools.cycle(data[1:])

    def move_gradients() -> None:
        for param, grad in zip(params, next(turns), strict=True):
            param.grad = grad

    move_gradients()
    memory = measure.Memory(device)
    memory.reset_peak()
    before = memory.now()
    step = contender.make(params)
    for _ in range(3):
        move_gradients()
        step()
    settled, first_peak = memory.now(), memory.peak()
    memory.reset_peak()
    result = measure.time_steps(step, device, move_gradients, seconds=0.1 if device.type == "cuda" else 1.0)
    peak = memory.peak()
    return result | {"peak_mb": (max(peak, first_peak) - before) / 1e6, "step_mb": max(peak - settled, 0) / 1e6}


def newton_schulz_operations(shapes: list[tuple[int, ...]]) -> float:
    """Of five textbook iterations, so that every contender is credited with the same work."""
    return sum(5 * (4 * min(shape) ** 2 * max(shape) + 2 * min(shape) ** 3) for shape in shapes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default=str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    parser.add_argument("--races", nargs="+", choices=[race.name for race in races()], help="default: all")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), help="default: all, but llama1b on a CPU")
    parser.add_argument("--only", default="", help="a pattern that 'race/workload/contender' must contain")
    parser.add_argument("--skip", default="^$", help="a pattern that it must not contain")
    parser.add_argument("--json", type=Path, default=Path("out/benchmark.json"))
    args = parser.parse_args()
    device = torch.device(args.device)
    workloads = args.workloads or [name for name in WORKLOADS if device.type == "cuda" or name != "llama1b"]

    report = {"machine": measure.machine(device), "bytes_per_second": measure.bandwidth(device), "results": []}
    if device.type == "cuda":
        report["bf16_operations_per_second"] = measure.matmul_rate(device)
    print(report["machine"], f"{report['bytes_per_second'] / 1e9:.0f} GB/s", sep="\n")
    print(f"{'':52}{'wall ms':>9}{'alone':>9}{'host':>9}{'ceiling':>8}{'vs ours':>8}{'peak MB':>9}{'step MB':>8}")
    args.json.parent.mkdir(parents=True, exist_ok=True)

    for race, workload in [(each, name) for each in races() for name in each.workloads]:
        if workload not in workloads or (args.races and race.name not in args.races):
            continue
        shapes, data, first = shapes_for(race, workload), [], None
        for contender in race.contenders:
            label = f"{race.name}/{workload}/{contender.name}"
            unwanted = not re.search(args.only, label) or re.search(args.skip, label)
            if unwanted or (contender.gpu_only and device.type != "cuda"):
                continue
            data = data or [[torch.randn(s, device=device).mul_(0.02).to(race.dtype) for s in shapes] for _ in range(3)]
            try:
                row = run(contender, data, device)
            except ModuleNotFoundError:
                continue
            except Exception as error:  # one peer's failure must not cost the others their figures
                row = {"error": f"{type(error).__name__}: {error}"[:200]}
                print(f"{label:52}{row['error']}")
            else:
                seconds, first = 1e-3 * row["wall_ms"], first or row["wall_ms"]
                if contender.bytes_moved:
                    moved = contender.bytes_moved * sum(map(math.prod, shapes))
                    row["share"] = moved / report["bytes_per_second"] / seconds
                elif race.hidden_only and device.type == "cuda":
                    row["share"] = newton_schulz_operations(shapes) / report["bf16_operations_per_second"] / seconds
                share = f"{row['share']:.1%}" if "share" in row else ""
                print(
                    f"{label:52}{row['wall_ms']:9.3f}{row['alone_ms']:9.3f}{row['host_ms']:9.3f}{share:>8}"
                    f"{row['wall_ms'] / first:7.2f}x{row['peak_mb']:9.0f}{row['step_mb']:8.1f}",
                    flush=True,
                )
            row = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}
            report["results"].append({"race": race.name, "workload": workload, "contender": contender.name, **row})
            args.json.write_text(json.dumps(report).replace('{"race"', '\n{"race"') + "\n")
            gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
