"""`python -m fusestep fit`: builds a Hugging Face model from its config, and prints what each set-up takes."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusestep import fit
from fusestep.offload import finding

_WIDTH = 2 + max(len(set_up.name) for set_up in (*fit.RESIDENT, *fit.OFFLOADED, fit.LORA))


def print_fit(name: str) -> int:
    """Prints the table for a model's name or folder, and returns the exit status."""
    try:
        import transformers
    except ImportError:
        print("fit reads the model's config with transformers: pip install transformers", file=sys.stderr)
        return 1
    try:
        model = _meta_model(transformers, name)
    except Exception as error:  # a config may fail anywhere in its model's code
        first_paragraph = str(error).strip().split("\n\n")[0]
        cause = " ".join(first_paragraph.split()) or type(error).__name__
        print(f"cannot make a model from {name!r}: {cause}", file=sys.stderr)
        return 1
    head, kinds = model.get_output_embeddings(), (nn.Linear, transformers.pytorch_utils.Conv1D)
    linear_layers = [module for module in model.modules() if isinstance(module, kinds) and module is not head]
    print("\n".join(_lines(model, linear_layers)))
    return 0


def _meta_model(transformers: Any, name: str) -> Any:
    path = Path(name).expanduser()
    if path.exists() and not (path / "config.json").is_file() and path.suffix != ".json":
        raise ValueError("it is not a folder with a config.json")
    if not path.exists() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise ValueError("there is no such folder, and a name on the Hugging Face Hub has the form owner/model")
    config = transformers.AutoConfig.from_pretrained(path if path.exists() else name, trust_remote_code=False)
    named = [getattr(transformers, each) for each in config.architectures or () if hasattr(transformers, each)]
    with torch.device("meta"):
        if named:
            model = named[0](config)
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        else:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    return model.to(torch.bfloat16)


def _row(model: nn.Module, set_up: fit.SetUp) -> str:
    size = fit.estimate(model, set_up)
    columns = size.gpu, size.host, size.weights, size.state, size.gradients, size.staging
    return f"  {set_up.name:{_WIDTH}}" + "".join(f"{each / 1e9:9.2f}" for each in columns)


def _lines(model: nn.Module, linear_layers: Sequence[nn.Module]) -> Iterator[str]:
    blocks, params = finding.repeated_blocks(model), list(model.parameters())
    largest = max(param.nbytes for param in params)
    yield f"{type(model).__name__}: {sum(map(torch.numel, params)):,} parameters in bf16, {len(blocks)} repeated blocks"
    yield ""
    yield f"{'in GB':{_WIDTH + 2}}{'GPU':>9}{'host':>9}    of the GPU's:"
    yield f"{'weights on the GPU':{_WIDTH + 20}}{'weights':>9}{'state':>9}{'grads':>9}{'staging':>9}"
    yield from (_row(model, set_up) for set_up in fit.RESIDENT)
    if blocks:
        yield "with offload_weights"
        yield from (_row(model, set_up) for set_up in fit.OFFLOADED)
    else:
        yield "offload_weights finds no repeated blocks in it, and would need blocks=[...]"
    if blocks and linear_layers:
        fit.add_lora(model, linear_layers)
        yield _row(model, fit.LORA)
    yield ""
    yield "This leaves out the activations, which include the logits, and what Python, torch and CUDA take themselves."
    yield f"The largest weight takes {largest / 1e9:.2f} GB. If it is trained, add that much for gradient accumulation,"
    yield "and twice that for a loss in chunks, if it is the head. A step in backward saves nothing with accumulation."
