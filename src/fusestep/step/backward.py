"""The step inside backward: each chunk of parameters is updated as soon as its gradients are there."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fusestep import torch_compat
from fusestep.gradients import hooks
from fusestep.gradients.placeholder import held_by
from fusestep.gradients.readers import check_no_later_reader
from fusestep.offload.weights import device_of
from fusestep.runtime.aliasing import sharing_memory, spans_of
from fusestep.runtime.params import Tensors
from fusestep.runtime.planner import Planner, find_repeats
from fusestep.state.validation import is_trained
from fusestep.step.graph import check_graph
from fusestep.step.groups import trained_indices
from fusestep.step.stepper import Step, Stepper

_MOST_ELEMENTS = 2**26  # in a chunk, unless one parameter has more
_FEWEST_CHUNKS = 8
_INSTEAD = "Call backward() and then step()"


@dataclass(eq=False)
class _Chunk:
    """Neighbours in the list of parameters, whose gradients mostly come together. Nothing relies on that."""

    members: list[int]
    planner: Planner
    hooked: list[int] = field(default_factory=list)  # the others are updated at the end
    waiting: dict[int, Any] = field(default_factory=dict)  # by index: the stream on which its gradient came


def _stream_of(tensor: Tensor) -> Any:
    return torch.cuda.current_stream(device) if (device := device_of(tensor)).type == "cuda" else None


def chunked(params: list[Tensor]) -> tuple[list[list[int]], int]:
    """Returns the indices of the parameters that are updated together, and the limit on a chunk's elements.

    It goes by the whole tensors' sizes, so that all ranks make the same.
    """
    repeats = find_repeats(params)
    sizes = {i: p.numel() if is_trained(p) else 0 for i, p in enumerate(params) if i not in repeats}
    limit = min(_MOST_ELEMENTS, sum(sizes.values()) // _FEWEST_CHUNKS)
    lists: list[list[int]] = []
    room = 0
    for index, size in sizes.items():
        if not lists or size > max(room, 0):  # a frozen parameter always fits
            lists.append([])
            room = limit
        lists[-1].append(index)
        room -= size
    return lists, limit


class InBackward:
    """What lasts from step to step. Wrappers that copy an optimizer's attributes, such as Lightning's, share it."""

    def __init__(self, stepper: Stepper, has_own_step: bool) -> None:
        self._stepper, self._has_own_step = stepper, has_own_step
        self._made_for: object = None
        self._chunks: list[_Chunk] = []
        self._addresses: dict[int, int] | None = None  # of the weights, when the hooked ones were chosen
        self._limit = 0  # of the elements in a chunk
        self._has_seen_a_graph = False
        self._is_running = False
        self.is_in_a_closure = False  # of step(), which then runs the step hooks
        self.has_stepped = False  # since the last call of step()

    def check_outside(self) -> None:
        if self._is_running:
            raise RuntimeError("step_in_backward() takes the whole step itself: move this call out of its block")

    def prepare(self, step: Step) -> None:
        """Refuses what cannot work, and changes nothing."""
        step.check()
        if step.capturing:
            raise RuntimeError("step_in_backward() cannot be captured in a CUDA graph: use step() there")
        keys = step.tensors.keys  # a new one may have the id of one that is gone
        made_for = step.outline, [(id(param), param.numel() if is_trained(param) else None) for param in keys]
        if made_for != self._made_for:
            self._check(step)
            self._make_chunks(step.tensors)
            self._made_for = made_for
        self._choose_hooked(step.tensors)

    def _check(self, step: Step) -> None:
        config, owner = self._stepper.config, self._stepper.owner
        if self._has_own_step:
            raise RuntimeError(f"step_in_backward() would bypass {owner}'s own step(). {_INSTEAD}")
        if config.norm_group is not None:
            raise RuntimeError(f"step_in_backward() does not work with norm_group, as for a pipeline stage. {_INSTEAD}")
        indices, describer = trained_indices(step.tensors.keys), step.describer()
        weights = [step.tensors.keys[index] for index in indices]
        check_no_later_reader(weights, config, "step_in_backward()", f"{_INSTEAD}, or shard with FSDP2")
        params = list(map(describer.param, indices))
        if any(param.update.needs_all_gradients for param in params):
            cause, remedy = f"{owner}'s sum over all parameters", "use another algorithm"
            if config.skip_nonfinite is True:
                cause, remedy = "skip_nonfinite=True", "skip each tensor by itself, with skip_nonfinite='tensor'"
            elif config.clips_globally:
                cause, remedy = "max_grad_norm", "clip with max_grad_spike=2.0, and measure with max_grad_norm=inf"
            raise ValueError(
                f"step_in_backward() updates some parameters before the other gradients exist, but {cause} needs them "
                f"all. {_INSTEAD}, with offload='all' if they do not fit, or {remedy}"
            )
        describer.check_state([param for param in params if not describer.is_ready(param)])

    def _make_chunks(self, tensors: Tensors) -> None:
        lists, self._limit = chunked(tensors.keys)
        self._chunks = [_Chunk(members, self._stepper.new_planner(members)) for members in lists]
        self._addresses = None

    def _choose_hooked(self, tensors: Tensors) -> None:
        """Leaves parameters that share memory to the end: backward may still read one after the other's hook."""
        members = (index for chunk in self._chunks for index in chunk.members if not is_lazy(tensors.keys[index]))
        shards = {index: torch_compat.local(tensors.weights[index]) for index in members}
        addresses = {index: shard.data_ptr() for index, shard in shards.items() if torch_compat.has_memory(shard)}
        if addresses == self._addresses:
            return
        shared = sharing_memory(span for index in addresses for span in spans_of(shards[index], index))
        for chunk in self._chunks:
            chunk.hooked = [index for index in chunk.members if is_trained(tensors.keys[index]) and index not in shared]
        self._addresses = addresses

    def run(self, step: Step, knows_scale: bool) -> Iterator[None]:
        """Takes the step, as the body of a context manager."""
        step.is_in_backward = True
        arrivals = _Arrivals(self._stepper, step, self._chunks, self._limit)
        check = partial(check_graph, params=step.tensors.keys, knows_scale=knows_scale)
        try:
            self._is_running = True
            arrivals.listen()
            with nullcontext() if self._has_seen_a_graph else torch_compat.before_backward(check):
                yield
            arrivals.finish()
            self._has_seen_a_graph |= arrivals.has_begun
            self.has_stepped = True
            self._is_running = False
        except BaseException as error:
            self._is_running = False
            arrivals.abandon(error)
            raise


