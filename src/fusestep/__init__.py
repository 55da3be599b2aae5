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
from fusestep.algorithms.muon.groups import muon_groups
from fusestep.algorithms.muon.optimizer import Muon
from fusestep.algorithms.rmsprop import RMSprop
from fusestep.algorithms.sgd import SGD
from fusestep.distributed.zero import Zero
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
    "Muon",
    "RMSprop",
    "State",
    "Zero",
    "functional",
    "muon_groups",
    "ops",
    "rule",
]
