"""The stages of a step, in order."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from fusestep.language.inputs import Buffer, Number, Role
from fusestep.language.kinds import Op, Per
from fusestep.language.matrix_ops import FunctionOp, MatrixOp
from fusestep.language.program import Program


class Term(NamedTuple):
    """One tensor's share of a reduction that other tensors or ranks also have a share of."""

    key: str | int | Buffer  # a total's name, a tensor sum's number, or the buffer of a sum for each row, say
    op: Op  # SUM or AMAX
    over: Per  # of the values that were reduced
    per: Per  # of the result


class Barrier(NamedTuple):
    """Combines terms from other tensors and other ranks, so every bucket must reach it."""

    terms: tuple[Term, ...]

    @property
    def totals(self) -> list[Term]:
        return [term for term in self.terms if term.per is Per.ALL]


class MatrixStage(NamedTuple):
    """Runs a matrix op on scratch buffers, and leaves its results in them."""

    op: MatrixOp
    scratch: tuple[Buffer, ...]  # one for each argument
    result_dtype: str  # as wide as the scratch's own
    numbers: tuple[Number, ...] = ()  # for a function, whose last says whether the step applies
    conditions: tuple[tuple[int, Program], ...] = ()  # those numbers that the host wants to know, and how to get each


Stage: TypeAlias = Program | Barrier | MatrixStage


@dataclass(frozen=True, eq=False)
class Schedule:
    stages: tuple[Stage, ...]

    @cached_property
    def passes(self) -> list[Program]:
        return [stage for stage in self.stages if isinstance(stage, Program)]

    @cached_property
    def barriers(self) -> tuple[Barrier, ...]:
        return tuple(stage for stage in self.stages if isinstance(stage, Barrier))

    @cached_property
    def matrix_ops(self) -> list[MatrixOp]:
        return [stage.op for stage in self.stages if isinstance(stage, MatrixStage)]

    @cached_property
    def function_ops(self) -> list[FunctionOp]:
        return [op for op in self.matrix_ops if isinstance(op, FunctionOp)]

    @cached_property
    def buffers(self) -> dict[Buffer, bool]:
        """The parameter and the state that it uses, and whether it writes each."""
        written = {program.buffers[index] for program in self.passes for index in program.stored}
        used = (buffer for program in self.passes for buffer in program.buffers)
        return {buffer: buffer in written for buffer in used if buffer.name not in (Role.GRADIENT, Role.SCRATCH)}

    @cached_property
    def tiled_domains(self) -> list[Per]:
        return sorted({program.domain for program in self.passes if program.tiled})

    @property
    def bytes_moved(self) -> float:
        return sum(program.bytes_moved for program in self.passes)
