"""Copies arrays to a device without waiting for it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def pinned(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Returns a host tensor that is pinned if the device is a GPU, so that copying it there does not wait."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copies the array to the device without waiting. On a CPU, the result shares the array's memory."""
    return pinned(values, device).to(device, non_blocking=True)
