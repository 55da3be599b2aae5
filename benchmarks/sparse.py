"""Times steps on an embedding table with sparse gradients, beside torch's."""

from __future__ import annotations

import argparse
import itertools
import warnings

import torch

import fusestep
from benchmarks import measure

WIDTH = 128


def time_both(name: str, rows: int, look_ups: int, device: torch.device) -> list[str]:
    """The rows are drawn uniformly, and not merged, as `nn.Embedding(sparse=True)` gives them."""
    table = torch.nn.Parameter(torch.zeros(rows, WIDTH, device=device))
    values = torch.randn(look_ups, WIDTH, device=device)

    def new_gradient() -> None:
        table.grad = torch.sparse_coo_tensor(torch.randint(rows, (1, look_ups), device=device), values, table.shape)

    optimizers = [getattr(package, name)([table], lr=1e-3) for package in (fusestep, torch.optim)]
    rounds = [[measure.time_steps(o.step, device, new_gradient, 0.03)["wall_ms"] for o in optimizers] for _ in range(3)]
    return ["{1:.3f} ({0:.3f} to {2:.3f})".format(*sorted(times)) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, default=10_000_000, help="a tenth of this is timed too")
    args = parser.parse_args()
    device = torch.device(args.device)
    warnings.filterwarnings("ignore", "Sparse invariant")
    print(measure.machine(device))
    cases = itertools.product(("Adagrad", "SparseAdam", "SGD"), (args.rows, args.rows // 10), (8192, 262_144))
    for name, rows, look_ups in cases:
        ours, theirs = time_both(name, rows, look_ups, device)
        print(f"{name:11}{rows:>11,} rows{look_ups:>9,} look-ups: ours {ours} ms, torch {theirs}", flush=True)


if __name__ == "__main__":
    main()
