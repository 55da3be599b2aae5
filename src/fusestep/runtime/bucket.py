"""A bucket is the tensors that share one kernel, and so one launch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import (
    UNIFORM_BYTES,
    Field,
    Kernel,
    Operands,
    TableKernel,
    Tables,
    TensorKernel,
    address_field,
    position_field,
    row_width,
)
from fusestep.backends.torch import dtype_of, evaluate
from fusestep.language.program import BLOCK, Buffer, Node, Program, Source
from fusestep.runtime.guard.portable import Addresses
from fusestep.runtime.table import Board, upload
from fusestep.runtime.work import STEP, Slot, Work


class Step(NamedTuple):
    work: Work
    addresses: Addresses
    scratch: dict[torch.device, Tensor]  # bytes


class Draft(NamedTuple):
    """A bucket before it has a place on a board."""

    slots: list[Slot]
    program: Program
    backend: str
    kernel: Kernel


def held_tensor(work: Work, slot: Slot, key: Source | str) -> Tensor:
    """The parameter, or one of its state tensors."""
    return work.params[slot.index] if isinstance(key, Source) else work.entry(slot.index)[key]


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense tensor's memory, in order."""
    if not tensor.numel():
        return torch.zeros(0, dtype=dtype, device=tensor.device)
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(dtype)


def _require(tensor: Tensor, device: torch.device, nbytes: int, work: Work, slot: Slot) -> Tensor:
    """The last gate before an address is handed out. The earlier checks should make it unreachable."""
    if tensor.device != device or tensor.numel() * tensor.itemsize != nbytes:
        raise RuntimeError(
            f"{work.name(slot.index)}: its kernel needs {nbytes} bytes on {device}, but would get {tensor.nbytes} on "
            f"{tensor.device}. This is a fault in fusestep: please report it"
        )
    return tensor


class Bucket(ABC):
    def __init__(self, draft: Draft, board: Board, work: Work, first_sum: int, sums: int) -> None:
        self.slots, self.program = draft.slots, draft.program
        self.board = board
        self.kept: Tensor | None = None  # after a launch, 0 if it was skipped
        self._rows = board.claim([slot.index for slot in self.slots], row_width(self.program))
        rows = self._rows.host
        rows[:, Field.NUMEL] = [slot.layout.numel for slot in self.slots]
        blocked = self.program.blocked
        rows[:, Field.SEGMENT] = [s.layout.segment if blocked else max(s.layout.numel, 1) for s in self.slots]
        rows[:, Field.GROUP] = [slot.numbers for slot in self.slots]
        rows[:, Field.ORDINAL] = [slot.index for slot in self.slots]
        rows[:, Field.OWN] = first_sum + sums * rows[:, Field.ORDINAL]
        if self.program.elements.reads("position"):
            rows[:, position_field(self.program, 0) :] = [slot.layout.position for slot in self.slots]
        # Tensors that are not in the kernels' order go through a copy that is: (row, buffer).
        self.staged: set[tuple[int, int]] = set()
        for which, buffer in enumerate(self.program.buffers):
            if buffer.key not in (Source.GRADIENT, Source.SCRATCH):
                self._locate(work, which, buffer)

    def _locate(self, work: Work, which: int, buffer: Buffer) -> None:
        addresses = []
        for row, slot in enumerate(self.slots):
            tensor, layout = torch_compat.local(held_tensor(work, slot, buffer.key)), slot.layout
            elements = (
                layout.numel // layout.segment * -(-layout.segment // BLOCK) if buffer.per_block else layout.numel
            )
            _require(tensor, layout.device, elements * buffer.storage.size, work, slot)
            # Encoded buffers have shapes of their own, and are always made in order.
            plain = tensor.is_floating_point() or tensor.is_complex()
            if plain and not layout.opaque and not layout.in_order(tensor):
                self.staged.add((row, which))
            addresses.append(0 if layout.opaque else tensor.data_ptr())
        self._rows.host[:, address_field(which)] = addresses

    def arm(self, step: Step) -> None:  # noqa: B027
        """Does what must precede the board's upload."""

    @abstractmethod
    def run(self, step: Step) -> None: ...


