"""What is compared with what. Each peer gets the fastest settings that it offers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module

import torch

import fusestep
from benchmarks.workloads import Shape

ALL = ("gpt2", "llama1b", "resnet50", "lora", "tiny")
Step = Callable[[], object]


@dataclass
class Contender:
    name: str
    make: Callable[[list], Step]
    bytes_moved: float | None = None  # for each weight, at the least
    gpu_only: bool = False
    warm_up: int = 3  # steps, after which it has compiled everything and does the work of a long run


@dataclass
class Race:
    name: str
    contenders: list[Contender]
    workloads: tuple[str, ...] = ALL
    dtype: torch.dtype = torch.float32
    hidden_only: bool = False
    operations: Callable[[list[Shape]], float] | None = None  # of matrix products, with which every step is credited
    period: int = 1  # any so many steps in a row do the same work, for every contender
    gradients: int = 2  # random sets, which take turns
    gpu_only: bool = False


def _step_of(optimizer: torch.optim.Optimizer) -> Step:
    getattr(optimizer, "train", lambda: None)()  # a schedule-free one starts in eval mode
    return optimizer.step


def ours(algorithm: str, bytes_moved: float | None, name: str = "fusestep", **options: object) -> Contender:
    return Contender(name, lambda params: _step_of(getattr(fusestep, algorithm)(params, **options)), bytes_moved)


def peer(name: str, path: str, gpu_only: bool = False, **options: object) -> Contender:
    module, _, attribute = path.rpartition(".")
    return Contender(
        name, lambda params: _step_of(getattr(import_module(module), attribute)(params, **options)), None, gpu_only
    )


def torch_ways(algorithm: str, **options: object) -> list[Contender]:
    path = f"torch.optim.{algorithm}"
    ways = [peer("torch foreach", path, foreach=True, **options), peer("torch loop", path, foreach=False, **options)]
    has_fused = algorithm in ("SGD", "Adam", "AdamW", "Adagrad")
    return [peer("torch fused", path, fused=True, **options), *ways] if has_fused else ways


def _compiled(params: list) -> Step:
    return torch.compile(torch.optim.AdamW(params).step)


def torch_clipped(params: list, lr: float = 1e-5) -> Step:
    optimizer = torch.optim.AdamW(params, lr, fused=True)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def torch_with_master_copies(params: list, lr: float = 1e-5) -> Step:
    masters = [param.detach().float() for param in params]
    update = torch_clipped(masters, lr)

    @torch.no_grad()
    def step() -> None:
        for param, master in zip(params, masters, strict=True):
            master.grad, param.grad = param.grad.float(), None
        update()
        torch._foreach_copy_(params, masters)
        for master in masters:
            master.grad = None

    return step


def _grouped(contender: Contender) -> Contender:
    def make(params: list) -> Step:
        return contender.make([{"params": [p], "lr": 1e-3 * 0.99**index} for index, p in enumerate(params)])

    return Contender(contender.name, make, contender.bytes_moved, contender.gpu_only)


def _replayed(optimizer_class: type, **options: object) -> Callable[[list], Step]:
    def make(params: list) -> Step:
        optimizer = optimizer_class(params, lr=torch.tensor(1e-3, device="cuda"), **options)
        optimizer.step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            optimizer.step()
        return lambda alive=optimizer: graph.replay()

    return make


def _sharded(contender: Contender) -> Contender:
    return Contender(f"{contender.name}, DTensors", contender.make, contender.bytes_moved)


def newton_schulz_operations(shapes: list[Shape]) -> float:
    """Of five textbook iterations, so that every contender is credited with the same work."""
    return sum(5 * (4 * min(shape) ** 2 * max(shape) + 2 * min(shape) ** 3) for shape in shapes)


def races() -> Iterator[Race]:
    optimi = peer("optimi", "optimi.AdamW", lr=1e-3)
    adamw = [ours("AdamW", 28), *torch_ways("AdamW")[:2], optimi]  # with the loop too, they would not fit in 80 GB
    yield Race("adamw", [*adamw, Contender("torch compiled", _compiled)])

    some = ("gpt2", "llama1b", "lora")
    sgd = {"lr": 1e-3, "momentum": 0.9}
    yield Race("sgd", [ours("SGD", 20, **sgd), *torch_ways("SGD", **sgd), peer("optimi", "optimi.SGD", **sgd)], some)
    yield Race("adam", [ours("Adam", 28), *torch_ways("Adam"), peer("optimi", "optimi.Adam", lr=1e-3)], some)
    yield Race("adamw_tf", [ours("AdamWTF", 28), torch_ways("AdamW")[0], optimi], some)
    yield Race("adagrad", [ours("Adagrad", 20), *torch_ways("Adagrad")], some)
    yield Race("rmsprop", [ours("RMSprop", 20), *torch_ways("RMSprop")], some)
    yield Race("adan", [ours("Adan", 44), peer("optimi", "optimi.Adan", lr=1e-3)], some)
    yield Race("lion", [ours("Lion", 20), peer("optimi", "optimi.Lion", lr=1e-4)], some)

    for name, moved in {"NAdam": 28, "RAdam": 28, "Adamax": 28, "Adadelta": 28, "ASGD": 20, "Rprop": 28}.items():
        yield Race(name.lower(), [ours(name, moved), *torch_ways(name)], some)
    free = [ours("AdamWScheduleFree", 28), peer("schedulefree", "schedulefree.AdamWScheduleFree")]
    yield Race("schedule_free", free, some)
    ademamix = [ours("AdEMAMix", 36), peer("bitsandbytes", "bitsandbytes.optim.AdEMAMix32bit", gpu_only=True)]
    yield Race("ademamix", ademamix, some)

    adafactors = [
        peer(f"torch {way}", "torch.optim.Adafactor", foreach=way == "foreach") for way in ("foreach", "loop")
    ]
    yield Race("adafactor", [ours("Adafactor", 24), *adafactors], (*some, "resnet50"))
    narrow = [
        ours("Adafactor", 18, "fusestep master"),
        ours("Adafactor", 12, "fusestep stochastic", weight_format="stochastic"),
    ]
    yield Race("adafactor_bf16", [*narrow, adafactors[0]], some, torch.bfloat16)
    yield Race(
        "adafactor_hf", [ours("AdafactorHF", 24), peer("transformers", "transformers.optimization.Adafactor")], some
    )
    lambs = [peer(f"timm {way}", "timm.optim.Lamb", foreach=way == "foreach") for way in ("foreach", "loop")]
    yield Race("lamb", [ours("Lamb", 44), *lambs], some)
    lars = {"momentum": 0.9, "weight_decay": 1e-4}
    yield Race("lars", [ours("Lars", 28, **lars), peer("timm", "timm.optim.Lars", **lars)], some)
    yield Race("prodigy", [ours("Prodigy", 52), peer("prodigyopt", "prodigyopt.Prodigy")], some)
    yield Race("came", [ours("CAME", 32, lr=1e-4), peer("came_pytorch", "came_pytorch.CAME", lr=1e-4)], some)
    yield Race("stable_adamw", [ours("StableAdamW", 36, lr=1e-3), peer("optimi", "optimi.StableAdamW", lr=1e-3)], some)

    clipped = [ours("AdamW", 32, max_grad_norm=1.0), Contender("torch clip + fused", torch_clipped)]
    everything = ours("AdamW", 40, "fusestep + skip + average", max_grad_norm=1.0, skip_nonfinite=True, ema_decay=0.999)
    yield Race("clipped", [*clipped, everything])
    for name, dtype, moved, chosen in (
        ("norms", torch.float32, 28, {}),
        ("norms_bf16", torch.bfloat16, 26, {}),
        ("norms_int8", torch.bfloat16, 12.25, {"weight_format": "master24", "state_format": "int8"}),
    ):
        tracking = ours("AdamW", moved, "fusestep + track_norms", track_norms=True, **chosen)
        yield Race(name, [ours("AdamW", moved, **chosen), tracking], ("llama1b",), dtype)
    yield Race("sharded", [clipped[0], *map(_sharded, clipped)], ("lora",))
    yield Race("groups", [_grouped(contender) for contender in adamw], ("gpt2", "lora"))
    replays = [
        Contender("fusestep", _replayed(fusestep.AdamW), 28, gpu_only=True),
        Contender("torch fused", _replayed(torch.optim.AdamW, fused=True, capturable=True), gpu_only=True),
    ]
    yield Race("graph", replays, ("tiny",))

    formats = [
        ours("AdamW", 26, "fusestep master, fp32"),
        ours("AdamW", 14, "fusestep stochastic, bf16", weight_format="stochastic", state_format="bf16"),
        ours("AdamW", 12.25, "fusestep master24, int8", weight_format="master24", state_format="int8"),
        ours("AdamW", 10.25, "fusestep stochastic, int8", weight_format="stochastic", state_format="int8"),
        torch_ways("AdamW")[0],
        peer("optimi Kahan", "optimi.AdamW", lr=1e-3),
        peer("flashoptim", "flashoptim.FlashAdamW", gpu_only=True),
        peer("bitsandbytes 8-bit", "bitsandbytes.optim.AdamW8bit", gpu_only=True),
        peer("torchao 8-bit", "torchao.optim.AdamW8bit", gpu_only=True, bf16_stochastic_round=True),
    ]
    yield Race("bf16", formats, dtype=torch.bfloat16)

    muons = [
        ours("Muon", None),
        ours("NorMuon", None, "fusestep NorMuon"),
        peer("torch", "torch.optim.Muon"),
        peer("dion, Triton", "dion.Muon", gpu_only=True, nesterov=True, use_triton=True),
        peer("dion, Gram", "dion.Muon", gpu_only=True, nesterov=True, use_triton=True, use_gram_newton_schulz=True),
        peer("Gram Newton-Schulz", "gram_newton_schulz.Muon", gpu_only=True),
    ]
    yield Race("muon", muons, ("gpt2", "llama1b"), hidden_only=True, operations=newton_schulz_operations)

    # KLShampoo takes roots on each of its first 30 steps.
    shampoos = [replace(ours("KLShampoo", None), warm_up=32), ours("Muon", None, "fusestep Muon")]
    yield Race("kl_shampoo", shampoos, ("gpt2", "llama1b"), hidden_only=True, period=24, gradients=4, gpu_only=True)
    # SOAP's 11th step first refreshes the eigenbases. With under 4 gradients, a side of 3,072 would lack full rank.
    soaps = [ours("SOAP", None), peer("pytorch_optimizer", "pytorch_optimizer.SOAP")]
    soaps = [replace(each, warm_up=11) for each in soaps]
    yield Race("soap", soaps, ("gpt2",), hidden_only=True, period=10, gradients=8, gpu_only=True)
