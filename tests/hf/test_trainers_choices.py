"""The optimizer that the trainer would have built carries over: its class, its groups and its arguments."""

import pytest
import torch

import fusestep
from tests.support.table import assert_close
from tests.support.trainers import (
    ARGUMENTS,
    assert_trained_alike,
    logged,
    make_trainer,
    pair,
    resumes_exactly,
    save_tiny_model,
    sentence,
    weights,
)

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.xdist_group("trainers")

OPTIMS = [each.value for each in transformers.training_args.OptimizerNames]
# By the first word that is in the name.
CLASSES = dict(galore=None, apollo=None, lomo=None, grok=None, free_radam=None, free_sgd=None)
CLASSES |= dict(schedule_free="AdamWScheduleFree", stable="StableAdamW", adamw="AdamW", adafactor="AdafactorHF")
CLASSES |= dict(ademamix="AdEMAMix", sgd="SGD", adagrad="Adagrad", lion="Lion", rmsprop="RMSprop")
PACKAGES = {"torch_4bit": "torchao", "torch_8bit": "torchao", "schedule_free": "schedulefree", "stable": "optimi"}
PACKAGES |= dict.fromkeys(("bit", "bnb", "ademamix"), "bitsandbytes")


def by_word(table, optim):
    return next((value for word, value in table.items() if word in optim), None)


def moved(trainer, start):
    return torch.cat([(p - q).detach().flatten() for p, q in zip(weights(trainer), start, strict=True)])


@pytest.mark.parametrize("optim", OPTIMS)
def test_each_optim_carries_over_or_is_refused(optim, tmp_path):
    trainer, name = make_trainer(tmp_path, optim=optim), by_word(CLASSES, optim)
    if name is None:
        with pytest.raises(ValueError, match=f"optim='{optim}'.*optimizer_class"):
            fusestep.hf.configure(trainer)
        fusestep.hf.configure(trainer, fusestep.AdamW)
    else:
        pytest.importorskip(by_word(PACKAGES, optim) or "torch")
        fusestep.hf.configure(trainer)
    optimizer = trainer.create_optimizer()
    assert type(optimizer).__name__ == (name or "AdamW") and trainer.args.optim == optim
    is_quantised = name is not None and optim.endswith(("4bit", "8bit"))
    assert optimizer.defaults.get("state_format") == ("int8" if is_quantised else None)
    assert [(float(group["lr"]), group["weight_decay"]) for group in optimizer.param_groups] == [
        (pytest.approx(3e-3), 0.3),
        (pytest.approx(3e-3), 0),
    ]


@pytest.mark.parametrize(
    ("optim", "optim_args"),
    [
        ("adafactor", None),
        ("sgd", "momentum=0.5"),
        ("adagrad", "eps=1e-4"),
        ("rmsprop", "eps=1e-4"),
        ("stable_adamw", None),
        ("adamw_bnb_8bit", None),  # whose state is not quantised for tensors this small
    ],
)
def test_an_optim_trains_as_it_does_without_us(optim, optim_args, tmp_path):
    pytest.importorskip(by_word(PACKAGES, optim) or "torch")
    start = weights(make_trainer(tmp_path))
    theirs, ours = pair(tmp_path, optim=optim, optim_args=optim_args)
    difference = (moved(ours, start) - moved(theirs, start)).norm() / moved(theirs, start).norm()
    assert difference < (0.03 if "8bit" in optim else 1e-3)


@pytest.mark.parametrize(("optim", "most"), [("adafactor", 0.5), ("adamw_bnb_8bit", 2.9)])
def test_an_optim_that_saves_memory_still_does(optim, most, tmp_path):
    pytest.importorskip(by_word(PACKAGES, optim) or "torch")

    def bytes_a_parameter(*optimizer_class, **options):
        trainer = make_trainer(tmp_path, torch.bfloat16, optim=optim, max_steps=1)
        fusestep.hf.configure(trainer, *optimizer_class, **options)
        trainer.train()
        state = [value for entry in trainer.optimizer.state.values() for value in entry.values()]
        return sum(value.nbytes for value in state) / trainer.model.num_parameters(), trainer.optimizer.param_groups[0]

    assert bytes_a_parameter()[0] < most
    size, group = bytes_a_parameter(
        fusestep.AdamW, state_format="fp32", weight_format="master"
    )  # as the changelog says
    assert (size, group["betas"], group["eps"]) == (pytest.approx(10, rel=0.01), (0.8, 0.9), 1e-5)


