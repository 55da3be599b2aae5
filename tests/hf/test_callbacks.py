"""Callbacks and subclasses see and change the gradients and the clip as they do without us."""

from unittest import mock

import pytest
import torch

import fusestep
from tests.support.table import assert_close
from tests.support.trainers import assert_trained_alike, callback, logged, make_trainer, pair, weights

pytestmark = pytest.mark.xdist_group("trainers")
WITH_SGD = dict(optim="sgd", learning_rate=0.1)  # which, unlike Adam, shows the size of the gradients


@pytest.mark.parametrize("limits", [(0.25, 0.01, 0, 0.5, 9.0, 0.1), (0, 0, 0.1, 0.01, 0, 0.3)], ids=str)
def test_a_callback_changes_the_clip(limits, tmp_path):
    change = callback(on_step_begin=lambda args, state, **_: setattr(args, "max_grad_norm", limits[state.global_step]))
    assert_trained_alike(*pair(tmp_path, trainer_options={"callbacks": [change]}, max_grad_norm=limits[0], **WITH_SGD))


def with_a_scaler(folder, **arguments):
    trainer = make_trainer(folder, **arguments)
    accelerator = trainer.accelerator
    if accelerator.scaler is None:  # accelerate makes one only for a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu")
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    return trainer


@pytest.mark.parametrize(
    ("event", "options", "make"),
    [
        ("on_pre_optimizer_step", {}, make_trainer),
        ("on_pre_optimizer_step", {}, with_a_scaler),
        ("on_pre_optimizer_step", {"max_grad_norm": 0.25}, with_a_scaler),
        ("on_pre_optimizer_step", {"offload": "all"}, make_trainer),
        ("on_optimizer_step", {}, make_trainer),
    ],
)
def test_a_callback_reads_clipped_and_unscaled_gradients(event, options, make, tmp_path):
    seen = []

    def read(model, **_):
        seen.append(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())

    callbacks = {"callbacks": [callback(**{event: read})]}
    assert_trained_alike(*pair(tmp_path, options=options, make=make, trainer_options=callbacks, **WITH_SGD))
    assert seen == pytest.approx([0.25] * 12, rel=1e-4)


def test_a_scaled_loss_is_clipped_in_the_step(tmp_path):
    assert_trained_alike(*pair(tmp_path, make=with_a_scaler, **WITH_SGD))


def mask(model, **_):
    model.lm_head.weight.grad[::2] = 0
    model.model.norm.weight.grad *= 100  # past the limit, which nothing may apply again


def test_a_callbacks_edit_comes_after_the_clip(tmp_path):
    callbacks = {"callbacks": [callback(on_pre_optimizer_step=mask)]}
    assert_trained_alike(*pair(tmp_path, trainer_options=callbacks, **WITH_SGD))


def test_a_subclasses_own_clip_runs(tmp_path):
    class ClipsByValue:
        def _clip_grad_norm(self, model):
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)

    assert_trained_alike(*pair(tmp_path, mixin=ClipsByValue, **WITH_SGD))


def test_an_optimizer_that_is_put_in_later_is_clipped(tmp_path):
    (theirs := make_trainer(tmp_path, **WITH_SGD)).train()
    fusestep.hf.configure(ours := make_trainer(tmp_path, **WITH_SGD))
    groups = [{key: group[key] for key in ("params", "weight_decay")} for group in ours.create_optimizer().param_groups]
    ours.optimizer = fusestep.SGD(groups, 0.1)
    ours.train()
    assert_trained_alike(theirs, ours)


def test_the_trainers_own_callbacks_leave_the_clip_to_the_step(tmp_path):
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback

    fusestep.hf.configure(trainer := make_trainer(tmp_path, trainer_options={"callbacks": [JITCheckpointCallback()]}))
    with mock.patch.object(type(trainer.accelerator), "clip_grad_norm_") as clip:
        trainer.train()
    assert not clip.called and logged(trainer, "grad_norm")[-1] == trainer.optimizer.optimizer.grad_norm


@pytest.mark.parametrize(
    ("event", "function", "words"),
    [
        ("on_pre_optimizer_step", mask, r"Users\.on_pre_optimizer_step"),
        ("on_step_begin", lambda args, **_: setattr(args, "max_grad_norm", 1.0), "cannot clip"),
    ],
)
def test_in_backward_a_callback_that_would_be_ignored_is_refused_before_any_update(event, function, words, tmp_path):
    trainer = make_trainer(tmp_path, max_grad_norm=0, warmup_steps=0)
    fusestep.hf.configure(trainer, step_in_backward=True)
    trainer.add_callback(late := callback(**{event: function}))
    with pytest.raises(ValueError, match=words):
        trainer.train()
    assert_close(weights(trainer), weights(make_trainer(tmp_path)), 0)
    if function is mask:
        with pytest.raises(ValueError, match=words):
            trainer = make_trainer(tmp_path, max_grad_norm=0, trainer_options={"callbacks": [late]})
            fusestep.hf.configure(trainer, step_in_backward=True)


def test_in_backward_the_remedy_masks_and_no_gradient_is_left_for_the_trainers_step(tmp_path):
    trainer, seen = make_trainer(tmp_path, max_grad_norm=0, max_steps=2, weight_decay=0, warmup_steps=0), []
    start = (head := trainer.model.lm_head.weight).detach().clone()
    head.register_hook(lambda grad: grad * (torch.arange(len(grad), device=grad.device) % 2)[:, None])
    fusestep.hf.configure(trainer, fusestep.AdamWScheduleFree, step_in_backward=True, max_tensor_grad_norm=1.0)
    watch = callback(on_optimizer_step=lambda model, **_: seen.append({p.grad for p in model.parameters()}))
    trainer.add_callback(watch)
    trainer.train()
    assert seen == [{None}] * 2 and trainer.optimizer.state[head]["step"] == 2
    assert torch.equal(head[::2], start[::2]) and (head[1::2] != start[1::2]).all()