class _Arrivals:
    """Decides, as gradients arrive, which parameters a step runs next."""

    def __init__(self, stepper: Stepper, step: Step, chunks: list[_Chunk], limit: int) -> None:
        self._stepper, self._step, self._chunks, self._limit = stepper, step, chunks, limit
        self._params: list[Tensor] = step.tensors.keys
        self._places = {id(self._params[index]): (chunk, index) for chunk in chunks for index in chunk.hooked}
        self._lock = threading.RLock()  # each GPU has its own thread in backward
        self._is_listening = False
        self.has_begun = False
        self._stepped: set[int] = set()
        self._waiting_elements = 0
        self._streams: set[Any] = set()

    def listen(self) -> None:
        self._is_listening = True
        for chunk in self._chunks:
            chunk.waiting.clear()
            for index in chunk.hooked:
                hooks.add_listener(self._params[index], self._arrived)

    def _stop_listening(self) -> None:
        self._is_listening = False
        hooks.remove_listener(self._params, self._arrived)

    def _second_gradient(self, index: int) -> RuntimeError:
        return RuntimeError(
            f"{self._step.describer().name(index)} got a second gradient after it was updated. Put only the last "
            "backward() of a step inside step_in_backward(), and do not wrap the model in DistributedDataParallel. If "
            "it is used in several checkpointed blocks, pass use_reentrant=False"
        )

    def _arrived(self, param: Tensor) -> None:
        with self._lock:
            if not self._is_listening:
                return
            self.has_begun = True
            chunk, index = self._places[id(param)]
            if index in self._stepped:
                raise self._second_gradient(index)
            torch_compat.wait_for_fsdp_offload(param)
            if index not in chunk.waiting:
                self._waiting_elements += param.numel()
            chunk.waiting[index] = _stream_of(param)
            if len(chunk.waiting) == len(chunk.hooked):
                self._update(chunk)
            # Unused parameters, or another order, may leave many chunks incomplete.
            while self._waiting_elements > 2 * self._limit:
                self._update(max(self._chunks, key=self._elements_waiting))

    def _elements_waiting(self, chunk: _Chunk) -> int:
        return sum(self._params[index].numel() for index in chunk.waiting)

    @torch.no_grad()
    def _update(self, chunk: _Chunk) -> None:
        self._waiting_elements -= self._elements_waiting(chunk)
        waiting, chunk.waiting = chunk.waiting, {}
        for index, came_on in waiting.items():
            grad, stream = self._params[index].grad, _stream_of(self._params[index])
            self._streams.add(stream)
            if came_on not in (None, stream):
                stream.wait_stream(came_on)
                if held := held_by(grad):
                    grad = held.arrived
                if grad is not None and torch_compat.has_memory(torch_compat.local(grad)):
                    torch_compat.local(grad).record_stream(stream)
        self._stepped.update(waiting)
        self._step.run(list(waiting), chunk.planner)
        self._drop_gradients(waiting)

    def _drop_gradients(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._step.tensors.grads[index] = self._params[index].grad = None

    def _join(self) -> None:
        """Makes the current streams wait for the updates and the copies."""
        for stream in self._streams - {None}:
            if stream != (current := torch.cuda.current_stream(stream.device)):
                current.wait_stream(stream)
        self._stepper.staging.join()

    def finish(self) -> None:
        """Updates whatever still has a gradient, and ends the step."""
        self._stop_listening()
        self._join()
        present = {index for index, param in enumerate(self._params) if param.grad is not None}
        if again := present & self._stepped:
            raise self._second_gradient(min(again))
        were_cleared = any(index not in present for chunk in self._chunks for index in chunk.waiting)
        if were_cleared and not self._step.has_skipped():  # a loop may drop the rest of a bad batch
            raise RuntimeError(
                "gradients were cleared inside step_in_backward() before their update: it frees them itself"
            )
        for chunk in self._chunks:
            chunk.waiting = {index: chunk.waiting.get(index) for index in chunk.members if index in present}
            if chunk.waiting:
                self._update(chunk)
        self._join()
        self._step.end()

    def abandon(self, error: BaseException) -> None:
        """Cleans up after an exception, and notes on it how far the step came."""
        with self._lock:
            self._stop_listening()
            self._join()
            self._stepper.staging.wait()
            if self.has_begun or self._stepped:
                self._drop_gradients(range(len(self._params)))
                outlook = "Training can go on"
                if not torch_compat.reset_fsdp(torch_compat.fsdp_modules_of(self._params)):
                    outlook = "This torch's FSDP2 cannot go on: resume from a checkpoint"
                error.add_note(
                    f"fusestep: the step was partial. At most {len(self._stepped)} parameter(s) were updated, each "
                    f"together with its state, and all gradients were dropped. {outlook}"
                )
