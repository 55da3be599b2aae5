"""`fusestep.hf.configure`, beside the Trainer's own AdamW."""

import copy
import gc
import math
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import fusestep
from fusestep.__main__ import main
from tests.support.guards import Guards
from tests.support.table import assert_close, assert_moved_alike, assert_same_bits, needs_gpu, sample, snapshot, twins
from tests.support.trainers import (
    callback,
    logged,
    make_trainer,
    matches_the_trainers_own,
    pair,
    resumes_exactly,
    save_tiny_model,
    weights,
)

pytestmark = pytest.mark.xdist_group("trainers")
CLASSES = [getattr(fusestep, name) for name in fusestep.__all__ if name[0].isupper()]
CLASSES = [each for each in CLASSES if each.__name__ not in ("Fused", "SparseAdam", "State", "Zero")]


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {}),
        ({"zero": True}, {"library": "trl"}),
        ({"step_in_backward": True}, {"max_grad_norm": 0}),
        ({"offload": "all"}, {}),
        ({}, {"library": "dpo"}),
    ],
    ids=str,
)
def test_training_and_its_logs_match_the_trainers_own(options, arguments, tmp_path):
    matches_the_trainers_own(tmp_path, options, **arguments)


@needs_gpu
@pytest.mark.parametrize("options", [{"offload": "all"}, {"offload": "state", "step_in_backward": True}], ids=str)
def test_offloaded_state_resumes_exactly(options, tmp_path, monkeypatch):
    monkeypatch.setattr("fusestep.offload.host.FEWEST_ELEMENTS", 1)
    max_grad_norm = 0.0 if "step_in_backward" in options else 0.5
    trainer = resumes_exactly(tmp_path, fusestep.AdamW, options, max_grad_norm=max_grad_norm)
    assert trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg_int8_v1"].is_cpu


@needs_gpu
def test_fp16_is_unscaled_before_the_clip(tmp_path):
    theirs, ours = (make_trainer(tmp_path, fp16=True, max_steps=3) for _ in range(2))
    fusestep.hf.configure(ours)
    theirs.train()
    ours.train()
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=0.01)


@pytest.mark.parametrize("optimizer_class", CLASSES, ids=lambda each: each.__name__)
def test_each_class_gets_the_arguments_that_it_has(optimizer_class, tmp_path):
    trainer, name = make_trainer(tmp_path), optimizer_class.__name__
    fusestep.hf.configure(trainer, optimizer_class)
    optimizer = trainer.create_optimizer()
    assert type(optimizer) is optimizer_class and optimizer.defaults["max_grad_norm"] == 0.25
    for param_name, param in trainer.model.named_parameters():
        (group,) = (group for group in optimizer.param_groups if any(param is p for p in group["params"]))
        assert group["lr"] == (1 if name == "Prodigy" else 3e-3)
        decay = 0 if "norm" in param_name else 0.3 * 3e-3 if name == "AdamWTF" else 0.3
        assert group.get("weight_decay") == (None if name == "Rprop" else decay)
        assert group.get("betas", (0.8, 0.9))[:2] == ((0.98, 0.92) if name == "Adan" else (0.8, 0.9))
        is_muon = "Muon" in name and "proj" in param_name
        assert ("ns_steps" in group) == is_muon
        assert isinstance(eps := group.get("eps", ()), tuple) or eps == (1e-7 if is_muon else 1e-5)


@pytest.mark.parametrize(
    "optimizer_class",
    [
        fusestep.AdamWScheduleFree,
        fusestep.Prodigy,
        fusestep.Muon,
        fusestep.KLShampoo,
        fusestep.SOAP,
        *sample(CLASSES, len(CLASSES), 5),
    ],
    ids=lambda each: each.__name__,
)
def test_resuming_is_exact(optimizer_class, tmp_path):
    trainer = resumes_exactly(tmp_path, optimizer_class, {})
    assert len(logged(trainer, "d")) == (6 if optimizer_class is fusestep.Prodigy else 0)


