"""Tells from names and shapes alone which parameters are hidden matrices, and which need AdamW."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from fusestep.sharding.placements import Shape

Treatment = Literal["adamw", "flatten", "stack"]

_HEAD_NAME = re.compile(
    r"(\w+_)?heads?|classifier|fc|output|out|score|logits|unembed|embed_out|seq_relationship|qa_outputs"
)
DOUBTFUL_NAME = re.compile(r"(^|\.)(fc|out|output)$")  # hidden layers have these too
NOT_A_MATRIX_NAME = re.compile(r"bias|embed|A_log|(^|_)(pos|position|emb|token|tokens)(_|$)")
_EMBEDDING_NAME = re.compile(r"embed|(^|_)(emb|wte|wpe|tok|token|tokens|pos|positions?|bias)(_|$)|^shared$", re.I)
# A layer in a numbered block, a projection, an adapter or a recurrent layer.
_HIDDEN_NAME = re.compile(r"(^|\.)\d+\.\w+\.|_proj\.|lora_|qkv|attn|mlp|weight_(ih|hh|hr)")
_WRAPPER = re.compile(
    r"(^|\.)(modules_to_save\.[^.]+|original_module|base_layer|_orig_mod|_\w+_wrapped_module)(?=\.|$)"
)


class NamedShape(NamedTuple):
    name: str  # empty if it has none
    shape: Shape


def without_wrappers(name: str) -> str:
    """Returns the name that a layer had before it was wrapped. peft's copies of a layer all get the same one."""
    return _WRAPPER.sub("", name).lstrip(".")


def is_matrix(shape: Sequence[int]) -> bool:
    return sum(size > 1 for size in shape) >= 2


def head_depths(path: Sequence[str]) -> list[int]:
    """Returns the lengths of the path's prefixes that end in a head's name, and are in no numbered block."""
    outside_blocks = itertools.takewhile(lambda part: not part.isdigit(), path)
    return [depth for depth, part in enumerate(outside_blocks, start=1) if _HEAD_NAME.fullmatch(part)]


def treatments(params: Sequence[NamedShape], others: Sequence[Shape], hidden: Sequence[Shape]) -> list[Treatment]:
    """Returns a treatment for each of `params`, which are in the model's order.

    `others` are the shapes of the model's other parameters, and `hidden` of those known to be hidden matrices.
    """
    matrices = {
        index: NamedShape(without_wrappers(name), shape)
        for index, (name, shape) in enumerate(params)
        if is_matrix(shape) and shape[0] > 1  # (1, positions, width) is added to a batch
    }
    names = {index: name for index, (name, _) in matrices.items() if name}
    embeddings = {index for index, name in names.items() if _is_named_like_an_embedding(name, params[index].shape)}
    heads = _named_like_heads(names)
    # A head may come before the last layer. It then has the shape of an embedding with more tokens than width.
    tables = {shape for index in embeddings if (shape := params[index].shape)[0] > shape[1]}
    heads |= {index for index, name in names.items() if head_depths(name.split(".")) and params[index].shape in tables}

    # Names such as "0.weight" say nothing, so shapes decide what no name has.
    shapes = {index: shape for index, (_, shape) in matrices.items()}
    first, last = _ends_by_shape(shapes, list(filter(is_matrix, others)), hidden)
    first |= {index + 1 for index in first if _holds_positions([shape for _, shape in params[index : index + 3]])}
    guesses = set() if embeddings else first
    if not heads:
        guesses |= last
    for_adamw = embeddings | heads | {index for index in guesses if not _HIDDEN_NAME.search(matrices[index].name)}
    return [
        _hidden_treatment(*matrices[index]) if index in matrices and index not in for_adamw else "adamw"
        for index in range(len(params))
    ]


def _hidden_treatment(name: str, shape: Shape) -> Treatment:
    if re.search(r"norm\w*\.\w+$", name, re.I):
        return "adamw"
    if len(shape) != 3 or "conv" in name.lower():
        return "flatten"
    # Experts are fewer than their matrices' sides. A kernel is short, or shorter than its layer is wide.
    looks_stacked = shape[0] <= min(shape[1:]) and shape[2] >= 8
    return "stack" if looks_stacked or "expert" in name.lower() else "flatten"


def _is_named_like_an_embedding(name: str, shape: Shape) -> bool:
    layer, _, own_name = f".{name}".rpartition(".")
    if NOT_A_MATRIX_NAME.search(own_name):
        return True
    return len(shape) == 2 and bool(_EMBEDDING_NAME.search(layer.rpartition(".")[2]))


def _named_like_heads(names: dict[int, str]) -> set[int]:
    """Returns the matrices under a module that has a head's name, and is in no numbered block."""
    if not names:
        return set()
    found, last = set(), [*names.values()][-1].split(".")
    for index, name in names.items():
        path = name.split(".")
        for depth in head_depths(path):
            if not DOUBTFUL_NAME.search(path[depth - 1]) or path[:depth] == last[:depth]:
                found.add(index)
    return found


def _holds_positions(shapes: Sequence[Shape]) -> bool:
    """Tells whether an embedding is followed by a second one and a norm, and not by a layer and its bias."""
    if len(shapes) < 3 or len(shapes[1]) != 2:
        return False
    tokens, (rows, width), vector = shapes
    return tokens[1] == width != rows and vector == (width,)


def _adapter_ranks(shapes: Sequence[Shape]) -> set[int]:
    """Returns the sizes that only ever join a matrix that narrows to one that widens, as LoRA's rank does."""
    narrowing = Counter(shape[0] for shape in shapes if shape[0] < shape[1])
    widening = Counter(shape[1] for shape in shapes if shape[0] > shape[1])
    uses = Counter(size for shape in shapes for size in shape[:2])
    return {size for size, count in narrowing.items() if widening[size] == count and uses[size] == 2 * count}


def _ends_by_shape(
    shapes: dict[int, Shape], others: Sequence[Shape], hidden: Sequence[Shape]
) -> tuple[set[int], set[int]]:
    """Returns the embeddings and the heads. Their rows count tokens or classes, which no matrix takes as inputs."""
    known = [*shapes.values(), *others]
    if not shapes or len(known) < 2:
        return set(), set()
    inputs, ranks = {size for shape in known for size in shape[1:3]}, _adapter_ranks(known)
    tables = {index for index, shape in shapes.items() if len(shape) == 2 and shape[1] not in ranks}
    unread = {index for index in tables if shapes[index][0] not in inputs}

    # Fused and grouped projections have such rows too. But they are at most three times an input, and recur.
    order = list(shapes)
    start, end = order[0], order[-1]
    leading = set(itertools.takewhile(lambda i: i in unread and shapes[i][0] != 3 * shapes[i][1], order[:-1]))
    inner = {*hidden, *(shapes[index] for index in order[:-1] if index not in leading)}
    embeddings = {index for index in leading if shapes[index] not in inner}
    embeddings |= {index for index in unread - {end} if shapes[index][0] > 3 * max(inputs)}
    heads = {end} if end in unread and (shapes[end] not in inner or shapes[end][0] > 3 * max(inputs)) else set()

    # An embedding and a head of one shape are told by their places, even if a layer is as wide as the vocabulary.
    is_pair = len(order) > 2 and shapes[start] == shapes[end] != shapes[order[1]]
    if is_pair and start in tables and shapes[start][0] > shapes[start][1]:
        return embeddings | {start}, {end}
    return embeddings, heads