def own_groups(model):
    head = model.lm_head.weight
    rest = [param for param in model.parameters() if param is not head]
    return [{"params": rest, "weight_decay": 0.3}, {"params": [head], "lr": 1e-2, "weight_decay": 0.0, "name": "head"}]


class NamesItsGroups:
    def get_optimizer_cls_and_kwargs(self, args, model=None):
        optimizer_class, kwargs = super().get_optimizer_cls_and_kwargs(args, model)
        return optimizer_class, kwargs | {"optimizer_dict": own_groups(model)}


class CallsTheClass:
    """Like Axolotl's mixin, it passes a factory the training arguments, and calls a class on groups of its own."""

    def create_optimizer(self, model=None):
        if self.optimizer is None:
            chosen, kwargs = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, self.model)
            if isinstance(chosen, type) and issubclass(chosen, torch.optim.Optimizer):
                self.optimizer = chosen(own_groups(self.model), **kwargs)
            else:
                self.optimizer = chosen()(self.model, self.args, **kwargs)
        return self.optimizer


class Factory:
    def __call__(self, model, args, **kwargs):
        return torch.optim.SGD(own_groups(model), args.learning_rate, **kwargs)


class MakesASchedulerToo:
    def create_optimizer(self):
        self.optimizer = torch.optim.AdamW(own_groups(self.model), eps=1e-5)
        self.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)


@pytest.mark.parametrize(
    ("mixin", "chosen"),
    [
        (NamesItsGroups, None),
        (CallsTheClass, None),
        (CallsTheClass, (Factory, {"momentum": 0.5})),
        (CallsTheClass, (torch.optim.NAdam, {"eps": 1e-5})),
        (MakesASchedulerToo, None),
    ],
    ids=["names", "calls", "factory", "class", "scheduler"],
)
def test_a_subclasses_groups_carry_over(mixin, chosen, tmp_path):
    theirs, ours = pair(tmp_path, mixin=mixin, trainer_options={"optimizer_cls_and_kwargs": chosen})
    assert_trained_alike(theirs, ours)
    assert ours.optimizer.param_groups[1]["name"] == "head"


def test_muon_divides_a_subclasses_groups(tmp_path):
    fusestep.hf.configure(trainer := make_trainer(tmp_path, mixin=NamesItsGroups), fusestep.Muon, adamw_lr=6e-3)
    found = [
        (group.get("algorithm"), len(group["params"]), group["lr"], group["weight_decay"], group.get("name"))
        for group in trainer.create_optimizer().param_groups
    ]
    assert found == [(None, 7, 3e-3, 0.3, None), ("adamw", 4, 6e-3, 0.3, None), ("adamw", 1, 2e-2, 0, "head")]


def test_an_optimizer_with_its_own_step_is_refused_unless_a_class_is_named(tmp_path):
    class Twice(torch.optim.SGD):
        def step(self, closure=None):
            super().step(), super().step()

    chosen = {"optimizer_cls_and_kwargs": (Twice, {"lr": 0.5})}
    fusestep.hf.configure(trainer := make_trainer(tmp_path, trainer_options=chosen))
    with pytest.raises(ValueError, match=r"Twice.*optimizer_class"):
        trainer.train()
    fusestep.hf.configure(trainer := make_trainer(tmp_path, trainer_options=chosen), fusestep.AdamW)
    assert [(group["lr"], group["betas"]) for group in trainer.create_optimizer().param_groups] == [
        (0.5, (0.8, 0.9))
    ] * 2


@pytest.mark.parametrize("optimizer_class", [None, fusestep.SGD, fusestep.AdamWTF])
def test_a_keywords_decay_spares_the_norms_though_the_arguments_have_none(optimizer_class, tmp_path):
    fusestep.hf.configure(trainer := make_trainer(tmp_path, weight_decay=0), optimizer_class, weight_decay=0.05)
    assert [group["weight_decay"] for group in trainer.create_optimizer().param_groups] == [0.05, 0]
    assert trainer.args.weight_decay == 0


