"""Fused, shard-aware optimizers for PyTorch.

The public interface is `__all__` here, in `fusestep.ops` and in `fusestep.functional`. Other modules are internal.
"""

from fusestep import functional, ops, renamed  # noqa: F401
from fusestep.algorithms.adafactor import Adafactor
from fusestep.algorithms.adafactor_hf import AdafactorHF
from fusestep.algorithms.adagrad import Adagrad
from fusestep.algorithms.adam import Adam, AdamW
from fusestep.algorithms.adamw_tf import AdamWTF
from fusestep.algorithms.adan import Adan
from fusestep.algorithms.came import CAME
from fusestep.algorithms.fused import Fused
from fusestep.algorithms.lamb import Lamb
from fusestep.algorithms.lars import Lars
from fusestep.algorithms.lion import Lion
from fusestep.algorithms.muon import Muon
from fusestep.algorithms.muon_groups import muon_groups
from fusestep.algorithms.normuon import NorMuon
from fusestep.algorithms.prodigy import Prodigy
from fusestep.algorithms.rmsprop import RMSprop
from fusestep.algorithms.sgd import SGD
from fusestep.algorithms.stable_adamw import StableAdamW
from fusestep.language.rule import State, rule
from fusestep.zero.optimizer import Zero

__all__ = [
    "CAME",
    "SGD",
    "Adafactor",
    "AdafactorHF",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWTF",
    "Adan",
    "Fused",
    "Lamb",
    "Lars",
    "Lion",
    "Muon",
    "NorMuon",
    "Prodigy",
    "RMSprop",
    "StableAdamW",
    "State",
    "Zero",
    "functional",
    "muon_groups",
    "ops",
    "rule",
]
