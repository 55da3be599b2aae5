"""Prints a digest of every bit after a few steps of each algorithm on the CPU kernels."""

import hashlib
import itertools

import torch

import fusestep
from tests.releases import outcome, run, values
from tests.support.table import ALGORITHMS, BY_NAME, FORMATS

SHAPES = [(133,), (5, 213), (300, 256)]  # tails, ragged blocks, and several work items
EVERYTHING = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9, "track_norms": True}


def dense(algorithm, formats, options):
    params = [torch.nn.Parameter(values(shape, 0, formats.dtype)) for shape in SHAPES]
    optimizer = run(algorithm.build(params, backend="cpu", **formats.options, **options), range(1, 4))
    # Not the norms themselves: torch's float64 square root can be off by a unit in the last place on x86.
    squares = optimizer._stepper.resources.kept.tracked(torch.device("cpu"), len(params))[0].tolist()
    return hashlib.sha256(repr((outcome(optimizer)[0], squares)).encode()).hexdigest()


def sparse():
    table = torch.nn.Parameter(values((50, 40), 0, torch.bfloat16))
    optimizer = fusestep.SparseAdam([table], backend="cpu", **FORMATS[2].options)
    table.grad = torch.sparse_coo_tensor([[3, 9, 3]], values((3, 40), 1, table.dtype), (50, 40), check_invariants=True)
    optimizer.step()
    return outcome(optimizer)[0]


if __name__ == "__main__":
    cases = [(algorithm, formats, {}) for algorithm, formats in zip(ALGORITHMS, itertools.cycle(FORMATS))]
    cases += [(BY_NAME["adamw"], formats, EVERYTHING) for formats in FORMATS[:4]]
    for case in cases:
        print(*case[:2], *case[2], dense(*case)[:16], flush=True)
    print("sparse_adam", sparse()[:16])
