"""The one registry of gradient hooks."""

import gc
import re
import threading
import weakref
from pathlib import Path

import torch

import fusestep
from tests.support.offloaded import DEVICE
from tests.support.table import make_params


def files_with(pattern):
    return [path.name for path in Path(fusestep.__file__).parent.rglob("*.py") if re.search(pattern, path.read_text())]


def test_one_file_registers_hooks_on_parameters_and_none_searches_the_heap():
    assert files_with(r"(?<!stand_in)\.(register_post_accumulate_grad_hook|register_hook)\(") == ["hooks.py"]
    assert files_with(r"\bimport gc\b|\bfrom gc\b|_current_frames") == []


def test_a_parameter_has_one_hook_for_as_long_as_anything_needs_it(link):
    (param,) = make_params([(500,)], DEVICE)
    older, newer = (fusestep.SGD([param], offload="all") for _ in range(2))
    with newer.step_in_backward():
        param.sum().backward()
        assert len(param._post_accumulate_grad_hooks) == 1
    del newer
    older.zero_grad(), param.sum().backward()
    assert type(param.grad) is not torch.Tensor
    del older
    assert not param._post_accumulate_grad_hooks


def test_an_optimizer_that_leaves_gradients_in_place_adds_no_hook():
    (param,) = make_params([(5,)])
    ours = fusestep.SGD([param])
    assert not param._post_accumulate_grad_hooks
    with ours.step_in_backward():
        param.sum().backward()
    assert not param._post_accumulate_grad_hooks


def test_a_thread_that_is_filling_a_tuple_lives_through_a_first_step_in_backward():
    (param,) = make_params([(5,)])
    is_filling, has_stepped, results = threading.Event(), threading.Event(), []

    def items():
        yield 1
        is_filling.set()
        has_stepped.wait(60)
        yield 2

    thread = threading.Thread(target=lambda: results.append(tuple(items())))
    thread.start(), is_filling.wait(60)
    frozen = gc.get_freeze_count()
    with fusestep.SGD([param]).step_in_backward():
        (param.sum() * 2).backward()
        has_stepped.set(), thread.join()
    assert results == [(1, 2)] and gc.get_freeze_count() <= frozen
    reference = weakref.ref(param)
    del param
    gc.collect()
    assert reference() is None


def test_the_optimizer_that_is_in_use_takes_its_gradients_back(link):
    (param,) = make_params([(500,)], DEVICE)
    ours, _unused = fusestep.SGD([param], offload="all"), fusestep.SGD([param])
    for is_in_place in (True, False):
        param.sum().backward()
        assert (type(param.grad) is torch.Tensor) == is_in_place
        ours.step(), ours.zero_grad()
