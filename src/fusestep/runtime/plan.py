"""The buckets, and the barriers between them. A plan lasts for as long as the groups' settings do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.interface import run_calls
from fusestep.backends.torch import evaluate
from fusestep.formats.base import FP32, Format, Plain
from fusestep.formats.encoding import encode
from fusestep.language.inputs import Name, Number, Role, Scope, Storage
from fusestep.language.kinds import PER_WORDS, Op
from fusestep.language.program import Node
from fusestep.language.schedule import Schedule
from fusestep.language.scheduler import schedule
from fusestep.language.update import GRADIENT, Update
from fusestep.options.transform import Transform
from fusestep.runtime.aliasing import MemoryMap, Span, sharing_memory
from fusestep.runtime.barriers import BarrierSums, has_vector_terms
from fusestep.runtime.bucket import Bucket, Publish, bucket_key, sort_into_buckets
from fusestep.runtime.hyperparameters import Hyperparameters
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.resources import Resources
from fusestep.state.layout import home_device


@lru_cache(maxsize=64)
def _without_a_rule(transforms: tuple[Transform, ...]) -> Schedule:
    """Returns the schedule for a rank that has no gradients, which must still join the others' barriers and reports."""
    update = Update(Storage.FLOAT32, {Role.WEIGHT: GRADIENT})
    formats: dict[Name, Format] = {Role.WEIGHT: FP32, Role.GRADIENT: FP32}
    for transform in transforms:
        update = transform(update)
        formats |= {state.name: Plain(Storage.FLOAT32, PER_WORDS[state.per]) for state in transform.states}
    encoded = encode(update, formats, (), 0, device_type="")
    return schedule(encoded, FP32.buffers(Role.GRADIENT)[0], sharded_axes=None, writes_early=False)


def _place(param: ParamInfo) -> tuple[Any, ...]:
    """Returns what must be equal for one ParamInfo to take another's row."""
    layout = param.layout
    return param.index, bucket_key(param), layout.shape, layout.local_shape, layout.dtype, layout.sharding


def _needs_a_bucket(param: ParamInfo) -> bool:
    """Ranks must make the same collective buckets, though they may differ in which parameters they have located."""
    return param.record is not None or param.is_exchanged


def _spans(params: Iterable[ParamInfo]) -> list[Span]:
    return [span for param in params for span in param.spans]