class TableBucket(Bucket):
    def __init__(self, draft: Draft, board: Board, work: Work, first_sum: int, sums: int) -> None:
        super().__init__(draft, board, work, first_sum, sums)
        assert isinstance(draft.kernel, TableKernel)
        program, rows, device = self.program, self._rows.host, board.device
        numel, segment = rows[:, Field.NUMEL], rows[:, Field.SEGMENT]
        blocks = numel // segment * -(-segment // BLOCK)
        items = np.maximum(-(-blocks // draft.kernel.span), 1)
        rows[:, Field.ITEMS], rows[:, Field.FIRST_ITEM] = items, np.cumsum(items) - items
        if program.counted:
            counts = (_require(work.entry(slot.index)[STEP], device, 4, work, slot) for slot in self.slots)
            rows[:, Field.COUNT] = [count.data_ptr() for count in counts]
        owners = upload(np.repeat(np.arange(len(rows), dtype=np.int32), items), device)
        uniforms = torch.zeros(len(rows) * len(program.uniforms) * UNIFORM_BYTES, dtype=torch.uint8, device=device)
        partials = torch.zeros(len(owners) * len(program.sums), dtype=torch.float64, device=device)
        self.kept = uniforms.view(torch.int32)[0] if program.uniforms else None
        first = (self._rows.device.data_ptr(), self._rows.gradients, board.numbers.data_ptr())
        tables = Tables(*first, board.keep(owners), board.keep(uniforms), board.keep(partials), len(rows), len(owners))
        self._launch = draft.kernel.bind(tables, int(numel.sum()))
        self._scratch = [
            (address_field(which), np.array([slot.scratch for slot in self.slots]) * buffer.storage.size)
            for which, buffer in enumerate(program.buffers)
            if buffer.key is Source.SCRATCH
        ]
        self._copies: list[tuple[Tensor, Tensor, bool]] = []

    def arm(self, step: Step) -> None:
        for field, offsets in self._scratch:
            self._rows.host[:, field] = step.scratch[self.board.device].data_ptr() + offsets
            self.board.rows_changed = True
        self._copies.clear()
        for row, which in self.staged:
            slot = self.slots[row]
            if step.addresses[slot.index]:
                original = torch_compat.local(held_tensor(step.work, slot, self.program.buffers[which].key)).detach()
                copy = slot.layout.blank(original.dtype)
                self._copies.append((copy, original, which in self.program.stores))
                self._rows.host[row, address_field(which)] = copy.data_ptr()
                self.board.rows_changed = True

    def run(self, step: Step) -> None:
        copies, self._copies = self._copies, []
        for copy, original, _ in copies:
            copy.copy_(original)
        self._launch()
        for copy, original, written in copies:
            if written:
                original.copy_(copy)


class TensorBucket(Bucket):
    def __init__(self, draft: Draft, board: Board, work: Work, first_sum: int, sums: int) -> None:
        super().__init__(draft, board, work, first_sum, sums)
        assert isinstance(draft.kernel, TensorKernel)
        self._kernel = draft.kernel

    def _uniforms(self, counts: Sequence[Tensor]) -> list[Tensor]:
        rows, numbers = self._rows.device, self.board.numbers

        def read(node: Node) -> Tensor:
            if node.op == "step":
                return torch.stack(list(counts)) + 1
            if node.op == "ordinal":
                return rows[:, Field.ORDINAL]
            which = int(node.value)
            return numbers[which] if node.op == "shared" else numbers[rows[:, Field[node.op.upper()]] + which]

        return [value.expand(len(rows)) for value in evaluate(self.program.scalars, read, self.board.device)]

    def run(self, step: Step) -> None:
        present = [row for row, slot in enumerate(self.slots) if step.addresses[slot.index]]
        counts = [step.work.entry(slot.index)[STEP] for slot in self.slots] if self.program.counted else []
        uniforms = self._uniforms(counts)
        self.kept = uniforms[0][0] if uniforms else None
        copies: list[tuple[Tensor, Tensor, tuple[Tensor, ...] | None]] = []
        operands = [self._operands(step, row, copies) for row in present]
        sums = self._kernel.run(operands, uniforms) if operands else None
        for copy, original, where in copies:
            original.copy_(copy) if where is None else original.index_put_(where, copy)
        if self.program.advances:
            for row in present:
                counts[row].add_(uniforms[0][row])
        if self.program.sums:
            found = {} if sums is None else dict(zip(present, sums.to(self.board.device), strict=True))
            for row, first in enumerate(self._rows.host[:, Field.OWN].tolist()):
                for column, slot in enumerate(self.program.sums):
                    target = self.board.numbers[first + slot]
                    target.copy_(found[row][column]) if row in found else target.zero_()

    def _operands(
        self, step: Step, row: int, copies: list[tuple[Tensor, Tensor, tuple[Tensor, ...] | None]]
    ) -> Operands:
        slot = self.slots[row]
        layout, grad = slot.layout, step.work.grads[slot.index]
        assert grad is not None
        where = tuple(grad.indices()) if slot.gathers else None
        tensors = []
        for which, buffer in enumerate(self.program.buffers):
            dtype = dtype_of(buffer.storage)
            if buffer.key is Source.GRADIENT:
                tensor = torch_compat.local(grad) if where is None else grad.values().contiguous()
            elif buffer.key is Source.SCRATCH:
                tensor = step.scratch[layout.device].view(dtype)[slot.scratch : slot.scratch + layout.numel]
                tensor = tensor.view(layout.local_shape)
            else:
                tensor = original = torch_compat.local(held_tensor(step.work, slot, buffer.key)).detach()
                if where is not None:
                    tensor = original[where].contiguous()
                elif (row, which) in self.staged:
                    tensor = layout.blank(original.dtype).copy_(original)
                if tensor is not original and which in self.program.stores:
                    copies.append((tensor, original, where))
            tensors.append(_reinterpret(tensor, dtype) if layout.opaque else flat(tensor, dtype))
        return Operands(tensors, int(self._rows.host[row, Field.SEGMENT]), layout.position, row)


def _reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `flat`, but asks as little of a subclass as it can."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype is dtype:
        return tensor
    return tensor.view(dtype) if tensor.itemsize == dtype.itemsize else tensor.view(dtype).squeeze(-1)


def make_bucket(draft: Draft, board: Board, work: Work, first_sum: int, sums: int) -> Bucket:
    """A tensor's own numbers start at `first_sum + sums * index`."""
    kind = TableBucket if isinstance(draft.kernel, TableKernel) else TensorBucket
    return kind(draft, board, work, first_sum, sums)
