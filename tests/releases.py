"""Runs that a release recorded, for later code to repeat.

To record a release, put its `src` first on PYTHONPATH and run `python -m tests.releases VERSION`.
"""

import hashlib
import io
import lzma
import math
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import fusestep
from tests.support.table import ALGORITHMS, FORMATS, params_of, snapshot

FOLDER = Path(__file__).parent / "checkpoints"
SHAPES = [(3, 19), (2, 16), (21,)]
OPTIONS = {"lr": 0.01, "ema_decay": 0.9, "seed": 11, "max_grad_value": 0.9}
STEPS_BEFORE, STEPS_AFTER = range(1, 3), range(3, 5)


@fusestep.rule(["exp_avg", fusestep.State("size", init=1.0, nonnegative=True)])
def decorated(p, g, m, size, *, lr, step, beta=0.9):
    m, size = beta * m + g, size + g * g
    return p - lr * m / (size * step), m, size


def undecorated(p, g, m, *, lr):
    return p - lr * m, m + g


CASES = {
    "sgd": ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "adam": ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    "adamw": ("AdamW", {"cautious_weight_decay": True, "skip_nonfinite": True}),
    "adamw_tf": ("AdamWTF", {"use_nesterov": True}),
    "adagrad": ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    "rmsprop": ("RMSprop", {"momentum": 0.5}),
    "adan": ("Adan", {"weight_decay": 0.1}),
    "lion": ("Lion", {"weight_decay": 0.1}),
    "decorated": ("Fused", {"rule": decorated}),
    "undecorated": ("Fused", {"rule": fusestep.rule(["exp_avg"])(undecorated)}),
    "muon": ("Muon", {}),
    "normuon": ("NorMuon", {}),
    "kl_shampoo": ("KLShampoo", {"block_size": 10}),
    "soap": ("SOAP", {"max_precondition_dim": 4}),  # a longer side would lack full rank, and rounding choose its basis
    "guards": ("AdamW", {"max_grad_spike": 1.01, "skip_nonfinite": "tensor"}),
}
WITH_MATRIX_OPS = ("muon", "normuon", "kl_shampoo", "soap")
CASES |= {each.name: (each.ours.__name__, each.options) for each in ALGORITHMS if each.name not in CASES}


def values(shape, seed, dtype):
    """From integers, because torch.randn differs between processors."""
    whole = torch.arange(1, math.prod(shape) + 1) ** 2 * 7919 * (seed + 3) % 2003 - 1001
    return (whole / 1000).view(shape).to(dtype)


def build(name, formats, zero=False, **options):
    class_name, own = CASES[name]
    params = [torch.nn.Parameter(values(shape, 0, formats.dtype)) for shape in SHAPES]
    if name in WITH_MATRIX_OPS:
        params = [{"params": params[:2]}, {"params": params[2:], "algorithm": "adamw"}]
    options = OPTIONS | own | formats.options | options
    optimizer_class = getattr(fusestep, class_name)
    optimizer = fusestep.Zero(params, optimizer_class, **options) if zero else optimizer_class(params, **options)
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def run(optimizer, steps):
    for step in steps:
        for param in params_of(optimizer):
            param.grad = 3 * values(param.shape, step, param.dtype).to(param.device)
        optimizer.step(grad_scale=3)
        optimizer.zero_grad()
    return optimizer


def outcome(optimizer):
    """A digest of every bit, and the weights themselves."""
    digest = hashlib.sha256(repr(sorted(snapshot(optimizer).items())).encode()).hexdigest()
    return digest, torch.cat([optimizer.master_weight(param).flatten() for param in params_of(optimizer)])


def record(name, formats, zero=False):
    optimizer = run(build(name, formats, zero), STEPS_BEFORE)
    file = io.BytesIO()
    if not zero:
        torch.save({"weights": params_of(optimizer), "optimizer": optimizer.state_dict()}, file)
    saved = {"checkpoint": file.getvalue(), "pickle": pickle.dumps(optimizer)}
    return saved | {"outcome": outcome(run(optimizer, STEPS_AFTER))}


def recorded(version):
    return pickle.loads(lzma.decompress((FOLDER / f"release-{version}.pickle.xz").read_bytes()))


if __name__ == "__main__":
    from tests import releases  # pickles must name the rules by this module, not by __main__

    runs = {(name, str(formats)): releases.record(name, formats) for name in CASES for formats in FORMATS}
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=0, world_size=1)
        runs["zero"] = releases.record("adamw", FORMATS[2], zero=True)
        dist.destroy_process_group()
    (FOLDER / f"release-{sys.argv[1]}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(runs)))
