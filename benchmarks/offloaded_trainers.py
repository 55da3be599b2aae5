"""The model, the loss and the ways to train it that benchmarks.offloaded compares."""

from __future__ import annotations

import gc
import os
import shutil
import tempfile
import time
import zlib
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import fusestep
from benchmarks import large

TINY = dict(vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=3, num_attention_heads=8)
Phase = Callable[[str], Any]  # gives the context in which a named part of the step runs


def chunked_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """The mean cross entropy, half a sequence at a time. Autograd adds the parts, so the head gets one gradient."""

    def summed(hidden: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(nn.functional.linear(hidden, head).float(), targets, reduction="sum")

    size = targets.shape[1] // 2
    chunks = zip(hidden.flatten(0, 1).split(size), targets.flatten().split(size), strict=True)
    return sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks) / targets.numel()


class Model(LlamaForCausalLM):
    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the loss of predicting each token but the first."""
        return chunked_loss(self.model(input_ids=tokens[:, :-1]).last_hidden_state, self.lm_head.weight, tokens[:, 1:])


def meta_model(shapes: str, args: Namespace, lora: bool = False) -> Model:
    config = LlamaConfig(**(TINY if args.tiny else large.MODELS[shapes]), **large.GROUPED, attn_implementation="sdpa")
    with torch.device("meta"):
        model = Model(config).to(torch.bfloat16)
        if lora:
            inject_adapter_in_model(LoraConfig(r=16, target_modules="all-linear"), model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def allocate(model: Model, where: str, args: Namespace) -> Model:
    """Gives the weights memory that nothing has touched, and the rotary buffers their values."""
    model.to_empty(device=where)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(args.device)
    return model


class Trainer:
    model: Model
    optimizer: torch.optim.Optimizer

    @torch.no_grad()
    def restart(self, device: str) -> None:
        """Puts the weights and the state at their first values, in the memory that they already have."""
        for state in self.optimizer.state.values():
            for value in state.values():
                value.zero_()
        generator = torch.Generator(device)
        for name, param in self.model.named_parameters():
            values = torch.empty(param.shape, dtype=param.dtype, device=device)
            if param.ndim == 1 or "lora_B" in name:
                values.fill_(1 if param.ndim == 1 else 0)
            else:
                generator.manual_seed(zlib.crc32(name.replace(".base_layer", "").encode()))
                values.normal_(0, 0.02, generator=generator)
            (param.to_local() if isinstance(param, DTensor) else param).copy_(values)

    def backward(self, tokens: Tensor, count: int, phase: Phase) -> Tensor:
        """Runs one of `count` micro-batches, and returns its share of the loss."""
        with phase("forward"):
            loss = self.model(tokens) / count
        with phase("backward"):
            loss.backward()
        return loss.detach()


class Ours(Trainer):
    def __init__(self, args: Namespace, model: Model, make: Callable, offloaded: bool, in_backward: bool) -> None:
        if offloaded:
            fusestep.offload_weights(model, args.device, keep=args.keep)
        self.model, self.make, self.in_backward = model, make, in_backward
        self.new_optimizer()

    def new_optimizer(self) -> None:
        self.optimizer = None
        gc.collect()
        self.optimizer = self.make([param for param in self.model.parameters() if param.requires_grad])

    def step(self, batches: list[Tensor], phase: Phase = nullcontext) -> Tensor:
        if self.in_backward:
            with self.optimizer.step_in_backward():
                return self.backward(batches[0], 1, phase)
        loss = sum(self.backward(tokens, len(batches), phase) for tokens in batches)
        with phase("optimizer"):
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss


def ours(
    args: Namespace, shapes: str, make: Callable, offloaded: bool = True, in_backward: bool = True, lora: bool = False
) -> Ours:
    model = allocate(meta_model(shapes, args, lora), "cpu" if offloaded else args.device, args)
    return Ours(args, model, make, offloaded, in_backward)


def lora_on_the_weights_of(trainer: Ours, args: Namespace, shapes: str, make: Callable) -> Ours:
    """Moves the trainer's weights, which are pinned already, into a new model with adapters."""
    weights = trainer.model.state_dict()
    del trainer.model, trainer.optimizer
    model = allocate(meta_model(shapes, args, lora=True), "cpu", args)
    for name, param in model.named_parameters():
        if "lora_" not in name:
            param.data = weights.pop(name.replace(".base_layer", ""))
    gc.collect()
    return Ours(args, model, make, offloaded=True, in_backward=False)


def _save(value: object, path: Path) -> None:
    if isinstance(value, Tensor) and value.untyped_storage().nbytes() > value.nbytes:
        value = value.clone()  # or all of its storage would be written
    torch.serialization.set_crc32_options(False)
    torch.save(value, path)
    with path.open("rb") as file:  # or the page cache would hold the model a second time
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _load_into(weight: Tensor, path: Path) -> None:
    weight.copy_(torch.load(path, map_location="cpu", mmap=True))
    path.unlink()


