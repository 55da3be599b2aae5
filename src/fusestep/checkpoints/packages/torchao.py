"""torchao keeps quantised state in tensor subclasses, whose attributes are codes, scales and perhaps a table."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.checkpoints.deferred import Deferred, copied, looked_up, scale_blocks
from fusestep.checkpoints.origin import NARROW, QUANTISED
from fusestep.language.rule import Group
from fusestep.state.schema import Entry

_MODULES = {"OptimState8bit": "subclass_8bit", "OptimState4bit": "subclass_4bit", "OptimStateFp8": "subclass_fp8"}


def stand_in_classes() -> list[tuple[type, str]]:
    """Returns classes that let `torch.load` read its state without it, each with the name that a file has."""

    def cannot_compute(cls: type, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"it has a {cls.__name__} of torchao's outside an optimizer's state")

    methods: dict[str, Any] = {"__torch_dispatch__": classmethod(cannot_compute)}
    packages = ("torchao.optim", "torchao.prototype.low_bit_optim")  # since version 0.10, and before it
    return [
        (type(name, (Tensor,), methods), f"{package}.{module}.{name}")
        for name, module in _MODULES.items()
        for package in packages
    ]


def settings(optimizer: Any, group: Group) -> Group:
    name = type(optimizer).__name__  # a copy of an optimizer has no attributes
    decay = {"decoupled_weight_decay": getattr(optimizer, "is_adamw", "AdamW" in name)}
    if name != "_AdamW" and getattr(optimizer, "block_size", None) != float("inf"):
        return decay | QUANTISED
    return decay | (NARROW if getattr(optimizer, "bf16_stochastic_round", False) else {})


def entry(saved: Entry, group: Group) -> Entry:
    plain = dict(saved)
    for key, value in saved.items():
        if isinstance(value, Tensor) and type(shard := torch_compat.local(value)).__name__ in _MODULES:
            plain[key] = Deferred(value, partial(_decoded, shard))
    return plain


def _decoded(state: Any) -> Tensor:
    codes = state.codes
    if type(state).__name__ == "OptimState4bit":
        codes = torch.stack([codes >> 4, codes & 15], dim=-1)
    values = copied(codes).view(-1) if codes.is_floating_point() else looked_up(codes, state.qmap)
    return scale_blocks(values, state.scale, len(values) // len(state.scale))
