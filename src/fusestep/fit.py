"""The GPU and host bytes that each set-up takes, worked out from a model on the meta device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from fusestep import AdafactorHF, AdamW
from fusestep.gradients import host as host_gradients
from fusestep.offload import finding, prefetcher, staging
from fusestep.optimizer import FusedOptimizer
from fusestep.optimizer.base import schemas_of
from fusestep.state.layout import Layout
from fusestep.step.backward import chunked


class SetUp(NamedTuple):
    name: str
    make: Callable[..., FusedOptimizer] = AdamW
    offload: str | None = None
    in_backward: bool = False
    offloads_weights: bool = False


class Bytes(NamedTuple):
    """What is on the GPU, by kind, and all that is on the host."""

    weights: int
    state: int
    gradients: int  # the most at one time
    staging: int
    host: int

    @property
    def gpu(self) -> int:
        return self.weights + self.state + self.gradients + self.staging


_master24 = partial(AdamW, weight_format="master24", state_format="int8")
_stochastic = partial(AdamW, weight_format="stochastic", state_format="int8")
_adafactor = partial(AdafactorHF, weight_format="stochastic")
RESIDENT = (
    SetUp("AdamW with its defaults"),
    SetUp("AdamW, master24, int8", _master24),
    SetUp("AdamW, master24, int8, in backward", _master24, in_backward=True),
    SetUp('AdamW, master24, int8, offload="state"', _master24, offload="state"),
    SetUp('AdamW, master24, int8, offload="state", in backward', _master24, offload="state", in_backward=True),
    SetUp('AdamW, master24, int8, offload="all"', _master24, offload="all"),
    SetUp("AdafactorHF, stochastic, in backward", _adafactor, in_backward=True),
)
OFFLOADED = (
    SetUp(
        'AdamW, stochastic, int8, offload="state", in backward',
        _stochastic,
        offload="state",
        in_backward=True,
        offloads_weights=True,
    ),
    SetUp("AdafactorHF, stochastic, in backward", _adafactor, in_backward=True, offloads_weights=True),
    SetUp('AdamW, stochastic, int8, offload="all"', _stochastic, offload="all", offloads_weights=True),
)
LORA_RANK = 16
LORA = SetUp(f"frozen, with AdamW on LoRA of rank {LORA_RANK}", offloads_weights=True)


def estimate(model: nn.Module, set_up: SetUp) -> Bytes:
    """Returns what training those of the model's parameters that require a gradient takes, less the activations."""
    blocks = finding.repeated_blocks(model) if set_up.offloads_weights else []
    on_host = set(model.parameters()) - finding.parameters_outside(model, set(blocks))
    block_sizes = sorted(_bytes(on_host.intersection(block.parameters())) for block in blocks)
    weights = _bytes([*model.parameters(), *model.buffers()]) - _bytes(on_host)
    weights += sum(block_sizes[-prefetcher.BLOCKS_ON_DEVICE :])

    trained: list[Tensor] = [param for param in model.parameters() if param.requires_grad]
    state = state_on_host = 0
    moving = []  # the parameters whose gradients wait on the host
    streamed = []  # for each parameter, the bytes that a step passes through staging memory
    for param, schema in zip(trained, schemas_of(set_up.make(trained)), strict=True):
        layout = Layout(param)
        layout.choose_what_is_on_host(param in on_host, set_up.offload, gradient_stays=set_up.in_backward)
        buffers = schema.buffers.values()
        offloaded = sum(layout.bytes_of(buffer) for buffer in buffers if layout.is_on_host(buffer))
        state += sum(layout.bytes_of(buffer) for buffer in buffers) - offloaded
        state_on_host += offloaded
        streamed.append(offloaded)
        if layout.weights_on_host:
            streamed[-1] += param.nbytes
        if layout.gradient_on_host:
            streamed[-1] += param.nbytes
            moving.append(param)

    if set_up.in_backward:
        runs, _ = chunked(trained)
        gradients = max(_bytes(trained[index] for index in run) for run in runs)
    else:
        runs = [list(range(len(trained)))]
        gradients = _bytes(trained) - _bytes(moving) + _bytes_leaving(moving)
    gradients += _bytes_of_tied_parts(model)
    slot = min(max(sum(streamed[index] for index in run) for run in runs), staging.SLOT_BYTES)
    host_bytes = _bytes(on_host) + state_on_host + _bytes(moving)
    return Bytes(weights, state, gradients, staging=staging.SLOTS * slot, host=host_bytes)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _bytes_leaving(moving: Sequence[Tensor]) -> int:
    """Counts the largest gradient as it arrives, and those that are still being copied to the host."""
    largest = max((param.nbytes for param in moving), default=0)
    return min(largest + host_gradients.MOST_BYTES_LEAVING, _bytes(moving))


def _bytes_of_tied_parts(model: nn.Module) -> int:
    """Counts the two parts of a tied weight's gradient, which autograd holds while it makes their sum."""
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False) if param.requires_grad)
    return 2 * max((param.nbytes for param, count in uses.items() if count > 1), default=0)


def add_lora(model: nn.Module, linear_layers: Iterable[nn.Module]) -> None:
    """Freezes the model, and gives each of these layers the parameters of an adapter."""
    model.requires_grad_(False)
    for layer in linear_layers:
        weight = layer.get_parameter("weight")
        rows, columns = weight.shape
        layer.register_parameter("lora_a", nn.Parameter(weight.new_zeros(LORA_RANK, columns)))
        layer.register_parameter("lora_b", nn.Parameter(weight.new_zeros(rows, LORA_RANK)))
