"""Fine-tunes SmolLM2-135M on a text file with TRL: python -m examples.sft my.txt [--lora]"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import fusestep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="each paragraph is an example")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", default="out/sft")
    args = parser.parse_args()

    data = Dataset.from_text(args.text, sample_by="paragraph")
    rate = 2e-4 if args.lora else 2e-5
    on_gpu = torch.cuda.is_available()
    config = SFTConfig(args.out, max_steps=args.steps, learning_rate=rate, max_length=256, use_cpu=not on_gpu)
    config.model_init_kwargs = {"dtype": torch.bfloat16}
    adapters = LoraConfig(r=16, target_modules="all-linear") if args.lora else None
    trainer = SFTTrainer(args.model, config, train_dataset=data, peft_config=adapters)
    fusestep.hf.configure(trainer, weight_format="master24", state_format="int8")
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
