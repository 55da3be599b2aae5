"""Compiles the generated code for this processor and launches it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from fusestep.backends import cache as kernel_cache
from fusestep.backends import llvm, merging
from fusestep.backends.cpu import tiled
from fusestep.backends.cpu.flat import BLOCKS_PER_ITEM
from fusestep.backends.cpu.items import LaunchWord
from fusestep.backends.cpu.source import generate
from fusestep.backends.cpu.threads import NATIVE, on_threads
from fusestep.backends.interface import Call, Merged, TableKernel, Tables, View
from fusestep.language.program import Program

_ELEMENTS_PER_CLAIM = 2**14  # a thread claims small tensors several at a time, to spare the shared counter
_SERIAL_BELOW = 2**15


class CpuKernel(TableKernel):
    blocks_per_item = BLOCKS_PER_ITEM

    def __init__(self, program: Program) -> None:
        source = generate(program)
        engine = llvm.build(source)
        self.path = kernel_cache.publish(source, ".ll")
        self._functions = {name: NATIVE(engine.get_function_address(name)) for name in program.kernels}

    def item_shape(self, view: View) -> tuple[int, int, int]:
        return tiled.item_shape(view)

    def merge_rows(self, indices: Tensor, values: Tensor, all_rows: int) -> Merged:
        return merging.merge_rows(indices, values, all_rows)

    def bind(self, tables: Tables, elements: int, names: Collection[str]) -> Callable[[], Sequence[Call]]:
        items_per_claim = max(1, _ELEMENTS_PER_CLAIM * tables.item_count // max(elements, 1))
        words = (ctypes.c_int64 * (len(tables) + 2))(*tables, 0, items_per_claim)

        @cache
        def calls(threads: int) -> list[Call]:
            launches = (
                on_threads(function, ctypes.addressof(words), threads if name == "elements" else 1)
                for name, function in self._functions.items()
                if name in names
            )
            return [partial(words.__setitem__, LaunchWord.NEXT_ITEM, 0), *launches]

        return lambda: calls(1 if elements < _SERIAL_BELOW else torch.get_num_threads())
