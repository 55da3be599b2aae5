"""Clocks, memory gauges and the machine's ceilings."""

from __future__ import annotations

import ctypes
import importlib.metadata
import json
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch

_PACKAGES = (
    "torch",
    "triton",
    "llvmlite",
    "torch-optimi",
    "timm",
    "transformers",
    "came-pytorch",
    "prodigyopt",
    "schedulefree",
    "flashoptim",
    "bitsandbytes",
    "torchao",
    "dion",
    "gram-newton-schulz",
    "quack-kernels",
    "pytorch_optimizer",
)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def machine(device: torch.device) -> dict[str, object]:
    processor = platform.processor()
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    facts = {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type}
    facts |= {"processor": processor, "threads": torch.get_num_threads(), "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def save(path: Path, report: Mapping[str, object], rows: list[dict]) -> None:
    """Writes the report as JSON, with its rows under "results", one to a line."""
    head = json.dumps(report).removesuffix("}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(head + ', "results": [\n' + ",\n".join(map(json.dumps, rows)) + "]}\n")


def time_steps(
    step: Callable[[], object],
    device: torch.device,
    between: Callable[[], object] = lambda: None,
    seconds: float = 0.25,
) -> dict[str, float]:
    """Median milliseconds. `between` runs before each step, off the clock.

    wall: with steps following each other as in training, so that the host may run ahead of the GPU.
    alone: from an idle device until it is idle again. host: until `step` returns, on an idle device.
    """

    def alone() -> tuple[float, float]:
        between()
        synchronize(device)
        start = time.perf_counter()
        step()
        returned = time.perf_counter()
        synchronize(device)
        return 1e3 * (returned - start), 1e3 * (time.perf_counter() - start)

    repeats = min(max(int(1e3 * seconds / alone()[1]), 5), 200)
    host, whole = map(statistics.median, zip(*(alone() for _ in range(repeats)), strict=True))
    if device.type != "cuda":
        return {"wall_ms": whole, "alone_ms": whole, "host_ms": host}
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in pairs:
        between()
        start.record()
        step()
        end.record()
    synchronize(device)
    return {"wall_ms": statistics.median(a.elapsed_time(b) for a, b in pairs), "alone_ms": whole, "host_ms": host}


def time_period(step: Callable[[], object], device: torch.device, between: Callable[[], object], steps: int) -> float:
    """Mean milliseconds of so many steps in a row. A median would miss the work that only some of them do."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(steps):
        between()
        step()
    synchronize(device)
    return 1e3 * (time.perf_counter() - start) / steps


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def state_bytes(optimizer: torch.optim.Optimizer) -> int | None:
    """Counts each tensor of the state once. It is None if the state has other objects, whose size it cannot tell."""
    tensors = [leaf for leaf in _leaves(optimizer.state) if not isinstance(leaf, int | float | str | None)]
    if any(type(tensor) is not torch.Tensor for tensor in tensors):
        return None
    return sum(size for _, size in {(tensor.data_ptr(), tensor.nbytes) for tensor in tensors})


def bandwidth(device: torch.device) -> float:
    """Bytes a second: of a large copy on a GPU, and of a large in-place add on a CPU."""
    a, b = (torch.rand(2**29 if device.type == "cuda" else 2**27, device=device) for _ in range(2))
    move, streams = (a.add_, 3) if device.type == "cpu" else (a.copy_, 2)
    return streams * a.nbytes / (1e-3 * min(time_steps(lambda: move(b), device)["wall_ms"] for _ in range(3)))


def matmul_rate(device: torch.device) -> float:
    """Operations a second of a large bf16 product."""
    a, b = (torch.randn(8192, 8192, device=device, dtype=torch.bfloat16) for _ in range(2))
    return 2 * 8192**3 / (1e-3 * time_steps(lambda: a @ b, device, seconds=0.05)["wall_ms"])


class Memory:
    """Bytes in use: the allocator's on a GPU, and the resident set on a CPU under Linux."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @staticmethod
    def _status(field: str) -> int:
        with suppress(OSError):
            return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        return 0

    def now(self) -> int:
        if self._device.type == "mps":
            return torch.mps.current_allocated_memory()
        return torch.cuda.memory_allocated() if self._device.type == "cuda" else self._status("VmRSS")

    @staticmethod
    def release() -> None:
        """Otherwise freed memory is reused without showing in the resident set."""
        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def reset_peak(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        if self._device.type == "mps":
            return self.now()
        return torch.cuda.max_memory_allocated() if self._device.type == "cuda" else self._status("VmHWM")
