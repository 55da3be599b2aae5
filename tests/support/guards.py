"""The guards of each tensor, transcribed for float64 gradients, and batches that set them off."""

import math

import torch

from tests.support import oracles

BOTH = {"skip_nonfinite": "tensor", "max_grad_spike": 1.5}
# For each step: the gradients' size, and the value that one element gets in some of the parameters, by index.
BATCHES = [
    (1.0, {0: math.nan}),
    (0.5, {}),
    (8.0, {1: -math.inf}),
    (0.25, {}),
    (16.0, {2: math.nan, 3: math.inf}),
    (1.0, {}),
]


class Guards:
    """Edits the gradients for another optimizer. One that is skipped becomes None."""

    def __init__(self, params, skip_nonfinite=False, max_grad_spike=None, max_grad_norm=None, **own_clips):
        self.params, self.skips, self.k = params, skip_nonfinite == "tensor", max_grad_spike
        self.global_clip, self.own_clips = {"max_grad_norm": max_grad_norm} if max_grad_norm else {}, own_clips
        self.means, self.counts = [0.0] * len(params), [0] * len(params)
        self.skipped_steps = self.spikes = 0

    def __call__(self):
        bad = [p for p in self.params if self.skips and p.grad is not None and not p.grad.isfinite().all()]
        self.skipped_steps += bool(bad)
        for param in bad:
            param.grad = None
        oracles.clip(self.params, **self.own_clips)
        for index, param in enumerate(self.params):
            if self.k and param.grad is not None and 0 < (n := param.grad.norm().item()) < math.inf:
                self.counts[index] += 1
                c = n if self.counts[index] == 1 else min(n, self.k * self.means[index])
                param.grad *= c / n
                self.spikes += c < n
                self.means[index] += (c - self.means[index]) * max(1 / self.counts[index], 0.02)
        oracles.clip(self.params, **self.global_clip)

    def assert_agrees_with(self, optimizer, params, tolerance=1e-5):
        assert optimizer.skipped_steps == self.skipped_steps
        for param, mean, count in zip(params, self.means, self.counts, strict=True):
            entry = optimizer.state.get(param, {})
            assert float(entry.get("grad_norm_count", 0)) == count
            assert math.isclose(float(entry.get("grad_norm_mean", 0)), mean, rel_tol=tolerance)


def gradients(step, params):
    """Returns those of one of `BATCHES`: whole, on the CPU and in the parameters' dtypes."""
    size, poisons = BATCHES[step]
    generator = torch.Generator().manual_seed(step)
    grads = [(size * torch.randn(param.shape, generator=generator)).to(param.dtype) for param in params]
    for index, poison in poisons.items():
        grads[index].view(-1)[-1] = poison
    return grads


def assign(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = None if grad is None else grad.to(param.device, param.dtype, copy=True)
