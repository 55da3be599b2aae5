"""The hand-written Triton kernels for NVIDIA GPUs. Only `available` may be imported before it has returned True."""

from __future__ import annotations

from functools import cache

import torch


@cache
def available(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        from fusestep.linalg.kernels.newton_schulz import symmetric_product

        a, out = torch.zeros(2, 1, 512, 512, dtype=torch.float16, device=device)
        with torch.cuda.device(device):
            symmetric_product(a, a.mT, out, 1.0, None)()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the elementwise kernels will have said what is wrong with Triton
        return False
    return True
