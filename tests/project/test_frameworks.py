"""The page "Coming from...": its table, and its lines under each framework's way of building an optimizer.

timm's factory is the real one. The others are small stand-ins that make the same calls.
"""

import ast
import copy
import importlib
import importlib.util
import re
import shlex
import sys
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import fusestep
from fusestep.checkpoints.origins import ORIGINS
from tests.support.table import assert_close

PAGE = (Path(__file__).parents[2] / "docs" / "coming-from.md").read_text()


def lines_for(framework):
    return re.search(r"```\w+\n(.*?)```", PAGE.partition(f"\n## {framework}")[2], re.DOTALL)[1]


def run_lines(framework, modules):
    namespace = {"__name__": __name__}
    with mock.patch.dict(sys.modules, modules):
        exec(lines_for(framework), namespace)
    return SimpleNamespace(**namespace)


def quoted(text):
    return re.findall(r"`(.+?)`", text)


def pages_table():
    table = {}
    for package, same, others in re.findall(r"^\| `(\w+)`[^|]*\|([^|]*)\|([^|]*)\|$", PAGE, re.MULTILINE):
        table |= {(package, name): {name} for name in quoted(same)}
        for theirs, _, ours in (item.partition("→") for item in others.split(";")):
            table |= {(package, name): set(quoted(ours)) for name in quoted(theirs)}
    return table


def sources_table():
    table = {}
    for origin in ORIGINS:
        for full_name in origin.classes.split():
            package, name = full_name.split(".")
            if package == "bitsandbytes":
                name = re.sub(r"^Paged|\d+bit$", "", name)
            ours = next((v for k, v in origin.becomes.items() if fnmatchcase(full_name, k)), origin.ours[0])
            # Which of these two it becomes depends on its decay.
            table[package.rstrip("*") or "muon", name] = {"Adam", "AdamW"} if ours == "AdamW" else {ours}
    return table


def test_the_pages_table_is_the_one_that_from_optimizer_reads():
    page, source = pages_table(), sources_table()
    assert page.keys() == source.keys()
    assert [key for key, ours in page.items() if not ours or not ours <= source[key]] == []


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 64), nn.LayerNorm(64), nn.Linear(64, 8), nn.Linear(8, 50))


def train(model, *optimizers, steps=range(3), after=lambda: None):
    for step in steps:
        tokens = torch.arange(step, step + 9)
        nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        after()
    return list(model.parameters())


def written_out(name, lr, decay, vectors_decay, **adamws):
    """Trains with torch's AdamW, and for Muon with an optimizer that has only the two hidden matrices."""
    model = make_model()
    hidden = [model[1].weight, model[3].weight] if name == "Muon" else []
    rest = [param for param in model.parameters() if all(param is not other for other in hidden)]
    groups = [{"params": param, "weight_decay": decay if param.dim() > 1 else vectors_decay} for param in rest]
    muons = [fusestep.Muon(hidden, lr, decay, adjust_lr_fn="match_rms_adamw")] if hidden else []
    return train(model, torch.optim.AdamW(groups, lr, **adamws), *muons)


@pytest.mark.parametrize("line", lines_for("kohya").splitlines(), ids=["AdamW", "Muon"])
def test_kohya_passes_literals_and_views_of_dicts_and_names_each_group(line):
    _, class_name, _, *arguments = shlex.split(line)
    keywords = {key: ast.literal_eval(value) for key, value in (argument.split("=") for argument in arguments)}
    down = [nn.Linear(48, 4, bias=False), nn.Conv2d(16, 4, 3, bias=False)]
    up = [nn.Conv2d(4, 32, 1, bias=False), nn.Linear(4, 40, bias=False)]
    groups = [
        {"params": dict(nn.ModuleList(each).named_parameters()).values(), "lr": lr}
        for each, lr in [(down, 0.01), (up, 0.04)]
    ]
    optimizer = getattr(fusestep, class_name.removeprefix("fusestep."))(groups, lr=1e-6, **keywords)
    assert torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1).get_last_lr() == [0.01, 0.04]
    assert all(group.get("algorithm") != "adamw" for group in optimizer.param_groups)
    before = [layer.weight.detach().clone() for layer in down + up]
    for layer in down + up:
        layer.weight.grad = torch.randn_like(layer.weight)
    optimizer.step()
    # Both algorithms' first updates are of about the group's rate.
    for layer, old, lr in zip(down + up, before, [0.01, 0.01, 0.04, 0.04], strict=True):
        assert 0.1 * lr < (layer.weight - old).square().mean().sqrt() < 1.1 * lr


