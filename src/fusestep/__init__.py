"""Fused, shard-aware optimizers for PyTorch.

The public interface is `__all__` here, in `fusestep.ops` and in `fusestep.functional`. Other modules are internal.
"""

from fusestep import functional, ops, renamed  # noqa: F401
from fusestep.algorithms.adagrad import Adagrad
from fusestep.algorithms.adam import Adam, AdamW
from fusestep.algorithms.adamw_tf import AdamWTF
from fusestep.algorithms.adan import Adan
from fusestep.algorithms.fused import Fused
from fusestep.algorithms.lion import Lion
from fusestep.algorithms.muon import Muon
from fusestep.algorithms.muon_groups import muon_groups
from fusestep.algorithms.rmsprop import RMSprop
from fusestep.algorithms.sgd import SGD
from fusestep.language.rule import State, rule
from fusestep.zero.optimizer import Zero

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWTF",
    "Adan",
    "Fused",
    "Lion",
    "Muon",
    "RMSprop",
    "State",
    "Zero",
    "functional",
    "muon_groups",
    "ops",
    "rule",
]
