"""Runs a native function on as many threads as `torch.set_num_threads` allows."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from fusestep import torch_compat

NATIVE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


@cache
def _openmp() -> Callable[..., None] | None:
    """The team that torch already has is warm, and is not fighting ours for the cores."""
    start = getattr(torch_compat.torch_library(), "GOMP_parallel", None)
    if start is not None:
        start.argtypes = [NATIVE, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        start.restype = None
    return start


@cache
def _pool(process: int, helpers: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(helpers, thread_name_prefix="fusestep")


def run_in_parallel(worker: Any, argument: int) -> None:
    """Every thread calls `worker(argument)`; the workers share out the work among themselves."""
    threads = torch.get_num_threads()
    if threads == 1:
        worker(argument)
    elif (start := _openmp()) is not None:
        start(worker, argument, threads, 0)
    else:
        helpers = [_pool(os.getpid(), threads - 1).submit(worker, argument) for _ in range(threads - 1)]
        try:
            worker(argument)
        finally:
            for helper in helpers:
                helper.result()
