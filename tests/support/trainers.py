"""A tiny model under the Hugging Face libraries, and comparisons with the Trainer's own optimizer."""

import copy
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusestep
from tests.support.table import assert_close, assert_same_bits, snapshot

ARGUMENTS = dict(learning_rate=3e-3, adam_beta1=0.8, adam_beta2=0.9, adam_epsilon=1e-5, weight_decay=0.3)
ARGUMENTS |= dict(max_grad_norm=0.25, warmup_steps=2, lr_scheduler_type="cosine", gradient_accumulation_steps=2)
NARROW = {"weight_format": "master24", "state_format": "int8"}


def llama(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes))


def save_tiny_model(folder):
    """Returns its tokenizer."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: k for k, word in enumerate("abcde")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="e", pad_token="e")
    tokenizer.save_pretrained(folder)
    sizes = dict(vocab_size=5, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(folder)
    return tokenizer


def sentence(row):
    return " ".join("abcd"[token % 4] for token in row)


def make_trainer(folder, dtype=torch.float32, library="transformers", trainer_options=None, mixin=None, **arguments):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model, rows = llama(transformers).to(dtype), torch.randint(99, (64, 8))
    quiet = dict(report_to="none", disable_tqdm=True, dataloader_pin_memory=False, per_device_train_batch_size=2)
    quiet |= dict(use_cpu=not torch.cuda.is_available(), max_steps=6, logging_steps=1, save_strategy="no")
    arguments = ARGUMENTS | quiet | arguments
    if library == "trl":
        trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
        config = trl.SFTConfig(str(folder), bf16=False, **arguments)
        data, words = datasets.Dataset.from_dict({"input_ids": rows.tolist()}), save_tiny_model(folder / "tiny")
        return trl.SFTTrainer(model, config, train_dataset=data, processing_class=words)
    if library == "dpo":
        trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
        words, texts = save_tiny_model(folder / "tiny"), [" " + sentence(row) for row in rows]
        data = datasets.Dataset.from_dict({"prompt": texts, "chosen": texts[::-1], "rejected": texts[1:] + texts[:1]})
        config = trl.DPOConfig(str(folder), bf16=False, beta=1.0, **arguments)
        return trl.DPOTrainer(model, copy.deepcopy(model), args=config, train_dataset=data, processing_class=words)
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = transformers.TrainingArguments(str(folder), **arguments)
    trainer_class = type("Subclass", (mixin, transformers.Trainer), {}) if mixin else transformers.Trainer
    return trainer_class(model, arguments, train_dataset=data, eval_dataset=data[:2], **trainer_options or {})


def callback(**events):
    """Makes a callback of functions that take the event's `args`, `state`, `model` and so on as keywords."""

    def method(function):
        return lambda self, args, state, control, **others: function(args=args, state=state, **others) and None

    members = {event: method(function) for event, function in events.items()}
    return type("Users", (pytest.importorskip("transformers").TrainerCallback,), members)()


def pair(folder, *configuration, options=None, make=make_trainer, **arguments):
    """Trains one trainer without us and one with us, and returns both."""
    theirs = make(folder / "theirs", **arguments)
    theirs.train()
    ours = make(folder / "ours", **arguments)
    fusestep.hf.configure(ours, *configuration, **options or {})
    ours.train()
    assert isinstance(ours.optimizer.optimizer, fusestep.optimizer.FusedOptimizer)
    return theirs, ours


def assert_trained_alike(theirs, ours):
    assert_close(weights(ours), weights(theirs), 2e-5)
    for key in ("loss", "grad_norm", "learning_rate"):
        assert logged(theirs, key) and logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-4)


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def weights(trainer):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in trainer.model.parameters()]


def copies(trainer):
    return [p.detach().clone() for p in weights(trainer)]


def with_averages(trainer):
    """Trains it, and also returns the weights' average at a decay of 0.75, from before each step and after the last."""
    averages = [copies(trainer)]

    def note(**_):
        averages.append([old.lerp(new, 0.25) for old, new in zip(averages[-1], copies(trainer), strict=True)])

    trainer.add_callback(callback(on_step_end=note))
    trainer.train()
    return trainer, averages


def matches_the_trainers_own(folder, options, make=make_trainer, **arguments):
    theirs = make(folder, **arguments)
    theirs.train()
    ours = make(folder, **arguments)
    fusestep.hf.configure(ours, **options)
    with mock.patch.object(type(ours.accelerator), "clip_grad_norm_") as clip:
        ours.train()
    clip.assert_not_called()
    assert_close(weights(ours), weights(theirs), 2e-5)
    assert logged(ours, "learning_rate") == logged(theirs, "learning_rate")
    assert min(logged(theirs, "grad_norm")) > ARGUMENTS["max_grad_norm"]
    for key in ("loss", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-4)
    return ours


def resumes_exactly(folder, optimizer_class, options, make=make_trainer, **arguments):
    runs = []
    for name, start in (("straight", None), ("resumed", str(folder / "straight" / "checkpoint-3"))):
        trainer = make(folder / name, torch.bfloat16, save_strategy="steps", save_steps=3, **arguments)
        fusestep.hf.configure(trainer, optimizer_class, **NARROW, **options)
        trainer.train(resume_from_checkpoint=start)
        runs.append((snapshot(trainer.optimizer.optimizer), logged(trainer, "grad_norm")))
    assert_same_bits(runs[1][0], runs[0][0])
    assert runs[1][1] == runs[0][1] and len(runs[0][1]) == 6
    return trainer


on_cpus = pytest.mark.skipif(torch.accelerator.is_available(), reason="accelerate would want a device for each rank")


@contextmanager
def as_under_torchrun():
    from accelerate.state import AcceleratorState

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    launch = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    with mock.patch.dict(os.environ, launch, OMP_NUM_THREADS="1"):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