class Plan:
    """A step is `check`, then `replace` if that found anything, then `run`. If `replace` raises, make a new plan."""

    def __init__(
        self,
        count: int,
        resources: Resources,
        transforms: tuple[Transform, ...],
        norm_group: Any = None,
        members: Sequence[int] | None = None,
    ) -> None:
        """It steps the `members` of a list of `count` parameters: by default, all."""
        self._count, self._resources, self._norm_group = count, resources, norm_group
        self._members = range(count) if members is None else members
        self._without_a_rule = _without_a_rule(transforms)
        self.params: dict[int, ParamInfo] = {}
        self.buckets: list[Bucket] = []
        self.reports: Mapping[Any, Tensor] = {}  # of the last step
        self._bucket_of: dict[int, Bucket] = {}
        self._outside: list[int] = []  # the parameters that are in no bucket
        self._sums: BarrierSums | None = None
        self._sums_layout: object = None

    def check(self, tensors: Tensors) -> list[int]:
        """Returns the indices of the parameters that need a new ParamInfo."""
        if self._sums is None:
            return list(self._members)
        stale = [index for index in self._outside if tensors.grads[index] is not None]
        for bucket in self.buckets:
            stale += bucket.check(tensors)
        return stale

    def replace(self, new: Mapping[int, ParamInfo | None], tensors: Tensors, hyperparameters: Hyperparameters) -> None:
        """Takes new ParamInfos. One that has been located can be stepped, and the others only reserve a row."""
        old = [self.params.pop(index) for index in new if index in self.params]
        params = [param for param in new.values() if param]
        self.params |= {param.index: param for param in params}
        is_one_for_one = len(old) == len(params) == len(new)
        if new and is_one_for_one and self._can_take_rows(old, params):
            for param in params:
                self._bucket_of[param.index].update(param)
        else:
            self._regroup(tensors, hyperparameters)
        if self.check(tensors):
            raise RuntimeError("the optimizer's tensors changed during step(): do not change them from another thread")

    def _can_take_rows(self, old: list[ParamInfo], new: list[ParamInfo]) -> bool:
        """Tells whether each new one can take the row of the old one. If so, the map of memory has followed them."""
        if not all(param.index in self._bucket_of for param in old):
            return False
        # One pair stands for all that have the same two descriptions.
        one_of_each = {(a.description, b.description): (a, b) for a, b in zip(old, new, strict=True)}
        if any(_place(a) != _place(b) for a, b in one_of_each.values()):
            return False
        return self._memory.move(_spans(old), _spans(new))

    def _map_memory(self, tensors: Tensors) -> MemoryMap:
        """Finds which parameters really share memory.

        Nothing checks one that has no gradient, so its memory may have been freed and given to another. That depends
        on the allocator, so ranks that took it for sharing would make different buckets, and mix up their shards.
        """
        memory = MemoryMap(_spans(self.params.values()))
        if memory.is_disjoint:
            return memory
        for index in sharing_memory(_spans(self.params.values())):
            if tensors.grads[index] is None and self.params[index].has_moved(tensors):
                self.params[index] = self.params[index].outdated()
        return MemoryMap(_spans(self.params.values()))

    def _regroup(self, tensors: Tensors, hyperparameters: Hyperparameters) -> None:
        self._memory: MemoryMap = self._map_memory(tensors)
        params = [self.params[index] for index in sorted(self.params)]
        self.home = home_device(tensors.weights)
        devices = list(dict.fromkeys([self.home, *(param.layout.scalar_device for param in params)]))
        barriers = {schedule.barriers for schedule in {self._without_a_rule, *(param.schedule for param in params)}}
        layout = barriers, devices, [_place(param) for param in params if has_vector_terms(param)]
        if self._sums is None or self._sums_layout != layout:
            self._sums, self._sums_layout = (
                BarrierSums(barriers, params, self._count, devices, self._norm_group),
                layout,
            )
            self.buckets = []
        self._sums.set_shardings(tensors.weights, params)
        self._sums.clear()

        # A row is cheap, but a matrix operation would work on the matrices of parameters that may never be stepped.
        members = (param for param in params if _needs_a_bucket(param) or not param.schedule.matrix_ops)
        existing = {tuple(map(_place, bucket.params)): bucket for bucket in self.buckets}
        self.buckets = []
        for alike in sort_into_buckets(members, self._memory.turns):
            if existing and (bucket := existing.get(tuple(map(_place, alike)))):
                for param in set(alike).difference(bucket.params):
                    bucket.update(param)
                self.buckets.append(bucket)
            elif any(map(_needs_a_bucket, alike)):
                self.buckets.append(Bucket(alike, self._resources, hyperparameters, self._sums))
        self._bucket_of = {param.index: bucket for bucket in self.buckets for param in bucket.params}
        self._outside = [index for index in self._members if index not in self._bucket_of]

        # What runs before each of the plan's barriers, and then what runs after the last.
        self._order: list[list[tuple[Bucket, int]]] = [[] for _ in range(len(self._sums) + 1)]
        for bucket in self.buckets:
            passed_at = self._sums.passed_at[bucket.schedule.barriers]
            starts = [0, *(index + 1 for index in passed_at)]
            for part, start in enumerate([*starts[:-1], len(self._sums)]):
                self._order[start].append((bucket, part))

    def run(
        self,
        tensors: Tensors,
        hyperparameters: Hyperparameters,
        capturing: bool = False,
        publish: Publish | None = None,
    ) -> bool:
        """Returns whether any parameter had a gradient. `publish` takes the new state that is one for all of them."""
        assert self._sums is not None
        stepped = [bucket for bucket in self.buckets if bucket.present]
        for bucket in stepped:
            bucket.copy_irregular_gradients(tensors)
        if len(self._sums) and sum([bucket.present for bucket in stepped]) < len(self._bucket_of):
            self._sums.clear()
        taken: set[str] = set()
        if publish:
            for bucket in sorted(stepped, key=Bucket.first_stepped):
                bucket.publish_with_writes(publish, taken)
        try:
            for index, parts in enumerate(self._order):
                if index:
                    self._sums.combine(index - 1)
                for bucket, part in parts:
                    if not self._memory.is_disjoint:
                        bucket.wait_for_copies_back()
                    if bucket.present or bucket.is_collective:
                        bucket.run(part, tensors, hyperparameters, capturing)
        except BaseException as error:
            for bucket in self.buckets:
                bucket.release_scratch()
            if any(bucket.written for bucket in stepped) and not all(bucket.is_stepped for bucket in stepped):
                error.add_note(
                    "fusestep: the step was partial. Some parameters were updated and the others were not, each "
                    "together with its state. Training can go on"
                )
            raise
        at_home = [bucket for bucket in stepped if bucket.device == self.home]
        self.reports = at_home[0].reports if at_home else self._numbers(self._without_a_rule, 0, hyperparameters)
        if publish and self._norm_group is not None:
            self._publish_for_other_ranks(publish, taken, hyperparameters)
        return bool(stepped)

    def _publish_for_other_ranks(self, publish: Publish, taken: set[str], hyperparameters: Hyperparameters) -> None:
        """Follows the per="all" states of rules whose parameters have gradients only on other ranks."""
        for param in self.params.values():
            names = {state.name for state in param.settings.rule.shared_states}
            if names and names.isdisjoint(taken):
                taken |= names
                if new := self._numbers(param.schedule, param.group, hyperparameters, Scope.SHARED):
                    run_calls(publish({name: place for place, name in enumerate(new)}, torch.stack([*new.values()])))

    def _numbers(
        self, schedule: Schedule, group: int, hyperparameters: Hyperparameters, scope: Scope = Scope.REPORT
    ) -> dict[Any, Tensor]:
        """Computes what the last pass would write, for a rank with no gradients. One tensor's inputs read as 0."""
        program, sums = schedule.passes[-1], self._sums
        assert sums is not None

        def read(node: Node) -> Tensor:
            number = program.numbers[node.value] if node.op is Op.NUMBER else Number(Scope.SUM, 0)
            value = 0.0
            if number.scope is Scope.RESULT and isinstance(number.name, str):
                return sums.arrays[self.home][sums.place(number, ())[0]]
            if number.scope in (Scope.OPTION, Scope.GROUP):
                place = hyperparameters.place(number, group)
                if place in hyperparameters.on_device:
                    return hyperparameters.on_device[place].to(self.home)
                value = hyperparameters.values[place]
            return torch.full((), value, dtype=torch.float64, device=self.home)

        results = zip(program.scalars.outputs, evaluate(program.scalars, read, self.home), strict=True)
        written = ((program.numbers[output.target], value) for output, value in results if output.op is Op.NUMBER)
        return {number.name: value for number, value in written if number.scope is scope}
