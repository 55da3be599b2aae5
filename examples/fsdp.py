"""Trains with FSDP2 on CPUs or GPUs, saves as it goes, and resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 -m examples.fsdp out/fsdp --die-after 25
torchrun --standalone --nproc-per-node 3 -m examples.fsdp out/fsdp
"""

from __future__ import annotations

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

import fusestep
from examples.gpt import GPT, batch, read_text

SEQUENCES = 24  # in a step, over all ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--die-after", type=int, help="kill the ranks after this step, as a failing machine would")
    args = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = dist.init_device_mesh(device.type, (ranks,))

    torch.manual_seed(0)
    model = GPT(width=64, layers=2).to(device)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    # After fully_shard, which replaces the parameters.
    optimizer = fusestep.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0, state_format="int8")

    # The metadata is written last, so a checkpoint that has it is whole.
    done = max((int(path.parent.name) for path in args.folder.glob("*/.metadata")), default=0)
    if done:
        checkpoint, weights = args.folder / str(done), get_model_state_dict(model)
        dcp.load({"model": weights}, checkpoint_id=checkpoint)
        set_model_state_dict(model, weights)
        optimizer.load_dcp(model, checkpoint, key="optimizer")

    text = read_text()
    for step in range(done + 1, args.steps + 1):
        mine = batch(text, step, SEQUENCES).tensor_split(ranks)[rank]
        loss = model(mine.to(device)) * len(mine) / SEQUENCES
        (loss * ranks).backward()  # FSDP2 averages over the ranks
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step} on {ranks} rank(s): loss {total:.4f}, norm {optimizer.grad_norm:.3f}", flush=True)
        if step % args.save_every == 0:
            weights, state = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": state}, checkpoint_id=args.folder / str(step))
        if step == args.die_after:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()  # a gloo thread that lets go of its last tensor while Python exits aborts the process
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