def test_keywords_win_and_reach_muon_groups_and_a_rule(tmp_path):
    trainer = make_trainer(tmp_path)
    options = dict(lr=0.02, weight_decay=0.05, max_grad_norm=3.0, betas=(0.5, 0.6), assign={"*q_proj*": "adamw"})
    fusestep.hf.configure(trainer, fusestep.Muon, **options)
    hidden, decayed, norms = (optimizer := trainer.create_optimizer()).param_groups
    assert (len(hidden["params"]), len(decayed["params"]), hidden["lr"], decayed["betas"]) == (6, 3, 0.02, (0.5, 0.6))
    assert (decayed["weight_decay"], norms["weight_decay"], optimizer.defaults["max_grad_norm"]) == (0.05, 0, 3)

    trainer = make_trainer(tmp_path)
    fusestep.hf.configure(
        trainer, fusestep.Fused, rule=fusestep.rule()(lambda p, g, *, lr, eps: p - lr * g / (eps + 1))
    )
    assert trainer.create_optimizer().param_groups[0]["eps"] == 1e-5


@pytest.mark.parametrize(
    ("attributes", "options", "words"),
    [
        ({"is_deepspeed_enabled": True}, {}, "DeepSpeed"),
        ({"optimizer": object()}, {}, "already has an optimizer"),
        ({"is_fsdp_enabled": True}, {"zero": True}, "leave out zero"),
        ({}, {"step_in_backward": True}, "max_grad_spike=2.0.*max_grad_norm=0 in the training arguments"),
        ({}, {"step_in_backward": True, "max_grad_spike": 0}, "max_grad_spike=2.0"),
        ({}, {"step_in_backward": True, "max_grad_spike": 2, "max_grad_norm": 1}, "and no max_grad_norm"),
        ({}, {"step_in_backward": True, "max_grad_spike": 0.5}, "at least 1"),
        ({}, {"zero": True, "offload": "all"}, "leave one out"),
        ({}, {"step_in_backward": True, "max_grad_norm": 0, "skip_nonfinite": True}, "needs all gradients"),
        ({}, {"optimizer_class": torch.optim.AdamW}, "one of fusestep's"),
        ({}, {"optimizer_class": fusestep.Zero}, "zero=True"),
        ({}, {"state_fromat": "int8"}, "Did you mean 'state_format'"),
    ],
)
def test_what_cannot_work_is_refused_and_the_trainer_is_unchanged(attributes, options, words, tmp_path):
    trainer = make_trainer(tmp_path)
    vars(trainer).update(attributes)
    before = type(trainer), dict(vars(trainer))
    with pytest.raises((ValueError, TypeError), match=words):
        fusestep.hf.configure(trainer, **options)
    assert (type(trainer), vars(trainer)) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
def test_a_copy_trains_as_the_original_does(duplicate, tmp_path):
    # With or without us, what an earlier run has left in this shared state cannot be pickled.
    pytest.importorskip("accelerate").state.GradientState._reset_state()
    fusestep.hf.configure(trainer := make_trainer(tmp_path), fusestep.Lion, ema_decay=0.5)
    trainer.create_optimizer()
    other = duplicate(trainer)
    assert type(other) is type(trainer) and other.model is not trainer.model
    for each in (other, trainer):
        each.args.max_grad_norm = 0.01
        each.train()
    assert type(other.optimizer.optimizer) is fusestep.Lion
    assert other.optimizer.defaults["max_grad_norm"] == 0.01
    assert_same_bits(snapshot(other.optimizer.optimizer), snapshot(trainer.optimizer.optimizer))


