"""Turns a pass into calls, for each of the two kinds of kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends import interface
from fusestep.backends.interface import (
    UNIFORM_BYTES,
    VECTOR_ITEM,
    Call,
    Operands,
    Row,
    TableKernel,
    Tables,
    TensorKernel,
)
from fusestep.backends.torch import dtype_of, evaluate
from fusestep.backends.uploads import upload
from fusestep.language.inputs import BLOCK, Buffer, Role
from fusestep.language.kinds import Op, Per
from fusestep.language.program import Node, Program
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.scratch import Integers, Scratch
from fusestep.runtime.table import Table
from fusestep.state.strides import flat


class NumberLocations(NamedTuple):
    """Where one of a program's numbers is, for each row."""

    array: Tensor
    indices: NDArray[np.int64]


def rows_in_order(table: Table, params: Sequence[ParamInfo]) -> list[int]:
    """Lists the rows that have a gradient, as a `TensorLaunch` updates them: empty ones last, to fill no launch."""
    return sorted(table.present(), key=lambda row: params[row].layout.numel == 0)


class Launch(ABC):
    """One pass over one bucket. It owns that pass's rows of the table."""

    def __init__(
        self,
        program: Program,
        params: list[ParamInfo],
        table: Table,
        which: int,
        numbers: list[NumberLocations],
        scratch: Scratch,
    ) -> None:
        self.program, self._params, self._table, self._numbers, self._scratch = program, params, table, numbers, scratch
        self._rows, self._device_rows = table.rows[which], table.device_rows[which]
        self._rows[:, Row.NUMEL] = counts = [param.layout.count(program.domain) for param in params]
        self._rows[:, Row.SEGMENT] = [p.layout.segment for p in params] if program.blocked else np.maximum(counts, 1)
        for index, field in enumerate(program.fields):
            self._rows[:, interface.field_word(program, index)] = [param.field(field) for param in params]

    def update(self, row: int) -> None:  # noqa: B027
        """Follows a row's new ParamInfo, whose tensors may be elsewhere."""

    def before_sending(self, tensors: Tensors) -> None:  # noqa: B027
        """Puts in the table what is only known during a step."""

    @abstractmethod
    def calls(self, tensors: Tensors) -> Iterable[Sequence[Call]]:
        """Returns runs of calls. Each does all of the pass's writes for some of the parameters."""


