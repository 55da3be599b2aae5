"""The text of `explain()`."""

from __future__ import annotations

from fusestep.backends import Selector
from fusestep.backends.interface import TableKernel
from fusestep.language.formats import Format, Int8, Rounded, Split
from fusestep.language.pipeline import Stage, update_program
from fusestep.language.program import BLOCK
from fusestep.runtime.bucket import Draft
from fusestep.runtime.guard.native import native_functions
from fusestep.runtime.plan import Plan, measuring_passes, sort_into_buckets
from fusestep.runtime.work import Description, Slot
from fusestep.state.conversion import needed_parts


def _bytes_held(slot: Slot) -> float:
    parts = [slot.spec.weight.parts[0], slot.spec.gradient.parts[0], *(part for _, part in needed_parts(slot.spec))]
    return sum(part.storage.size / (BLOCK if part.per_block else 1) for part in parts)


def _name(stored_as: Format) -> str:
    if isinstance(stored_as, Int8):
        return "int8"
    if isinstance(stored_as, Split):
        return f"{stored_as.half.value} with {stored_as.hidden_bits} hidden bits"
    if isinstance(stored_as, Rounded):
        return f"{stored_as.half.value} rounded {'stochastically' if stored_as.stochastic else 'to nearest'}"
    return stored_as.parts[0].dtype


def _elements(slots: list[Slot]) -> int:
    return sum(slot.layout.numel for slot in slots)


def _bucket(draft: Draft) -> list[str]:
    slot, program = draft.slots[0], draft.program
    if program.sums:
        what = f"norms of {_name(slot.spec.gradient)} gradients"
    else:
        states = ", ".join(dict.fromkeys(_name(stored_as) for stored_as in slot.spec.states if stored_as)) or "none"
        what = f"{slot.spec.rule.name}; weights: {_name(slot.spec.weight)}; state: {states}"
    if isinstance(draft.kernel, TableKernel):
        helpers = ["its scalars"] * bool(program.uniforms) + ["its sums"] * bool(program.sums)
        launches = "1 launch" + "".join(f", and a small one for {helper}" for helper in helpers)
    else:
        launches = "a launch for each operation" if draft.backend == "torch" else "a launch for many tensors"
    lines = [
        f"- {what}",
        f"  {draft.backend} back end on {slot.layout.device}: {len(draft.slots):,} tensors, "
        f"{_elements(draft.slots):,} elements, {launches}, {program.bytes_moved:.3g} bytes moved for each element",
    ]
    return [*lines, f"  kernel: {draft.kernel.path}"] if draft.kernel.path else lines


def explain(title: str, description: Description, selector: Selector, last: Plan | None, wider: list[str]) -> str:
    """`wider` names the parameters that keep bf16 state where int8 was asked for."""
    slots = description.slots
    updates = [(slot.phase, slot, update_program(slot.spec)) for slot in slots]
    buckets = sort_into_buckets(measuring_passes(description), selector) + sort_into_buckets(updates, selector)
    whole = [slot for slot in slots if slot.spec.stage is not Stage.APPLY]
    elements = max(_elements(whole), 1)
    held = sum(_bytes_held(slot) * slot.layout.numel for slot in whole) / elements
    moved = sum(bucket.program.bytes_moved * _elements(bucket.slots) for bucket in buckets) / elements
    lines = [
        f"{title}: {len(whole):,} tensors, {_elements(whole):,} elements on this rank, {len(buckets)} bucket(s)",
        f"bytes for each parameter: {held:.3g} held (weight, gradient and state), {moved:.3g} moved in a step",
    ]
    for bucket in buckets:
        lines += _bucket(bucket)
    if wider:
        lines.append(
            f"{len(wider)} tensor(s) keep bf16 state, not int8, because they have no unsharded run of {BLOCK} elements "
            f"past their first dimension: {', '.join(wider[:3])}{', ...' if wider[3:] else ''}"
        )
    if last is not None and (copied := sum(len(bucket.staged) for bucket in last.updates)):
        lines.append(f"{copied} tensor(s) go through a copy on each step, because of their strides")
    if native_functions() is None:
        lines.append("tensors are checked from Python on each step, which is slow: the native check cannot run here")
    return "\n".join(lines)
