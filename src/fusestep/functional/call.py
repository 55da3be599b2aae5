"""One call of a functional form: makes ParamInfos of tensors that the caller owns, and runs a plan on them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.cpu.threads import safe_after_fork
from fusestep.backends.interface import Call, run_calls
from fusestep.formats.base import COUNT, FP32, FP64
from fusestep.functional.counts import CountCopies, calls_to_advance, check_counts, check_step
from fusestep.language.inputs import STEP, Constant, Role
from fusestep.language.rule import Range, Rule
from fusestep.offload.weights import any_on_host, host_weight
from fusestep.options import Config
from fusestep.options.arguments import as_flag, check_range
from fusestep.runtime.capture import is_capturing
from fusestep.runtime.description import Description
from fusestep.runtime.hyperparameters import Hyperparameters, Settings, is_nonzero
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.planner import Planner
from fusestep.runtime.resources import Resources
from fusestep.sharding.placements import Sharding
from fusestep.state.layout import PLAIN_FORMATS, Layout
from fusestep.state.schema import schema_of
from fusestep.state.validation import write_problem

_REMEMBERED_CALLERS = 64
_NOT_THE_FIRST_STEP = 2  # for a rule that asks nothing else of its count
_TRANSFORMS = Config().transforms


class _Caller:
    """What is kept between calls on the same lists. It holds none of the caller's tensors."""

    def __init__(self, backend: str) -> None:
        self.planner, self.counts = Planner(Resources(backend), _TRANSFORMS), CountCopies()


_callers: OrderedDict[object, _Caller] = OrderedDict()


@dataclass
class FunctionalStep:
    rule: Rule
    values: dict[str, Any]
    maximize: bool
    grad_scale: object
    found_inf: object
    backend: str

    def __post_init__(self) -> None:
        Config.parse(self.rule.name, {"backend": self.backend}, ())
        self.values["maximize"] = self.maximize
        for name, value in self.values.items():
            valid = self.rule.ranges.get(name)
            if valid is None:
                self.values[name] = as_flag(name, value)
            elif isinstance(valid, tuple):
                for index, each in enumerate(valid):
                    _check_number(f"beta{index + 1}", value[index], each)
            else:
                _check_number(name, value, valid)
        self.rule.check(self.values)

    def _skips(self) -> bool:
        """Tells whether the step will be skipped. It waits for the device."""
        bad_scale = isinstance(self.grad_scale, Tensor) and not 0 < self.grad_scale.item() < float("inf")
        return bad_scale or bool(self.found_inf is not None and self.found_inf != 0)

    def run_with_momentum(self, params: Sequence[Tensor], grads: Sequence[Any], name: str, given: Any) -> None:
        """Runs a rule whose one state is the list `given`. A None there is created, and marks the first step."""
        lengths = {len(_as_list(name, given)), len(_as_list("params", params)), len(_as_list("grads", grads))}
        if not is_nonzero(self.values["momentum"]) or len(lengths) > 1:  # `run` says which length is wrong
            self.run(params, grads, {name: given}, _NOT_THE_FIRST_STEP)
            return
        new = {index for index, item in enumerate(given) if item is None and grads[index] is not None}
        if new and not isinstance(given, list):
            raise TypeError(f"{name} has a None, so it must be a list, into which the new tensor can be written")
        if new and is_nonzero(self.values["dampening"]) and self._skips():
            return  # leaving them None is the only record that the next step is still the first
        params, buffers = _as_cpu_tensors(params), list(given)
        for index in new:
            if isinstance(params[index], Tensor) and not write_problem(params[index]):
                plain = FP64 if PLAIN_FORMATS[params[index].dtype] is FP64 else FP32
                buffers[index] = Layout(params[index]).zeros(plain.buffers(name)[0], params[index])
        hand_over = {index: partial(given.__setitem__, index, buffers[index]) for index in new}
        self.run(params, grads, {name: buffers}, _NOT_THE_FIRST_STEP, first=hand_over)

    @torch_compat.opaque_to_compile
    @safe_after_fork
    @torch.no_grad()
    def run(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Any],
        lists: Mapping[str, Sequence[Any]],
        step: Any = None,
        first: Mapping[int, Call] = {},
    ) -> None:
        """Updates the tensors. `lists` has one for each of the rule's states, in order, under its argument's name.

        `first` has the parameters whose first step this is, each with a call to make once it has been updated.
        """
        if is_capturing():
            raise RuntimeError("the functional forms cannot be captured in a CUDA graph: use the optimizer classes")
        hyperparameters = Hyperparameters({}, self.grad_scale, None, self.found_inf)
        settings = hyperparameters.read_group(self.rule, self.values, self.rule.name, _TRANSFORMS)
        params, grads = _as_cpu_tensors(_as_list("params", params)), _as_list("grads", grads)
        arguments = {s.name: name for s, name, on in zip(self.rule.states, lists, settings.in_use, strict=True) if on}
        columns = {key: _as_list(name, lists[name]) for key, name in arguments.items()}
        counts = list(step) if isinstance(step, Sequence) else None
        _check_lists(params, {"grads": grads, **{arguments[key]: columns[key] for key in columns}, "step": counts})
        check_counts(counts or ())
        if not params:
            return

        key = (self.rule, self.backend, len(params), params[0].shape, params[0].device, _address(params[0]))
        caller = _callers.pop(key, None) or _Caller(self.backend)
        if self.rule.uses_step and counts is not None:
            columns[STEP] = caller.counts.copies_of(counts, params)
        elif self.rule.uses_step:
            check_step(step)
            settings = settings._replace(keywords=(*settings.keywords, hyperparameters.add(STEP, step)))
        entries = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        tensors = Tensors(params, grads.copy(), dict(enumerate(entries)), list(range(len(params))))

        outline = (settings, tuple(columns), sorted(first))
        describe = partial(_describe, tensors, settings, arguments, first)
        plan = caller.planner.plan_for(outline, tensors, hyperparameters, describe)
        is_noted: list[bool] = []  # a list, so that a native call can set it along with the counts

        def note_the_step() -> None:
            """Gives the caller the counts and the new tensors of the parameters that have been updated, once."""
            calls: list[Call] = []
            for bucket in plan.buckets:
                stepped = bucket.stepped_indices()
                calls += [first[index] for index in stepped if index in first]
                if counts is not None:
                    skipped = bucket.reports["skipped"] if hyperparameters.may_overflow else None
                    calls += calls_to_advance([counts[index] for index in stepped], skipped)
            run_calls([*calls, partial(is_noted.append, True)])

        try:
            plan.run(tensors, hyperparameters)
            if first or counts is not None:
                note_the_step()
        except BaseException:
            if not is_noted:
                note_the_step()
            raise
        _callers[key] = caller
        if len(_callers) > _REMEMBERED_CALLERS:
            _callers.popitem(last=False)


