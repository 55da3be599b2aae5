"""The usual split of a model between Muon and AdamW."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from fusestep.algorithms.treatments import (
    DOUBTFUL_NAME,
    NOT_A_MATRIX_NAME,
    Treatment,
    head_depths,
    is_matrix,
    without_wrappers,
)
from fusestep.options.arguments import as_flag, check_choice

_QKV_NAMES = ("qkv", "qkv_proj", "Wqkv", "to_qkv", "c_attn", "in_proj_weight")  # not query_key_value, which is by head
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def muon_groups(
    model: nn.Module,
    *,
    head: nn.Module | Iterable[nn.Module] | None = None,
    assign: Mapping[str, Treatment] | None = None,
    split: bool = False,
) -> list[dict[str, Any]]:
    """Groups for `fusestep.Muon`: hidden matrices to Muon; embeddings, the output head, norms and biases to AdamW.

    Frozen parameters and empty groups are left out. The AdamW group comes last.

    Args:
        head: the output layer or layers, if they cannot be recognised; `()` if there is none.
        assign: overrides by parameter name, with shell wildcards: "adamw", "flatten" (one matrix of the first
            dimension by the rest) or "stack" (a matrix in each last two dimensions). An exact name wins, then the
            first pattern that matches.
        split: give fused QKV and gate-and-up matrices groups with `split`, and those that are stored with their
            outputs in columns groups with `transposed`, where that can be told from the layers.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not a {type(model).__name__}: it needs the layers' types")
    split = as_flag("split", split)
    named = {name: param for name, param in model.named_parameters() if param.requires_grad}
    assigned = _assigned(named, assign or {})
    heads = _find_heads(model, {id(named[name]) for name in assigned}) if head is None else _given_heads(model, head)
    tables = [module for module in model.modules() if isinstance(module, _EMBEDDINGS)]
    for_adamw = {id(param) for module in (*heads, *tables) for param in module.parameters()}

    kinds: dict[str, dict[tuple[Any, ...], list[Tensor]]] = {"matrix": {}, "flatten": {}, "stack": {}, "adamw": {}}
    for name, param in named.items():
        chosen = assigned.get(name) or ("adamw" if id(param) in for_adamw else _treatment(model, name, param))
        fusion = _fusion(model, name, param) if split and chosen != "adamw" and param.dim() >= 2 else {}
        kind = "matrix" if param.dim() == 2 and chosen != "adamw" else chosen
        kinds[kind].setdefault(tuple(fusion.items()), []).append(param)
    keys = {"flatten": {"matrices": "flatten"}, "stack": {"matrices": "stack"}, "adamw": {"algorithm": "adamw"}}
    return [
        {"params": members, **keys.get(kind, {}), **dict(fusion)}
        for kind, by_fusion in kinds.items()
        for fusion, members in by_fusion.items()
    ]


def _fusion(model: nn.Module, name: str, param: Tensor) -> dict[str, Any]:
    """Returns the `split` and `transposed` of its group, where they are not the defaults."""
    path, _, own_name = name.rpartition(".")
    module, config = model.get_submodule(path), getattr(model, "config", None)
    label = path.rpartition(".")[2] if own_name == "weight" else own_name
    transposed = type(module).__name__ == "Conv1D" and param.dim() == 2  # Hugging Face's, as in GPT-2
    found: dict[str, Any] = {"transposed": True} if transposed else {}
    outputs, inputs = param.shape[::-1] if transposed else param.shape[-2:]
    if label in _QKV_NAMES and param.dim() == 2:
        heads, shared = (getattr(config, key, None) for key in ("num_attention_heads", "num_key_value_heads"))
        if outputs == 3 * inputs and shared in (None, heads):
            found["split"] = 3
        elif heads and shared and outputs % (heads + 2 * shared) == 0:
            found["split"] = tuple(outputs // (heads + 2 * shared) * count for count in (heads, shared, shared))
    # Stacked experts are stored either way round, and some of the transposed ones interleave the two.
    outputs_are_known = param.dim() == 2 or inputs == getattr(config, "hidden_size", None) != outputs
    if label == "gate_up_proj" and outputs % 2 == 0 and outputs_are_known:
        found["split"] = 2
    return found


def _assigned(names: Collection[str], assign: Mapping[str, Treatment]) -> dict[str, str]:
    found: dict[str, str] = {}
    for pattern, treatment in assign.items():
        check_choice(f"assign[{pattern!r}]", treatment, ("adamw", "flatten", "stack"))
        matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"assign has {pattern!r}, which matches no trainable parameter, such as {[*names][:2]}")
        found |= {name: treatment for name in matches if name == pattern or name not in found}
    return found


