"""What all of an optimizer's plans share."""

from __future__ import annotations

from fusestep.backends import Selector
from fusestep.offload.staging import Staging
from fusestep.runtime.known_counts import KnownCounts
from fusestep.runtime.norms import KeptNumbers


class Resources:
    def __init__(self, backend: str) -> None:
        self.selector, self.staging, self.kept = Selector(backend), Staging(), KeptNumbers()
        self.counts = KnownCounts()
