"""Rewrites a saved optimizer with plain fp32 state. It goes by the state's keys, so it needs no model and no class."""

from __future__ import annotations

import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.checkpoints import foreign
from fusestep.checkpoints.deferred import Deferred, with_values
from fusestep.checkpoints.origin import without
from fusestep.checkpoints.packages import torchao
from fusestep.language.inputs import STEP
from fusestep.language.rule import ENCODED_KEY, Rule
from fusestep.options import OPTION_STATES, Options
from fusestep.state.decoding import decode, widened
from fusestep.state.schema import HIDDEN_KEYS, buffers_by_key, encodings, known_buffers
from fusestep.state.store import each_tensor

_ENCODINGS = (*encodings(nonnegative=False), *encodings(nonnegative=True))
_ONLY_OURS = {*OPTION_STATES, *HIDDEN_KEYS}
_ZIP_FOLDER_FLAG = 0x10


def _plain_entry(entry: Mapping[str, Any], rules: Collection[Rule]) -> dict[str, Any]:
    """Returns a parameter's state decoded, and without what torch.optim has no use for."""
    plain = {key: each_tensor(widened, value) for key, value in with_values(without(entry, *_ONLY_OURS)).items()}
    for stored_as in _ENCODINGS:
        suffix = stored_as.buffers("")[0].suffix
        for name in [key.removesuffix(suffix) for key in plain if str(key).endswith(suffix)]:
            if (keys := buffers_by_key(name, stored_as).keys()) <= plain.keys():
                tensors = [plain.pop(key) for key in keys]
                if plain.get(name) is None:  # as in a step, plain numbers that a user has assigned win
                    plain[name] = decode(stored_as, tensors)
    if unknown := [key for key in plain if ENCODED_KEY.search(str(key))]:
        raise ValueError(f"its state {unknown[0]!r} is incomplete, or in a format that needs a newer fusestep")
    # Where the count only tells the first step from the rest, torch has none, and goes by whether there is state.
    uncounted = (rule for rule in rules if callable(rule.counted))
    if plain.get(STEP) == 0 and any(plain.keys() <= known_buffers(rule).keys() for rule in uncounted):
        return {}
    return plain


def _translate(state_dict: dict[str, Any], rules: Collection[Rule]) -> None:
    """Gives another package's groups and state torch's keys, or refuses what torch could not go on from."""
    state = state_dict["state"]
    keys = {str(key) for entry in state.values() if isinstance(entry, Mapping) for key in entry}
    if keys & _ONLY_OURS or any(map(ENCODED_KEY.search, keys)):
        return  # it is ours, and a user's rule may have any keys
    origins = [foreign.origin_of(group, state) for group in state_dict["param_groups"]]
    groups = []
    for origin, saved in zip(origins, state_dict["param_groups"], strict=True):
        foreign.check_algorithm(origin)
        entries = foreign.translated_entries(origin, saved, state)
        keywords = [name for rule in rules if foreign.has_the_maths(rule, origin) for name in rule.keywords]
        foreign.check_switches(origin, saved, {}, keywords=keywords)
        for entry in entries.values():
            _check_plain(entry)
            if isinstance(count := entry.get(STEP), Tensor) and not count.is_floating_point():
                entry[STEP] = count.float()  # torch's step on a GPU takes no other
        group = foreign.translated_group(origin, saved, state)
        if STEP in group and "Adam" in origin.ours:  # torch counts for each parameter
            for entry in entries.values():
                entry.setdefault(STEP, torch.tensor(float(group[STEP]), dtype=torch.float32, device="cpu"))
            group = without(group, STEP)
        state.update(entries)
        groups.append(group)
    state_dict["param_groups"] = groups


def _check_plain(entry: Mapping[str, Any]) -> None:
    """Refuses state that is still quantised, because no row of the table has decoded it."""
    remedy = "Load it with the package that saved it, and save its state as plain fp32 tensors"
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            continue
        if torch_compat.dispatches_in_python(shard := torch_compat.local(value)):
            kind = f"{type(shard).__module__}.{type(shard).__name__}"
            raise ValueError(f"its state {key!r} is a {kind}, which fusestep cannot decode. {remedy}")
        if value.itemsize == 1 and value.dtype is not torch.bool and value.numel() > 1:
            raise ValueError(f"its state {key!r} is {value.dtype}, in a format that fusestep does not know. {remedy}")


