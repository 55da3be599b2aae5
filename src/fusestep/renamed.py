"""Pickles name a class by its module. This keeps the module names of release 0.1 importable."""

import sys

from fusestep.algorithms import muon
from fusestep.state import store
from fusestep.zero import optimizer as zero

sys.modules["fusestep.algorithms.muon.optimizer"] = muon
sys.modules["fusestep.runtime.store"] = store
sys.modules["fusestep.distributed"] = sys.modules["fusestep.distributed.zero"] = zero
