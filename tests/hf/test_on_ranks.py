"""`fusestep.hf.configure` on several ranks."""

import pytest
import torch
import torch.distributed as dist

import fusestep
from tests.support.table import assert_close, sample
from tests.support.trainers import (
    as_under_torchrun,
    assert_trained_alike,
    callback,
    make_trainer,
    matches_the_trainers_own,
    on_cpus,
    pair,
    resumes_exactly,
    weights,
    with_averages,
)


def ends_with_the_best_average(folder, options, make):
    _, averages = with_averages(make(folder))
    every_other = dict(save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=2)
    trainer = make(folder, load_best_model_at_end=True, greater_is_better=True, **every_other)
    fusestep.hf.configure(trainer, ema_decay=0.75, **options)
    trainer.train()
    assert trainer.state.best_global_step < 6
    assert_close(weights(trainer), averages[trainer.state.best_global_step], 2e-5)


def with_ddp(folder, options, library):
    with as_under_torchrun():
        trainer = matches_the_trainers_own(folder / str(dist.get_rank()), options, library=library)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert isinstance(trainer.optimizer.optimizer, fusestep.Zero) == ("zero" in options)
        resumes_exactly(folder, fusestep.AdamWScheduleFree, options | {"ema_decay": 0.75})
        ends_with_the_best_average(folder / "best", options, make_trainer)
        # With this callback the Trainer clips, which at stage 2 it does to placeholders.
        callbacks = {"callbacks": [callback(on_pre_optimizer_step=lambda **_: None)]}
        assert_trained_alike(*pair(folder, options=options, trainer_options=callbacks, optim="sgd", learning_rate=0.1))


@on_cpus
@pytest.mark.parametrize(
    ("options", "library"),
    list(sample([({}, "transformers"), ({"zero": True}, "trl"), ({"zero": True, "stage": 2}, "transformers")], 2)),
    ids=str,
)
def test_ddp_and_zero_match_the_trainers_own_and_resume(options, library, on_ranks, tmp_path):
    pytest.importorskip(library)
    on_ranks(2, with_ddp, tmp_path, options, library)


def make_sharded_trainer(folder, *args, **arguments):
    # FSDP2 runs on CPUs, but accelerate switches it on only for GPUs.
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    trainer = make_trainer(folder, *args, **arguments)
    trainer.accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    trainer.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    trainer.is_fsdp_enabled = True
    return trainer


def with_fsdp2(folder):
    with as_under_torchrun():
        matches_the_trainers_own(folder, {"step_in_backward": True}, make_sharded_trainer, max_grad_norm=0)
        trainer = resumes_exactly(folder, fusestep.AdamW, {"ema_decay": 0.75}, make_sharded_trainer)
        assert hasattr(trainer.optimizer.param_groups[0]["params"][0], "placements")
        ends_with_the_best_average(folder / "best", {}, make_sharded_trainer)


def with_matrix_state(folder, optimizer_class, sharding):
    with as_under_torchrun():
        if sharding == "fsdp":
            resumes_exactly(folder, optimizer_class, {}, make_sharded_trainer)
        else:
            resumes_exactly(folder, optimizer_class, {"zero": True})


@on_cpus
@pytest.mark.only_with_all
@pytest.mark.parametrize("sharding", ["fsdp", "zero"])
@pytest.mark.parametrize("optimizer_class", [fusestep.KLShampoo, fusestep.SOAP])
def test_matrix_state_resumes_on_shards(optimizer_class, sharding, on_ranks, tmp_path):
    pytest.importorskip("transformers")
    on_ranks(2, with_matrix_state, tmp_path, optimizer_class, sharding)


@on_cpus
def test_fsdp2_matches_the_trainers_own_and_resumes(on_ranks, tmp_path):
    pytest.importorskip("transformers")
    on_ranks(2, with_fsdp2, tmp_path)
