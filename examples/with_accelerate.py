"""accelerate on a small bf16 model.

python -m examples.with_accelerate
torchrun --standalone --nproc-per-node 2 -m examples.with_accelerate --fsdp
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState

import fusestep
from examples.gpt import GPT, batch, read_text

OPTIONS = {"lr": 3e-3, "max_grad_norm": 1.0, "weight_format": "master24", "state_format": "int8"}


def train(folder: Path, fsdp: bool = False, steps: int = 20, resume: Path | None = None) -> torch.nn.Module:
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2) if fsdp else None
    accelerator = Accelerator(fsdp_plugin=plugin, cpu=not torch.cuda.is_available())
    if accelerator.distributed_type is DistributedType.MULTI_CPU and fsdp:
        # FSDP2 runs on CPUs, but accelerate switches it on only for GPUs. With GPUs, leave this out.
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = plugin
    torch.manual_seed(0)
    model = GPT(width=32, layers=1).bfloat16()
    # fusestep clips, so there is no accelerator.clip_grad_norm_ below.
    model, optimizer = accelerator.prepare(model, fusestep.AdamW(model.parameters(), **OPTIONS))
    if resume:
        accelerator.load_state(str(resume))
    text = read_text()
    for step in range(int(resume.name) + 1 if resume else 1, steps + 1):
        mine = batch(text, step, size=8, context=32).chunk(accelerator.num_processes)[accelerator.process_index]
        loss = model(mine.to(accelerator.device))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        # accelerate's wrapper does not forward our attributes.
        accelerator.print(f"step {step}: loss {loss:.3f}, norm {optimizer.optimizer.grad_norm:.3f}")
        if step == steps // 2:
            accelerator.save_state(str(folder / str(step)))
    return model


if __name__ == "__main__":
    train(Path("out/accelerate"), fsdp="--fsdp" in sys.argv)
