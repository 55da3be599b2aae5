"""Times optimizer steps beside torch's and whichever peers are installed. Prints a table and saves it as JSON."""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import math
import re
import traceback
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
    memory.release()
    memory.reset_peak()
    before = memory.now()
    step = contender.make(params)
    for _ in range(3):
        move_gradients()
        step()
    settled, first_peak = memory.now(), memory.peak()
    memory.reset_peak()
    result = measure.time_steps(step, device, move_gradients, seconds=0.1 if device.type == "cuda" else 0.3)
    peak = memory.peak()
    return result | {"peak_mb": (max(peak, first_peak) - before) / 1e6, "step_mb": max(peak - settled, 0) / 1e6}


def compete(
    contenders: list[Contender], shapes: list[tuple[int, ...]], dtype: torch.dtype, device: torch.device, rounds: int
) -> list[tuple[Contender, dict]]:
    """They take turns, so that a slow spell of the machine hits all alike. Each gets its median round."""
    if not contenders:
        return []
    data = [[torch.randn(shape, device=device).mul_(0.02).to(dtype) for shape in shapes] for _ in range(3)]
    rows: dict[str, list[dict]] = {contender.name: [] for contender in contenders}
    for contender in contenders * rounds:
        try:
            rows[contender.name].append(run(contender, data, device))
        except ModuleNotFoundError:
            continue
        except Exception as error:  # one peer's failure must not cost the others their figures
            rows[contender.name].append({"error": type(error).__name__})
            traceback.print_exc(limit=-1)
        torch.compiler.reset()
        gc.collect()
    ranked = {name: sorted(found, key=lambda row: row.get("wall_ms", 0)) for name, found in rows.items() if found}
    return [(each, ranked[each.name][len(ranked[each.name]) // 2]) for each in contenders if each.name in ranked]


def columns(row: dict, first: float) -> str:
    share = f"{row['share']:.1%}" if "share" in row else ""
    times = f"{row['wall_ms']:9.3f}{row['alone_ms']:9.3f}{row['host_ms']:9.3f}"
    return f"{times}{share:>8}{row['wall_ms'] / first:7.2f}x{row['peak_mb']:9.0f}{row['step_mb']:8.1f}"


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
    parser.add_argument("--rounds", type=int, help="default: 3 on a CPU, 1 on a GPU")
    parser.add_argument("--json", type=Path, default=Path("out/benchmark.json"))
    args = parser.parse_args()
    device = torch.device(args.device)
    torch.compiler.reset()  # imports the compiler now: the first optimizer would be charged its memory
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
        labels = {contender.name: f"{race.name}/{workload}/{contender.name}" for contender in race.contenders}
        chosen = [
            contender
            for contender in race.contenders
            if re.search(args.only, labels[contender.name])
            and not re.search(args.skip, labels[contender.name])
            and (device.type == "cuda" or not contender.gpu_only)
        ]
        shapes = shapes_for(race, workload)
        rows = compete(chosen, shapes, race.dtype, device, args.rounds or (3 if device.type == "cpu" else 1))
        first = next((row["wall_ms"] for _, row in rows if "wall_ms" in row), None)
        for contender, row in rows:
            if "error" not in row:
                seconds = 1e-3 * row["wall_ms"]
                if contender.bytes_moved:
                    moved = contender.bytes_moved * sum(map(math.prod, shapes))
                    row["share"] = moved / report["bytes_per_second"] / seconds
                elif race.hidden_only and device.type == "cuda":
                    row["share"] = newton_schulz_operations(shapes) / report["bf16_operations_per_second"] / seconds
            print(f"{labels[contender.name]:52}{row.get('error') or columns(row, first)}", flush=True)
            row = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}
            report["results"].append({"race": race.name, "workload": workload, "contender": contender.name, **row})
        args.json.write_text(json.dumps(report).replace('{"race"', '\n{"race"') + "\n")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
