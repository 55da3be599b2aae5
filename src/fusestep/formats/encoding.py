"""Turns an update of values into one of the buffers that store them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusestep.formats import DTYPE_FORMATS
from fusestep.formats.base import Format
from fusestep.formats.noise import NO_NOISE, Noise
from fusestep.language.bits import SIGN, to_bits
from fusestep.language.expr import Expr, count_along, real, rewrite, select
from fusestep.language.inputs import LISTED, Buffer, Name, Number, Role
from fusestep.language.kinds import AXES, Op, Per
from fusestep.language.matrix_ops import FunctionOp
from fusestep.language.schedule import MatrixStage
from fusestep.language.update import NEXT_STEP, Update


def encode(
    update: Update,
    formats: Mapping[Name, Format],
    noise_order: Sequence[Name],
    sharded_inner_dims: int,
    device_type: str,
) -> Update:
    """Replaces each value by its format's decoding, and each write by its encoding.

    A value's place in `noise_order` picks its noise. `device_type` is where any matrix ops run.
    """
    weight = formats[Role.WEIGHT].read(Role.WEIGHT)
    hidden = formats[Role.WEIGHT].hidden_at_zero

    def lower(expr: Expr) -> Expr:
        if expr.op is Op.STORED:
            return formats[expr.value].read(expr.value)
        if expr.op is Op.SUM_SQUARES and expr.per is Per.TENSOR and expr.args[0] is weight and hidden:
            # Weights that were set to zero keep their old hidden bits, and a trust ratio would scale by those.
            return select(expr <= count_along(AXES) * hidden**2, 0, expr)
        if expr is LISTED:
            g = formats[Role.GRADIENT].read(Role.GRADIENT)
            return (g != 0) | (to_bits(g) != SIGN)
        if expr.op is Op.MATRIX_OP:
            return _encoded_matrix_op(expr, applies, *expr.value.dtypes(device_type, update.work.dtype))
        return expr

    (applies,) = rewrite([update.applies], lower)
    noise = Noise(NEXT_STEP, sharded_inner_dims)
    writes: dict[Buffer | Number, Expr] = {}
    for name, x in update.writes.items():
        if isinstance(name, Number):
            writes[name] = x
            continue
        bits = noise.for_value(noise_order.index(name)) if formats[name].noisy else NO_NOISE
        writes.update(formats[name].write(name, x, bits).items())
    return replace(update, writes=writes).rewritten(lower)


def _encoded_matrix_op(call: Expr, applies: Expr, argument_dtype: str, result_dtype: str) -> Expr:
    """Returns the call with its matrices encoded for scratch memory, and its result decoded."""
    op = call.value
    matrices, numbers = call.args[: op.matrices], call.args[op.matrices :]
    if isinstance(op, FunctionOp):
        # A skipped step may have NaNs, on which a decomposition raises.
        matrices = tuple(select(applies, x, 0) for x in matrices)
        numbers = (*numbers, real(applies))
    before, after = DTYPE_FORMATS[argument_dtype], DTYPE_FORMATS[result_dtype]
    (scratch,) = before.buffers(Role.SCRATCH)
    stored = [before.write(Role.SCRATCH, x, NO_NOISE)[scratch] for x in matrices]
    stage = MatrixStage(op, (scratch,) * op.matrices, result_dtype)
    return after.decode(Expr(Op.MATRIX_OP, scratch.storage.kind, Per.ELEMENT, (*stored, *numbers), stage))