def resume(trainer: Ours, batches: list[Tensor], args: Namespace) -> dict[str, Any]:
    """Saves, goes on, loads and goes on again. The first loss checks the weights, and the second the state."""

    def go_on() -> list[float]:
        loss = trainer.step(batches).item()
        with torch.no_grad():
            return [loss, trainer.model(batches[0]).item()]

    weights = trainer.model.state_dict()
    if (size := sum(weight.nbytes for weight in weights.values())) > shutil.disk_usage(args.folder).free:
        raise OSError(f"{args.folder} has no room for {size / 1e9:.1f} GB; give another --folder")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, ThreadPoolExecutor(4) as threads:
        paths, start = [Path(folder, name) for name in weights], time.perf_counter()
        _save(trainer.optimizer.state_dict(), Path(folder, "optimizer"))
        list(threads.map(_save, weights.values(), paths))
        result = {"save_s": round(time.perf_counter() - start, 1), "uninterrupted": go_on()}
        start = time.perf_counter()
        trainer.new_optimizer()
        list(threads.map(_load_into, trainer.model.state_dict().values(), paths))
        trainer.optimizer.load_state_dict(torch.load(Path(folder, "optimizer"), map_location="cpu"))
        result |= {"load_s": round(time.perf_counter() - start, 1), "resumed": go_on()}
    equal = [a == b for a, b in zip(result["uninterrupted"], result["resumed"], strict=True)]
    return result | {"equal": equal}


class Fsdp2(Trainer):
    def __init__(self, args: Namespace, shapes: str) -> None:
        on_gpu = args.device == "cuda"
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"  # the clip reduces norms on the CPU
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        mesh = dist.init_device_mesh(args.device, (1,))
        model = meta_model(shapes, args)
        layers = list(model.model.layers)
        for module in [*layers, model]:
            fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=on_gpu))
        for index, layer in enumerate(layers):
            layer.set_modules_to_forward_prefetch(layers[index + 1 : index + 3])
            layer.set_modules_to_backward_prefetch(layers[max(index - 2, 0) : index][::-1])
        self.model = allocate(model, "cpu", args)
        self.optimizer = torch.optim.AdamW(model.parameters(), large.LR, fused=True)

    def step(self, batches: list[Tensor], phase: Phase = nullcontext, clip: bool = False, sync: bool = True) -> Tensor:
        """Without `sync`, the gradients add up on the GPU and leave it after the last micro-batch."""
        loss = 0
        for number, tokens in enumerate(batches, 1):
            self.model.set_requires_gradient_sync(sync or number == len(batches))
            loss = loss + self.backward(tokens, len(batches), phase)
        with phase("optimizer"):
            if clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss


class _Layer(nn.Module):
    def __init__(self, layer: nn.Module, rotations: tuple[Tensor, Tensor]) -> None:
        super().__init__()
        self.layer, self.rotations = layer, rotations

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layer(hidden, position_embeddings=self.rotations)


class _Head(nn.Module):
    """Leaves the loss to RamTorch's `loss_fn`, outside its checkpoint, which would compute the logits a third time."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.norm, self.head = model.model.norm, model.lm_head

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.norm(hidden), self.head.weight


class RamTorch(Trainer):
    def __init__(self, args: Namespace, shapes: str) -> None:
        from ramtorch import OffloadModel

        self.model = allocate(meta_model(shapes, args), "cpu", args)
        self.model.gradient_checkpointing_disable()  # it has its own
        backbone, positions = self.model.model, torch.arange(args.length, device=args.device)[None]
        rotations = backbone.rotary_emb(positions.bfloat16(), positions)
        chunks = [backbone.embed_tokens, *(_Layer(layer, rotations) for layer in backbone.layers), _Head(self.model)]
        # The embedding and the head stay on the GPU, as ours do. With its buffers and state they take 10.5 GB at 8B.
        kept = [1 + index * len(backbone.layers) // args.keep for index in range(args.keep)]
        resident = [0, *kept, len(chunks) - 1]
        self.engine = OffloadModel(chunks, device=args.device, pin_layers=resident, keep_activations="checkpoint")
        self.optimizer = torch.optim.AdamW(self.engine.parameters(), large.LR, fused=True)

    def step(self, batches: list[Tensor], phase: Phase = nullcontext) -> Tensor:
        (tokens,) = batches
        with phase("forward and backward"):
            result = self.engine.step(tokens[:, :-1], targets=tokens[:, 1:], loss_fn=lambda x, y: chunked_loss(*x, y))
        with phase("optimizer"):
            self.engine.flush_grads()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return result.loss
