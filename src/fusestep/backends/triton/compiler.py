"""From Triton source to a native call that launches it."""

from __future__ import annotations

import copy
import functools
import hashlib
import linecache
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import triton
from triton.compiler import ASTSource

from fusestep import torch_compat
from fusestep.backends import cache
from fusestep.backends.interface import Call

_REGISTER_LIMITS = (40, 48, 64, 80, 96, 128, 168, 255)  # each lets fewer warps run at once than the one before
_STACK_BYTES, _REGISTERS = 0x11, 0x2F  # attributes in a cubin's .nv.info


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def load_functions(source: str, names: Sequence[str]) -> dict[str, Any]:
    # Triton reads a kernel's text through linecache. Nothing on disk is ever executed.
    filename = f"<fusestep {cache.digest(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "fusestep_kernel"}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return {name: triton.jit(namespace[name]) for name in names}


def _attribute(cubin: bytes, which: int) -> int:
    """Reads a record of the form: format, attribute, length, function, value. The driver would need a GPU to tell."""
    values = re.findall(re.escape(bytes([4, which, 8, 0])) + b".{4}(.{4})", cubin, re.DOTALL)
    return max((int.from_bytes(value, "little") for value in values), default=0)


def spills(kernel: Any) -> bool:
    return _attribute(kernel.kernel, _STACK_BYTES) > 0


def compile_function(function: Any, target: Any, threads: int, registers: int | None) -> Any:
    """Raises the limit on registers until nothing spills: how many a kernel needs depends on Triton and the GPU."""
    # Neither fused multiply-adds nor flushed subnormals: the back ends are to agree on every bit.
    options: dict[str, Any] = {"enable_fp_fusion": False, "num_warps": max(threads // target.warp_size, 1)}
    if target.backend == "cuda":
        options |= {"enable_reflect_ftz": False, "maxnreg": registers}
    source = ASTSource(function, dict.fromkeys(function.arg_names, "i64"))
    with torch_compat.triton_keeps_subnormals(target.backend):
        kernel = triton.compile(source, target=target, options=options)
    if target.backend == "cuda" and spills(kernel):
        used = registers or _attribute(kernel.kernel, _REGISTERS)  # ptxas also spills to keep a limit of its own
        if higher := [limit for limit in _REGISTER_LIMITS if limit > used]:
            return compile_function(function, target, threads, higher[0])
    return kernel


_is_writable = functools.cache(cache.is_writable)
_changing_knobs = threading.RLock()  # they are global, and kernels compile on several threads


@contextmanager
def usable_cache() -> Iterator[None]:
    """Lends Triton our folder if it cannot write to its own, as in a read-only home."""
    if _is_writable(Path(triton.knobs.cache.dir)):
        yield
        return
    with _changing_knobs, triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache.directory() / "triton")
        yield


def compile_checked(function: Any, target: Any, threads: int, registers: int | None) -> Any:
    """Compiles, and rebuilds if the binary differs from its checksum: Triton trusts what it finds in its cache."""
    try:
        kernel = compile_function(function, target, threads, registers)
        recorded = cache.load(f"{kernel.hash}.sum")
        if recorded == hashlib.sha256(kernel.kernel).digest():
            return kernel
        suspect = recorded is not None
    except Exception:  # a damaged entry can fail in any way; a true error comes back below
        suspect = True
    if suspect:
        with _changing_knobs, triton.knobs.cache.scope():
            triton.knobs.cache.dir = cache.fresh_directory()
            kernel = compile_function(function, target, threads, registers)
    else:
        cache.store(f"{kernel.hash}.sum", hashlib.sha256(kernel.kernel).digest())
    return kernel


_loading = threading.RLock()  # the first kernel builds the launcher that all of its signature use


def compile_and_load(function: Any, threads: int, registers: int | None, device: torch.device) -> Any:
    """Compiles a kernel whose arguments are all int64. It is loaded now, so that no launch fails in mid-step."""
    with torch.cuda.device(device), usable_cache():
        kernel = compile_checked(function, triton.runtime.driver.active.get_current_target(), threads, registers)
        with _loading:
            kernel[1, 1, 1]
    return kernel


def launcher(function: Any, threads: int, device: torch.device) -> Callable[..., None]:
    """Compiles a kernel. Returns `launch(programs, *arguments)`, which runs it on the device's current stream."""
    if interpreting():
        return lambda programs, *arguments: function[programs,](*arguments)
    kernel, index = compile_and_load(function, threads, None, device), device.index
    run = kernel.run

    def launch(programs: int, *arguments: int) -> None:
        # This must refer to the kernel, and not just to its handle: Triton unloads a kernel that has been collected.
        stream = torch_compat.raw_stream(index)
        run(programs, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *arguments)

    return launch


def native_launch(kernel: Any, grid: tuple[int, int, int], arguments: Sequence[Any], stream: int) -> Call:
    """Binds the one native function inside Triton's Python launcher to its arguments. Keep the kernel alive."""
    recorder = copy.copy(kernel.run)
    calls: list[Call] = []
    recorder.launch = lambda *bound: calls.append(functools.partial(kernel.run.launch, *bound))
    recorder(*grid, stream, kernel.function, kernel.packed_metadata, None, None, None, *arguments)
    return calls[0]
