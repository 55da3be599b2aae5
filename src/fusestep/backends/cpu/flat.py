"""The CPU kernel of a pass that takes a tensor as one run of elements."""

from __future__ import annotations

from llvmlite import ir

from fusestep.backends.cpu.items import find_item, load_uniforms
from fusestep.backends.cpu.lanes import TYPES, Lanes
from fusestep.backends.interface import Row
from fusestep.backends.llvm import F64, I8, Function, Word
from fusestep.language.inputs import BLOCK, Storage
from fusestep.language.kinds import Op, Per
from fusestep.language.program import Node, Program

BLOCKS_PER_ITEM = 2**16 // BLOCK
FETCH_AHEAD_BYTES = 1024  # the hardware's own prefetcher stops at each page's end
_FETCH_AHEAD_FROM_BLOCKS = 256
_BLOCKS_TOGETHER = 4  # their scales share a vector, and their long chains of operations overlap


def _blocks(module: ir.Module, program: Program, together: int) -> Function:
    """Defines the inner loop, over `together` blocks at a time. With 1, only the first `valid` lanes are reduced."""
    code = Function(module, f"blocks{together}", 6, "noinline")
    pointers, uniforms, sums, first_index, count, valid = code.args
    real = TYPES[program.work.dtype]
    builder = code.builder
    lanes, by_block = Lanes(code, BLOCK * together, real), Lanes(code, together, real)
    is_valid = lanes.below(valid) if together == 1 else None
    bases = {which: pointers[which] for which in program.streamed}
    lanes_of = {which: by_block if program.pers[which] is Per.BLOCK else lanes for which in bases}
    sizes = {which: lanes_of[which].count * program.buffers[which].storage.size for which in bases}
    fixed = load_uniforms(by_block, program, uniforms)
    totals = [code.variable(lanes.neutral(output.op, F64)) for output in program.sums]

    # In a small tensor, what lies ahead is mostly another thread's memory.
    ahead = code.select(count >= _FETCH_AHEAD_FROM_BLOCKS // together, FETCH_AHEAD_BYTES, 0)
    with code.loop(0, count) as run:
        addresses = {which: base + run * sizes[which] for which, base in bases.items()}

        def read(node: Node, *args: ir.Value) -> ir.Value:
            if node.op is Op.LOAD:
                storage = program.buffers[node.value].storage
                address, own = addresses[node.value], lanes_of[node.value]
                if own is lanes:
                    code.prefetch(*(address + ahead + line for line in range(0, sizes[node.value], 64)))
                value = code.load(address, own.vector(TYPES[storage.dtype]))
                return own.convert(value, own.types[node.kind], signed=storage is not Storage.UINT8)
            if node.op is Op.INDEX:
                return lanes.numbered(first_index + run * lanes.count)
            if node.op is Op.BLOCK_MAX:
                return lanes.block_max(lanes.spread(args[0]), is_valid)
            return fixed[node.value]

        for output, result in zip(program.elements.outputs, by_block.emit(program.elements, read), strict=True):
            if output.op is Op.STORE:
                own, stored = lanes_of[output.target], TYPES[program.buffers[output.target].storage.dtype]
                code.store(addresses[output.target], own.convert(own.spread(result), stored))
            else:
                total = totals[program.sums.index(output)]
                builder.store(lanes.accumulate(output.op, builder.load(total), lanes.spread(result), is_valid), total)

    for slot, (output, total) in enumerate(zip(program.sums, totals, strict=True)):
        running = lanes.combine(output.op, code.load(sums + slot * 8, F64), lanes.fold(output.op, builder.load(total)))
        code.store(sums + slot * 8, running)
    code.return_()
    return code


def item(module: ir.Module, program: Program) -> Function:
    """Defines one work item: up to BLOCKS_PER_ITEM blocks of one tensor, a segment at a time."""
    widths = (_BLOCKS_TOGETHER, 1) if program.blocked else (1,)
    loops = {together: _blocks(module, program, together) for together in widths}
    code = Function(module, "item", 2, "noinline")
    number, row, uniforms, sums, bases = find_item(code, program)

    segment = row[Row.SEGMENT]
    per_segment = (segment + (BLOCK - 1)) // BLOCK
    cursor, pointers = code.stack(1), code.stack(len(program.buffers))
    cursor[0] = number * BLOCKS_PER_ITEM
    end = code.minimum(cursor[0] + BLOCKS_PER_ITEM, row[Row.NUMEL] // segment * per_segment)

    def point_at(block: Word, element: Word) -> None:
        for which, base in bases.items():
            buffer = program.buffers[which]
            pointers[which] = base + (block if buffer.per is Per.BLOCK else element) * buffer.storage.size

    with code.forever():
        block = cursor[0]
        code.return_if(block >= end)
        column = block % per_segment
        count = code.minimum(per_segment - column, end - block)
        start = block // per_segment * segment + column * BLOCK
        length = code.minimum(count * BLOCK, segment - column * BLOCK)
        whole, rest = length // BLOCK, length % BLOCK
        cursor[0] = block + count
        for together, loop in loops.items():
            runs = whole // together
            point_at(block, start)
            code.call(loop, pointers, uniforms, sums, start, runs, BLOCK)
            block, start, whole = block + runs * together, start + runs * (together * BLOCK), whole % together

        # The last, partial block runs on zero-padded copies, so that nothing past the tensor is touched.
        with code.when(rest):
            copies = {}
            point_at(block, start)
            for which in bases:
                if program.buffers[which].per is Per.BLOCK:
                    continue
                size = program.buffers[which].storage.size
                original, copy = pointers[which], code.stack(BLOCK)
                code.store(copy, ir.VectorType(I8, BLOCK * size)(None))
                code.call("memmove", copy, original, rest * size)
                copies[which] = original, copy, rest * size
                pointers[which] = copy
            code.call(loops[1], pointers, uniforms, sums, start, 1, rest)
            for which in sorted(program.stored & copies.keys()):
                code.call("memmove", *copies[which])
    return code
