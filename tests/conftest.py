import dataclasses
import gc
import itertools
import os
import shutil
import tempfile
import zlib
from collections import defaultdict

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from hypothesis import HealthCheck, settings

from fusestep.runtime.guard import native as native_guard
from tests import metal_shim
from tests.table import INTERPRETED, NATIVE, TARGETS, collect_garbage_less

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the whole table of algorithms, back ends and formats")


def pytest_collection_modifyitems(config, items):
    """Without --all, the tests that are marked every_pair together keep every pair of their values.

    Each other test of the table takes AdamW, its own quarter of the other algorithms, and each of its other values.
    Outside the table, Triton's slow interpreter takes every other case of a test.
    """
    if config.getoption("--all"):
        return
    tables, interpreted, kept = defaultdict(list), defaultdict(list), []
    for item in (item for item in items if not item.get_closest_marker("only_with_all")):
        places = dict(getattr(getattr(item, "callspec", None), "params", {}))
        if "algorithm" not in places:
            (interpreted[item.function] if places.get("target") == INTERPRETED else kept).append(item)
        elif item.get_closest_marker("every_pair") or _is_sampled(item, str(places["algorithm"])):
            tables[item.function].append(item)
    for table in tables.values():
        kept += _covering(table, 2 if table[0].get_closest_marker("every_pair") else 1)
    kept += [item for cases in interpreted.values() for item in cases[::2]]
    items[:] = filter(set(kept).__contains__, items)


def _is_sampled(item, algorithm):
    return algorithm == "adamw" or zlib.crc32(f"{algorithm} {item.originalname}".encode()) % 4 == 0


def _values(item):
    """The dtype, the weight format and the state format each count as a value."""
    values = dict(item.callspec.params)
    return values.pop("formats")._asdict() | values if "formats" in values else values


def _covering(items, width):
    """Few items among which each value, or each pair of values, occurs."""
    left = {item: set(itertools.combinations(map(repr, _values(item).items()), width)) for item in items}
    order = sorted(items, key=lambda item: zlib.crc32(item.name.encode()))
    while left[best := max(order, key=lambda item: len(left[item]))]:
        yield best
        left = {item: wanted - left[best] for item, wanted in left.items()}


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


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
