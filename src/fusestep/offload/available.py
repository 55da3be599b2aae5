"""How much host memory this process may still take."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def available_bytes(proc: Path = Path("/proc")) -> float:
    """Returns how much can be pinned before Linux kills the process. Elsewhere it is not known."""
    machine = 1024 * _numbers(proc / "meminfo").get("MemAvailable", math.inf)
    return max(min([machine, *map(_room_in, _control_groups(proc))]), 0)


def _control_groups(proc: Path) -> Iterator[Path]:
    """Yields the folders of the process's groups, in cgroup v1 and v2, and of those of their ancestors that it sees."""
    own = {}  # by the type of file system
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)", _text(proc / "self/cgroup"), re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mount = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2|cgroup(?= .*\bmemory\b)) "
    for root, folder, kind in re.findall(mount, _text(proc / "self/mountinfo"), re.MULTILINE):
        # A container with no cgroup namespace has only its part of the tree mounted, but is told the whole path.
        if kind in own and own[kind].is_relative_to(_unescaped(root)):
            below = own[kind].relative_to(_unescaped(root))
            yield from (Path(_unescaped(folder), each) for each in (below, *below.parents))


def _room_in(group: Path) -> float:
    """Returns the bytes left under a control group's limits. The file cache counts as free."""
    # Past memory.high the kernel stalls the process until it gives memory back, which it cannot if that is pinned.
    if not (limits := _values(group, "max", "high", "limit_in_bytes")):
        return math.inf
    stat = _numbers(group / "memory.stat")
    limit = min(*limits, stat.get("hierarchical_memory_limit", math.inf))  # v1 tells of ancestors that are not mounted
    cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return limit - sum(_values(group, "current", "usage_in_bytes")) + cached


def _values(group: Path, *names: str) -> list[int]:
    """Returns the numbers in these `memory.*` files, except for those that are missing or say "max"."""
    texts = (_text(group / f"memory.{name}").strip() for name in names)
    return [int(text) for text in texts if text.isdecimal()]


def _numbers(path: Path) -> dict[str, int]:
    return {label: int(number) for label, number in re.findall(r"^(\w+):? +(\d+)", _text(path), re.MULTILINE)}


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