def _read(source: Path) -> Any:
    with source.open("rb") as file, warnings.catch_warnings(action="ignore"):  # torch warns of odd bytes, then fails
        try:
            with torch.serialization.safe_globals(torchao.stand_in_classes()):  # type: ignore[arg-type]
                return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # damaged bytes can raise anything
            if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise ValueError(
                    f"torch.load(weights_only=True) cannot read its {named[1]}: give it a whole state dict of plain "
                    "tensors, saved by the package that made it"
                ) from error
            raise ValueError(
                "torch.load cannot read it: it is cut short, damaged, or not from torch.save. Use another copy"
            ) from error


def _check_undamaged(source: Path) -> None:
    """Checks the file's checksums. torch.load would not notice damage inside the tensors."""
    try:
        if not zipfile.is_zipfile(source):
            return
        with zipfile.ZipFile(source) as archive:
            has_sums = all(part.CRC or not part.file_size for part in archive.infolist())  # torch can leave them out
            has_folders = any(part.external_attr & _ZIP_FOLDER_FLAG and part.file_size for part in archive.infolist())
            # torch does not read a tensor whose flags have come to say that it is a folder.
            is_whole = not has_folders and (not has_sums or archive.testzip() is None)
    except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError, ValueError):
        is_whole = False
    if not is_whole:
        raise ValueError("it is damaged, as its checksums or its index show: use another copy")


def _state_dicts_in(saved: Any) -> list[dict[str, Any]]:
    """Finds the optimizers' state dicts. Most files have them among other things."""
    if isinstance(saved, dict) and isinstance(saved.get("state"), Mapping) and "param_groups" in saved:
        return [saved]
    if isinstance(saved, Mapping):
        saved = list(saved.values())
    if not isinstance(saved, list | tuple):
        return []
    return [found for part in saved for found in _state_dicts_in(part)]


def _make_plain(state_dict: dict[str, Any], rules: Collection[Rule]) -> set[str]:
    """Rewrites one state dict in place, and returns the keys of its state that were left out."""
    groups = state_dict["param_groups"]
    if not isinstance(groups, list | tuple) or not all(isinstance(g, dict) and "params" in g for g in groups):
        raise ValueError("its 'param_groups' is not a list of groups with 'params': give it a whole state dict")
    _translate(state_dict, rules)
    state, left_out = state_dict["state"], set[str]()
    for key, entry in list(state.items()):
        if isinstance(entry, Mapping) and any(isinstance(value, Tensor | Deferred) for value in entry.values()):
            left_out |= _ONLY_OURS & entry.keys()
            state[key] = _plain_entry(entry, rules)
            if not state[key]:
                del state[key]
    for group in state_dict["param_groups"]:
        for option in Options.__annotations__:
            if isinstance(group.get(option), dict):  # which we save in the place of its value
                del group[option]
    return left_out


def convert(source: Path, target: Path, rules: Collection[Rule]) -> set[str]:
    """Writes a copy of the file with plain state, and returns the keys left out, which torch.optim has no use for.

    `rules` are those that may have saved it.
    """
    if target.exists() and target.samefile(source):
        raise ValueError("the output is the same file, which is never overwritten: give the output another name")
    if not target.parent.is_dir():
        raise ValueError(f"there is no folder {target.parent}: create it first")
    saved = _read(source)
    _check_undamaged(source)
    if not (state_dicts := _state_dicts_in(saved)):
        raise ValueError("it has no optimizer's state dict, with 'state' and 'param_groups': give it optimizer.pt")
    left_out = set[str]()
    for state_dict in state_dicts:
        left_out |= _make_plain(state_dict, rules)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # so that a full disk leaves no half of a file
        temporary = Path(folder) / target.name
        torch.save(saved, temporary)
        os.replace(temporary, target)
    return left_out
