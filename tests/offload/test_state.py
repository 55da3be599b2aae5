"""State in host memory gives the bits of an ordinary step."""

import copy
import gc
import math
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fusestep
from fusestep.offload import host, pinning
from tests.offload.capped_driver import CappedDriver
from tests.support.checkpoints import through_a_file
from tests.support.delayed_link import offloading
from tests.support.offloaded import DEVICE, SHAPES, backward, pair, steps
from tests.support.table import (
    BY_NAME,
    ELEMENTWISE,
    FORMATS,
    WITH_REDUCTIONS,
    Algorithm,
    assert_same_bits,
    bits,
    make_params,
    needs_gpu,
    params_of,
    sample,
    snapshot,
    train,
)


def on_host(optimizer, link):
    tensors = (value for entry in optimizer.state.values() for value in entry.values() if value.numel() >= 2000)
    return {link.is_pinned(tensor) and tensor.is_cpu for tensor in tensors if tensor.dim() != 4}


@pytest.mark.turn(2)
@pytest.mark.parametrize("algorithm", [*sample(ELEMENTWISE, 4, 2), *WITH_REDUCTIONS], ids=str)
def test_every_algorithm(algorithm, link):
    offloaded, plain = pair(algorithm, "all", max_grad_norm=5)
    steps(offloaded, plain)
    assert_same_bits(snapshot(offloaded), snapshot(plain))
    assert offloaded.grad_norm == plain.grad_norm


@pytest.mark.parametrize("formats", FORMATS[:4], ids=str)
def test_the_state_in_every_format(formats, link):
    offloaded, plain = pair(BY_NAME["adamw"], "state", formats, ema_decay=0.5)
    steps(offloaded, plain)
    assert_same_bits(snapshot(offloaded), snapshot(plain))
    assert on_host(offloaded, link) == {True} and on_host(plain, link) == {False}
    assert "in host memory" in offloaded.explain()


@settings(max_examples=12)
@given(
    name=st.sampled_from(["lion", "adafactor_hf"]),
    slot_bytes=st.integers(100_000, 900_000),
    shapes=st.lists(
        st.sampled_from([(20_000, 17), (9_000, 33), (70, 4112), (400, 5, 64), (101,)]), min_size=1, max_size=3
    ),
)
@example(name="lion", slot_bytes=900_000, shapes=[(40_000, 17)])  # its blocks are half padding
def test_windows_of_any_size(name, slot_bytes, shapes):
    with offloading(DEVICE, slot_bytes):
        both = pair(BY_NAME[name], "all", shapes=shapes)
        steps(*both, count=1)
        assert_same_bits(*map(snapshot, both))


@pytest.mark.parametrize("name", ["came", "lamb", "normuon"])
def test_state_that_is_written_before_the_last_pass(name, link):
    algorithm = BY_NAME.get(name, Algorithm(name, fusestep.NorMuon, None, {}))
    offloaded, plain = pair(algorithm, "state", FORMATS[0], [(290, 528), (120, 37), (5, 3)])
    steps(offloaded, plain)
    assert_same_bits(snapshot(offloaded), snapshot(plain))


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.only_with_all)])
def test_other_back_ends(backend, link):
    offloaded, plain = pair(
        BY_NAME["adafactor_hf"], "all", shapes=[(70, 272), (1100,)], backend=backend, max_grad_norm=1
    )
    steps(offloaded, plain, count=2)
    assert_same_bits(snapshot(offloaded), snapshot(plain))


def test_readers_wait_for_the_copies(link):
    readers = [
        lambda each: bits(each.state_dict()["state"][0]["exp_avg_int8_v1"]),
        lambda each: bits(each.torch_state_dict()["state"][0]["exp_avg"]),
        lambda each: bits(each.master_weight(params_of(each)[0])),
        lambda each: bits(each.state[params_of(each)[0]]["ema"]),
        lambda each: bits(each.state.get(params_of(each)[0])["ema"]),
        lambda each: bits(dict(each.state)[params_of(each)[0]]["ema"]),
        lambda each: snapshot(copy.deepcopy(each)),
    ]

    def averaged(optimizer):
        with optimizer.ema_weights():
            return bits(params_of(optimizer)[0])

    both = pair(BY_NAME["adamw"], "state", shapes=SHAPES[:1], ema_decay=0.5)
    for read in (*readers, averaged):
        steps(*both, count=1)
        assert read(both[0]) == read(both[1])
    assert_same_bits(*map(snapshot, both))


def test_checkpoints_move_both_ways_and_moved_state_goes_back(link):
    offloaded, plain = both = pair(BY_NAME["adamw"], "state")
    steps(*both, count=1)
    saved = [through_a_file(each.state_dict()) for each in both]
    for optimizer, state_dict in zip(both, reversed(saved), strict=True):
        optimizer.load_state_dict(state_dict)
    assert on_host(offloaded, link) == {True} and on_host(plain, link) == {False}
    for entry in offloaded.state.values():
        entry.update({key: value.to(DEVICE, copy=True) for key, value in entry.items()})
    copied = copy.deepcopy(offloaded)
    steps(*both, copied)
    assert_same_bits(snapshot(offloaded), snapshot(plain)), assert_same_bits(snapshot(copied), snapshot(plain))
    assert on_host(offloaded, link) == on_host(copied, link) == {True}


