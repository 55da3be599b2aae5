"""Finds a model's repeated blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

_LISTS = (nn.ModuleList, nn.ModuleDict)  # which are never called
_SMALLEST_SHARE = 0.05  # of the largest list. A smaller one is more likely a head or an embedding's layers


def _bytes(modules: Iterable[nn.Module]) -> int:
    return sum(param.nbytes for module in modules for param in module.parameters())


def called_members(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yields each module or, for a list or dict of modules, its members."""
    for module in modules:
        if isinstance(module, _LISTS) and type(module).forward is nn.Module.forward:
            yield from called_members(module.children())
        else:
            yield module


def _repeated(module: nn.Module) -> Iterator[list[nn.Module]]:
    """Gives the outermost lists in which a class comes more than once. Lists in those, as of experts, are theirs."""
    members = [member for member in called_members(module.children()) if _bytes([member])]
    counts = Counter(map(type, members))
    blocks = []
    if isinstance(module, nn.Sequential):  # which may have an embedding and a head too
        blocks = [member for member in members if counts[type(member)] > 1]
    elif isinstance(module, _LISTS) and any(count > 1 for count in counts.values()):
        blocks = members
    if blocks:
        yield blocks
    for child in module.children():
        if not set(blocks).intersection(called_members([child])):
            yield from _repeated(child)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    lists = list(_repeated(model))
    largest = max(map(_bytes, lists), default=0)
    large = [blocks for blocks in lists if _bytes(blocks) >= _SMALLEST_SHARE * largest]
    return list(dict.fromkeys(block for blocks in large for block in blocks))


def parents_of(blocks: Iterable[nn.Module], model: nn.Module) -> list[nn.Module]:
    """Returns the modules whose forwards call the blocks."""
    known = set(blocks)
    callable_ones = (module for module in model.modules() if type(module).forward is not nn.Module.forward)
    return [module for module in callable_ones if not known.isdisjoint(called_members(module.children()))]


def parameters_outside(module: nn.Module, blocks: set[nn.Module]) -> set[Tensor]:
    """Returns the parameters that some module outside the blocks has, though a block may be tied to them."""
    if module in blocks:
        return set()
    inner = (parameters_outside(child, blocks) for child in module.children())
    return set[Tensor](module.parameters(recurse=False)).union(*inner)


def evenly_spaced(blocks: list[nn.Module], count: int) -> list[nn.Module]:
    """Picks the blocks that stay on the device. Spread out, they give the copies of the others time."""
    count = min(count, len(blocks))
    return [blocks[place * len(blocks) // count] for place in range(count)]