@pytest.mark.parametrize("options", [None, {}, {"ema_decay": 0.5}], ids=str)
def test_deleting_the_trainer_frees_the_state_at_once(options, tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1)
    if options is not None:
        fusestep.hf.configure(trainer, **options)
    gc.disable()
    try:
        trainer.train()
        state = weakref.ref(trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"])
        del trainer
        assert state() is None
    finally:
        gc.enable()


def test_the_optimizers_file_is_mapped_on_the_host(tmp_path):
    fusestep.hf.configure(first := make_trainer(tmp_path, save_strategy="steps", save_steps=5))
    first.train()
    saved, mapped = tmp_path / "checkpoint-5", []
    if not (maps := Path("/proc/self/maps")).exists():
        pytest.skip("needs Linux")
    fusestep.hf.configure(second := make_trainer(tmp_path))
    second.create_optimizer().register_load_state_dict_pre_hook(
        lambda _, loaded: mapped.append(str(saved / "optimizer.pt") in maps.read_text()) if loaded["state"] else None
    )
    second.train(resume_from_checkpoint=str(saved))
    assert mapped == [True] and str(saved) not in maps.read_text()
    assert_same_bits(snapshot(second.optimizer.optimizer), snapshot(first.optimizer.optimizer))


def test_a_converted_checkpoint_resumes_under_torch(tmp_path):
    fusestep.hf.configure(ours := make_trainer(tmp_path, save_strategy="steps", save_steps=3), state_format="int8")
    ours.train()
    saved = tmp_path / "checkpoint-3" / "optimizer.pt"
    assert main(["convert", str(saved.rename(tmp_path / "int8.pt")), str(saved)]) == 0
    theirs = make_trainer(tmp_path)
    theirs.train(resume_from_checkpoint=str(saved.parent))
    assert type(theirs.optimizer.optimizer) is torch.optim.AdamW
    start = type(ours.model).from_pretrained(saved.parent).parameters()
    assert_moved_alike(weights(theirs), twins(weights(ours)), start, allowed=0.03)


def test_importing_fusestep_does_not_import_transformers():
    code = "import sys, fusestep; fusestep.hf.configure; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=fusestep.__path__[0] + "/..")


@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=str)
def test_the_sft_example_trains_and_saves(flags, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    from examples import sft

    save_tiny_model(tmp_path)
    (text := tmp_path / "text").write_text("a b c d a b\n\n" * 8)
    options = ["--model", str(tmp_path), "--steps", "2", "--out", str(tmp_path / "out")]
    monkeypatch.setattr("sys.argv", ["sft", str(text), *options, *flags])
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    sft.main()
    state = torch.load(tmp_path / "out" / "checkpoint-2" / "optimizer.pt")["state"][0]
    assert state["step"] == 2 and "exp_avg_int8_v1" in state
    assert (tmp_path / "out" / ("adapter_model.safetensors" if flags else "model.safetensors")).exists()


class DropsBadBatches:
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * (math.nan if self.state.global_step == 2 else 1)

    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        if not loss.isfinite():
            model.zero_grad()
        return loss.nan_to_num()


@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": False}], ids=str)
def test_in_backward_a_bad_batch_is_dropped_as_without_us(options, tmp_path):
    arguments = {"mixin": DropsBadBatches, "max_grad_norm": 0, "gradient_accumulation_steps": 1}
    theirs, ours = pair(tmp_path, options={"step_in_backward": True, **options}, **arguments)
    assert_close(weights(ours), weights(theirs), 2e-5)
    assert ours.optimizer.optimizer.skipped_steps == 1 and math.isnan(logged(ours, "grad_norm")[2])


def test_in_backward_the_spike_clip_takes_the_place_of_the_trainers(tmp_path):
    theirs, ours = make_trainer(tmp_path, max_grad_norm=0), make_trainer(tmp_path, max_grad_norm=1.0)
    guards = Guards(list(theirs.model.parameters()), max_grad_spike=1)
    theirs.add_callback(callback(on_pre_optimizer_step=lambda **_: guards()))
    fusestep.hf.configure(ours, step_in_backward=True, max_grad_spike=1)
    theirs.train()
    ours.train()
    assert guards.spikes > 5
    assert_close(weights(ours), weights(theirs), 2e-5)
    guards.assert_agrees_with(ours.optimizer.optimizer, list(ours.model.parameters()), 1e-4)


def test_outside_backward_the_trainers_clip_follows_the_spike_clip(tmp_path):
    fusestep.hf.configure(trainer := make_trainer(tmp_path), max_grad_spike=2)
    defaults = trainer.create_optimizer().defaults
    assert (defaults["max_grad_spike"], defaults["max_grad_norm"]) == (2, 0.25) and "skip_nonfinite" not in defaults