def test_too_little_host_memory_changes_nothing(link, monkeypatch):
    monkeypatch.setattr(host, "available_bytes", lambda: 9000)
    ours = fusestep.AdamW(make_params([(500,), (1000,)], DEVICE), offload="state")
    before = snapshot(ours)
    with pytest.raises(MemoryError, match=r"needs 12,000 more bytes.*only 9,000"):
        train(ours)
    assert_same_bits(snapshot(ours), before)


def test_pinned_memory_and_hooks_go_with_the_optimizer(link):
    ours, _ = pair(BY_NAME["adamw"], "all", max_grad_norm=1)
    steps(ours, count=1)
    param = params_of(ours)[0]
    storage = weakref.ref(ours.state[param]["exp_avg_int8_v1"].untyped_storage())
    gc.disable()
    try:
        del ours
        assert storage() is None
    finally:
        gc.enable()
    param.sum().backward()
    assert param.grad is not None


@pytest.mark.parametrize("offload", ["state", "all"])
def test_on_a_cpu_it_changes_nothing(offload):
    ours, plain = (fusestep.AdamW(make_params([(300, 300)]), offload=each) for each in (offload, None))
    backward(0, ours, plain)
    assert params_of(ours)[0].grad is not None
    ours.step(), plain.step()
    assert_same_bits(snapshot(ours), snapshot(plain))
    with pytest.raises(ValueError, match="Invalid offload: True"):
        fusestep.AdamW(make_params(), offload=True)


@needs_gpu
@pytest.mark.parametrize("cap", [math.inf, 2**20, 0], ids=["pinned", "partly pinned", "pageable"])
@pytest.mark.parametrize("slow", ["inward", "outward", "kernels"])
def test_a_slow_stream_changes_no_bit(slow, cap, monkeypatch):
    link = host.HostLink(torch.device("cuda", torch.cuda.current_device()))  # a link remembers a refusal
    monkeypatch.setattr(host, "link_to", lambda device: link)
    monkeypatch.setattr(pinning, "_HEADROOM", 2**16)
    driver = CappedDriver(cap, torch.cuda.cudart())
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    copies = link.copies

    def with_a_sleep(stream, pairs):
        enter, *rest = copies(stream, pairs)
        sleep = [lambda: torch.cuda._sleep(300_000)]
        on_the_kernels_stream = sleep if slow == "kernels" else []
        on_this_stream = sleep if stream is getattr(link, slow, None) else []
        return [*on_the_kernels_stream, enter, *on_this_stream, *rest]

    monkeypatch.setattr(link, "copies", with_a_sleep)
    for name, formats, offload in (("adamw", FORMATS[2], "all"), ("lamb", FORMATS[0], "state")):
        with offloading("cuda", 2**16):
            offloaded, plain = pair(BY_NAME[name], offload, formats, max_grad_norm=5)
            steps(offloaded, plain, count=1, micro_batches=2)
            with mock.patch.object(link, "zeros", side_effect=AssertionError("a later step allocated")):
                steps(offloaded, plain, micro_batches=2)
            assert_same_bits(snapshot(offloaded), snapshot(plain))
        if name == "adamw":
            assert bool(driver.pinned) == (cap > 0) and bool(driver.refusals) == (cap < math.inf)


@needs_gpu
def test_13_000_tensors():
    def mappings():
        return len(Path("/proc/self/maps").read_bytes().splitlines())

    with offloading("cuda", 2**22):
        params = [[torch.nn.Parameter(row.clone()) for row in torch.ones(13_000, 256, device="cuda")] for _ in range(2)]
        both = [fusestep.AdamW(own, offload=each) for own, each in zip(params, ("state", None), strict=True)]
        before = mappings()
        for _ in range(2):
            grads = torch.randn(13_000, 256, device="cuda")
            for own, optimizer in zip(params, both, strict=True):
                for param, grad in zip(own, grads, strict=True):
                    param.grad = grad
                optimizer.step()
        assert mappings() - before < 2000
        states = [[each.state[param]["exp_avg_sq"] for param in params_of(each)] for each in both]
        assert all(state.is_pinned() for state in states[0])
        assert torch.equal(torch.stack(states[0]), torch.stack(states[1]).cpu())
        assert torch.equal(torch.stack(params[0]), torch.stack(params[1]))


@needs_gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_is_refused(link):
    ours = fusestep.AdamW(make_params([(500,)], "cuda"), torch.tensor(0.1, device="cuda"), offload="state")
    train(ours)
    with (
        pytest.raises(RuntimeError, match="offloaded state cannot be captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        ours.step()


@pytest.mark.parametrize("offload", ["state", "all"])
def test_state_that_two_parameters_share_is_updated_in_turn(offload, link):
    both = pair(BY_NAME["adamw"], offload, FORMATS[0], [(70_001,)] * 2)
    steps(*both, count=1)
    for optimizer in both:
        first, second = map(optimizer.state.get, params_of(optimizer))
        second["exp_avg_sq"] = first["exp_avg_sq"]
    for step in range(3):
        backward(step, *both)
        for optimizer in both:
            optimizer.step(), optimizer.zero_grad()
    assert_same_bits(*map(snapshot, both))
