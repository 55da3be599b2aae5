"""A plan is everything about a step that stays the same while the tensors do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends import Selector
from fusestep.backends.interface import row_width
from fusestep.backends.torch import TorchKernel
from fusestep.language.pipeline import Stage, norm_program, update_program
from fusestep.language.program import Program, Source
from fusestep.runtime import gradients
from fusestep.runtime.aliasing import SelfOverlapError, waves
from fusestep.runtime.bucket import Bucket, Draft, Step, held_tensor, make_bucket
from fusestep.runtime.guard.native import make_watch
from fusestep.runtime.guard.portable import EMPTY, Addresses
from fusestep.runtime.norms import Norms
from fusestep.runtime.table import Board
from fusestep.runtime.work import STEP, Description, Slot, Work
from fusestep.state.layout import scalar_device


def home_device(params: Sequence[Tensor]) -> torch.device:
    """Where the global norm and the count of skipped steps live."""
    devices = (torch_compat.local(param).device for param in params)
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def sort_into_buckets(passes: Sequence[tuple[Any, Slot, Program]], selector: Selector) -> list[Draft]:
    """Each pass comes with its place in the order of launches."""
    groups: dict[tuple[Any, ...], list[Slot]] = defaultdict(list)
    for order, slot, program in passes:
        groups[order, program, slot.layout.device, slot.layout.opaque, slot.gathers].append(slot)
    buckets = []
    for (_, program, device, opaque, gathers), slots in sorted(groups.items(), key=lambda item: item[0][0]):
        if gathers:
            buckets.append(Draft(slots, program, "torch", TorchKernel(program)))
        else:
            obstacle = "a tensor has no plain storage (it is a subclass, or its device is unknown)" if opaque else None
            buckets.append(Draft(slots, program, *selector.kernel(program, device, obstacle)))
    return buckets


def measuring_passes(description: Description) -> list[tuple[int, Slot, Program]]:
    slots = [slot for slot in description.slots if slot.spec.stage is not Stage.APPLY]
    clipping = description.clipping
    return [(0, s, norm_program(s.spec.gradient, s.spec.work, clipping)) for s in slots] if clipping.measures else []


class Plan:
    def __init__(self, work: Work, selector: Selector) -> None:
        self.key = work.key
        self.description = description = work.describe(work.grads)
        self._slots = {slot.index: slot for slot in description.slots}
        programs = [update_program(slot.spec) for slot in description.slots]
        written = [
            self._written(work, slot, program) for slot, program in zip(description.slots, programs, strict=True)
        ]
        order = self._order(work, written)
        updates = sort_into_buckets(list(zip(order, description.slots, programs, strict=True)), selector)
        measures = sort_into_buckets(measuring_passes(description), selector)

        sums = description.clipping.sums
        tables: dict[torch.device, list[tuple[int, int]]] = {home_device(work.params): []}
        for draft in (*measures, *updates):
            tables.setdefault(_device(draft), []).append((len(draft.slots), row_width(draft.program)))
        numbers, own = len(work.numbers.values), 2 * sums * len(work.params)
        boards = {device: Board(device, numbers, shapes, own) for device, shapes in tables.items()}
        self.boards = list(boards.values())
        self.norms = Norms(description, work.params, self.boards)

        def place(draft: Draft, offset: int) -> Bucket:
            board = boards[_device(draft)]
            return make_bucket(draft, board, work, board.first_sum + offset, sums)

        self.measures = [place(draft, 0) for draft in measures]
        self.updates = [place(draft, self.norms.combined_offset) for draft in updates]
        self._phases: dict[int, list[Bucket]] = {phase: [] for phase in description.interludes}
        for bucket in self.updates:
            self._phases.setdefault(bucket.slots[0].phase, []).append(bucket)
        self._phases = dict(sorted(self._phases.items()))
        self._scratch_bytes: dict[torch.device, int] = defaultdict(int)
        for device, dtype, numel, _ in description.interludes.values():
            self._scratch_bytes[device] = max(self._scratch_bytes[device], -(-numel * dtype.itemsize // 8) * 8)

        targets = []
        for slot, tensors in zip(description.slots, written, strict=True):
            targets += [(slot.index, tensor) for tensor in tensors]
            if slot.layout.sharding is not None:
                targets += [(slot.index, torch_compat.local(t)) for t in tensors if torch_compat.is_dtensor(t)]
        expected = [self._expected_dtype(index, param) for index, param in enumerate(work.params)]
        self._watch = make_watch(work, expected, targets)

    @staticmethod
    def _written(work: Work, slot: Slot, program: Program) -> list[Tensor]:
        keys = [program.buffers[which].key for which in program.stores] + [STEP] * program.advances
        return [held_tensor(work, slot, key) for key in keys if key is not Source.SCRATCH]

    def _order(self, work: Work, written: Sequence[Sequence[Tensor]]) -> list[tuple[int, int]]:
        """Each slot's phase, and its wave in that phase."""
        slots = self.description.slots
        order = [(slot.phase, 0) for slot in slots]
        by_phase: dict[int, list[int]] = defaultdict(list)
        for position, slot in enumerate(slots):
            by_phase[slot.phase].append(position)
        for phase, positions in by_phase.items():
            try:
                numbers = waves([list(map(torch_compat.local, written[position])) for position in positions])
            except SelfOverlapError as error:
                name = work.name(slots[positions[error.args[0]]].index)
                raise ValueError(f"{name}: its weights and state tensors share memory. Clone them apart") from None
            for position, wave in zip(positions, numbers, strict=True):
                order[position] = (phase, wave)
        return order

    def _expected_dtype(self, index: int, param: Tensor) -> torch.dtype | None:
        slot = self._slots.get(index)
        direct = slot is not None and not slot.sparse and slot.layout.in_order(torch_compat.local(param))
        return slot.grad_dtype if slot is not None and direct else None

    def inspect(self, work: Work) -> tuple[Addresses, list[int]] | None:
        """The gradients' addresses and which of them are awkward; or None if this plan does not fit the work."""
        found = self._watch.scan(work) if work.key == self.key else None
        if found is None:
            return None
        awkward = []
        for index in found[1]:
            slot, grad = self._slots.get(index), work.grads[index]
            if slot is None and index in self.description.repeats:
                continue
            if slot is None or grad is None or gradients.gradient_problem(grad, slot.layout):
                return None
            if (grad.dtype, gradients.is_sparse(grad)) != (slot.grad_dtype, slot.sparse):
                return None
            awkward.append(index)
        return found[0], awkward

    def run(self, work: Work, addresses: Addresses, awkward: Sequence[int], capturing: bool) -> None:
        for index in awkward:
            slot, grad = self._slots[index], work.grads[index]
            assert grad is not None
            work.grads[index] = grad = gradients.readable(grad, slot)
            addresses[index] = EMPTY if slot.gathers or slot.layout.opaque else grad.data_ptr() or EMPTY
        scratch = {
            device: torch.empty(size, dtype=torch.uint8, device=device) for device, size in self._scratch_bytes.items()
        }
        step = Step(work, addresses, scratch)
        for bucket in self.updates:
            bucket.arm(step)
        for board in self.boards:
            board.send(work.numbers, addresses, capturing)

        if self.description.clipping.measures:
            for bucket in self.measures:
                bucket.run(step)
            self.norms.combine()
        for phase, buckets in self._phases.items():
            interlude = self.description.interludes.get(phase)
            memory = scratch[interlude.device].view(interlude.dtype)[: interlude.numel] if interlude else None
            if memory is not None and not addresses.all():
                memory.zero_()  # nothing writes the share of an absent gradient, and other ranks may read it
            for bucket in buckets:
                bucket.run(step)
            if interlude and memory is not None:
                interlude.run(memory)
        self._watch.mark_written(work, addresses)

    def skipped(self) -> Tensor:
        """Whether the last step was skipped. Any kernel of the home device has worked that out already."""
        kept = next((bucket.kept for bucket in self.updates if bucket.board is self.boards[0]), None)
        return self.norms.skipped() if kept is None else kept == 0


def _device(draft: Draft) -> torch.device:
    return scalar_device(draft.slots[0].layout.device)
