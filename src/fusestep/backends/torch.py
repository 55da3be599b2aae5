"""The back end that runs anywhere: each operation of the graph is a torch call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fusestep.backends.interface import Operands, TensorKernel
from fusestep.language.expr import Kind
from fusestep.language.program import BLOCK, Graph, Node, Program, Storage

_CHUNK = 2**20  # elements at a time, which bounds the temporaries


def _unsigned(x: Tensor) -> Tensor:
    return x.long() & 0xFFFF_FFFF


def _sqrt(x: Tensor) -> Tensor:
    # torch's float32 root on a CPU can be one unit off, and the back ends are to agree on every bit.
    return x.double().sqrt().float() if x.is_cpu and x.dtype is torch.float32 else x.sqrt()


_OPS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "abs": torch.abs,
    "sqrt": _sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "floor": torch.floor,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "where": torch.where,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": lambda x, count: (x >> count) & ~((-1 << (31 - count)) << 1),
    "min": torch.minimum,
    "max": torch.maximum,
    "udiv": lambda a, b: (_unsigned(a) // _unsigned(b)).int(),
    "to_int": lambda x: x.int(),
    "to_real": lambda x: x,
    "to_bits": lambda x: x.float().view(torch.int32),
    "from_bits": lambda x: x.view(torch.float32),
}


def dtype_of(storage: Storage) -> torch.dtype:
    return getattr(torch, storage.dtype)


def evaluate(
    graph: Graph, read: Callable[..., Tensor], device: torch.device, real: torch.dtype = torch.float64
) -> list[Tensor]:
    """`read(node, *args)` supplies the graph's inputs, and `block_max`."""
    dtypes = {Kind.REAL: real, Kind.INT: torch.int32, Kind.BOOL: torch.bool}
    last_use = {arg: index for index, node in enumerate(graph.nodes) for arg in node.args}
    values: dict[int, Tensor] = {}
    for index, node in enumerate(graph.nodes):
        args = [values[arg] for arg in node.args]
        if node.op == "const":
            overflows = node.kind is Kind.REAL and abs(node.value) > torch.finfo(real).max
            value = node.value * torch.inf if overflows else node.value
            result = torch.full((), value, dtype=dtypes[node.kind], device=device)
        else:
            result = _OPS[node.op](*args) if node.op in _OPS else read(node, *args)
        values[index] = result.to(dtypes[node.kind])
        for arg in node.args:
            if last_use[arg] == index and arg not in graph.outputs:
                values.pop(arg, None)
    return [values[output] for output in graph.outputs]


def _to_blocks(x: Tensor, segment: int) -> Tensor:
    """Pads each segment with zeros to whole blocks."""
    return torch.nn.functional.pad(x.view(-1, segment), (0, -segment % BLOCK)).view(-1, BLOCK)


class TorchKernel(TensorKernel):
    def __init__(self, program: Program) -> None:
        self._program = program

    def run(self, rows: Sequence[Operands], uniforms: Sequence[Tensor]) -> Tensor | None:
        sums = []
        for row in rows:
            typed = zip(uniforms, self._program.uniforms, strict=True)
            values = [uniform[row.row].to(dtype_of(storage)).to(row.tensors[0].device) for uniform, storage in typed]
            parts = [self._run_chunk(start, chunk, values) for start, chunk in self._chunks(row)]
            if self._program.sums:
                sums.append(torch.stack(parts).sum(0))
        return torch.stack(sums) if sums else None

    def _chunks(self, row: Operands) -> Iterator[tuple[int, Operands]]:
        numel = row.tensors[0].numel()
        if numel <= _CHUNK or any(type(tensor) is not Tensor or tensor.dim() != 1 for tensor in row.tensors):
            yield 0, row
            return
        segment = row.segment if self._program.blocked else 1
        if segment % BLOCK == 0:
            segment = BLOCK
        blocks = -(-segment // BLOCK)
        size = max(1, _CHUNK // segment) * segment
        for start in range(0, numel, size):
            elements = slice(start, start + size)
            scales = slice(start // segment * blocks, (start + size) // segment * blocks)
            pairs = zip(row.tensors, self._program.buffers, strict=True)
            tensors = [tensor[scales if buffer.per_block else elements] for tensor, buffer in pairs]
            yield start, Operands(tensors, segment, row.position)

    def _run_chunk(self, start: int, row: Operands, uniforms: Sequence[Tensor]) -> Tensor:
        program, first = self._program, row.tensors[0]
        device, segment = first.device, max(row.segment, 1)
        blocks = -(-segment // BLOCK)

        def spread(per_block: Tensor) -> Tensor:
            return per_block.view(-1, blocks).repeat_interleave(BLOCK, 1)[:, :segment].reshape(-1)

        def read(node: Node, *args: Tensor) -> Tensor:
            which = int(node.value)
            if node.op == "load":
                return spread(row.tensors[which]) if program.buffers[which].per_block else row.tensors[which]
            if node.op == "uniform":
                return uniforms[which]
            if node.op == "position":
                return torch.full((), row.position[which], dtype=torch.int64, device=device)
            if node.op == "index":
                return torch.arange(start, start + first.numel(), device=device).view(first.shape)
            return spread(_to_blocks(args[0].expand(first.shape).contiguous(), segment).amax(1))

        results = evaluate(program.elements, read, device, dtype_of(program.work))
        # Every new value is made before any is stored: a result may be one of the loaded tensors itself.
        updates = []
        for which, result in zip(program.stores, results, strict=False):
            target = row.tensors[which]
            if program.buffers[which].per_block:
                result = result.reshape(-1, segment)[:, ::BLOCK].reshape(-1)
            result = result.to(target.dtype)
            updates.append((target, torch.where(uniforms[0] != 0, result, target) if uniforms else result))
        for target, result in updates:
            target.copy_(result)
        squares = [_sum_of_squares(result) for result in results[len(program.stores) :]]
        return torch.stack(squares) if squares else first


def _sum_of_squares(x: Tensor) -> Tensor:
    if not (x.is_cpu or x.is_cuda):  # other devices may have no float64
        x = x.cpu()
    return x.double().square().sum()
