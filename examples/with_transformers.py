"""Hugging Face's Trainer on a small bf16 model, whole or with LoRA: python -m examples.with_transformers [--lora]"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import fusestep
from examples.gpt import batch, read_text

OPTIONS = {"max_grad_norm": 1.0, "weight_format": "master24", "state_format": "int8"}


def train(folder: Path, lora: bool = False, steps: int = 20, resume: Path | None = None) -> torch.nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model = LlamaForCausalLM(config).bfloat16()
    if lora:
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))  # it keeps adapters in fp32
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=steps // 2,
        logging_steps=5,
        learning_rate=3e-3,
        report_to="none",
        dataloader_pin_memory=False,
    )
    data = [{"input_ids": row, "labels": row} for row in batch(read_text(), 0, size=256, context=32)]
    trainer = Trainer(model, arguments, train_dataset=data)
    fusestep.hf.configure(trainer, **OPTIONS)
    trainer.train(resume_from_checkpoint=str(resume) if resume else None)
    return model


if __name__ == "__main__":
    train(Path("out/transformers"), lora="--lora" in sys.argv)
