import dataclasses
import gc
import os
import shutil
import sys
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from hypothesis import HealthCheck, settings

from fusestep.runtime.guard import native as native_guard
from tests.support import metal_shim, sampling
from tests.support.delayed_link import offloading
from tests.support.offloaded import DEVICE
from tests.support.ranks import Team
from tests.support.table import INTERPRETED, NATIVE, TARGETS, collect_garbage_less

# pyproject.toml gives the seed. With derandomize, it would be a hash of each test's name and source.
settings.register_profile(
    "seeded", derandomize=False, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the whole table of algorithms, back ends and formats")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "on_ranks" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("ranks"))
    if not config.getoption("--all"):
        items[:] = sampling.chosen(items)


def pytest_configure(config):
    if config.getoption("--all"):
        os.environ["FUSESTEP_TEST_ALL"] = "1"  # which other ranks see too
    # Workers inherit the controller's folder, and so share their kernels.
    if "FUSESTEP_CACHE_DIR" not in os.environ:
        os.environ["FUSESTEP_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="fusestep-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if not torch.backends.mps.is_available():
        torch.mps.compile_shader = metal_shim.Library
    torch.set_num_threads(1)  # workers would spin against each other; the tests of threads ask for more


def pytest_collection_finish():
    collect_garbage_less()
    if INTERPRETED in TARGETS:  # the kernels' integers wrap round on purpose
        from triton.runtime.interpreter import interpreter_builder

        interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    if optim := sys.modules.get("bitsandbytes.optim"):  # the Trainer leaves overrides there, for any later optimizer
        optim.GlobalOptimManager.get_instance().initialize()


@pytest.fixture(params=TARGETS, ids=str)
def target(request):
    """Every back end that can run here."""
    return request.param


@pytest.fixture(params=NATIVE, ids=str)
def native(request):
    """The back ends that run at full speed here, for long tests."""
    return request.param


@pytest.fixture(params=["native", "python"])
def either_guard(request, monkeypatch):
    assert native_guard.functions() is not None
    if request.param == "python":
        monkeypatch.setattr(native_guard, "functions", lambda: None)
    return request.param


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def link():
    """Offloads even small tensors: through the GPU's link to the host, or through a stand-in for it."""
    with offloading(DEVICE, 2**12 if DEVICE == "cpu" else 2**16) as link:
        yield link


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    """`on_ranks(size, function, *args)` runs the function on each of `size` ranks. `backend="nccl"` needs one GPU."""
    teams = {}

    def run(size, function, *args, backend="gloo"):
        if (size, backend) not in teams:
            teams[size, backend] = Team(size, backend, tmp_path_factory.mktemp("ranks") / "rendezvous")
        if failure := teams[size, backend].run(function, args):
            teams.pop((size, backend)).stop()  # the others may be stuck in a collective
            pytest.fail(failure, pytrace=False)

    yield run
    for team in teams.values():
        team.stop()