class TableLaunch(Launch):
    def bind(self, kernel: TableKernel) -> TableLaunch:
        program, rows, table = self.program, self._rows, self._table
        numel, segment = rows[:, Row.NUMEL], rows[:, Row.SEGMENT]
        self._keys = [buffer.key for buffer in program.buffers]
        stored = ((which, key) for which, key in enumerate(self._keys) if isinstance(key, str) or key is Role.WEIGHT)
        self._address_words = [(interface.buffer_word(which), key) for which, key in stored]
        self._in_scratch = {
            interface.buffer_word(which): self._scratch.addresses_of(buffer)
            for which, buffer in enumerate(program.buffers)
            if buffer.name is Role.SCRATCH
        }
        self._scratch_moves = -1
        vector_items = np.zeros((0, len(interface.VectorItem)), dtype=np.int64)
        if program.tiled:
            items, vector_items = self._cut_into_tiles(kernel)
        else:
            items = np.maximum(-(-(numel // segment * -(-segment // BLOCK)) // kernel.blocks_per_item), 1)
        rows[:, Row.ITEMS], rows[:, Row.FIRST_ITEM] = items, np.cumsum(items) - items
        for index, (array, indices) in enumerate(self._numbers):
            rows[:, interface.number_word(program, index)] = array.data_ptr() + 8 * indices
        item_rows = upload(np.repeat(np.arange(len(rows), dtype=np.int32), items), table.device)
        sizes = len(rows) * len(program.uniforms) * UNIFORM_BYTES, len(item_rows) * len(program.sums) * 8
        working = [torch.zeros(size, dtype=torch.uint8, device=table.device) for size in sizes]
        memory = item_rows, *working, upload(vector_items, table.device)
        addresses = self._device_rows.data_ptr(), table.gradients_address, *map(table.keep, memory)
        self._tables = Tables(*addresses, len(rows), len(item_rows), len(vector_items))  # type: ignore[call-arg,arg-type]
        self._launches = kernel.bind(self._tables, int(numel.sum()), program.kernels)
        self._out_of_order: dict[int, list[int]] = {}  # the buffers of each row that go through a copy
        self._copy_in: list[Call] = []
        self._copy_out: list[Call] = []
        return self

    def _view(self, param: ParamInfo) -> interface.View:
        return param.layout.view(self.program.domain)

    def _cut_into_tiles(self, kernel: TableKernel) -> tuple[Integers, Integers]:
        """Returns how many work items each row has, and the items that add up the partial sums of rows and columns."""
        program = self.program
        first = interface.tile_word(program, 0)
        views = list(map(self._view, self._params))
        shapes = {view: kernel.item_shape(view) for view in set(views)}
        words = np.array([(*view, *shapes[view]) for view in views], dtype=np.int64)
        self._rows[:, first : first + words.shape[1]] = words
        sizes = words[:, :3]
        along = np.maximum(-(-sizes // words[:, -3:]), 1)
        records = [np.zeros((0, len(interface.VectorItem)), dtype=np.int64)]
        for index, output in enumerate(program.vector_sums):
            kept, reduced = (1, 2) if program.pers[output.target] is Per.ROW else (2, 1)
            source, target = interface.partials_word(program, index), interface.buffer_word(output.target)
            records.append(self._add_up(source, target, sizes[:, 0] * sizes[:, kept], along[:, reduced], output.op))
        return along.prod(1), np.concatenate(records)

    def _add_up(self, source: int, target: int, length: Integers, partials: Integers, op: Op) -> Integers:
        """Returns the items that add partial sums. A tensor with one for each result writes it straight to `target`."""
        several = partials > 1
        results = self._in_scratch[target]
        area = self._scratch.area(np.where(several, length * partials, 0), self.program.work.dtype)
        self._in_scratch[source] = lambda: np.where(several, area.addresses(), results())
        counts = np.where(several, -(-length // VECTOR_ITEM), 0)
        rows = np.repeat(np.arange(len(counts)), counts)
        starts = (np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]) * VECTOR_ITEM
        at = self._device_rows.data_ptr() + rows * self._rows.strides[0]
        is_max = np.full_like(rows, op is Op.AMAX)
        return np.stack([at + 8 * source, at + 8 * target, length[rows], partials[rows], starts, is_max], 1)

    def update(self, row: int) -> None:
        param = self._params[row]
        for word, key in self._address_words:
            self._rows[row, word] = param.addresses.get(key, 0)
        self._table.rows_changed = True
        self._out_of_order.pop(row, None)
        if param.out_of_order and (copied := [at for at, key in enumerate(self._keys) if key in param.out_of_order]):
            self._out_of_order[row] = copied

    def before_sending(self, tensors: Tensors) -> None:
        if self._in_scratch and self._scratch_moves != self._scratch.moves:
            self._table.rows_changed = True
            for word, addresses in self._in_scratch.items():
                self._rows[:, word] = addresses()
            self._scratch_moves = self._scratch.moves
        self._copy_in, self._copy_out = [], []
        for row, buffers in self._out_of_order.items():
            if not self._table.gradients[row]:
                continue
            param = self._params[row]
            for which in buffers:
                original = torch_compat.local(tensors.stored(param.index, self._keys[which])).detach()
                copy = param.layout.empty(original.dtype)
                self._copy_in.append(partial(copy.copy_, original))
                if which in self.program.stored:
                    self._copy_out.append(partial(original.copy_, copy))
                self._rows[row, interface.buffer_word(which)] = copy.data_ptr()
                self._table.rows_changed = True

    def calls(self, tensors: Tensors) -> Iterable[Sequence[Call]]:
        calls = [*self._copy_in, *self._launches_now(tensors), *self._copy_out]
        self._copy_in, self._copy_out = [], []
        return [calls]

    def _launches_now(self, tensors: Tensors) -> Sequence[Call]:
        return self._launches()


class TensorLaunch(Launch):
    def bind(self, kernel: TensorKernel) -> TensorLaunch:
        self._kernel = kernel
        for index, (_, indices) in enumerate(self._numbers):
            self._rows[:, interface.number_word(self.program, index)] = indices
        return self

    def _scalars(self, tensors: Tensors) -> list[Tensor]:
        program, rows, device = self.program, self._device_rows, self._table.device

        def read(node: Node) -> Tensor:
            if node.op is Op.FIELD:
                return rows[:, interface.field_word(program, node.value)]
            if node.op is Op.NUMBER:
                return self._numbers[node.value].array[rows[:, interface.number_word(program, node.value)]]
            buffer = program.buffers[node.value]
            zero = torch.zeros((), dtype=dtype_of(buffer.storage), device=device)
            present = zip(self._params, self._table.gradients, strict=True)
            return torch.stack([tensors.stored(p.index, buffer.key).view(()) if on else zero for p, on in present])

        return [value.expand(len(rows)) for value in evaluate(program.scalars, read, device)]

    def calls(self, tensors: Tensors) -> Iterator[Sequence[Call]]:
        program = self.program
        present = rows_in_order(self._table, self._params)
        if (link := self._params[0].layout.link) is not None:
            link.wait()
        scalars = list(zip(program.scalars.outputs, self._scalars(tensors), strict=True))
        uniforms = [value for output, value in scalars if output.op is Op.UNIFORM]
        stores = [(program.buffers[output.target].key, value) for output, value in scalars if output.op is Op.STORE]
        for output, value in scalars:
            if output.op is Op.NUMBER:
                self._write(output.target, present, value.__getitem__)
        for first in range(0, len(present), self._kernel.tensors_per_launch):
            rows = present[first : first + self._kernel.tensors_per_launch]
            calls: list[Call] = []
            after: list[Call] = []
            if program.elements.outputs:
                operands = [self._operands(tensors, row, after) for row in rows]
                calls, sums = self._kernel.prepare(operands, [torch.stack([u[row] for row in rows]) for u in uniforms])
                if program.sums:
                    after.append(partial(self._write_sums, rows, sums))
            for key, value in stores:
                for row in rows:
                    target = tensors.stored(self._params[row].index, key)
                    calls.append(partial(target.copy_, torch.where(uniforms[0][row], value[row], target)))
            yield [*calls, *after]

    def _write(self, number: int, rows: list[int], value_of: Callable[[int], Tensor]) -> None:
        array, indices = self._numbers[number]
        for index, row in dict(zip(indices[rows].tolist(), rows, strict=True)).items():
            array[index].copy_(value_of(row))

    def _write_sums(self, rows: list[int], sums: Callable[[], Tensor]) -> None:
        for output, column in zip(self.program.sums, sums().unbind(1), strict=True):
            self._write(output.target, rows, dict(zip(rows, column, strict=True)).__getitem__)

    def _operands(self, tensors: Tensors, row: int, copy_out: list[Call]) -> Operands:
        param = self._params[row]
        operands = {}
        grad = tensors.grads[param.index]
        assert grad is not None
        for which in self.program.streamed:
            buffer = self.program.buffers[which]
            if buffer.name is Role.GRADIENT:
                tensor = torch_compat.local(grad).to(param.layout.device)
            elif buffer.name is Role.SCRATCH:
                tensor = self._scratch.of(buffer, row)
            else:
                tensor = original = torch_compat.local(tensors.stored(param.index, buffer.key)).detach()
                if param.layout.is_on_host(buffer):
                    tensor = original.to(param.layout.device, copy=True)
                elif buffer.key in param.out_of_order:
                    tensor = param.layout.empty(original.dtype).copy_(original)
                if tensor is not original and which in self.program.stored:
                    copy_out.append(partial(original.copy_, tensor))
            operands[which] = (
                _reinterpret(tensor, buffer) if param.layout.opaque else flat(tensor, dtype_of(buffer.storage))
            )
        is_flat = self.program.domain is Per.ELEMENT and not self.program.tiled
        view = None if is_flat else param.layout.view(self.program.domain)
        return Operands(operands, int(self._rows[row, Row.SEGMENT]), view)


def _reinterpret(tensor: Tensor, buffer: Buffer) -> Tensor:
    """Views it in the storage's dtype. Unlike `flat`, it asks as little of a subclass as it can."""
    dtype = dtype_of(buffer.storage)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype is dtype:
        return tensor
    return tensor.view(dtype) if tensor.itemsize == dtype.itemsize else tensor.view(dtype).squeeze(-1)
