"""Fused, shard-aware optimizers for PyTorch.

The public interface is `__all__` here, in `fusestep.ops` and in `fusestep.functional`. Other modules are internal.
"""

from fusestep import functional, ops
from fusestep.algorithms.adagrad import Adagrad
from fusestep.algorithms.adam import Adam, AdamW
from fusestep.algorithms.adamw_tf import AdamWTF
from fusestep.algorithms.adan import Adan
from fusestep.algorithms.fused import Fused
from fusestep.algorithms.lion import Lion
from fusestep.algorithms.rmsprop import RMSprop
from fusestep.algorithms.sgd import SGD
from fusestep.language.rule import State, rule

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWTF",
    "Adan",
    "Fused",
    "Lion",
    "RMSprop",
    "State",
    "functional",
    "ops",
    "rule",
]
