"""The text of `explain()`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusestep.backends import Selector
from fusestep.backends.interface import Kernel, TableKernel
from fusestep.formats import STATE_FORMATS
from fusestep.language.inputs import BLOCK, Role
from fusestep.language.kinds import Per
from fusestep.language.program import Program
from fusestep.language.schedule import Barrier
from fusestep.runtime import guard
from fusestep.runtime.bucket import Compiled, compile_schedule, sort_into_buckets
from fusestep.runtime.params import ParamInfo
from fusestep.runtime.plan import Plan
from fusestep.state.schema import uses_blocks


def _elements(params: Sequence[ParamInfo]) -> int:
    return sum(param.layout.numel for param in params)


def _bytes_held(param: ParamInfo) -> float:
    buffers = [*param.schedule.buffers, param.schedule.passes[0].buffers[0]]
    return sum(buffer.bytes_per_element for buffer in buffers) * param.layout.numel + param.matrix_states.local_bytes


def _bytes_on_host(param: ParamInfo) -> int:
    buffers = [*param.schema.buffers.values(), param.schedule.passes[0].buffers[0]]
    return param.layout.host_bytes(buffers) + param.matrix_states.host_bytes


def _pass(program: Program, backend: str, kernel: Kernel) -> Iterator[str]:
    if isinstance(kernel, TableKernel):
        launches = f"{len(program.kernels)} launch(es)"
    else:
        launches = "a launch for each operation" if backend == "torch" else "a launch for many tensors"
    if program.sums or program.vector_sums:
        does = "sums and writes" if program.stored else "sums"
    else:
        does = "writes" if program.stored else "computes scalars"
    if program.gathered:
        yield f"  a pass that {does}, over the rows that the gradient lists: {backend} back end, {launches}"
    elif program.domain is Per.ELEMENT:
        yield f"  a pass that {does}: {backend} back end, {launches}, {program.bytes_moved:.3g} bytes for each element"
    else:
        yield f"  a small pass that {does} for each {program.domain.name.lower()}: {backend} back end, {launches}"
    if kernel.path:
        yield f"    kernel: {kernel.path}"


def _bucket(params: Sequence[ParamInfo], compiled: Compiled) -> Iterator[str]:
    schema, kernels = params[0].schema, iter(compiled.kernels)
    states = dict.fromkeys(str(schema.formats[s.name]) for s in schema.rule.states if s.name in schema.formats)
    yield (
        f"- {schema.rule.name} on {params[0].layout.device}: {len(params):,} tensors, {_elements(params):,} elements; "
        f"weights: {schema.formats[Role.WEIGHT]}; state: {', '.join(states) or 'none'}"
    )
    if params[0].layout.device.type == "meta":
        yield "  its back end depends on the device that it is given"
        return
    for stage in compiled.schedule.stages:
        if isinstance(stage, Program):
            yield from _pass(stage, *next(kernels))
        elif isinstance(stage, Barrier):
            yield "  a barrier, for sums across " + ("all parameters" if stage.totals else "shards")
        else:
            names = ", ".join(state.name for state in stage.op.states)
            yield f"  {stage.op} in {stage.result_dtype}" + (f", with the state {names}" if names else "")


def _lacks_blocks(param: ParamInfo) -> bool:
    """Tells whether it has a wider format than the one with blocks that was asked for."""
    choices, rule = STATE_FORMATS[param.settings.state_format](False), param.settings.rule
    states = (param.schema.formats.get(state.name) for state in rule.states if state.name not in rule.needs_16_bits)
    return uses_blocks(choices[0]) and choices[-1] in states


def _compiled(param: ParamInfo, selector: Selector) -> Compiled:
    if param.layout.device.type == "meta":
        return Compiled(param.schedule, [], gathers=False)
    return compile_schedule(param, selector)


def explain(title: str, params: Sequence[ParamInfo], selector: Selector, last: Plan | None) -> str:
    buckets = [(alike, _compiled(alike[0], selector)) for alike in sort_into_buckets(params, {})]
    elements = max(_elements(params), 1)
    held = sum(map(_bytes_held, params)) / elements
    moved = sum(compiled.schedule.bytes_moved * _elements(alike) for alike, compiled in buckets) / elements
    lines = [
        f"{title}: {len(params):,} tensors, {_elements(params):,} elements on this rank, {len(buckets)} bucket(s)",
        f"bytes for each parameter: {held:.3g} held (weight, gradient and state), {moved:.3g} moved in a step",
        *(line for bucket in buckets for line in _bucket(*bucket)),
    ]
    if on_host := sum(map(_bytes_on_host, params)):
        lines.append(f"offloaded: {on_host / elements:.3g} of the bytes held, {on_host:,} in all, are in host memory")
    if wider := list(filter(_lacks_blocks, params)):
        names = ", ".join(param.name for param in wider[:3]) + (", ..." if len(wider) > 3 else "")
        asked = wider[0].settings.state_format
        kept = next(
            name for name, formats in STATE_FORMATS.items() if formats(False) == STATE_FORMATS[asked](False)[1:]
        )
        lines.append(
            f"{len(wider)} tensor(s) keep {kept} state, not {asked}, because they have no unsharded run of {BLOCK} "
            f"elements past their first dimension, or in a row if the rule sees rows: {names}"
        )
    if last is not None and (copied := sum(len(param.out_of_order) for param in last.params.values())):
        lines.append(f"{copied} tensor(s) go through a copy on each step, because of their strides")
    if not guard.is_native():
        lines.append("tensors are checked from Python on each step, which is slow: the native check cannot run here")
    return "\n".join(lines)
