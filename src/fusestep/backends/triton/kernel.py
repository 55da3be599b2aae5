"""Compiles a program's generated source and launches it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends import cache
from fusestep.backends.interface import Call, Merged, TableKernel, Tables, UnavailableError, View
from fusestep.backends.tiles import Tile
from fusestep.backends.triton import flat, tiled
from fusestep.backends.triton.compiler import compile_and_load, interpreting, load_functions, native_launch
from fusestep.backends.triton.merging import row_merger
from fusestep.backends.triton.source import SCALAR_ROWS, generate
from fusestep.language.inputs import BLOCK
from fusestep.language.program import Program


def resources(program: Program, tile: Tile | None, name: str) -> tuple[int, int | None]:
    """Returns the threads of one of its kernels, and any limit on their registers."""
    if name != "elements":
        return SCALAR_ROWS if name == "scalars" else 128, None
    if tile:
        return tiled.THREADS, None
    shape = flat.tiling(program)
    return shape.threads, shape.registers


class TritonKernel(TableKernel):
    def __init__(self, program: Program, tile: Tile | None, device: torch.device) -> None:
        if interpreting() == (device.type == "cuda"):
            raise UnavailableError(
                "TRITON_INTERPRET=1 is set, and the interpreter cannot follow addresses on a GPU"
                if interpreting()
                else "it needs a CUDA or ROCm device (or TRITON_INTERPRET=1, to debug on a CPU)"
            )
        source = generate(program, tile, is_nvidia=device.type == "cuda" and not torch.version.hip)
        if tile:
            self._item_shape = tiled.tiling(program, tile).item_shape
        else:
            self.blocks_per_item = flat.tiling(program).elements // BLOCK
        self.path = cache.publish(source, ".py")
        self._device = device
        self._functions = load_functions(source, program.kernels)
        if not interpreting():
            for name, function in self._functions.items():
                self._functions[name] = compile_and_load(function, *resources(program, tile, name), device)
        if program.gathered:
            self._merger = row_merger(device)

    def merge_rows(self, indices: Tensor, values: Tensor, all_rows: int) -> Merged:
        return self._merger.merge_rows(indices, values, all_rows)

    def item_shape(self, view: View) -> tuple[int, int, int]:
        return self._item_shape

    def bind(self, tables: Tables, elements: int, names: Collection[str]) -> Callable[[], Sequence[Call]]:
        sizes = {
            "scalars": -(-tables.row_count // SCALAR_ROWS),
            "elements": tables.item_count,
            "sums": tables.row_count,
            "vector_sums": tables.vector_item_count,
        }
        launches = [
            (function, (sizes[name], 1, 1))
            for name, function in self._functions.items()
            if name in names and sizes[name]
        ]

        def interpret() -> None:
            with np.errstate(all="ignore"):
                for function, grid in launches:
                    function[grid](*tables)

        @lru_cache(maxsize=8)
        def calls(stream: int) -> list[Call]:
            return [native_launch(function, grid, tables, stream) for function, grid in launches]

        if interpreting():
            return lambda: [interpret]
        index = self._device.index
        return lambda: calls(torch_compat.raw_stream(index))
