"""Times optimizer steps beside torch's and whichever peers are installed. Prints a table and saves it as JSON."""

from __future__ import annotations

import argparse
import collections
import gc
import itertools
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


class Entry:
    """A contender that has been built and warmed up. `data` has the weights, then the sets of gradients."""

    def __init__(self, contender: Contender, data: list[list[torch.Tensor]], device: torch.device, period: int) -> None:
        data = as_shards(data) if "DTensors" in contender.name else data
        self._params, self._turns = list(map(torch.nn.Parameter, data[0])), itertools.cycle(data[1:])
        self._device, self._period, self._rounds, self._memory = device, period, [], measure.Memory(device)
        self._move_gradients()
        self._memory.release()
        self._memory.reset_peak()
        before = self._memory.now()
        self._step = contender.make(self._params)
        for _ in range(contender.warm_up):
            self._move_gradients()
            self._step()
        self._peak_mb = (self._memory.peak() - before) / 1e6

    def _move_gradients(self) -> None:
        """The sets take turns, so that the addresses move as in training."""
        for param, grad in zip(self._params, next(self._turns), strict=True):
            param.grad = grad

    def time(self) -> None:
        settled, seconds = self._memory.now(), 0.05 if self._device.type == "cuda" else 0.3
        self._memory.reset_peak()
        if self._period == 1:
            times = measure.time_steps(self._step, self._device, self._move_gradients, seconds)
        else:
            times = {"wall_ms": measure.time_period(self._step, self._device, self._move_gradients, self._period)}
        self._rounds.append(times | {"step_mb": max(self._memory.peak() - settled, 0) / 1e6})

    def result(self) -> dict[str, float]:
        """Its median round, and the times of its fastest and its slowest."""
        rounds = sorted(self._rounds, key=lambda row: row["wall_ms"])
        spread = {"fastest_ms": rounds[0]["wall_ms"], "slowest_ms": rounds[-1]["wall_ms"]}
        row = rounds[len(rounds) // 2] | spread | {"peak_mb": self._peak_mb}
        optimizer = getattr(self._step, "__self__", None)
        if isinstance(optimizer, torch.optim.Optimizer) and (state := measure.state_bytes(optimizer)) is not None:
            row["state_bytes"] = state / sum(param.numel() for param in self._params)  # for each weight
        return row


def compete(
    race: Race, contenders: list[Contender], shapes: list[tuple[int, ...]], device: torch.device, rounds: int
) -> list[tuple[Contender, dict]]:
    """They take turns on the same weights, and another starts each round, so that a slow spell hits all alike."""
    if not contenders:
        return []
    sets = range(1 + race.gradients)
    data = [[torch.randn(shape, device=device).mul_(0.02).to(race.dtype) for shape in shapes] for _ in sets]
    entries, rows = {}, {}
    for contender in contenders:
        try:
            entries[contender.name] = Entry(contender, data, device, race.period)
        except ModuleNotFoundError:
            continue
        except Exception as error:  # one peer's failure must not cost the others their figures
            rows[contender.name] = {"error": type(error).__name__}
            traceback.print_exc(limit=-1)
    order = collections.deque(entries.values())
    for _ in range(rounds):
        for entry in order:
            entry.time()
        order.rotate()
    rows |= {name: entry.result() for name, entry in entries.items()}
    return [(each, rows[each.name]) for each in contenders if each.name in rows]


def columns(row: dict, first: float) -> str:
    share = f"{row['share']:.1%}" if "share" in row else ""
    spread = (row["slowest_ms"] - row["fastest_ms"]) / row["wall_ms"]
    alone, host = (f"{row[key]:.3f}" if key in row else "" for key in ("alone_ms", "host_ms"))
    state = f"{row['state_bytes']:.2f}" if "state_bytes" in row else ""
    times = f"{row['wall_ms']:9.3f}{spread:8.1%}{alone:>9}{host:>9}{share:>8}{row['wall_ms'] / first:7.2f}x"
    return f"{times}{row['peak_mb']:9.0f}{row['step_mb']:8.1f}{state:>9}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default=str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    parser.add_argument("--races", nargs="+", choices=[race.name for race in races()], help="default: all")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), help="default: all, but llama1b on a CPU")
    parser.add_argument("--only", default="", help="a pattern that 'race/workload/contender' must contain")
    parser.add_argument("--skip", default="^$", help="a pattern that it must not contain")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=Path("out/benchmark.json"))
    args = parser.parse_args()
    device = torch.device(args.device)
    torch.compiler.reset()  # imports the compiler now: the first optimizer would be charged its memory
    workloads = args.workloads or [name for name in WORKLOADS if device.type == "cuda" or name != "llama1b"]

    report = {"machine": measure.machine(device), "bytes_per_second": measure.bandwidth(device)}
    if device.type == "cuda":
        report["bf16_operations_per_second"] = measure.matmul_rate(device)
    print(report["machine"], f"{report['bytes_per_second'] / 1e9:.0f} GB/s", sep="\n")
    print(f"{'':52}{'wall ms':>9}{'spread':>8}{'alone':>9}{'host':>9}", end="")
    print(f"{'ceiling':>8}{'vs ours':>8}{'peak MB':>9}{'step MB':>8}{'state B':>9}")
    results = []

    for race, workload in [(each, name) for each in races() for name in each.workloads]:
        if workload not in workloads or (args.races and race.name not in args.races):
            continue
        labels = {contender.name: f"{race.name}/{workload}/{contender.name}" for contender in race.contenders}
        chosen = [
            contender
            for contender in race.contenders
            if re.search(args.only, labels[contender.name])
            and not re.search(args.skip, labels[contender.name])
            and (device.type == "cuda" or not (race.gpu_only or contender.gpu_only))
        ]
        shapes = shapes_for(race, workload)
        rows = compete(race, chosen, shapes, device, args.rounds)
        if chosen:
            torch.compiler.reset()
            gc.collect()
        first = next((row["wall_ms"] for _, row in rows if "wall_ms" in row), None)
        for contender, row in rows:
            if "error" not in row:
                seconds = 1e-3 * row["wall_ms"]
                if contender.bytes_moved:
                    moved = contender.bytes_moved * sum(map(math.prod, shapes))
                    row["share"] = moved / report["bytes_per_second"] / seconds
                elif race.operations and device.type == "cuda":
                    row["share"] = race.operations(shapes) / report["bf16_operations_per_second"] / seconds
            print(f"{labels[contender.name]:52}{row.get('error') or columns(row, first)}", flush=True)
            row = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}
            results.append({"race": race.name, "workload": workload, "contender": contender.name, **row})
        measure.save(args.json, report, results)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
