"""Lets flashoptim, which asks for a GPU, run its own kernels in Triton's interpreter."""

from types import SimpleNamespace

import pytest
import torch


class _TorchWithAGpu:
    cuda = SimpleNamespace(is_available=lambda: True)

    def __getattr__(self, name):
        return getattr(torch, name)


def interpret(monkeypatch):
    package = pytest.importorskip("flashoptim.optimizers")
    if torch.cuda.is_available():
        return
    import triton.language as tl
    from triton.runtime import interpreter

    def patch_tensor(tensor, *args, original=interpreter._patch_lang_tensor):
        """An older interpreter calls int() on an array of one element, which a newer numpy refuses."""
        original(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    def set_data(self, data, original=package._MaybeQuantizedTensor.set_data):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
            original(self, data)

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    monkeypatch.setattr(package, "torch", _TorchWithAGpu())
    monkeypatch.setattr(package, "_get_sm_count", lambda: 1)
    monkeypatch.setattr(package, "libdevice", SimpleNamespace(copysign=lambda x, sign: tl.where(sign < 0, -x, x)))
    monkeypatch.setattr(package._MaybeQuantizedTensor, "set_data", set_data)
    for kernel in vars(package).values():
        if type(kernel).__name__ == "Autotuner":  # which would time its choices
            monkeypatch.setattr(kernel, "configs", kernel.configs[-1:])
