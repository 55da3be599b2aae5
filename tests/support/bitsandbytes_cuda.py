"""What bitsandbytes' CUDA kernel does in a step of 8-bit AdEMAMix (kOptimizerStatic8bit2StateBlockwise), on a CPU."""

import pytest
import torch

BLOCK = 256


def use_on_the_cpu(monkeypatch, last_writers):
    """Its blocks run at once. `last_writers` yields "fast" or "slow" for each step in which two write one scale."""

    def step(name, grad, param, state1, state2, beta1, beta2, beta3, alpha, eps, count, lr, *rest, **_):
        signed, unsigned, scales1, scales2, decay = rest
        grad, scales1, n = grad.flatten(), scales1.view(-1), grad.numel()
        starts = torch.arange(0, n, BLOCK)
        places = {"fast": starts // BLOCK, "slow": (n + starts) // BLOCK}
        fast = beta1 * _decoded(state1[0], signed, scales1[places["fast"]]) + (1 - beta1) * grad
        slow = beta3 * _decoded(state1[1], signed, scales1[places["slow"]]) + (1 - beta3) * grad
        square = beta2 * _decoded(state2, unsigned, scales2) + (1 - beta2) * grad * grad
        update = (fast / (1 - beta1**count) + alpha * slow) / ((square / (1 - beta2**count)).sqrt() + eps)
        param.data.sub_(lr * update.view_as(param)).mul_(1 - lr * decay)
        scales2.copy_(_encode(square, unsigned, state2))
        scales = {"fast": _encode(fast, signed, state1[0]), "slow": _encode(slow, signed, state1[1])}
        for average in ("fast", "slow", *([next(last_writers)] if n % BLOCK else [])):
            scales1[places[average]] = scales[average]

    monkeypatch.setattr(pytest.importorskip("bitsandbytes.functional"), "optimizer_update_8bit_blockwise", step)


def _decoded(codes, table, scales):
    return table[codes.flatten().long()] * scales.repeat_interleave(BLOCK)[: codes.numel()]


def _encode(values, table, codes):
    """Writes the nearest codes that have the values' signs, and returns the blocks' scales."""
    blocks = values.split(BLOCK)
    scales = torch.stack([block.abs().max() for block in blocks])
    shares = torch.cat([block / scale for block, scale in zip(blocks, scales, strict=True)])
    nearest = torch.bucketize(shares, (table[1:] + table[:-1]) / 2)
    nearest += (table[nearest].signbit() != values.signbit()) * torch.where(values > 0, 1, -1)
    codes.copy_(nearest.view_as(codes))
    return scales
