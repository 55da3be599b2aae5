"""The usual split of a model between Muon and AdamW."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import Tensor, nn

from fusestep.options import check_choice

Treatment = Literal["adamw", "flatten", "stack"]

_HEAD_NAME = re.compile(r"(\w+_)?heads?|classifier|fc|output|out|score|logits|unembed|embed_out")
_DOUBTFUL_NAME = re.compile(r"(^|\.)(fc|out|output)$")  # hidden layers have these too
_NOT_A_MATRIX_NAME = re.compile(r"bias|embed|(^|_)(pos|position|emb|token|tokens)(_|$)")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def muon_groups(
    model: nn.Module,
    *,
    head: nn.Module | Iterable[nn.Module] | None = None,
    assign: Mapping[str, Treatment] | None = None,
) -> list[dict[str, Any]]:
    """Groups for `fusestep.Muon`: hidden matrices to Muon; embeddings, the output head, norms and biases to AdamW.

    Frozen parameters and empty groups are left out. The AdamW group comes last.

    Args:
        head: the output layer or layers, if they cannot be recognised; `()` if there is none.
        assign: overrides by parameter name, with shell wildcards: "adamw", "flatten" (one matrix of the first
            dimension by the rest) or "stack" (a matrix in each last two dimensions).
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not a {type(model).__name__}: it needs the layers' types")
    named = {name: param for name, param in model.named_parameters() if param.requires_grad}
    for pattern, treatment in (assign or {}).items():
        check_choice(f"assign[{pattern!r}]", treatment, ("adamw", "flatten", "stack"))
        if not any(fnmatchcase(name, pattern) for name in named):
            raise ValueError(f"assign has {pattern!r}, which matches no trainable parameter, such as {list(named)[:2]}")
    heads = _find_heads(model) if head is None else [head] if isinstance(head, nn.Module) else list(head)
    tables = [module for module in model.modules() if isinstance(module, _EMBEDDINGS)]
    for_adamw = {id(param) for module in (*heads, *tables) for param in module.parameters()}

    params: dict[str, list[Tensor]] = {"matrix": [], "flatten": [], "stack": [], "adamw": []}
    for name, param in named.items():
        chosen: str | None = next((how for pattern, how in (assign or {}).items() if fnmatchcase(name, pattern)), None)
        chosen = chosen or ("adamw" if id(param) in for_adamw else _treatment(model, name, param))
        params["matrix" if param.dim() == 2 and chosen != "adamw" else chosen].append(param)
    keys = {"flatten": {"matrices": "flatten"}, "stack": {"matrices": "stack"}, "adamw": {"algorithm": "adamw"}}
    return [{"params": members, **keys.get(kind, {})} for kind, members in params.items() if members]


def _treatment(model: nn.Module, name: str, param: Tensor) -> str:
    path, _, own_name = name.rpartition(".")
    module = model.get_submodule(path)
    if sum(size > 1 for size in param.shape) < 2 or "Norm" in type(module).__name__:
        return "adamw"
    if _NOT_A_MATRIX_NAME.search(own_name):
        return "adamw"
    if param.dim() == 2 or isinstance(module, _CONVOLUTIONS):
        return "flatten"
    if "expert" in f"{name} {type(module).__name__}".lower():
        return "stack"
    raise ValueError(
        f"muon_groups cannot tell what {name!r} {tuple(param.shape)} is. Pass assign={{{name!r}: ...}} with 'stack' "
        "(a stack of matrices), 'flatten' (a convolution kernel) or 'adamw' (neither)"
    )


def _find_heads(model: nn.Module) -> list[nn.Module]:
    for module in model.modules():  # Hugging Face models say
        if callable(ask := getattr(module, "get_output_embeddings", None)) and (found := ask()) is not None:
            return [found]
    layers = {name: module for name, module in model.named_modules() if isinstance(module, (nn.Linear, *_CONVOLUTIONS))}
    if not layers:
        return []
    last = list(layers)[-1]
    # The last layer under each module with a head's name, and every layer of a list of heads.
    named: dict[str, str] = {}
    for name in layers:
        path = name.split(".")
        for depth, part in enumerate(itertools.takewhile(lambda part: not part.isdigit(), path), start=1):
            if _HEAD_NAME.fullmatch(part):
                is_list = isinstance(model.get_submodule(".".join(path[:depth])), nn.ModuleList | nn.ModuleDict)
                named[".".join(path[: depth + is_list])] = name
                break
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, _EMBEDDINGS)}
    last_in_a_block = any(part.isdigit() for part in last.split("."))
    certain = {name for owner, name in named.items() if not _DOUBTFUL_NAME.search(owner) or name == last}
    if isinstance(model, nn.Sequential) or (not last_in_a_block and layers[last].weight.shape[0] in vocabularies):  # type: ignore[index]
        certain.add(last)
    if certain:
        return [layers[name] for name in certain]
    raise ValueError(
        "muon_groups cannot tell which layer is the output head, which needs AdamW. "
        f"Pass head=model.get_submodule({last!r}) if it is that last one, or head=() if there is none"
    )
