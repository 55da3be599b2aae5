"""The one table of algorithms, back ends and formats that drives the tests, and the helpers around it."""

import gc
import importlib.util
import itertools
import os
import shutil
from typing import NamedTuple

import pytest
import torch

import fusestep
from tests.support import oracles


class Target(NamedTuple):
    backend: str
    device: str

    def __str__(self):
        return f"{self.backend}-{self.device}"

    def needs_float64(self):
        if self.backend == "metal" or self.device == "mps":
            pytest.skip("Metal has no float64")


NATIVE, INTERPRETED = [Target("cpu", "cpu")], Target("triton", "cpu")
if torch.cuda.is_available():
    NATIVE.append(Target("triton", "cuda"))
    TARGETS = [*NATIVE, Target("torch", "cuda")]
else:
    TARGETS = [*NATIVE, Target("torch", "cpu")]
    TARGETS += [INTERPRETED] if importlib.util.find_spec("triton") else []
if torch.backends.mps.is_available():
    TARGETS.append(Target("metal", "mps"))
elif shutil.which("c++") and not torch.cuda.is_available():
    TARGETS.append(Target("metal", "cpu"))

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Algorithm(NamedTuple):
    name: str
    ours: type
    oracle: type
    options: dict

    def __str__(self):
        return self.name

    def build(self, params, target=None, **options):
        ours = self.ours(params, **self.options | options, **({"backend": target.backend} if target else {}))
        getattr(ours, "train", lambda: None)()
        return ours

    def build_oracle(self, params, **options):
        return self.oracle(params, **self.options | options)


def _row(name, class_name, **options):
    oracle = getattr(oracles, class_name, None) or getattr(torch.optim, class_name)
    decay = {} if name == "rprop" else {"weight_decay": 0.1}
    return Algorithm(name, getattr(fusestep, class_name), oracle, {"lr": 0.01, **decay, **options})


WITH_FUNCTIONS = [
    _row("sgd", "SGD", momentum=0.9, dampening=0.3),
    _row("adam", "Adam", amsgrad=True, maximize=True, betas=(0.8, 0.7)),
    _row("adamw", "AdamW"),
    _row("adamw_tf", "AdamWTF", use_nesterov=True, weight_decay=0.001),
    _row("adagrad", "Adagrad", lr_decay=0.1, initial_accumulator_value=0.2),
    _row("rmsprop", "RMSprop", momentum=0.5, centered=True, lr=0.001),
    _row("adan", "Adan"),
    _row("lion", "Lion"),
]
ELEMENTWISE = [
    *WITH_FUNCTIONS,
    _row("nadam", "NAdam", momentum_decay=0.1),
    _row("radam", "RAdam", betas=(0.8, 0.9), lr=0.05),
    _row("adamax", "Adamax"),
    _row("adadelta", "Adadelta", eps=1e-4, lr=1.0),
    _row("asgd", "ASGD", lambd=0.1, t0=1, lr=0.03),
    _row("rprop", "Rprop"),
    _row("ademamix", "AdEMAMix", betas=(0.8, 0.9, 0.99), t_alpha=3, t_beta3=3),
    _row("schedule_free", "AdamWScheduleFree", warmup_steps=2, r=0.5, lr=0.05),
]
WITH_REDUCTIONS = [
    _row("adafactor", "Adafactor", eps=(1e-7, 1e-3), lr=0.1),
    _row("adafactor_hf", "AdafactorHF", relative_step=False, beta1=0.5, clip_threshold=0.9, lr=0.1),
    _row("came", "CAME", clip_threshold=0.9, lr=0.001),
    _row("lamb", "Lamb", max_grad_norm=None, lr=0.1),
    _row("lars", "Lars", momentum=0.9, dampening=0.3, trust_coeff=1),
    _row("prodigy", "Prodigy", lr=1.0, d0=0.003),
    _row("stable_adamw", "StableAdamW"),
]
ALGORITHMS = ELEMENTWISE + WITH_REDUCTIONS
BY_NAME = {algorithm.name: algorithm for algorithm in ALGORITHMS}
ADAMW = BY_NAME["adamw"]
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS, ids=str)
every_elementwise = pytest.mark.parametrize("algorithm", ELEMENTWISE, ids=str)
with_reductions = pytest.mark.parametrize("algorithm", WITH_REDUCTIONS, ids=str)

