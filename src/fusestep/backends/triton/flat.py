"""The Triton kernel of a pass that takes a tensor as one run of elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusestep.backends.interface import Row
from fusestep.backends.triton.statements import (
    Access,
    accumulate,
    add_squares,
    arithmetic,
    branch,
    find_item,
    fold,
    if_it_applies,
    indent,
    is_scaled,
    loads,
    neutral,
    no_squares,
    packs_partials,
    pointer,
    store_partials,
    stores,
    summand,
    widest_load,
)
from fusestep.language.inputs import BLOCK, Scope
from fusestep.language.kinds import Op, Per
from fusestep.language.program import Program

_PREFETCH = 'tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [{}], tl.int32, False, 1)'
_CACHE_LINE = 128


class Tiling(NamedTuple):
    threads: int
    per_thread: int  # in a tile
    tiles: int = 1  # in a work item
    registers: int | None = None  # a limit, on NVIDIA GPUs

    @property
    def tile(self) -> int:
        return self.threads * self.per_thread

    @property
    def elements(self) -> int:
        return self.tile * self.tiles


def _sums_in_one_order(program: Program) -> bool:
    """Tells whether the pass adds its terms in one order at any alignment, so that a step's bits do not vary.

    A pass with blocks is short of registers, so it gives that up if its only sums are tracked norms.
    """
    only_tracked = all(program.numbers[output.target].scope is Scope.KEPT for output in program.sums)
    return bool(program.sums) and not (only_tracked and program.blocked and packs_partials(program))


def tiling(program: Program) -> Tiling:
    if program.domain is not Per.ELEMENT:
        return Tiling(128, 4)
    if program.sums and program.blocked:
        return Tiling(32, 8, tiles=32, registers=128 if _sums_in_one_order(program) else 96)
    if program.sums:
        only_squares = all(output.op is Op.SUM_SQUARES for output in program.sums)
        if len(program.streamed) == 1 and packs_partials(program):  # so many float64 values would not fit
            return Tiling(128, 32, tiles=4, registers=80) if only_squares else Tiling(256, 64, registers=80)
        if only_squares and program.bytes_moved < 8:  # so few bytes leave no time to find a scale for every 4 terms
            return Tiling(128, 8, tiles=8)
        return Tiling(256, 4, tiles=8, registers=80 if len(program.sums) > 2 else None)
    if program.blocked:
        # Much arithmetic for each byte. One warp needs no barriers, and several tiles share one look-up of the row.
        return Tiling(32, 8, tiles=8, registers=96)
    is_wide = all(program.buffers[which].storage.size >= 4 for which in program.streamed)
    return Tiling(256, 4) if is_wide else Tiling(128, 8)


def _find_item(program: Program) -> list[str]:
    size = tiling(program).elements
    lines = [
        *find_item(program, backwards=bool(program.sums)),  # so that the next pass starts on what is in the cache
        f"numel = tl.load(row + {Row.NUMEL})",
        f"start = own_item * {size}",
        f"full_and_aligned = aligned & (start + {size} <= numel)",
    ]
    if program.blocked:
        lines.append(f"segment = tl.load(row + {Row.SEGMENT})")
        lines.append(f"full_and_aligned = full_and_aligned & (segment % {BLOCK} == 0)")
    return lines


def _aligned_access(program: Program, size: int) -> Access:
    """Reaches `size` elements from `at`, with no masks."""
    if program.blocked:
        setup = [f"tile_block = tl.arange(0, {size // BLOCK})[:, None]"]
        setup.append(f"offset = tile_block * {BLOCK} + tl.arange(0, {BLOCK})[None, :]")
    else:
        setup = [f"offset = tl.arange(0, {size})"]

    def pointers(which: int) -> str:
        buffer = program.buffers[which]
        if buffer.per is Per.BLOCK:
            return f"{pointer(f'address{which}', buffer.storage.dtype)} + at // {BLOCK} + tile_block"
        first = pointer(f"address{which} + at * {buffer.storage.size}", buffer.storage.dtype)
        return f"tl.multiple_of({first}, 16) + offset"  # without this promise, accesses are not 16 bytes wide

    return Access(setup, pointers, lambda which: "", "at.to(tl.int32) + offset", "offset >= 0")


def _masked_access(program: Program, size: int) -> Access:
    """Reaches tails, odd addresses and ragged segments. `at` counts segments as padded to whole blocks."""
    if program.blocked:
        setup = [
            f"block = at // {BLOCK} + tl.arange(0, {size // BLOCK})[:, None]",
            f"per_segment = (segment + {BLOCK - 1}) // {BLOCK}",
            "which_segment = block // per_segment",
            f"column = (block - which_segment * per_segment) * {BLOCK}",
            "block_start = which_segment * segment + column",
            "block_valid = which_segment * segment < numel",
            f"lane = tl.arange(0, {BLOCK})[None, :]",
            f"valid = lane < tl.where(block_valid, tl.minimum(segment - column, {BLOCK}), 0).to(tl.int32)",
        ]
    else:
        setup = [f"lane = tl.arange(0, {size})", f"valid = lane < tl.minimum(numel - at, {size}).to(tl.int32)"]

    def pointers(which: int) -> str:
        first = pointer(f"address{which}", program.buffers[which].storage.dtype)
        if program.pers[which] is Per.BLOCK:
            return f"{first} + block"
        if not program.blocked:
            return f"{first} + at + lane"
        each = f"{first} + block_start + lane"
        return f"tl.multiple_of({each}, [1, 16])" if program.sums else each  # see _with_one_loop

    def mask(which: int) -> str:
        return ", mask=block_valid" if program.pers[which] is Per.BLOCK else ", mask=valid"

    element = "block_start.to(tl.int32) + lane" if program.blocked else "at.to(tl.int32) + lane"
    return Access(setup, pointers, mask, element, "valid")


def _masked_loop(program: Program, step: int, body: list[str]) -> list[str]:
    padded = f"numel // segment * ((segment + {BLOCK - 1}) // {BLOCK} * {BLOCK})" if program.blocked else "numel"
    head = [f"end = tl.minimum({padded}, start + {tiling(program).elements})", "at = start", "while at < end:"]
    return [*head, *indent([*body, f"at += {step}"])]


def _prefetch(program: Program) -> tuple[list[str], list[str]]:
    """Returns statements for before the loop over tiles and for inside it, which ask for the next tile's memory.

    Such a kernel has too few warps to hide the memory's latency by itself, and is short of instructions: so one
    instruction does it, with a thread for each cache line of each buffer.
    """
    shape = tiling(program)
    setup = []
    count = 0
    for which in program.elements.reads(Op.LOAD):
        size = program.buffers[which].storage.size * shape.tile // (BLOCK if program.pers[which] is Per.BLOCK else 1)
        last = (size - 1) // _CACHE_LINE
        offset = f"tl.minimum(line - {count}, {last}) * {_CACHE_LINE}"
        address = f"address{which} + start // {shape.tile} * {size} + {offset}"
        setup.append(f"first_line = tl.where(line >= {count}, {address}, first_line)")
        setup.append(f"tile_bytes = tl.where(line >= {count}, {size}, tile_bytes)")
        count += last + 1
    lanes = max(shape.threads, 1 << (count - 1).bit_length())
    before = [f"line = tl.arange(0, {lanes})", "first_line, tile_bytes = line.to(tl.int64), line", *setup]
    ahead = f"first_line + tile_bytes * tl.minimum(tile + 1, {shape.tiles - 1})"
    return before, [_PREFETCH.format(ahead)]


def _terms(program: Program, prefix: str, access: Access, elements: int) -> list[str]:
    """Returns the statements that give each sum's terms for a tile of so many elements."""
    size = [elements // BLOCK, BLOCK] if program.blocked else [elements]
    lines = []
    for k, output in enumerate(program.sums):
        values = f"tl.broadcast_to({prefix}{output.node}, {size})"
        lines.append(f"{prefix}term{k} = tl.where({access.valid}, {values}, {neutral(output.op)})")
    return lines


def _with_a_loop_for_each_alignment(program: Program, is_nvidia: bool) -> list[str]:
    """Writes a wide loop, and a masked one that takes one element for each thread, to need few registers."""
    shape = tiling(program)
    sums = range(len(program.sums))

    def body(prefix: str, access: Access, per_thread: int) -> list[str]:
        lines = [*loads(program, prefix, access), *arithmetic(program, prefix, access)]
        lines += _terms(program, prefix, access, shape.threads * per_thread)
        most = shape.per_thread * shape.tiles
        lines += [add_squares(program, k, f"{prefix}term{k}", per_thread, most) for k in sums]
        return [*lines, *stores(program, prefix, access)]

    aligned, masked = _aligned_access(program, shape.tile), _masked_access(program, shape.threads)
    before: list[str] = []
    ahead: list[str] = []
    if is_nvidia and shape.tiles > 1:
        before, ahead = _prefetch(program)
        before.append(_PREFETCH.format("first_line"))
    fast = [
        *before,
        *aligned.setup,
        f"for tile in tl.range({shape.tiles}, num_stages=1, loop_unroll_factor=1):",
        *indent([*ahead, f"at = start + tile * {shape.tile}", *body("a", aligned, shape.per_thread)]),
    ]
    slow = _masked_loop(program, shape.threads, [*masked.setup, *body("m", masked, 1)])
    # Each branch stores its own sums, which takes fewer registers than joining them again.
    start, end = [no_squares(k, shape.threads) for k in sums], store_partials(program)
    work = branch("full_and_aligned", [*start, *fast, *end], [*start, *slow, *end])
    return [*_find_item(program), *if_it_applies(program, work)]


def _with_one_loop(program: Program, is_nvidia: bool) -> list[str]:
    """Writes a pass that sums. Only loads and stores depend on the alignment, so terms are added in one order."""
    shape = tiling(program)
    aligned, masked = _aligned_access(program, shape.tile), _masked_access(program, shape.tile)

    def by_alignment(statements: Callable[[Access], list[str]]) -> list[str]:
        # Offsets and masks that were made before the branch would stay in registers all through both.
        fast, slow = [*aligned.setup, *statements(aligned)], [*aligned.setup, *masked.setup, *statements(masked)]
        return branch("full_and_aligned", fast, slow)

    def load(access: Access) -> list[str]:
        return [*loads(program, "e", access), f"position = {access.element}", f"counts = {access.valid}"]

    # With one alignment hint, both branches map elements to threads alike. The mask prevents wide accesses.
    if not program.blocked:
        masked = masked._replace(pointers=aligned.pointers)
    tile = [
        *by_alignment(load),
        *arithmetic(program, "e", masked._replace(element="position", valid="counts")),
        *by_alignment(lambda access: [*stores(program, "e", access), *_terms(program, "e", access, shape.tile)]),
    ]
    start: list[str] = []
    if is_nvidia and program.blocked:
        start, ahead = _prefetch(program)
        tile = branch("full_and_aligned", [f"tile = (at - start).to(tl.int32) // {shape.tile}", *ahead]) + tile
    for k, (op, *_) in enumerate(program.sums):
        if is_scaled(program, op):
            run = min(widest_load(program), shape.per_thread)
            start.append(no_squares(k, shape.threads))
            tile.append(add_squares(program, k, f"eterm{k}", run, shape.per_thread * shape.tiles))
            continue
        term = summand(op, f"eterm{k}")
        if shape.tiles > 1:  # one total for each thread, which takes fewer registers than one for each element
            start.append(f"lanes{k} = tl.full([{shape.threads}, 1], {neutral(op)}, tl.{program.work.dtype})")
            own = fold(op, f"tl.reshape({term}, [{shape.threads}, {shape.per_thread}])", 1)
            term = accumulate(op.combiner, f"lanes{k}", own)
        tile.append(f"lanes{k} = {term}")
    work = _masked_loop(program, shape.tile, tile) if shape.tiles > 1 else ["at = start", *tile]
    return [*_find_item(program), *if_it_applies(program, [*start, *work, *store_partials(program)])]


def elements(program: Program, is_nvidia: bool) -> list[str]:
    write = _with_one_loop if _sums_in_one_order(program) else _with_a_loop_for_each_alignment
    return write(program, is_nvidia)