@pytest.mark.parametrize("line", lines_for("verl").splitlines(), ids=["AdamW", "Muon"])
def test_verl_passes_a_generator_and_replaces_the_state_between_steps(line):
    config, model = pytest.importorskip("yaml").safe_load(line), make_model()
    betas = {"betas": [0.8, 0.9]} if "adam" in config["optimizer"].lower() else {}
    optimizer_class = getattr(importlib.import_module(config["optimizer_impl"]), config["optimizer"])
    keywords = {"lr": 0.01, "weight_decay": 0.2, **betas, **config.get("override_optimizer_config", {})}
    optimizer = optimizer_class(model.parameters(), **keywords)

    def move_state():
        for state in map(optimizer.state.__getitem__, model.parameters()):
            for key, value in state.items():
                state[key] = value.clone()

    wanted = written_out(config["optimizer"], 0.01, 0.2, 0.2, **betas)
    assert_close(train(model, optimizer, after=move_state), wanted, 1e-4)


class TitansBase(torch.optim.Optimizer):
    @dataclass(kw_only=True, slots=True)
    class Config:
        pattern: str


def start_state(optimizer):
    """Makes the state before a save or a load, by a step of no size."""
    [group] = optimizer.param_groups
    lr, group["lr"] = group["lr"], 0.0
    for param in group["params"]:
        param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.zero_grad()
    group["lr"] = lr


def test_torchtitan_makes_several_optimizers_and_starts_their_state_with_an_empty_step():
    module = SimpleNamespace(BaseOptimizer=TitansBase)
    ours = run_lines("torchtitan", {"torchtitan.components.optim.optimizer": module}).FusedAdamW

    def build(model):
        optimizers = []
        for config in (ours.Config(pattern="weight", lr=0.01), ours.Config(pattern="bias", lr=0.01)):
            named = {name: param for name, param in model.named_parameters() if re.search(config.pattern, name)}
            optimizers.append(ours(config, params=[{"params": [*named.values()], "param_names": [*named]}]))
            start_state(optimizers[-1])
        return optimizers

    first = build(model := make_model())
    train(model, *first, steps=range(2))
    second = build(resumed := copy.deepcopy(model))
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(old.state_dict())
    found = train(resumed, *second, steps=[2])
    assert_close(found, train(model, *first, steps=[2]), 0)
    assert_close(found, written_out("AdamW", 0.01, 0.1, 0.1, betas=(0.9, 0.95)), 1e-4)


@pytest.fixture
def timms_factory():
    """Imports timm's optimizers without the rest of it, which needs torchvision."""
    spec = importlib.util.find_spec("timm") or pytest.skip("timm is not installed")
    package = ModuleType("timm")
    package.__path__ = [str(Path(spec.origin).parent)]
    sys.modules.update({"timm": package, "timm.models": SimpleNamespace(group_parameters=None)})
    yield importlib.import_module("timm.optim._optim_factory")
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_timms_factory_passes_its_groups_and_adamws_keywords(name, timms_factory):
    run_lines("timm", {})
    model, adamws = make_model(), dict(eps=1e-6, betas=[0.8, 0.9])
    optimizer = timms_factory.create_optimizer_v2(model, f"fusestep{name}", 0.01, 0.2, foreach=True, **adamws)
    assert type(optimizer) is getattr(fusestep, name)
    assert_close(train(model, optimizer), written_out(name, 0.01, 0.2, 0.0, **adamws), 1e-4)


@pytest.mark.xdist_group("trainers")
def test_axolotls_plugin_gets_the_trainer_before_it_trains(tmp_path):
    transformers = pytest.importorskip("transformers")
    plugin = run_lines("Axolotl", {"axolotl.integrations.base": SimpleNamespace(BasePlugin=object)}).FusedPlugin()
    arguments = transformers.TrainingArguments(tmp_path, learning_rate=0.25, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(make_model(), arguments)
    plugin.post_trainer_create({}, trainer)
    optimizer = trainer.create_optimizer()
    assert isinstance(optimizer, fusestep.AdamW) and {group["lr"] for group in optimizer.param_groups} == {0.25}