def _describe(
    tensors: Tensors, settings: Settings, arguments: Mapping[str, str], first: Collection[int], indices: list[int]
) -> list[ParamInfo]:
    at_first = settings._replace(keywords=(*settings.keywords[:-1], Constant(1)))  # the last keyword is `step`
    present = [index for index in indices if tensors.grads[index] is not None]
    return [_param_info(index, tensors, at_first if index in first else settings, arguments) for index in present]


def _param_info(index: int, tensors: Tensors, settings: Settings, arguments: Mapping[str, str]) -> ParamInfo:
    """Checks and describes one parameter. It takes the caller's tensors in whatever dtype and order they have."""
    weight, grad, entry, name = tensors.weights[index], tensors.grads[index], tensors.entry(index), f"params[{index}]"
    if problem := write_problem(weight):
        raise ValueError(f"{name} cannot be updated: {problem}")
    layout = Layout(weight)
    for key, argument in arguments.items():
        if problem := _state_problem(entry[key], layout):
            raise ValueError(f"{argument}[{index}] cannot go with {name}: {problem}")
    formats = [(key, COUNT if key == STEP else PLAIN_FORMATS[tensor.dtype]) for key, tensor in entry.items()]
    schema = schema_of(settings.rule, (*formats, (Role.WEIGHT, PLAIN_FORMATS[weight.dtype])))
    param = ParamInfo(Description(name, layout, settings, schema, grad), index, 0, lambda *_: name)
    param.locate(tensors)
    return param


def _check_number(name: str, value: object, valid: Range) -> None:
    if not isinstance(value, Tensor) or value.is_cpu:  # looking at the others would wait for their device
        check_range(name, value, valid)


def _address(tensor: Tensor) -> int:
    """Returns where its memory is. Its id would not do: callers often pass new views, such as `p.data`."""
    shard = torch_compat.local(tensor)
    return shard.data_ptr() if torch_compat.is_plain(shard) else 0


def _as_list(name: str, items: Any) -> list[Any]:
    if isinstance(items, Tensor) or items is None:
        raise TypeError(f"{name} must be a list of tensors, not a {type(items).__name__}")
    return list(items)


def _as_cpu_tensors(params: Sequence[Any]) -> list[Any]:
    """Detaches offloaded weights, so that they are updated on the host, where their gradients and state are."""
    return [param.detach() if host_weight(param) else param for param in params] if any_on_host() else list(params)


def _check_lists(params: list[Any], others: Mapping[str, list[Any] | None]) -> None:
    for name, items in others.items():
        if items is not None and len(items) != len(params):
            raise ValueError(f"{name} has {len(items)} items, but params has {len(params)}: pass one for each")
    for index, param in enumerate(params):
        if not isinstance(param, Tensor):
            raise TypeError(f"params[{index}] must be a tensor, not {param!r}")


def _state_problem(tensor: object, layout: Layout) -> str | None:
    if not isinstance(tensor, Tensor):
        return f"it is {type(tensor).__name__}, not a tensor"
    if problem := write_problem(tensor):
        return problem
    shard = torch_compat.local(tensor)
    facts = {
        "shape": (tuple(tensor.shape), layout.shape),
        "sharding": (Sharding.of(tensor), layout.sharding),
        "local shape": (tuple(shard.shape), layout.local_shape),
        "device": (shard.device, layout.device),
        "being complex": (tensor.is_complex(), layout.dtype.is_complex),
        "having plain storage": (torch_compat.has_memory(shard), not layout.opaque),
    }
    return next((f"they differ in {what}: {a} and {b}" for what, (a, b) in facts.items() if a != b), None)
