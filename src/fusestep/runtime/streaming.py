"""Runs a pass over offloaded tensors a window at a time: a run of its work items, whose memory fits one slot.

The kernels and their work items are those of an ordinary launch, so the results have the same bits. Each window has its
own copy of its rows, with addresses such that the part of a tensor that it works on falls in the slot.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fusestep import torch_compat
from fusestep.backends import interface
from fusestep.backends.interface import Call, Row, TableKernel, Tiled
from fusestep.backends.uploads import pinned
from fusestep.language.inputs import BLOCK, Role
from fusestep.language.kinds import Per
from fusestep.offload import staging
from fusestep.offload.staging import Ring, Transfer
from fusestep.offload.weights import host_weight
from fusestep.runtime.launches import TableLaunch
from fusestep.runtime.params import Tensors
from fusestep.state.strides import flat

_ALIGNMENT = 256


class _Span(NamedTuple):
    """The bytes of one buffer of one row that are in a window."""

    row: int
    buffer: int
    start: int
    end: int
    offset: int  # in the slot


class _Window(NamedTuple):
    items: range
    rows: range
    spans: list[_Span]


class StreamedLaunch(TableLaunch):
    def stream(self, kernel: TableKernel, ring: Ring, written: Any) -> StreamedLaunch:
        """Binds the kernel to each window. `written` is the event after the last copy back of the bucket's tensors."""
        self.bind(kernel)
        program, layout, tables = self.program, self._params[0].layout, self._tables
        self._ring, self._written, self._kernel = ring, written, kernel
        self._on_host = [which for which in program.used if layout.is_on_host(program.buffers[which])]
        ring.writes_weights |= layout.weights_on_host
        self._windows = list(self._cut_into_windows())
        ring.reserve(max(span.offset + span.end - span.start for window in self._windows for span in window.spans))

        # A copy of each window's rows, and then of their gradients' addresses.
        self._copied_rows = np.concatenate([window.rows for window in self._windows])
        self._first_copies = np.cumsum([0, *(len(window.rows) for window in self._windows)])
        width = self._rows.shape[1]
        self._words = torch.zeros(len(self._copied_rows) * (width + 1), dtype=torch.int64, device=self._table.device)
        address = self._table.keep(self._words)

        def bound(window: _Window, first: int) -> Callable[[], Sequence[Call]]:
            shift = int(first) - window.rows.start
            own = tables._replace(
                rows=address + 8 * width * shift,
                gradients=address + 8 * (width * len(self._copied_rows) + shift),
                item_rows=tables.item_rows + 4 * window.items.start,
                partials=tables.partials + 8 * len(program.sums) * window.items.start,
                item_count=len(window.items),
            )
            return kernel.bind(own, sum(span.end - span.start for span in window.spans), ["elements"])

        self._window_launches = list(map(bound, self._windows, self._first_copies))
        self._scalars = kernel.bind(tables, 0, ["scalars"])
        self._sums = kernel.bind(tables, 0, ["sums", "vector_sums"])
        return self

    def _granule(self, row: int) -> tuple[int, int]:
        """Returns the fewest work items that cover one run of memory, and about how many elements that is."""
        if not self.program.tiled:
            return 1, self._kernel.blocks_per_item * BLOCK
        _, rows, columns, _, matrices, band, strip = self._tile_words(row)
        across, down = max(-(-columns // strip), 1), max(-(-rows // band), 1)
        return (across, min(band, rows) * columns) if matrices == 1 else (across * down, matrices * rows * columns)

    def _tile_words(self, row: int) -> list[int]:
        return self._rows[row, interface.tile_word(self.program, 0) :][: Tiled.TARGETS].tolist()

    def _start_of(self, row: int, item: int) -> dict[Per, int]:
        """Returns the element and the block at which a granule's first work item starts, or the tensor's end."""
        numel, segment = self._rows[row, [Row.NUMEL, Row.SEGMENT]].tolist()
        per_segment = -(-segment // BLOCK)
        if self.program.tiled:
            _, rows, columns, _, matrices, band, strip = self._tile_words(row)
            stack, down = divmod(item // max(-(-columns // strip), 1), max(-(-rows // band), 1))
            element = min((stack * matrices * rows + down * band) * columns, numel)
            return {Per.ELEMENT: element, Per.BLOCK: element // segment * per_segment}
        block = min(item * self._kernel.blocks_per_item, numel // segment * per_segment)
        return {Per.ELEMENT: block // per_segment * segment + block % per_segment * BLOCK, Per.BLOCK: block}

    def _cut_into_windows(self) -> Iterator[_Window]:
        buffers = {which: self.program.buffers[which] for which in self._on_host}
        bytes_per_element = sum(buffer.bytes_per_element for buffer in buffers.values())
        padding = 2 * _ALIGNMENT * len(buffers)
        spans: list[_Span] = []
        used = window_start = 0
        for row, (first, items) in enumerate(self._rows[:, [Row.FIRST_ITEM, Row.ITEMS]].tolist()):
            step, elements = self._granule(row)
            done = 0
            while done < items:
                room = int((staging.SLOT_BYTES - used - padding) // max(elements * bytes_per_element, 1)) * step
                if spans and (room <= 0 or spans[-1].row == row):  # a row has one address in a window
                    yield _Window(range(window_start, first + done), range(spans[0].row, spans[-1].row + 1), spans)
                    spans, used, window_start = [], 0, first + done
                    continue
                start = self._start_of(row, done)
                done = min(done + max(room, step), items)
                end = self._start_of(row, done)
                for which, buffer in buffers.items():
                    low, high = (each[buffer.per] * buffer.storage.size for each in (start, end))
                    # Kernels take the fast path if the address that the tensor would start at is aligned.
                    offset = -(-used // _ALIGNMENT) * _ALIGNMENT + low % _ALIGNMENT
                    spans.append(_Span(row, which, low, high, offset))
                    used = offset + high - low
        yield _Window(range(window_start, self._tables.item_count), range(spans[0].row, spans[-1].row + 1), spans)

    def _transfer(self, tensors: Tensors, span: _Span) -> Transfer:
        index, key = self._params[span.row].index, self._keys[span.buffer]
        tensor = tensors.stored(index, key) if span.buffer else tensors.grads[index]
        host = flat(torch_compat.local(tensor), torch.uint8)[span.start : span.end]  # type: ignore[arg-type]
        lent = weight.lent if key is Role.WEIGHT and (weight := host_weight(tensor)) else None
        on_device = None if lent is None else flat(lent, torch.uint8)[span.start : span.end]
        return Transfer(host, span.offset, span.buffer in self.program.stored, on_device)

    def _launches_now(self, tensors: Tensors) -> list[Call]:
        link, present = self._ring.link, self._table.gradients
        words = np.concatenate([self._rows[self._copied_rows].ravel(), present[self._copied_rows]])
        count = len(self._copied_rows)
        rows, gradients = words[:-count].reshape(count, -1), words[-count:]
        calls: list[Call] = [partial(link.inward.wait_event, self._written)]
        for window, first, launch in zip(self._windows, self._first_copies, self._window_launches, strict=False):
            rows[first : first + len(window.rows), Row.FIRST_ITEM] -= window.items.start
            if not (spans := [span for span in window.spans if present[span.row]]):
                continue
            transfers = [self._transfer(tensors, span) for span in spans]
            slot = self._ring.next_slot() if any(each.on_device is None for each in transfers) else None
            for span, transfer in zip(spans, transfers, strict=True):
                row = first + span.row - window.rows.start
                part = slot.memory[span.offset :] if slot and transfer.on_device is None else transfer.on_device
                address = part.data_ptr() - span.start  # type: ignore[union-attr]
                if span.buffer:
                    rows[row, interface.buffer_word(span.buffer)] = address
                else:
                    gradients[row] = address
            if slot:
                calls += self._ring.through(slot, transfers, launch())
            else:
                calls += [*launch(), *self._ring.back_from_the_device(transfers)]
        if self.program.changes_state:
            calls.append(partial(self._written.record, link.outward))
        send = partial(self._words.copy_, pinned(words, self._table.device), non_blocking=True)
        return [send, *self._scalars(), *calls, *self._sums()]