def _given_heads(model: nn.Module, head: nn.Module | Iterable[nn.Module]) -> list[nn.Module]:
    heads = list(head) if isinstance(head, Iterable) and not isinstance(head, nn.Module | str) else [head]
    for module in heads:
        if not any(module is own for own in model.modules()):
            raise ValueError(
                f"head must be one or more of this model's own modules, but has a {type(module).__name__} that is not. "
                "Pass model.get_submodule(name), from the copy of the model that will be trained"
            )
    return heads


def _treatment(model: nn.Module, name: str, param: Tensor) -> str:
    path, _, own_name = name.rpartition(".")
    module = model.get_submodule(path)
    if not is_matrix(param.shape) or "Norm" in type(module).__name__:
        return "adamw"
    if isinstance(module, nn.ParameterDict | nn.ParameterList):  # peft keeps a parameter for each adapter's name
        own_name = f"{path.rpartition('.')[2]}_{own_name}"
    if NOT_A_MATRIX_NAME.search(own_name):
        return "adamw"
    if param.dim() == 2 or isinstance(module, _CONVOLUTIONS):
        return "flatten"
    if "expert" in f"{name} {type(module).__name__}".lower():
        return "stack"
    raise ValueError(
        f"muon_groups cannot tell what {name!r} {tuple(param.shape)} is. Pass assign={{{name!r}: ...}} with 'stack' "
        "(a stack of matrices), 'flatten' (a convolution kernel) or 'adamw' (neither)"
    )


def _layers(model: nn.Module) -> dict[str, list[nn.Module]]:
    """Returns the linear and convolutional layers by name. A layer's adapters and its copies for them count as it."""
    layers: dict[str, list[nn.Module]] = {}
    adapted: tuple[str, ...] = ()
    for name, module in model.named_modules():
        if name.startswith(adapted):
            continue
        base = module
        while isinstance(inner := getattr(base, "base_layer", None), nn.Module):  # peft's
            base = inner
        if base is not module:
            adapted = (f"{name}.",)
        if isinstance(base, (nn.Linear, *_CONVOLUTIONS)):
            layers.setdefault(without_wrappers(name), []).append(module)
    return layers


def _named_like_heads(model: nn.Module, layers: Sequence[str]) -> set[str]:
    """Returns the last layer under each module with a head's name, and of each member of a list of heads."""
    modules = {without_wrappers(name): module for name, module in model.named_modules()}
    by_owner: dict[str, str] = {}
    for name in layers:
        path = name.split(".")
        if depths := head_depths(path):
            depth = depths[0]
            is_list = isinstance(modules[".".join(path[:depth])], nn.ModuleList | nn.ModuleDict)
            by_owner[".".join(path[: depth + 1 if is_list else depth])] = name
    return {name for owner, name in by_owner.items() if not DOUBTFUL_NAME.search(owner) or name == layers[-1]}


def _find_heads(model: nn.Module, assigned: Collection[int]) -> list[nn.Module]:
    """Returns the output layers. `assigned` has the ids of the parameters that the user has placed."""
    layers = _layers(model)
    named = _named_like_heads(model, list(layers))
    heads = [module for name in named for module in layers[name]]
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())  # Hugging Face's
    declared = [found for getter in getters if callable(getter) and (found := getter()) is not None]
    if declared or not layers:
        return heads + declared
    name, last = list(layers.items())[-1]
    in_a_block = any(part.isdigit() for part in name.split("."))
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, _EMBEDDINGS)}
    weight: Any = last[0].weight
    if isinstance(model, nn.Sequential) or (not in_a_block and weight.shape[0] in vocabularies):
        return heads + last
    # A last layer that stands by itself may be the true head, whatever the others are called.
    is_assigned = any(id(param) in assigned for module in last for param in module.parameters() if param.dim() > 1)
    if name in named or (heads and in_a_block) or is_assigned:
        return heads
    raise ValueError(
        "muon_groups cannot tell which layer is the output head, which needs AdamW. "
        f"Pass head=model.get_submodule({name!r}) if it is that last one, or head=() if there is none"
    )