def test_a_search_gets_a_new_optimizer_for_each_model(tmp_path):
    fusestep.hf.configure(trainer := make_trainer(tmp_path, max_steps=1), fusestep.Muon, ema_decay=0.5)
    trainer.model_init = lambda: type(trainer.model)(trainer.model.config)
    for trainer.args.learning_rate in (0.1, 0.2):
        trainer.train()
        assert trainer.optimizer.param_groups[0]["initial_lr"] == trainer.args.learning_rate
        assert set(trainer.optimizer.state) == set(trainer.model.parameters())


def make_sentence_trainer(folder):
    st, datasets = pytest.importorskip("sentence_transformers"), pytest.importorskip("datasets")
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    torch.manual_seed(0)
    save_tiny_model(folder / "tiny")
    model, texts = st.SentenceTransformer(str(folder / "tiny")), list(map(sentence, torch.randint(4, (32, 6))))
    data = datasets.Dataset.from_dict({"first": texts, "second": texts[::-1], "label": [0, 1] * 16})
    quiet = dict(report_to="none", disable_tqdm=True, dataloader_pin_memory=False, save_strategy="no", logging_steps=1)
    arguments = st.SentenceTransformerTrainingArguments(
        str(folder), **ARGUMENTS, **quiet, max_steps=4, learning_rate_mapping={"classifier": 0.05}
    )
    return st.SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=SoftmaxLoss(model, 32, 2))


def test_sentence_transformers_trains_the_losses_classifier_at_its_own_rate(tmp_path):
    start = make_sentence_trainer(tmp_path).loss.classifier.weight
    theirs, ours = pair(tmp_path, make=make_sentence_trainer)
    assert_trained_alike(theirs, ours)
    assert_close(ours.loss.classifier.parameters(), theirs.loss.classifier.parameters(), 2e-5)
    assert (ours.loss.classifier.weight - start).abs().max() > 0.03

    fusestep.hf.configure(muons := make_sentence_trainer(tmp_path), fusestep.Muon, head=())
    groups = muons.create_optimizer().param_groups
    (group,) = (group for group in groups if any(p is muons.loss.classifier.weight for p in group["params"]))
    assert (group["algorithm"], group["lr"]) == ("adamw", 0.05)


def test_muons_updates_are_as_large_as_adamws(tmp_path):
    def size(**options):
        """Returns the RMS of the first update, in units of the rate. AdamW's settles at about 0.2."""
        trainer = make_trainer(tmp_path, weight_decay=0, warmup_steps=0, max_steps=1, per_device_train_batch_size=16)
        start = (weight := trainer.model.model.layers[0].mlp.down_proj.weight).detach().clone()
        fusestep.hf.configure(trainer, fusestep.Muon, **options)
        trainer.train()
        return (weight - start).square().mean().sqrt().item() / 3e-3

    usual = size()
    assert usual == pytest.approx(0.2, rel=0.15)
    assert size(adjust_lr_fn="original") == pytest.approx(usual / (0.2 * 48**0.5), rel=1e-3)


def test_adamw_tf_decays_as_much_as_adamw(tmp_path):
    theirs, ours = pair(tmp_path, fusestep.AdamWTF, lr_scheduler_type="constant", adam_epsilon=1e-12)
    assert_close(weights(ours), weights(theirs), 2e-5)


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_adafactor_chooses_its_own_rate(optim, tmp_path):
    from transformers.optimization import Adafactor

    class Oracle:
        def create_optimizer(self):
            groups = [{key: group[key] for key in ("params", "weight_decay")} for group in self.usual_groups()]
            self.optimizer = Adafactor(groups, scale_parameter=optim != "adafactor")
            self.lr_scheduler = transformers.optimization.AdafactorSchedule(self.optimizer)

        def usual_groups(self):
            return super().create_optimizer().param_groups

    (theirs := make_trainer(tmp_path, mixin=Oracle)).train()
    fusestep.hf.configure(ours := make_trainer(tmp_path, optim=optim), fusestep.AdafactorHF, relative_step=True)
    ours.train()
    assert_close(weights(ours), weights(theirs), 2e-4)
    scale = 1 if optim == "adafactor" else weights(ours)[0].square().mean().sqrt().item()
    assert logged(ours, "learning_rate") == pytest.approx([0.01 * scale] * 6, rel=0.05)


def test_adafactor_with_its_own_rate_resumes(tmp_path):
    resumes_exactly(tmp_path, fusestep.AdafactorHF, {"relative_step": True})
