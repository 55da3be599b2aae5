"""The GPU's half-precision algebra, where there is no GPU."""

import pytest
import torch

from fusestep.linalg.algebra import Algebra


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

    def workspace(self, shape, device, precise, rounded):
        shapes = [(2, *shape)] * precise + [shape] * rounded
        return [torch.full(shape, torch.nan, dtype=torch.float16) for shape in shapes]

    def rounded(self, batch):
        return batch[0]

    @staticmethod
    def _stored(x, out):
        if out is None:
            return x.half()
        return out.copy_(torch.stack([x, x - x.half()]) if out.dim() == 4 else x)

    def cut(self, matrices, blocks, norm, diagonal=0.0, out=None):
        found = super().cut(matrices, blocks, norm, diagonal)
        return found._replace(values=self._stored(found.values, out))

    def multiply(self, a, b, symmetric=False, out=None, **others):
        assert a.dtype is b.dtype is torch.float16
        result = super().multiply(a.float().sum(0) if a.dim() == 4 else a, b, **others)
        return self._stored(result.tril() + result.tril(-1).mT if symmetric else result, out)

    def multiply_into(self, matrices, blocks, a, b, scale):
        Algebra(torch.float32).multiply_into(matrices, blocks, a, b, scale)
