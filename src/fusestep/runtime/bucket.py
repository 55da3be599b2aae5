"""ParamInfos with one schedule, and their own table and guard. A bucket runs alone, at a cost set by its own size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends import Selector
from fusestep.backends.interface import Call, Kernel, TableKernel, row_width, run_calls
from fusestep.backends.tiles import tile_for
from fusestep.language.inputs import Number, Role, Scope
from fusestep.language.kinds import Per
from fusestep.language.matrix_ops import FunctionOp
from fusestep.language.program import Program
from fusestep.language.schedule import Barrier, MatrixStage, Schedule
from fusestep.runtime import guard
from fusestep.runtime.barriers import BarrierSums
from fusestep.runtime.batches import split_by_size
from fusestep.runtime.function_ops import FunctionLaunch
from fusestep.runtime.hyperparameters import Hyperparameters
from fusestep.runtime.in_place_ops import InPlaceLaunch
from fusestep.runtime.launches import Launch, NumberLocations, TableLaunch, TensorLaunch, rows_in_order
from fusestep.runtime.norms import KeptNumbers
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.resources import Resources
from fusestep.runtime.scratch import Scratch
from fusestep.runtime.sparse import GatheredLaunch, merge
from fusestep.runtime.streaming import StreamedLaunch
from fusestep.runtime.table import Table

_NO_STORAGE = "a tensor has no plain storage (it is a subclass, or its device is unknown)"
Publish = Callable[[Mapping[str, int], Tensor], list[Call]]


def bucket_key(param: ParamInfo) -> tuple[Any, ...]:
    """ParamInfos can share a bucket if this is equal."""
    layout = param.layout
    mesh = (
        (layout.sharding.mesh, layout.keeps_matrices_whole) if layout.sharding and param.schedule.matrix_ops else None
    )
    alone = (param.index, param.sparse_dims) if param.skips_zeros else None
    on_host = layout.weights_on_host, layout.state_on_host, layout.gradient_on_host
    return param.schedule, layout.device, layout.opaque, alone, mesh, param.tiles, on_host


def sort_into_buckets(params: Iterable[ParamInfo], turns: Mapping[int, int]) -> Iterator[list[ParamInfo]]:
    """Yields buckets in the order in which they must run. `turns` separates parameters that share memory."""
    alike: dict[tuple[Any, ...], list[ParamInfo]] = defaultdict(list)
    for param in params:
        alike[turns.get(param.index, 0), *bucket_key(param)].append(param)
    for _, members in sorted(alike.items(), key=lambda item: item[0][0]):
        yield from split_by_size(members) if members[0].schedule.matrix_ops else [members]


class Compiled(NamedTuple):
    schedule: Schedule
    kernels: list[tuple[str, Kernel]]  # for each pass, with its back end's name
    gathers: bool  # only the rows of sparse gradients are updated


def _gathered(schedule: Schedule) -> Schedule:
    return Schedule(tuple(replace(s, gathered=True) if isinstance(s, Program) else s for s in schedule.stages))


def compile_schedule(param: ParamInfo, selector: Selector) -> Compiled:
    device = param.layout.device
    obstacle = _NO_STORAGE if param.layout.opaque else None

    def compiled(schedule: Schedule, gathers: bool = False) -> Compiled:
        tiles = {Per.ELEMENT: tile_for(param.listed_view)} if gathers else dict(param.tiles)
        return Compiled(schedule, selector.kernels(schedule.passes, tiles, device, obstacle), gathers)

    if selector.first_choice(device) in ("triton", "cpu"):
        if param.skips_zeros:
            fastest = compiled(_gathered(param.schedule), gathers=True)
        else:
            fastest = compiled(param.scheduled(writes_early=True))
        if all(isinstance(kernel, TableKernel) for _, kernel in fastest.kernels):
            return fastest
    return compiled(param.schedule)


class _Part(NamedTuple):
    """The stages between two barriers."""

    launches: list[Launch]
    reading: list[Launch | InPlaceLaunch | FunctionLaunch]
    writing: list[Launch | InPlaceLaunch | FunctionLaunch]  # from the first that changes a weight or its state
    uses_scratch: bool


class Bucket:
    def __init__(
        self, params: list[ParamInfo], resources: Resources, hyperparameters: Hyperparameters, sums: BarrierSums
    ) -> None:
        first, selector = params[0], resources.selector
        self.params, self.device = params, first.layout.scalar_device
        self.schedule, kernels, self._gathers = compile_schedule(first, selector)
        self._gpu = self.device.index if self.device.type == "cuda" else None
        self.is_collective = first.is_exchanged
        self.present = 0  # how many of its parameters had a gradient at the last check
        self._irregular: list[int] = []
        self.written: list[int] = []  # since that check: the most parameters that each run of calls has updated

        passes = self.schedule.passes
        numbers = dict.fromkeys(number for program in passes for number in program.numbers)
        own = [number for number in numbers if number.scope in (Scope.SUM, Scope.OPERAND, Scope.REPORT)]
        shared = [number for number in numbers if number.scope is Scope.SHARED]
        first_shared = len(own) * len(params)
        own += shared
        groups = map(hyperparameters.group_places, dict.fromkeys(param.group for param in params))
        wanted = [*range(len(hyperparameters.option_names)), *chain.from_iterable(groups)]
        self._table = Table(self.device, wanted, len(params), list(map(row_width, passes)), len(own) * len(params))
        for memory in sums.memory_on(self.device):
            self._table.keep(memory)
        self._own = {number: self._table.first_result + k * len(params) for k, number in enumerate(own)}
        indices = [param.index for param in params]
        self._indices = np.array(indices)
        self._groups, self._group_of_row = np.unique([param.group for param in params], return_inverse=True)
        places = {number: self._place(number, hyperparameters, sums, resources.kept) for number in numbers}
        self.reports: dict[Any, Tensor] = {
            number.name: self._table.numbers[at] for number, at in self._own.items() if number.scope is Scope.REPORT
        }

        self._shared_names = [str(number.name) for number in shared]
        self._shared = self._table.numbers[self._table.first_result + first_shared :].view(-1, len(params))
        self._with_writes: list[Call] = []

        self._scratch = Scratch(params, self.schedule, sums)
        self._launches: list[Launch] = []
        link = first.layout.link
        written = link.event() if link else None
        for which, (program, (_, kernel)) in enumerate(zip(passes, kernels, strict=True)):
            arguments = (program, params, self._table, which, [places[n] for n in program.numbers], self._scratch)
            streams = any(first.layout.is_on_host(program.buffers[each]) for each in program.used)
            if isinstance(kernel, TableKernel) and link and streams:
                self._launches.append(StreamedLaunch(*arguments).stream(kernel, resources.staging.ring(link), written))
            elif isinstance(kernel, TableKernel):
                self._launches.append((GatheredLaunch if self._gathers else TableLaunch)(*arguments).bind(kernel))
            else:
                self._launches.append(TensorLaunch(*arguments).bind(kernel))
        self._kernel: Any = kernels[-1][1]
        self._per_run = getattr(self._kernel, "tensors_per_launch", len(params))
        self._functions: list[FunctionLaunch] = []
        self._note_run = [partial(self.written.append, self._per_run)]
        self._parts = self._split_at_barriers(resources)
        self._has_scratch = any(part.uses_scratch for part in self._parts)

        schema = first.schema
        self._guard = guard.make_guard(indices, list(schema.buffers), schema.other_format_keys, self._table.gradients)
        self._rows = {index: row for row, index in enumerate(indices)}
        for param in params:
            if param.record:  # a reserved row stays empty
                self.update(param)

    def _place(
        self, number: Number, hyperparameters: Hyperparameters, sums: BarrierSums, kept: KeptNumbers
    ) -> NumberLocations:
        rows, indices, table = np.arange(len(self.params)), self._indices, self._table
        if number.scope in (Scope.OPTION, Scope.GROUP):
            places = [table.places[hyperparameters.place(number, group)] for group in self._groups.tolist()]
            return NumberLocations(table.numbers, np.array(places)[self._group_of_row])
        if number.scope is Scope.KEPT:
            return NumberLocations(kept.row(number.name, self.device, sums.count), indices)
        if number.scope is Scope.REPORT:  # one for the bucket
            return NumberLocations(table.numbers, np.full_like(rows, self._own[number]))
        if number in self._own:
            return NumberLocations(table.numbers, self._own[number] + rows)
        first, stride = sums.place(number, self.schedule.barriers)
        return NumberLocations(sums.arrays[self.device], first + stride * indices)

    def _split_at_barriers(self, resources: Resources) -> list[_Part]:
        parts, launches = [_Part([], [], [], False)], iter(self._launches)
        for stage in self.schedule.stages:
            part = parts[-1]
            if isinstance(stage, Barrier):
                parts.append(_Part([], [], [], False))
            elif isinstance(stage, MatrixStage) and isinstance(stage.op, FunctionOp):
                places = [self._own[number] for number in stage.numbers]
                self._functions.append(
                    FunctionLaunch(stage, self.params, self._table, places, self._scratch, resources)
                )
                part.reading.append(self._functions[-1])
            elif isinstance(stage, MatrixStage):
                launch = InPlaceLaunch(stage, self.params, self._scratch, resources.selector.may_use_triton)
                (part.writing or part.reading).append(launch)
            elif isinstance(stage, Program):
                part.launches.append(next(launches))
                (part.writing if part.writing or stage.changes_state else part.reading).append(part.launches[-1])
                if any(buffer.name is Role.SCRATCH for buffer in stage.buffers):
                    parts[-1] = part._replace(uses_scratch=True)
        return parts

    def update(self, param: ParamInfo) -> None:
        """Takes a new ParamInfo in the place of one with the same index, key and shape."""
        row = self._rows[param.index]
        self.params[row] = param
        for launch in self._launches:
            launch.update(row)
        self._guard.watch(row, param.record)

    def check(self, tensors: Tensors) -> list[int]:
        """Finds the gradients. Returns the indices of the ParamInfos that have one and no longer fit their tensors."""
        self.written.clear()
        self._with_writes = []
        self.present, changed, self._irregular = self._guard.check(*tensors)
        if self._functions:
            present = ((row, self.params[row]) for row in self._table.present())
            changed += [row for row, param in present if not param.matrix_states.are_in(tensors.entry(param.index))]
        if not changed and not self._irregular:
            return []
        changed += [row for row in self._irregular if not self.params[row].takes(tensors.grads[self.params[row].index])]
        return [self.params[row].index for row in dict.fromkeys(changed)]

    def _is_on_another_gpu(self) -> bool:
        return self._gpu is not None and self._gpu != torch_compat.current_gpu()

    def copy_irregular_gradients(self, tensors: Tensors) -> None:
        if self._irregular and self._is_on_another_gpu():
            with torch.cuda.device(self.device):
                self.copy_irregular_gradients(tensors)
            return
        for row in self._irregular:
            param = self.params[row]
            grad: Any = tensors.grads[param.index]
            grad = merge(grad, param, self._kernel) if self._gathers else param.readable(grad)
            tensors.grads[param.index] = grad
            values = grad.values if self._gathers else grad
            address = 0 if param.layout.opaque else values.data_ptr()
            self._table.gradients[row] = address or guard.NO_ADDRESS

    def first_stepped(self) -> int:
        """Returns the index of its first parameter that has a gradient."""
        return self.params[self._table.present()[0]].index

    def publish_with_writes(self, publish: Publish, taken: set[str]) -> None:
        """Arranges to copy its new per="all" states into the groups, except those that are `taken`."""
        if names := {name: place for place, name in enumerate(self._shared_names) if name not in taken}:
            self._with_writes = publish(names, self._shared[:, self._rows[self.first_stepped()]])
            taken.update(names)

    def wait_for_copies_back(self) -> None:
        """Has its copies from the host wait for other buckets' copies back, which may be to the same memory."""
        if (link := self.params[0].layout.link) is not None:
            link.inward.wait_stream(link.outward)

    def run(self, part: int, tensors: Tensors, hyperparameters: Hyperparameters, capturing: bool) -> None:
        """Runs the stages after this many barriers. `check` must have found nothing changed."""
        if self._is_on_another_gpu():
            with torch.cuda.device(self.device):
                return self.run(part, tensors, hyperparameters, capturing)
        launches, reading, writing, uses_scratch = self._parts[part]
        if uses_scratch:
            # Nothing writes the share of an absent gradient, and other ranks may read it.
            self._scratch.acquire(zeroed=self.present < len(self.params))
        for launch in launches:
            launch.before_sending(tensors)
        if part == 0 or self._table.rows_changed:
            self._table.send(hyperparameters, capturing)
        for function in self._functions:
            function.prepare(hyperparameters, capturing)
        for stage in reading:
            for calls in stage.calls(tensors):
                run_calls(calls)
        if writing:
            self._guard.mark_written(*tensors)
            for run, calls_of_stages in enumerate(zip(*[stage.calls(tensors) for stage in writing], strict=True)):
                matrix_state = self._matrix_state_writes(run) if self._functions else ()
                run_calls(chain(*calls_of_stages, matrix_state, self._with_writes, self._note_run))
                self._with_writes = []
            if self._has_scratch:
                self.release_scratch(is_written=True)
        return None

    def _matrix_state_writes(self, run: int) -> list[Call]:
        """Returns the calls that store the matrix ops' new state, for the parameters that this run of calls updates."""
        rows = set(rows_in_order(self._table, self.params)[run * self._per_run :][: self._per_run])
        return [call for function in self._functions for call in function.state_writes(rows)]

    @property
    def is_stepped(self) -> bool:
        return sum(self.written) >= self.present

    def stepped_indices(self) -> list[int]:
        """Lists the parameters that it has updated since the last check."""
        rows = rows_in_order(self._table, self.params)[: sum(self.written)]
        return [self.params[row].index for row in rows]

    def release_scratch(self, is_written: bool = False) -> None:
        notes = [note for function in self._functions if (note := function.finish())]
        if is_written and notes:
            notes[0]()  # its ops follow the same counts, which went up once
        self._scratch.release()
