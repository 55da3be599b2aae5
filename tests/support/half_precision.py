"""The GPU's half-precision algebra, where there is no GPU."""

import pytest
import torch

from fusestep.linalg.algebra import Algebra, Precision


def allow_loops_in_the_interpreter(module, monkeypatch):
    """Triton 3.6 reads a loop's bound with int() of a one-element array, which NumPy 2.4 refuses."""

    def interpreted_range(start, stop, step):
        return range(start, stop.handle.data.item(), step)

    if not torch.cuda.is_available():
        monkeypatch.setattr(module, "range", interpreted_range, raising=False)


def half_algebra(monkeypatch):
    """The real kernels. With no GPU, they run in Triton's interpreter."""
    allow_loops_in_the_interpreter(pytest.importorskip("fusestep.linalg.kernels.product"), monkeypatch)
    from fusestep.linalg.kernels.algebra import HalfAlgebra

    return HalfAlgebra()


class RoundedLikeAGpu(Algebra):
    """Rounds and mirrors as the kernels do, and is fast enough on a CPU for long runs."""

    def __init__(self):
        super().__init__(torch.float32)

    @staticmethod
    def _kept(x, precision):
        if precision is Precision.PRECISE:
            return x.half().float() + (x - x.half().float()).half().float()
        return x if precision is Precision.STORED else x.half()

    def cut(self, matrices, blocks, norm, diagonal=0.0, precision=Precision.ROUNDED):
        found = super().cut(matrices, blocks, norm, diagonal)
        return found._replace(values=self._kept(found.values, precision))

    def rounded(self, batch):
        return batch.half()

    def multiply(self, a, b, symmetric=False, precision=Precision.ROUNDED, **others):
        assert b.dtype is torch.float16
        result = self._kept(super().multiply(a, b, **others), precision)
        return result.tril() + result.tril(-1).mT if symmetric else result

    def multiply_into(self, matrices, blocks, a, b, scale):
        Algebra(torch.float32).multiply_into(matrices, blocks, a, b, scale)
