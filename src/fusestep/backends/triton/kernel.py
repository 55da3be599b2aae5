"""The GPU back end: compiles the generated Triton source and launches it."""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from triton.compiler import ASTSource

from fusestep import torch_compat
from fusestep.backends import cache
from fusestep.backends.interface import TableKernel, Tables, UnavailableError
from fusestep.backends.triton.source import PREPARE_ROWS, generate, tiling
from fusestep.language.program import BLOCK, Program

_THREADS = {"prepare": PREPARE_ROWS, "fold": 128}


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def load_functions(source: str) -> dict[str, Any]:
    """The source's kernels, in launch order."""
    # Triton reads a kernel's text through linecache. Nothing on disk is ever executed.
    filename = f"<fusestep {cache.digest(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "fusestep_kernel"}
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return {name: triton.jit(namespace[name]) for name in ("prepare", "elements", "fold") if name in namespace}


def compile_function(program: Program, name: str, function: Any, target: Any) -> Any:
    # Neither fused multiply-adds nor flushed subnormals: the back ends are to agree on every bit.
    options: dict[str, Any] = {"enable_fp_fusion": False}
    if target.backend == "cuda":
        options["enable_reflect_ftz"] = False
    options["num_warps"] = max(_THREADS.get(name, tiling(program).threads) // target.warp_size, 1)
    if target.backend == "cuda" and name == "elements" and tiling(program).registers:
        options["maxnreg"] = tiling(program).registers
    return triton.compile(ASTSource(function, dict.fromkeys(Tables._fields, "i64")), target=target, options=options)


_is_writable = functools.cache(cache.is_writable)


@contextmanager
def usable_cache() -> Iterator[None]:
    """Lends Triton our folder if it cannot write to its own, as in a read-only home."""
    if _is_writable(Path(triton.knobs.cache.dir)):
        yield
        return
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache.directory() / "triton")
        yield


def compile_checked(program: Program, name: str, function: Any, target: Any) -> Any:
    """Triton trusts what it finds in its cache. We keep a checksum of each binary, and rebuild on any doubt."""
    try:
        kernel = compile_function(program, name, function, target)
        recorded = cache.load(f"{kernel.hash}.sum")
        if recorded == hashlib.sha256(kernel.kernel).digest():
            return kernel
        suspect = recorded is not None
    except Exception:  # a damaged entry can fail in any way; a true error comes back below
        suspect = True
    if suspect:
        with triton.knobs.cache.scope():
            triton.knobs.cache.dir = cache.fresh_directory()
            kernel = compile_function(program, name, function, target)
    else:
        cache.store(f"{kernel.hash}.sum", hashlib.sha256(kernel.kernel).digest())
    return kernel


class TritonKernel(TableKernel):
    def __init__(self, program: Program, device: torch.device) -> None:
        if interpreting() == (device.type == "cuda"):
            raise UnavailableError(
                "TRITON_INTERPRET=1 is set, and the interpreter cannot follow addresses on a GPU"
                if interpreting()
                else "it needs a CUDA or ROCm device (or TRITON_INTERPRET=1, to debug on a CPU)"
            )
        source = generate(program)
        self.span = tiling(program).elements // BLOCK
        self.path = cache.publish(source, ".py")
        self._device = device
        self._functions = load_functions(source)
        if not interpreting():
            with torch.cuda.device(device), usable_cache():
                target = triton.runtime.driver.active.get_current_target()
                for name, function in self._functions.items():
                    self._functions[name] = compile_checked(program, name, function, target)
                    self._functions[name][1, 1, 1]  # loads it now, so that no launch can fail halfway through a step

    def bind(self, tables: Tables, elements: int) -> Callable[[], None]:
        grids = {
            "prepare": -(-tables.row_count // PREPARE_ROWS),
            "elements": tables.item_count,
            "fold": tables.row_count,
        }
        runners = [function[grids[name], 1, 1] for name, function in self._functions.items()]
        index = self._device.index

        def interpret() -> None:
            with np.errstate(all="ignore"):
                for runner in runners:
                    runner(*tables)

        def launch() -> None:
            if torch.cuda.current_device() != index:
                with torch.cuda.device(index):
                    return launch()
            stream = torch_compat.raw_stream(index)
            for runner in runners:
                runner(*tables, stream=stream)
            return None

        return launch if self._device.type == "cuda" else interpret