WEIGHT_FORMATS = ("master", "master24", "stochastic", "nearest")
STATE_FORMATS = ("fp32", "bf16", "int8")


class Formats(NamedTuple):
    dtype: torch.dtype
    weight_format: str = "master"
    state_format: str = "fp32"

    def __str__(self):
        return f"{str(self.dtype).removeprefix('torch.')}-{self.weight_format}-{self.state_format}"

    @property
    def options(self):
        return {"weight_format": self.weight_format, "state_format": self.state_format}


# Each weight format with each half, and each state format, at least once.
FORMATS = [
    Formats(torch.float32),
    Formats(torch.bfloat16),
    Formats(torch.bfloat16, "master24", "int8"),
    Formats(torch.bfloat16, "stochastic", "bf16"),
    Formats(torch.bfloat16, "nearest"),
    Formats(torch.float16, "master", "int8"),
    Formats(torch.float16, "master24"),
    Formats(torch.float16, "stochastic"),
    Formats(torch.float16, "nearest", "bf16"),
]
every_format = pytest.mark.parametrize("formats", FORMATS, ids=str)

# Past the vector width, with a full GPU tile, ragged blocks, whole blocks, a scalar and nothing.
SHAPES = [(133,), (7, 37), (35, 32), (), (0, 3)]


def collect_garbage_less():
    """Generating kernels makes many objects, and each full collection would look through all of torch's."""
    gc.freeze()
    gc.set_threshold(50_000)


def sample(items, one_in, turn=0):
    """All with --all, and otherwise one in so many. Calls with different turns take different ones."""
    stride = 1 if os.environ.get("FUSESTEP_TEST_ALL") else one_in
    return itertools.islice(items, turn % stride, None, stride)


def make_params(shapes=SHAPES, device="cpu", dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    wide = dtype if dtype.is_complex else torch.float32
    return [torch.nn.Parameter(torch.randn(s, generator=generator, dtype=wide).to(device, dtype)) for s in shapes]


def twins(params, dtype=None):
    """Copies on the CPU, for an oracle."""
    return [torch.nn.Parameter(p.detach().to("cpu", dtype or p.dtype, copy=True).contiguous()) for p in params]


def give_gradients(step, params, *others, scale=1.0):
    """The same gradients, which depend on `step` alone, for each list of parameters."""
    generator = torch.Generator().manual_seed(1000 + step)
    for first, *rest in zip(params, *others, strict=True):
        wide = first.dtype if first.is_complex() else torch.float32
        grad = (scale * torch.randn(first.shape, generator=generator, dtype=wide)).to(first.dtype)
        for param in (first, *rest):
            param.grad = grad.to(param.device, param.dtype, copy=True)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(*optimizers, steps=3, start=0, scale=1.0):
    for step in range(start, start + steps):
        give_gradients(step, *map(params_of, optimizers), scale=scale)
        for optimizer in optimizers:
            optimizer.step()


def assert_close(found, wanted, tolerance=2e-6):
    for a, b in zip(found, wanted, strict=True):
        a, b = a.detach().cpu(), b.detach().cpu()
        torch.testing.assert_close(a.to(b.dtype), b, rtol=tolerance, atol=tolerance)


def assert_moved_alike(found, wanted, start, allowed):
    for a, b, origin in zip(found, wanted, start, strict=True):
        assert (a.detach().cpu().double() - b).norm() <= allowed * (b - origin).norm()


def flat_entry(entry):
    """A parameter's state, with a key for each tensor of a list."""
    lists = {key: value for key, value in entry.items() if isinstance(value, list)}
    flat = {f"{key}.{place}": tensor for key, value in lists.items() for place, tensor in enumerate(value)}
    return {key: value for key, value in entry.items() if key not in lists} | flat


def snapshot(optimizer):
    """Every bit of the weights and the state."""
    found = {}
    for index, param in enumerate(params_of(optimizer)):
        for key, tensor in {"": param, **flat_entry(optimizer.state.get(param, {}))}.items():
            if hasattr(tensor, "full_tensor"):  # NCCL cannot gather a shard that is on the host
                tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
            found[index, key] = (tensor.dtype, tensor.shape, bits(tensor))
    return found


def bits(tensor):
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def assert_same_bits(found, wanted):
    assert found.keys() == wanted.keys()
    assert [key for key in wanted if found[key] != wanted[key]] == []
