"""Reads from a torch.distributed.checkpoint folder by its metadata. Each rank reads alone."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusestep.sharding.placements import Shape

_MOST_LISTED = 8


@dataclass(frozen=True)
class Unread:
    """A tensor that is still in the folder."""

    name: str
    shape: Shape
    dtype: torch.dtype
    starts: tuple[Shape, ...]  # of the shards in which it was saved


def listing(names: Iterable[Any]) -> str:
    """Lists the first few names, for an error message."""
    shown = list(map(repr, dict.fromkeys(names)))
    if len(shown) > _MOST_LISTED:
        return f"{', '.join(shown[:_MOST_LISTED])} and {len(shown) - _MOST_LISTED} more"
    return ", ".join(shown) or "none"


def put(tree: Any, path: Sequence[str | int], value: Any) -> None:
    """Sets a value in nested dicts and lists, which it creates. An int in the path is a place in a list."""
    part, *rest = path
    if isinstance(part, int):
        tree += [None] * (part + 1 - len(tree))
    else:
        tree.setdefault(part, None)
    if not rest:
        tree[part] = value
        return
    if tree[part] is None:
        tree[part] = [] if isinstance(rest[0], int) else {}
    put(tree[part], rest, value)


class Folder:
    """A checkpoint folder whose metadata has been read. A `ValueError` says why it cannot be read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from torch.distributed.checkpoint import FileSystemReader

        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"folder must be a path, but is a {type(path).__name__}")
        _check_has_metadata(Path(path))
        self._reader = FileSystemReader(path)
        try:
            self._metadata = self._reader.read_metadata()
            self._reader.set_up_storage_reader(self._metadata, False)
        except Exception as error:  # damaged bytes can raise anything
            raise ValueError(f"its .metadata cannot be read ({error!r}): use another copy") from error
        paths = self._metadata.planner_data or {}
        self._paths = {name: paths.get(name, (name,)) for name in self._metadata.state_dict_metadata}

    def optimizer_at(self, key: str) -> dict[str, Any]:
        """Returns what was saved under the key, with an `Unread` for each tensor of the state."""
        if not isinstance(key, str) or key not in self._optimizer_keys():
            raise ValueError(
                f"it has no optimizer under key={key!r}. The keys that hold one are: "
                f"{listing(self._optimizer_keys())}. Its top-level keys are: "
                f"{listing(path[0] for path in self._paths.values())}"
            )
        prefix = f"{key}." if key else ""
        values: dict[str, Any] = {}
        unread = {}
        stored: Any
        for name, stored in self._metadata.state_dict_metadata.items():
            if not name.startswith((f"{prefix}state", f"{prefix}param_groups")):
                continue
            if not hasattr(stored, "size"):
                values[name] = None  # a pickled object
            elif name.startswith(f"{prefix}state."):
                starts = tuple(tuple(chunk.offsets) for chunk in stored.chunks)
                unread[name] = Unread(name, tuple(stored.size), stored.properties.dtype, starts)
            else:
                values[name] = torch.zeros(stored.size, dtype=stored.properties.dtype, device="cpu")
        self.fill(values)
        saved: dict[str, Any] = {}
        for name, value in (values | unread).items():
            put(saved, _after(prefix, self._paths[name]), value)
        return saved

    def _optimizer_keys(self) -> list[str]:
        """Finds the keys that have groups under them. A key that is empty stands for the top level."""
        split = (f".{name}.".partition(".param_groups.") for name in self._paths)
        return list(dict.fromkeys(before[1:] for before, found, _ in split if found))

    def fill(self, values: dict[str, Any]) -> None:
        """Reads into each tensor, or into this rank's shard of it, and replaces the other values."""
        from torch.distributed.checkpoint import DefaultLoadPlanner

        planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(values, self._metadata)
        try:
            self._reader.read_data(planner.create_local_plan(), planner).wait()
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"its data cannot be read ({type(error).__name__}: {error}). Every rank must see all of its files, "
                "whole, and a package whose tensor classes they hold, such as torchao.optim, must be imported"
            ) from error


def _check_has_metadata(path: Path) -> None:
    if not path.is_dir():
        raise ValueError("it is a file: use torch.load and load_state_dict" if path.exists() else "it does not exist")
    if not (path / ".metadata").is_file():
        inside = sorted(found.parent.name for found in path.glob("*/.metadata"))
        remedy = f"These folders in it have one: {listing(inside)}" if inside else "Use an earlier checkpoint"
        raise ValueError(
            f"it has no .metadata, so torch.distributed.checkpoint did not write it, or did not finish. {remedy}"
        )


def _after(prefix: str, path: Sequence[str | int]) -> Sequence[str | int]:
    """Returns the part of a path that follows a prefix of its dotted name. One of its parts may have dots."""
    first, *rest = path
    if len(prefix) > len(str(first)):
        return _after(prefix[len(str(first)) + 1 :], rest)
    return [str(first)[len(prefix) :], *rest]
