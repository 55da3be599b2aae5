"""Times steps on an embedding table with sparse gradients, beside torch's."""

from __future__ import annotations

import argparse
import itertools
import statistics
import warnings
from pathlib import Path

import torch

import fusestep
from benchmarks import measure

WIDTH = 128
DRAWS = {
    "uniform": lambda rows, shape, device: torch.randint(rows, shape, device=device),
    "zipf": lambda rows, shape, device: (rows ** torch.rand(shape, device=device)).long() - 1,  # as words are
}


def time_both(name: str, rows: int, look_ups: int, draw: str, device: torch.device) -> dict[str, list[float]]:
    """Returns the milliseconds of three rounds. The rows are not merged, as `nn.Embedding(sparse=True)` gives them."""
    table = torch.nn.Parameter(torch.zeros(rows, WIDTH, device=device))
    values = itertools.cycle(torch.randn(2, look_ups, WIDTH, device=device))

    def new_gradient() -> None:
        table.grad = torch.sparse_coo_tensor(DRAWS[draw](rows, (1, look_ups), device), next(values), table.shape)

    optimizers = {package.__name__: getattr(package, name)([table], lr=1e-3) for package in (fusestep, torch.optim)}
    times: dict[str, list[float]] = {package: [] for package in optimizers}
    for _ in range(3):
        for package, optimizer in optimizers.items():
            new_gradient()
            optimizer.step()
            times[package].append(round(measure.time_steps(optimizer.step, device, new_gradient, 0.03)["wall_ms"], 4))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--json", type=Path, default=Path("out/sparse.json"))
    args = parser.parse_args()
    device, results = torch.device(args.device), []
    warnings.filterwarnings("ignore", "Sparse invariant")
    for name, look_ups, draw in itertools.product(("SGD", "Adagrad", "SparseAdam"), (8192, 262_144), DRAWS):
        times = time_both(name, args.rows, look_ups, draw, device)
        ours, theirs = map(statistics.median, times.values())
        print(f"{name:11}{look_ups:>8,} {draw:8} ours {ours:.3f} ms, torch {theirs:.3f}: {theirs / ours:.2f}x")
        results.append({"algorithm": name, "rows": args.rows, "look_ups": look_ups, "draw": draw, "ms": times})
    measure.save(args.json, {"machine": measure.machine(device)}, results)


if __name__ == "__main__":
    main()
