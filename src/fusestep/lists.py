"""Runs a rule on lists of tensors that the caller owns: what the functional forms share."""

from __future__ import annotations

import numbers
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.language.formats import FP32, FP64
from fusestep.language.pipeline import Spec
from fusestep.language.rule import Rule
from fusestep.options import as_flag, check_choice, check_range
from fusestep.runtime import gradients
from fusestep.runtime.engine import Engine, is_capturing
from fusestep.runtime.hyperparameters import Numbers, is_on, shared_numbers, states_in_use
from fusestep.runtime.slots import write_problem
from fusestep.runtime.work import STEP, Description, Slot, Work
from fusestep.sharding.placements import Sharding
from fusestep.state.layout import PLAIN_FORMATS, Layout, scalar_device

_REMEMBERED_CALLERS = 64
_SHARED = shared_numbers({})


class _Caller:
    """What is kept between calls on the same lists. It holds none of the caller's tensors."""

    def __init__(self, backend: str) -> None:
        self.engine = Engine(backend)
        self.counts: list[Tensor] = []
        self._devices: list[torch.device] = []
        self._flat: list[tuple[list[int], Tensor]] = []

    def copy_counts(self, params: Sequence[Tensor], steps: Sequence[Tensor]) -> None:
        """Kernels get float32 copies on their own device, whatever the caller's counts are."""
        devices = [param.device for param in params]
        if devices != self._devices:
            places = defaultdict(list)
            for index, device in enumerate(devices):
                places[scalar_device(device)].append(index)
            with torch.inference_mode(False):
                self._flat = [
                    (rows, torch.zeros(len(rows), dtype=torch.float32, device=d)) for d, rows in places.items()
                ]
                views = {index: view for rows, flat in self._flat for index, view in zip(rows, flat, strict=True)}
            self.counts, self._devices = [views[index] for index in range(len(params))], devices
        for rows, flat in self._flat:
            chosen = [steps[index] for index in rows]
            if len({(step.device, step.shape) for step in chosen}) > 1:
                chosen = [step.reshape(()).to(flat.device) for step in chosen]
            values = torch.stack(chosen).view(-1)
            if values.is_cpu and not (values >= 0).all():
                raise ValueError(f"step has the count {values.min().item()}: counts start at 0")
            flat.copy_(values.pin_memory() if flat.is_cuda and values.is_cpu else values, non_blocking=flat.is_cuda)


_callers: OrderedDict[object, _Caller] = OrderedDict()
_lock = threading.Lock()


