"""Fused, shard-aware optimizers for PyTorch.

The public interface is `__all__` here, and in `fusestep.ops`, `.functional` and `.hf`. Other modules are internal.
"""

from fusestep import functional, hf, ops
from fusestep.algorithms.adadelta import Adadelta
from fusestep.algorithms.adafactor import Adafactor
from fusestep.algorithms.adafactor_hf import AdafactorHF
from fusestep.algorithms.adagrad import Adagrad
from fusestep.algorithms.adam import Adam, AdamW
from fusestep.algorithms.adamax import Adamax
from fusestep.algorithms.adamw_tf import AdamWTF
from fusestep.algorithms.adan import Adan
from fusestep.algorithms.ademamix import AdEMAMix
from fusestep.algorithms.asgd import ASGD
from fusestep.algorithms.came import CAME
from fusestep.algorithms.fused import Fused
from fusestep.algorithms.kl_shampoo import KLShampoo
from fusestep.algorithms.lamb import Lamb
from fusestep.algorithms.lars import Lars
from fusestep.algorithms.lion import Lion
from fusestep.algorithms.muon import Muon
from fusestep.algorithms.muon_groups import muon_groups
from fusestep.algorithms.nadam import NAdam
from fusestep.algorithms.normuon import NorMuon
from fusestep.algorithms.prodigy import Prodigy
from fusestep.algorithms.radam import RAdam
from fusestep.algorithms.rmsprop import RMSprop
from fusestep.algorithms.rprop import Rprop
from fusestep.algorithms.schedule_free import AdamWScheduleFree
from fusestep.algorithms.sgd import SGD
from fusestep.algorithms.soap import SOAP
from fusestep.algorithms.sparse_adam import SparseAdam
from fusestep.algorithms.stable_adamw import StableAdamW
from fusestep.checkpoints.renamed import add_old_names as _add_old_names
from fusestep.language.matrix_ops import matrix_op
from fusestep.language.rule import State, rule
from fusestep.offload.model import offload_weights
from fusestep.switching import from_optimizer
from fusestep.zero.optimizer import Zero

__all__ = [
    "ASGD",
    "CAME",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "AdafactorHF",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "AdamWTF",
    "Adamax",
    "Adan",
    "Fused",
    "KLShampoo",
    "Lamb",
    "Lars",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "StableAdamW",
    "State",
    "Zero",
    "from_optimizer",
    "functional",
    "hf",
    "matrix_op",
    "muon_groups",
    "offload_weights",
    "ops",
    "rule",
]

_add_old_names()
