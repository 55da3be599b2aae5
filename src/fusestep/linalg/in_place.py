"""Matrix ops that run with no Python between their calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.backends.interface import Call
from fusestep.language.matrix_ops import MatrixOp


class InPlaceOp(MatrixOp, ABC):
    """Takes one matrix, and has no state. Nothing can interrupt it, so the pass before it may already write state."""

    @abstractmethod
    def workspace_size(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        """Counts the elements of working memory for a batch of this shape. `dtype` is the result's."""

    @abstractmethod
    def calls(self, batch: Tensor, workspace: Tensor, use_triton: bool) -> list[Call]:
        """Returns the calls that overwrite a contiguous batch with its results, in the workspace's dtype.

        They allocate nothing large, so running out of memory cannot stop them halfway.
        """


def aligned(elements: int) -> int:
    """Rounds up, so that what follows starts where wide accesses can."""
    return -(-elements // 128) * 128