@dataclass
class Call:
    rule: Rule
    values: dict[str, Any]
    maximize: bool
    grad_scale: object
    found_inf: object
    backend: str
    takes_sparse: bool = False

    def __post_init__(self) -> None:
        check_choice("backend", self.backend)
        self.maximize = as_flag("maximize", self.maximize)
        for name, value in self.values.items():
            if name in self.rule.switches:
                self.values[name] = as_flag(name, value)
                continue
            named = {f"beta{k + 1}": beta for k, beta in enumerate(value)} if name == "betas" else {name: value}
            for label, number in named.items():
                if not isinstance(number, Tensor) or number.is_cpu:  # looking at the others would wait for their device
                    check_range(label, number, below=1 if name == "betas" else float("inf"))

    def _skips(self) -> bool:
        """Waits for the device."""
        bad_scale = isinstance(self.grad_scale, Tensor) and not 0 < self.grad_scale.item() < float("inf")
        return bad_scale or bool(self.found_inf is not None and self.found_inf != 0)

    def run_creating(
        self, params: Sequence[Tensor], grads: Sequence[Any], lists: Mapping[str, Any], first_step_differs: object
    ) -> None:
        """For a rule with one state and no count. Where that state is None, it is created, and this is step 1."""
        ((name, given),) = lists.items()
        in_use = states_in_use(self.rule, self.values)[0]
        if (
            not in_use
            or len({len(_as_list(*pair)) for pair in ((name, given), ("params", params), ("grads", grads))}) > 1
        ):
            self.run(params, grads, lists, 2)
            return
        new = {index for index, item in enumerate(given) if item is None and grads[index] is not None}
        if new and not isinstance(given, list):
            raise TypeError(f"{name} has a None, so it must be a list, into which the new tensor can be written")
        if new and is_on(first_step_differs) and self._skips():
            return  # leaving them None is the only record that the next step is still the first
        buffers = list(given)
        for index in new:
            if isinstance(params[index], Tensor) and not write_problem(params[index]):
                layout = Layout(params[index])
                part = (FP64 if PLAIN_FORMATS[layout.dtype] is FP64 else FP32).parts[0]
                buffers[index] = layout.zeros(part, params[index])
        self.run(params, grads, {name: buffers}, 2, first=new)
        for index in new:
            given[index] = buffers[index]

    @torch_compat.opaque_to_compile
    def run(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Any],
        lists: Mapping[str, Sequence[Any]],
        step: Any = None,
        first: Collection[int] = (),
    ) -> None:
        """`lists` has one list for each of the rule's states, in order, under its argument's name."""
        if is_capturing():
            raise RuntimeError("the functional forms cannot be captured in a CUDA graph: use the optimizer classes")
        in_use = states_in_use(self.rule, self.values)
        params, grads = _as_list("params", params), _as_list("grads", grads)
        used = {name: _as_list(name, items) for (name, items), on in zip(lists.items(), in_use, strict=True) if on}
        steps = list(step) if isinstance(step, Sequence) else None
        for name, items in (("grads", grads), *used.items(), ("step", params if steps is None else steps)):
            if len(items) != len(params):
                raise ValueError(f"{name} has {len(items)} items, but params has {len(params)}: pass one for each")
        for index, param in enumerate(params):
            if not isinstance(param, Tensor):
                raise TypeError(f"params[{index}] must be a tensor, not {param!r}")
        for index, count in enumerate(steps or ()):
            _check_count(index, count)
        if not params:
            return

        numbers = Numbers(_SHARED)
        keywords = tuple(zip(self.rule.keywords, numbers.read(self.rule, self.values), strict=True))
        counted = steps is not None and self.rule.uses_step
        if self.rule.uses_step and not counted:
            _check_step(step)
            keywords += ((STEP, numbers.add(STEP, step)),)
        numbers.set_scales(self.grad_scale, None, self.found_inf)

        key = (self.rule, self.backend, len(params), params[0].shape, params[0].device, _address(params[0]))
        with _lock:
            caller = _callers.pop(key, None) or _Caller(self.backend)
        names = [state.name for state, on in zip(self.rule.states, in_use, strict=True) if on]
        present = [grad is not None for grad in grads]
        with torch.no_grad():
            held = list(used.values())
            if counted and steps is not None:
                caller.copy_counts(params, steps)
                held, names = [*held, caller.counts], [*names, STEP]
            template = Spec(self.rule, keywords, FP32, FP32, (), maximize=self.maximize, counted=counted)
            work = Work(
                params,
                grads,
                held,
                (template, in_use, sorted(first)),
                numbers,
                entry=lambda index: {name: items[index] for name, items in zip(names, held, strict=True)},
                name=lambda index: f"params[{index}]",
                describe=lambda grads: self._describe(template, in_use, params, grads, used, first),
            )
            caller.engine.step(work)
            if steps is not None:
                skipped = caller.engine.plan.skipped() if numbers.may_overflow and caller.engine.plan else None
                self._advance([count for count, on in zip(steps, present, strict=True) if on], skipped)
        with _lock:
            _callers[key] = caller
            if len(_callers) > _REMEMBERED_CALLERS:
                _callers.popitem(last=False)

    @staticmethod
    def _advance(steps: list[Tensor], skipped: Tensor | None) -> None:
        by_kind = defaultdict(list)
        for count in steps:
            by_kind[count.device, count.dtype].append(count)
        for (device, dtype), counts in by_kind.items():
            torch_compat.add_to_each(counts, 1 if skipped is None else [(~skipped).to(device, dtype)] * len(counts))

    def _describe(
        self,
        template: Spec,
        in_use: Sequence[bool],
        params: Sequence[Tensor],
        grads: Sequence[Any],
        used: Mapping[str, Sequence[Any]],
        first: Collection[int],
    ) -> Description:
        description = Description([])
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            if grad is None:
                continue
            if problem := write_problem(param):
                raise ValueError(f"params[{index}] cannot be updated: {problem}")
            layout = Layout(param)
            if problem := gradients.gradient_problem(grad, layout):
                raise ValueError(f"params[{index}] cannot be updated: {problem}")
            if (sparse := gradients.is_sparse(grad)) and not self.takes_sparse:
                raise RuntimeError(f"{self.rule.name} does not support sparse gradients, and grads[{index}] is one")
            for name, items in used.items():
                if problem := _state_problem(items[index], layout):
                    raise ValueError(f"{name}[{index}] cannot go with params[{index}]: {problem}")
            formats = (PLAIN_FORMATS[items[index].dtype] for items in used.values())
            spec = template._replace(
                weight=PLAIN_FORMATS[param.dtype],
                gradient=PLAIN_FORMATS[grad.dtype],
                states=tuple(next(formats) if on else None for on in in_use),
            )
            if index in first:  # the constant takes the place of the last number
                spec = spec._replace(keywords=(*spec.keywords[:-1], (STEP, 1)))
            description.slots.append(Slot(index, len(_SHARED), spec, layout, grad.dtype, sparse=sparse))
        return description


def _address(tensor: Tensor) -> int:
    """Callers often pass new views, such as `p.data`, of the same memory."""
    shard = torch_compat.local(tensor)
    return shard.data_ptr() if torch_compat.is_plain(shard) else 0


def _as_list(name: str, items: Any) -> list[Any]:
    if isinstance(items, Tensor) or items is None:
        raise TypeError(f"{name} must be a list of tensors, not a {type(items).__name__}")
    return list(items)


def _check_count(index: int, count: object) -> None:
    if not isinstance(count, Tensor) or count.numel() != 1:
        raise TypeError(f"step[{index}] must be a tensor with one number, not {count!r}")
    if count.is_inference() and not torch.is_inference_mode_enabled():
        raise TypeError(f"step[{index}] must be a tensor that can be advanced in place: clone it out of inference mode")
    if count.dtype not in (torch.float32, torch.float64, torch.int32, torch.int64):
        raise TypeError(f"step[{index}] must be a tensor that can count far, not {count.dtype}: use 32 or 64 bits")


def _check_step(step: object) -> None:
    if isinstance(step, Tensor) and not step.is_cpu:
        return
    count = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not isinstance(count, numbers.Real) or not float(count) >= 1:
        raise ValueError(f"step is {step!r}. Pass t itself, which starts at 1, or a list of count tensors")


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
