"""Which weights the trainer evaluates, saves and ends with, where the optimizer keeps an average."""

import pytest
import torch

import fusestep
from tests.support.table import assert_close
from tests.support.trainers import callback, copies, logged, make_trainer, resumes_exactly, weights, with_averages

pytestmark = pytest.mark.xdist_group("trainers")
EVERY_OTHER = dict(save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=2)
BEST = EVERY_OTHER | dict(load_best_model_at_end=True, greater_is_better=True)


def saved(trainer, folder):
    return type(trainer.model).from_pretrained(folder).parameters()


def loss_of(values, folder):
    trainer = make_trainer(folder)
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(values), trainer.model.parameters())
    return trainer.evaluate()["eval_loss"]


def test_the_average_is_evaluated_saved_and_left_in_the_model(tmp_path):
    theirs, averages = with_averages(make_trainer(tmp_path))
    ours, exported = make_trainer(tmp_path, **EVERY_OTHER), []
    ours.add_callback(callback(on_train_end=lambda **_: exported.extend(copies(ours))))
    fusestep.hf.configure(ours, ema_decay=0.75)
    ours.train()
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), rel=1e-5)
    losses = [loss_of(averages[step], tmp_path) for step in (2, 4, 6)]
    assert logged(ours, "eval_loss") == pytest.approx(losses, rel=1e-5)
    assert losses[-1] != pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-4)
    assert ours.predict(ours.eval_dataset).metrics["test_loss"] == pytest.approx(losses[-1], rel=1e-5)
    ours.save_model(tmp_path / "final")
    for found in (exported, weights(ours), saved(ours, tmp_path / "final")):
        assert_close(found, averages[6], 2e-5)
    assert_close(saved(ours, tmp_path / "checkpoint-4"), averages[4], 2e-5)


def test_another_train_goes_on_from_the_weights_unless_the_user_replaced_them(tmp_path):
    theirs, ours = make_trainer(tmp_path), make_trainer(tmp_path)
    fusestep.hf.configure(ours, ema_decay=0.75)
    for trainer in (theirs, ours):
        trainer.train()
        torch.nn.init.constant_(trainer.model.model.norm.weight, 2)
        trainer.train()
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), rel=1e-5)


def test_a_users_own_ema_weights_still_work(tmp_path):
    class Swaps:
        def evaluate(self, **options):
            with self.optimizer.optimizer.ema_weights():
                return super().evaluate(**options)

    _, averages = with_averages(make_trainer(tmp_path))
    fusestep.hf.configure(ours := make_trainer(tmp_path, mixin=Swaps, **EVERY_OTHER), ema_decay=0.75)
    ours.train()
    with ours.optimizer.optimizer.ema_weights():
        ours.save_model(tmp_path / "final")
    assert_close(saved(ours, tmp_path / "final"), averages[6], 2e-5)


@pytest.mark.parametrize("optimizer_class", [fusestep.AdamW, fusestep.AdamWScheduleFree])
def test_resuming_with_an_average_is_exact(optimizer_class, tmp_path):
    resumes_exactly(tmp_path, optimizer_class, {"ema_decay": 0.75}, eval_strategy="steps", eval_steps=2)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_is_the_average_of_its_step(save_only_model, tmp_path):
    _, averages = with_averages(make_trainer(tmp_path))
    fusestep.hf.configure(ours := make_trainer(tmp_path, save_only_model=save_only_model, **BEST), ema_decay=0.75)
    ours.train()
    best = ours.state.best_global_step
    assert best < 6
    assert_close(weights(ours), averages[best], 2e-5)
    assert_close(ours.optimizer.optimizer.master_state_dict(ours.model, ema=True).values(), averages[best], 2e-5)
    with ours.optimizer.optimizer.ema_weights():
        assert_close(weights(ours), averages[best], 2e-5)


def test_schedule_free_saves_and_ends_with_its_average(tmp_path):
    schedulefree = pytest.importorskip("schedulefree")
    options = {"lr": 3e-3, "betas": (0.8, 0.9), "eps": 1e-5}
    plain = {"optimizer_cls_and_kwargs": (schedulefree.AdamWScheduleFree, options)}
    theirs = make_trainer(tmp_path, trainer_options=plain, lr_scheduler_type="constant")
    theirs.train()
    theirs.optimizer.eval()
    for strategy in ("no", "steps"):
        ours = make_trainer(tmp_path, lr_scheduler_type="constant", save_strategy=strategy)
        ours.add_callback(callback(on_train_end=lambda model, **_: model.save_pretrained(tmp_path / "export")))
        fusestep.hf.configure(ours, fusestep.AdamWScheduleFree)
        ours.train()
        assert_close(saved(ours, tmp_path / "export"), weights(theirs), 2e-5)
        assert_close(weights(ours), weights(theirs), 2e-5)
    assert_close(type(theirs.model).from_pretrained(tmp_path / "checkpoint-6").parameters(), weights(theirs), 2e-5)


def test_schedule_free_goes_on_from_the_best_model(tmp_path):
    trainer = make_trainer(tmp_path, **BEST)
    fusestep.hf.configure(trainer, fusestep.AdamWScheduleFree)
    trainer.train()
    trainer.optimizer.train()
    assert trainer.state.best_global_step < 6
    assert_close(
        weights(trainer), type(trainer.model).from_pretrained(trainer.state.best_model_checkpoint).parameters(), 0
    )
