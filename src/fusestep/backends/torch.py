"""The back end that runs anywhere: each operation of the graph is a torch call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call, Operands, TensorKernel, View
from fusestep.language.inputs import BLOCK, Storage
from fusestep.language.kinds import VECTORS, Kind, Op, Per
from fusestep.language.program import Graph, Node, Program
from fusestep.language.reductions import REDUCTIONS

_CHUNK = 2**20  # elements at a time, which bounds the temporaries


def _unsigned(x: Tensor) -> Tensor:
    return x.long() & 0xFFFF_FFFF


def _sqrt(x: Tensor) -> Tensor:
    # torch's float32 root on a CPU can be one unit off, and the back ends are to agree on every bit.
    return x.double().sqrt().float() if x.is_cpu and x.dtype is torch.float32 else x.sqrt()


_OPS: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.ABS: torch.abs,
    Op.SQRT: _sqrt,
    Op.EXP: torch.exp,
    Op.LOG: torch.log,
    Op.FLOOR: torch.floor,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.WHERE: torch.where,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: operator.lshift,
    Op.SHR: lambda x, count: (x >> count) & ~((-1 << (31 - count)) << 1),
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.UDIV: lambda a, b: (_unsigned(a) // _unsigned(b)).int(),
    Op.TO_INT: lambda x: x.int(),
    Op.TO_REAL: lambda x: x,
    Op.TO_BITS: lambda x: x.float().view(torch.int32),
    Op.FROM_BITS: lambda x: x.view(torch.float32),
}


def dtype_of(storage: Storage) -> torch.dtype:
    return getattr(torch, storage.dtype)


def evaluate(
    graph: Graph, read: Callable[..., Tensor], device: torch.device, real: torch.dtype = torch.float64
) -> list[Tensor]:
    """Returns a value for each output. `read(node, *args)` supplies the graph's inputs, and `block_max`."""
    dtypes = {Kind.REAL: real, Kind.INT: torch.int32, Kind.BOOL: torch.bool}
    last_use = {arg: index for index, node in enumerate(graph.nodes) for arg in node.args}
    last_use |= {output.node: len(graph.nodes) for output in graph.outputs}
    values: dict[int, Tensor] = {}
    for index, node in enumerate(graph.nodes):
        args = [values[arg] for arg in node.args]
        if node.op is Op.CONST:
            overflows = node.kind is Kind.REAL and abs(node.value) > torch.finfo(real).max
            value = node.value * torch.inf if overflows else node.value
            result = torch.full((), value, dtype=dtypes[node.kind], device=device)
        else:
            result = _OPS[node.op](*args) if node.op in _OPS else read(node, *args)
        values[index] = result.to(dtypes[node.kind])
        for arg in node.args:
            if last_use[arg] == index:
                values.pop(arg, None)
    return [values[output.node] for output in graph.outputs]


def _to_blocks(x: Tensor, segment: int) -> Tensor:
    """Pads each segment with zeros to whole blocks."""
    return torch.nn.functional.pad(x.view(-1, segment), (0, -segment % BLOCK)).view(-1, BLOCK)


