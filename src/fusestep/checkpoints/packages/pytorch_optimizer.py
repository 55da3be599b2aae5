"""pytorch_optimizer's SOAP copies two hyperparameters into each parameter's state, and reads only those copies."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from fusestep.checkpoints.origin import without
from fusestep.language.rule import Group
from fusestep.state.schema import Entry

_COPIED = ("precondition_frequency", "shampoo_beta")


def soap_values_in_state(group: Group, entries: Collection[Entry]) -> Group:
    """Returns the copies that differ from the group's values, as they do once the group has been edited."""
    meant = {**group, "shampoo_beta": group["betas"][1]} if group.get("shampoo_beta") is None else group
    differing = {}
    for key in _COPIED:
        used = {entry[key] for entry in entries if key in entry}
        if len(used) > 1:
            raise ValueError(
                f"the parameters of one group use {key}={min(used)} and {max(used)}, but here a group has one value. "
                f"Accept the change by setting the same {key!r} in each one's state"
            )
        if used - {meant[key]}:
            differing[key] = used.pop()
    return differing


def soap_entry(entry: Entry, group: Group) -> Entry:
    """Drops `GG` and `Q` where it runs plain Adam, and gives a dimension with no basis a tensor in the place of []."""
    if "shampoo_beta" not in entry:  # it is ours
        return entry
    entry = without(entry, *_COPIED)
    dims = len(getattr(entry.get("exp_avg"), "shape", ()))
    if dims == 0 or (dims == 1 and not group["precondition_1d"]):
        return without(entry, "GG", "Q")
    for key in ("GG", "Q"):
        if isinstance(entry.get(key), list):
            entry[key] = [torch.zeros(0, device="cpu") if isinstance(each, list) else each for each in entry[key]]
    return entry


def soap_settings(optimizer: Any, group: Group) -> Group:
    entries = [optimizer.state[param] for param in group["params"] if param in optimizer.state]
    attributes = {"data_format": optimizer.data_format, "maximize": optimizer.maximize}
    return {**attributes, **soap_values_in_state(group, entries)}
