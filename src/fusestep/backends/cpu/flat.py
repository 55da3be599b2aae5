"""The CPU kernel of a pass that takes a tensor as one run of elements."""

from __future__ import annotations

from llvmlite import ir

from fusestep.backends.cpu.items import find_item, load_uniforms
from fusestep.backends.cpu.lanes import TYPES, Lanes
from fusestep.backends.interface import (
    Row,
)
from fusestep.backends.llvm import F64, I8, I32, Function
from fusestep.language.expr import Per
from fusestep.language.inputs import BLOCK, Storage
from fusestep.language.program import Node, Program

BLOCKS_PER_ITEM = 2**16 // BLOCK
FETCH_AHEAD_BYTES = 1024  # the hardware's own prefetcher stops at each page's end
_FETCH_AHEAD_FROM_BLOCKS = 256


def _blocks(module: ir.Module, program: Program) -> Function:
    """The inner loop: whole blocks at consecutive addresses, of whose lanes the first `valid` count."""
    code = Function(module, "blocks", 6, "noinline")
    pointers, uniforms, sums, first_index, count, valid = code.args
    builder, lanes = code.builder, Lanes(code, BLOCK, TYPES[program.work.dtype])
    is_valid = lanes.below(valid)
    bases = {which: pointers[which] for which in program.streamed}
    fixed = load_uniforms(lanes, program, uniforms)
    totals = [code.variable(lanes.neutral(output.op, F64)) for output in program.sums]
    sizes = {which: program.buffers[which].storage.size for which in bases}

    # In a small tensor, what lies ahead is mostly another thread's memory.
    ahead = code.select(count >= _FETCH_AHEAD_FROM_BLOCKS, FETCH_AHEAD_BYTES, 0)
    with code.loop(0, count) as block:
        addresses = {
            k: base + block * (sizes[k] * (1 if program.pers[k] is Per.BLOCK else BLOCK)) for k, base in bases.items()
        }

        def read(node: Node, *args: ir.Value) -> ir.Value:
            if node.op == "load":
                buffer, address = program.buffers[node.value], addresses[node.value]
                stored = TYPES[buffer.storage.dtype]
                if buffer.per is Per.BLOCK:
                    value = lanes.splat(code.load(address, stored))
                else:
                    value = code.load(address, lanes.vector(stored))
                    lines = range(0, BLOCK * buffer.storage.size, 64)
                    code.prefetch(*(address + ahead + line for line in lines))
                return lanes.convert(value, lanes.types[node.kind], signed=buffer.storage is not Storage.UINT8)
            if node.op == "index":
                return lanes.numbered(first_index + block * BLOCK)
            if node.op == "block_max":
                return lanes.block_max(args[0], is_valid)
            return fixed[node.value]

        for output, result in zip(program.elements.outputs, lanes.emit(program.elements, read), strict=True):
            if output.op == "store":
                buffer = program.buffers[output.target]
                value = lanes.convert(result, TYPES[buffer.storage.dtype])
                one_for_all = buffer.per is Per.BLOCK
                code.store(addresses[output.target], builder.extract_element(value, I32(0)) if one_for_all else value)
                continue
            total = totals[program.sums.index(output)]
            builder.store(lanes.accumulate(output.op, builder.load(total), result, is_valid), total)

    for slot, (output, total) in enumerate(zip(program.sums, totals, strict=True)):
        running = lanes.combine(output.op, code.load(sums + slot * 8, F64), lanes.fold(output.op, builder.load(total)))
        code.store(sums + slot * 8, running)
    code.return_()
    return code


def item(module: ir.Module, program: Program) -> Function:
    """One work item: up to BLOCKS_PER_ITEM blocks of one tensor, a segment at a time."""
    blocks = _blocks(module, program)
    code = Function(module, "item", 2, "noinline")
    number, row, uniforms, sums, bases = find_item(code, program)

    segment = row[Row.SEGMENT]
    per_segment = (segment + (BLOCK - 1)) // BLOCK
    cursor, pointers = code.stack(1), code.stack(len(program.buffers))
    cursor[0] = number * BLOCKS_PER_ITEM
    end = code.minimum(cursor[0] + BLOCKS_PER_ITEM, row[Row.NUMEL] // segment * per_segment)
    with code.forever():
        block = cursor[0]
        code.return_if(block >= end)
        column = block % per_segment
        count = code.minimum(per_segment - column, end - block)
        start = block // per_segment * segment + column * BLOCK
        length = code.minimum(count * BLOCK, segment - column * BLOCK)
        whole, rest = length // BLOCK, length % BLOCK
        cursor[0] = block + count
        for which, base in bases.items():
            buffer = program.buffers[which]
            pointers[which] = base + (block if buffer.per is Per.BLOCK else start) * buffer.storage.size
        code.call(blocks, pointers, uniforms, sums, start, whole, BLOCK)

        # The last, partial block runs on zero-padded copies, so that nothing past the tensor is touched.
        with code.when(rest):
            copies = {}
            for which in bases:
                size = program.buffers[which].storage.size
                if program.buffers[which].per is Per.BLOCK:
                    pointers[which] = pointers[which] + whole * size
                    continue
                original, copy = pointers[which] + whole * (BLOCK * size), code.stack(BLOCK)
                code.store(copy, ir.VectorType(I8, BLOCK * size)(None))
                code.call("memmove", copy, original, rest * size)
                copies[which], pointers[which] = (original, copy, rest * size), copy
            code.call(blocks, pointers, uniforms, sums, start + whole * BLOCK, 1, rest)
            for which in sorted(program.stored & copies.keys()):
                code.call("memmove", *copies[which])
    return code
