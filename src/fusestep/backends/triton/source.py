"""Writes a program as Triton source. Only the graph's structure and numbers go in, never a name."""

from __future__ import annotations

from fusestep.backends.interface import (
    VECTOR_ITEM,
    Row,
    Tables,
    VectorItem,
    buffer_word,
    field_word,
)
from fusestep.backends.tiles import Tile
from fusestep.backends.triton import flat, tiled
from fusestep.backends.triton.statements import (
    accumulate,
    emit,
    find_row,
    fold,
    indent,
    neutral,
    number,
    packs_partials,
    partial_pointer,
    pointer,
    uniform,
)
from fusestep.language.inputs import Storage
from fusestep.language.kinds import Kind, Op
from fusestep.language.program import Node, Program

SCALAR_ROWS = 64  # that one instance of the scalar kernel takes
_PARTIALS_AT_A_TIME = 1024
_VECTOR_PARTIALS_AT_A_TIME = 16
_SIGNATURE = ", ".join(f"{name}: tl.int64" for name in Tables._fields)  # of all, so that Triton builds one launcher


def _scalars(program: Program) -> list[str]:
    def place(op: Op, which: int) -> tuple[str, str]:
        if op is Op.UNIFORM:
            return uniform(program, which), program.uniforms[which].dtype
        if op is Op.NUMBER:
            return number(program, which), "float64"
        dtype = program.buffers[which].storage.dtype
        return pointer(f"tl.load(row + {buffer_word(which)})", dtype), dtype

    def read(node: Node) -> str:
        dtype = "float64" if node.kind is Kind.REAL else "int32"
        if node.op is Op.FIELD:
            return f"tl.load(row + {field_word(program, node.value)}).to(tl.{dtype})"
        return f"tl.load({place(node.op, node.value)[0]}, mask=present, other=0).to(tl.{dtype})"

    lines = [
        f"lane = tl.program_id(0).to(tl.int64) * {SCALAR_ROWS} + tl.arange(0, {SCALAR_ROWS})",
        *find_row(program, "tl.minimum(lane, row_count - 1)"),
        "present = (lane < row_count) & (address0 != 0)",
    ]
    # Every value has a lane for each row: the interpreter cannot broadcast a comparison of scalars.
    body, results = emit(program.scalars, Storage.FLOAT64, "s", read, f"[{SCALAR_ROWS}]")
    # Loads go first: the compiler does not move them up past a division's branch, and their waits must overlap.
    lines += sorted(body, key=lambda line: "tl.load" not in line)
    for output, result in zip(program.scalars.outputs, results, strict=True):
        pointers, dtype = place(output.op, output.target)
        mask = f"present & {results[0]}" if output.op is Op.STORE else "present"
        lines.append(f"tl.store({pointers}, {result}.to(tl.{dtype}), mask={mask})")
    return lines


def _sums(program: Program) -> list[str]:
    """Adds a row's partial sums in a fixed order. Atomics would change the last bits from run to run."""
    lines = [
        *find_row(program, "tl.program_id(0).to(tl.int64)"),
        f"first = tl.load(row + {Row.FIRST_ITEM})",
        f"items = tl.load(row + {Row.ITEMS})",
    ]
    loop = [f"item = done + tl.arange(0, {_PARTIALS_AT_A_TIME})"]
    after = []
    for column, (op, _, target, _) in enumerate(program.sums):  # in one loop, so that their loads overlap
        partial = f"tl.load({partial_pointer(program, '(first + item)', column)}, mask=item < items, other=0)"
        value = f"summing.unpack({partial})" if packs_partials(program) else partial
        term = f"tl.where(item < items, {value}, {neutral(op)})"
        lines.append(f"total{column} = tl.full([{_PARTIALS_AT_A_TIME}], {neutral(op)}, tl.float64)")
        loop.append(f"total{column} = {accumulate(op.combiner, f'total{column}', term)}")
        after.append(f"tl.store({number(program, target)}, {fold(op, f'total{column}')}, mask=address0 != 0)")
    loop.append(f"done += {_PARTIALS_AT_A_TIME}")
    return [*lines, "done = items * 0", "while done < items:", *indent(loop), *after]


def _vector_sums(program: Program) -> list[str]:
    """Adds the partial sums of rows and columns. Only the precision varies, so all programs share the kernel.

    The total is Kahan's, in the working precision. Where that overflows, a total of scaled terms takes its place.
    """
    dtype, step = program.work.dtype, _VECTOR_PARTIALS_AT_A_TIME
    lines = [f"record = {pointer('vector_items', 'int64')} + tl.program_id(0).to(tl.int64) * {len(VectorItem)}"]
    lines += [f"{word.name.lower()}_word = tl.load(record + {word})" for word in VectorItem]
    source, target = (pointer(f"tl.load({pointer(f'{name}_word', 'int64')})", dtype) for name in ("source", "target"))
    return [
        *lines,
        f"source = {source}",
        f"result = start_word + tl.arange(0, {VECTOR_ITEM})[None, :]",
        f"total = tl.full([{step}, {VECTOR_ITEM}], 0, tl.{dtype})",
        "excess, scaled = total, total",
        f"largest = tl.full([{step}, {VECTOR_ITEM}], {neutral(Op.AMAX)}, tl.{dtype})",
        "done = partials_word * 0",
        "while done < partials_word:",
        f"    partial = done + tl.arange(0, {step})[:, None]",
        "    valid = (partial < partials_word) & (result < length_word)",
        "    term = tl.load(source + partial * length_word + result, mask=valid, other=0)",
        "    corrected = term - excess",
        "    excess = (total + corrected) - total - corrected",
        "    total += corrected",
        "    scaled += term * 2.0**-32",
        f"    largest = tl.maximum(largest, tl.where(valid, term, {neutral(Op.AMAX)}))",
        f"    done += {step}",
        "if is_max_word != 0:",
        f"    tl.store({target} + result, {fold(Op.AMAX, 'largest', 0)}, mask=result < length_word)",
        "else:",
        f"    plain, rescaled = {fold(Op.SUM, 'total - excess', 0)}, {fold(Op.SUM, 'scaled', 0)} * 2.0**32",
        '    chosen = tl.where(tl.abs(plain) < float("inf"), plain, rescaled)',
        f"    tl.store({target} + result, chosen, mask=result < length_word)",
    ]


def generate(program: Program, tile: Tile | None, is_nvidia: bool) -> str:
    """Defines the functions that `program.kernels` names."""

    def elements(program: Program) -> list[str]:
        return tiled.Writer(program, tile).lines() if tile else flat.elements(program, is_nvidia)

    writers = {"scalars": _scalars, "elements": elements, "sums": _sums, "vector_sums": _vector_sums}
    lines = ["import triton.language as tl", "", "from fusestep.backends.triton import summing"]
    for name in program.kernels:
        lines += ["", "", f"def {name}({_SIGNATURE}):", *indent(writers[name](program))]
    return "\n".join(lines) + "\n"
