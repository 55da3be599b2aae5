"""A matrix op's state for one batch: gathered from its parameters' entries, and then stored back."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call, run_calls
from fusestep.language.matrix_ops import FunctionOp
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.sharding.placements import Shape, contiguous_strides


def where_by_matrix(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Chooses between two batches, by a mask with one element for each matrix."""
    return torch.where(mask.view(-1, *[1] * (new.dim() - 1)), new, old)


def _view_of_all(pieces: Sequence[Tensor], shape: Shape) -> Tensor | None:
    """Returns a view of contiguous tensors that follow one another in one storage, if they do."""
    first, storage = pieces[0], pieces[0].untyped_storage()
    starts = list(itertools.accumulate((piece.nbytes for piece in pieces), initial=first.data_ptr()))
    if starts.pop() > storage.data_ptr() + storage.nbytes() or starts != [piece.data_ptr() for piece in pieces]:
        return None
    return first.as_strided(shape, contiguous_strides(shape))


class BatchedState:
    """Gives an op its state as batches, and keeps the new state until the weights are written.

    A user's op gets a copy, and its new state is copied back. A built-in op's new state stays where the op made it, and
    the parameters' tensors become views of it. They then lie one after another, so the next step copies nothing either.
    """

    def __init__(self, op: FunctionOp, params: Mapping[int, ParamInfo], tensors: Tensors, like: Tensor, is_whole: bool):
        """`params` are the batch's, by row. It `is_whole` if it has all the parameters that it can have."""
        first = next(iter(params.values()))
        self._rows, self._states, self._device = list(params), first.matrix_states.of_op[op], like.device
        self._link = first.layout.link if first.layout.state_on_host else None
        entries = [tensors.entry(param.index) for param in params.values()]
        # These three have an item for each tensor of each state.
        self._stored: list[list[Tensor]] = []
        self._shapes: list[Shape] = []
        self._new: list[Tensor | None] = []  # None if there is nothing to store
        for state in self._states:
            values = [entry[state.name] for entry in entries]
            self._stored += map(list, zip(*values, strict=True)) if state.is_list else [values]
            self._shapes += [(len(like), *shape) for shape in state.shapes]
        if first.layout.sharding is not None:
            self._stored = [list(map(torch_compat.local, tensors)) for tensors in self._stored]
        self._is_built_in = op.declared.built_in
        first_state = self._stored[0] if self._stored else []
        must_be_copied = self._link is not None or any(
            t.device != like.device or (t.is_cpu and t.is_shared()) for t in first_state
        )
        self._is_viewed = self._is_built_in and not must_be_copied
        # A view of a partial batch could keep all of it alive for long.
        self._may_move = self._is_viewed and is_whole

    def _pieces(self, index: int, batch: Tensor) -> list[Tensor]:
        """Returns each parameter's part of the batch, in the shape of its stored tensor."""
        stored = self._stored[index]
        pieces = batch.view(-1).split([tensor.numel() for tensor in stored])
        return [piece.view(tensor.shape) for piece, tensor in zip(pieces, stored, strict=True)]

    def _copied(self, index: int) -> Tensor:
        """Copies the parameters' tensors into a new batch."""
        stored = self._stored[index]
        batch = torch.empty(self._shapes[index], dtype=stored[0].dtype, device=self._device)
        if (link := self._link) is None:
            torch_compat.copy_each(self._pieces(index, batch), stored)
            return batch
        for earlier in (link.current(), link.outward):
            link.inward.wait_stream(earlier)
        run_calls(link.copies(link.inward, list(zip(self._pieces(index, batch), stored, strict=True))))
        link.current().wait_stream(link.inward)
        return batch

    def values(self) -> list[Any]:
        """Returns each state as the op takes it."""
        views = [
            _view_of_all(*pair) if self._is_viewed else None for pair in zip(self._stored, self._shapes, strict=True)
        ]
        self._is_copy = [view is None for view in views]
        self._given = [self._copied(index) if view is None else view for index, view in enumerate(views)]
        if self._may_move and self._device.type == "cuda":
            # Their memory is freed by this step, and may have been allocated on another stream.
            stream = torch.cuda.current_stream(self._device)
            for view, stored in zip(views, self._stored, strict=True):
                for tensor in stored if view is None else [view]:
                    tensor.record_stream(stream)
        given = iter(self._given)
        return [state.unlisted([next(given) for _ in state.shapes]) for state in self._states]

    def shapes(self) -> dict[str, Shape]:
        return {f"the new {state.name!r}": shape for state, shape in zip(self._states, self._shapes, strict=True)}

    def take(self, values: Sequence[Any], applies: Tensor | None) -> None:
        """Takes the op's new state. `applies` says for which matrices it counts, unless that is all."""
        listed = [tensor for state, value in zip(self._states, values, strict=True) for tensor in state.listed(value)]
        for index, (new, given) in enumerate(zip(listed, self._given, strict=True)):
            if self._is_built_in and new is given:
                self._new.append(given if self._may_move and self._is_copy[index] else None)
                continue
            new = new.to(given.device, given.dtype)
            if applies is not None:
                old = given if self._is_built_in else self._copied(index)  # a user's op may have written to its copy
                new = where_by_matrix(applies, new, old)
            elif not self._is_built_in:
                new = new.clone(memory_format=torch.contiguous_format)  # which the user's next call cannot reach
            self._new.append(new.contiguous())
        del self._given

    def _moves(self, index: int, new: Tensor) -> list[Call]:
        """Returns the calls that make each parameter's tensor a view of its part of the batch."""
        storage, stored = new.untyped_storage(), self._stored[index]
        starts = itertools.accumulate(map(Tensor.numel, stored), initial=int(new.storage_offset()))
        return [
            partial(tensor.set_, storage, start, tensor.shape) for tensor, start in zip(stored, starts, strict=False)
        ]

    def writes(self, rows: Collection[int]) -> list[Call]:
        """Returns the calls that store the new state of these rows."""
        chosen = [row in rows for row in self._rows]
        changed = [(index, new) for index, new in enumerate(self._new) if new is not None and new.numel()]
        if self._may_move:
            return [call for index, new in changed for call in itertools.compress(self._moves(index, new), chosen)]
        pairs: list[tuple[Tensor, Tensor]] = []
        for index, new in changed:
            pairs += itertools.compress(zip(self._stored[index], self._pieces(index, new), strict=True), chosen)
        if (link := self._link) is None or not pairs:
            return [partial(tensor.copy_, new) for tensor, new in pairs]
        current, copies = link.current(), link.copies(link.outward, pairs)
        return [partial(link.outward.wait_stream, current), *copies, partial(current.wait_stream, link.outward)]