class TorchKernel(TensorKernel):
    def __init__(self, program: Program) -> None:
        self._program = program

    def prepare(self, rows: Sequence[Operands], uniforms: Sequence[Tensor]) -> tuple[list[Call], Callable[[], Tensor]]:
        (row,) = rows
        typed = zip(uniforms, self._program.uniforms, strict=True)
        values = [uniform[0].to(dtype_of(storage)).to(_device_of(row)) for uniform, storage in typed]
        calls: list[Call] = []
        sums = [self._compute(start, chunk, values, calls) for start, chunk in self._chunks(row)]

        def combined() -> Tensor:
            by_output = zip(self._program.sums, zip(*sums, strict=True), strict=True)
            return torch.stack([_reduce(output.op.combiner, torch.stack(each), 0) for output, each in by_output])[None]

        return calls, combined

    def calls_by_chunk(self, row: Operands) -> Iterator[list[Call]]:
        """Yields the writes of a program with no uniforms or sums, and holds only one chunk's results at a time."""
        for start, chunk in self._chunks(row):
            calls: list[Call] = []
            self._compute(start, chunk, [], calls)
            yield calls

    def _chunks(self, row: Operands) -> Iterator[tuple[int, Operands]]:
        numel = 0 if row.view else row.tensors[0].numel()
        if numel <= _CHUNK or any(type(tensor) is not Tensor or tensor.dim() != 1 for tensor in row.tensors.values()):
            yield 0, row
            return
        segment = row.segment if self._program.blocked else 1
        if segment % BLOCK == 0:
            segment = BLOCK
        blocks = -(-segment // BLOCK)
        size = max(1, _CHUNK // segment) * segment
        for start in range(0, numel, size):
            spans = {
                Per.ELEMENT: slice(start, start + size),
                Per.BLOCK: slice(start // segment * blocks, (start + size) // segment * blocks),
            }
            tensors = {which: t[spans[self._program.buffers[which].per]] for which, t in row.tensors.items()}
            yield start, Operands(tensors, segment)

    def _compute(self, start: int, row: Operands, uniforms: Sequence[Tensor], calls: list[Call]) -> list[Tensor]:
        """Appends the chunk's writes to `calls`, and returns its sums."""
        program, view = self._program, row.view
        device = _device_of(row)
        segment = max(row.segment, 1)
        shape = (math.prod(view[:3]),) if view else row.tensors[0].shape
        blocks = -(-segment // BLOCK)

        def spread(per_block: Tensor) -> Tensor:
            return per_block.view(-1, blocks).repeat_interleave(BLOCK, 1)[:, :segment].reshape(-1)

        def read(node: Node, *args: Tensor) -> Tensor:
            if node.op is Op.LOAD:
                tensor = row.tensors[node.value]
                if view and program.pers[node.value] in VECTORS:
                    return _broadcastable(tensor, program.pers[node.value], view).expand(_in_memory(view)).reshape(-1)
                return spread(tensor) if program.buffers[node.value].per is Per.BLOCK else tensor
            if node.op is Op.UNIFORM:
                return uniforms[node.value]
            if node.op is Op.INDEX:
                return torch.arange(start, start + math.prod(shape), device=device).view(shape)
            return spread(_to_blocks(args[0].expand(shape).contiguous(), segment).amax(1))

        def if_it_applies(new: Tensor, old: Tensor | float) -> Tensor:
            return torch.where(uniforms[0] != 0, new, old) if uniforms else new

        sums = []
        results = evaluate(program.elements, read, device, dtype_of(program.work))
        for output, result in zip(program.elements.outputs, results, strict=True):
            if output.is_vector and view:
                per = program.pers[output.target]
                terms = result.expand(shape).reshape(_in_memory(view))
                terms = _reduce(output.op, terms, 2 if per is Per.ROW else 1, keepdim=True)
                calls.append(partial(_broadcastable(row.tensors[output.target], per, view).copy_, terms))
            elif output.op is not Op.STORE:
                terms = _widened(if_it_applies(result, 0.0).expand(shape)).reshape(-1)
                sums.append(_reduce(output.op, terms, 0))
            else:
                target = row.tensors[output.target]
                if program.buffers[output.target].per is Per.BLOCK:
                    result = result.reshape(-1, segment)[:, ::BLOCK].reshape(-1)
                # A copy, because a result may be one of the loaded tensors itself.
                new = if_it_applies(result.to(target.dtype, copy=not uniforms), target)
                calls.append(partial(target.copy_, new))
        return sums


def _device_of(row: Operands) -> torch.device:
    return next((tensor.device for tensor in row.tensors.values()), torch.device("cpu"))


def _in_memory(view: View) -> tuple[int, ...]:
    return view.matrices // view.interleaved, view.rows, view.columns, view.interleaved


def _broadcastable(vector: Tensor, per: Per, view: View) -> Tensor:
    outer, rows, columns, interleaved = _in_memory(view)
    shape = outer, interleaved, rows if per is Per.ROW else 1, columns if per is Per.COLUMN else 1
    return vector.view(shape).movedim(1, -1)


def _reduce(op: Op, terms: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    if op is Op.SUM_SQUARES:
        terms = terms * terms
    if op is Op.AMAX and terms.shape[dim]:
        return terms.amax(dim, keepdim)
    return terms.sum(dim, keepdim) + REDUCTIONS[op]


def _widened(x: Tensor) -> Tensor:
    return (x if torch_compat.has_float64(x.device) else x.cpu()).double()
