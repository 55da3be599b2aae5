"""Fully fine-tunes a Hugging Face model on a text file. On a 24 GB card, that may be a 32B model.

The weights stay in host memory. `python -m fusestep fit MODEL` says how much of it each optimizer needs.

python -m examples.finetune_large meta-llama/Meta-Llama-3-8B my.txt --sequences 4 --out tuned
python -m examples.finetune_large Qwen/Qwen2.5-32B my.txt --sequences 4 --optimizer adafactor --out tuned
python -m examples.finetune_large distilbert/distilgpt2 my.txt --tokens 64 --steps 10  # on a CPU
"""

from __future__ import annotations

import argparse
import shutil
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import fusestep

OPTIMIZERS = {
    "adamw": partial(fusestep.AdamW, state_format="int8", offload="state"),
    "adafactor": partial(fusestep.AdafactorHF, relative_step=False, scale_parameter=False),
}
CHUNK = 1024  # tokens whose logits exist at one time


def last_checkpoint(out: Path) -> Path | None:
    whole = [folder for folder in (out, *sorted(out.glob("step-*"))) if (folder / "optimizer.pt").exists()]
    return whole[-1] if whole else None


def loss_in_chunks(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Returns the mean loss of predicting each next token. Backward computes each chunk's logits again."""

    def summed(hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(model.get_output_embeddings()(hidden).float(), targets, reduction="sum")

    hidden = model.base_model(input_ids=tokens, use_cache=False)[0][:, :-1].flatten(0, 1)
    targets = tokens[:, 1:].flatten()
    chunks = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    return sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks) / len(targets)


def own_loss(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def has_a_plain_head(model: PreTrainedModel, tokens: Tensor) -> bool:
    """Tells whether `loss_in_chunks` is its loss. Some models cap or scale their logits, or add their routers' loss."""
    plain = model.get_output_embeddings()(model.base_model(input_ids=tokens, use_cache=False)[0])
    own = model(input_ids=tokens, use_cache=False)
    return torch.equal(plain.float(), own.logits.float()) and own.get("aux_loss") is None


def count_updates(optimizer: torch.optim.Optimizer) -> int:
    return sum(int(state["step"]) for state in optimizer.state.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=2048, help="in a sequence")
    parser.add_argument("--sequences", type=int, default=1, help="in a step; more of them hide the weights' copies")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw", help="adafactor takes half the host memory")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--out", type=Path, help="saves in a folder step-N here; if there is one, the run goes on")
    args = parser.parse_args()
    if args.sequences < 1:
        parser.error("--sequences must be at least 1")

    saved = last_checkpoint(args.out) if args.out else None
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(saved or args.model, dtype=torch.bfloat16)
    if model.config.num_hidden_layers > 1:
        fusestep.offload_weights(model, device)
    else:
        model.to(device)
    text = torch.tensor(tokenizer(args.text.read_text(), verbose=False)["input_ids"])
    length = min(args.tokens, model.config.max_position_embeddings, len(text))
    if length < 2:
        parser.error(f"{args.text} has too little text to train on")

    take_loss = loss_in_chunks
    if not has_a_plain_head(model, text[None, : min(length, 16)].to(device)):
        print("this model's loss is not that of its head alone, so it is taken whole, in more memory")
        take_loss = own_loss
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train()

    # A global clip would need all gradients at once. These guards look at one tensor at a time.
    optimizer = OPTIMIZERS[args.optimizer](
        model.parameters(), args.lr, weight_format="stochastic", max_grad_spike=2.0, skip_nonfinite="tensor"
    )
    if saved:
        optimizer.load_state_dict(torch.load(saved / "optimizer.pt", map_location="cpu", mmap=True))
    done, updates = optimizer.param_groups[0].get("steps_done", 0), count_updates(optimizer)
    for step in range(done + 1, done + args.steps + 1):
        torch.manual_seed(step)
        starts = torch.randint(len(text) - length + 1, (args.sequences, 1))
        loss = take_loss(model, text[starts + torch.arange(length)].to(device))
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
        with optimizer.step_in_backward():
            loss.backward()
        optimizer.param_groups[0]["steps_done"] = step

    if args.out and args.steps > 0:
        if count_updates(optimizer) == updates:
            raise SystemExit("the gradients are no longer finite, so no weight has changed and nothing was saved")
        if not all(torch.stack(param.aminmax()).isfinite().all() for param in model.parameters()):
            raise SystemExit("some weights are no longer finite, so nothing was saved")
        # The earlier checkpoint stays until this one is whole.
        unfinished, earlier = args.out / "unfinished", list(args.out.glob("step-*"))
        shutil.rmtree(unfinished, ignore_errors=True)
        model.save_pretrained(unfinished, max_shard_size="2GB")  # a shard may be copied as it is written
        tokenizer.save_pretrained(unfinished)
        torch.save(optimizer.state_dict(), unfinished / "optimizer.pt")
        print("saved", unfinished.rename(args.out / f"step-{done + args.steps:09}"))
        for folder in earlier:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
