"""A float64 transcription of KLShampoo with exact roots, and gradients that are hard for it."""

import itertools
import math

import torch


def root(covariance, damping):
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * (values.clamp(min=0) + damping * covariance.norm()).rsqrt() @ vectors.mT


class KLShampoo(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, weight_decay=0.1, momentum=0.95, beta2=0.95, **others):
        defaults = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, beta2=beta2, block_size=768, root_every=3)
        super().__init__(params, defaults | dict(damping=3e-5, matrices="flatten") | others)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in filter(lambda param: param.grad is not None, group["params"]):
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                for index, blocks in enumerate(zip(*(self.blocks(x, group) for x in (param, param.grad)), strict=True)):
                    self.update(*blocks, state.setdefault(index, {}), state["step"], **group)

    @staticmethod
    def blocks(tensor, group):
        stack = tensor.view(-1, *tensor.shape[-2:]) if group["matrices"] == "stack" else tensor.view(1, len(tensor), -1)
        pieces = list(stack)
        for dim in (0, 1):
            cuts = (piece.tensor_split(math.ceil(piece.shape[dim] / group["block_size"]), dim) for piece in pieces)
            pieces = list(itertools.chain(*cuts))
        return pieces

    @staticmethod
    def update(p, g, own, step, lr, weight_decay, momentum, beta2, root_every, damping, **_):
        p *= 1 - lr * weight_decay
        m, n = g.shape
        if not own and not g.any():
            return
        if not own:
            own["M"] = torch.zeros_like(g)
            own["L"], own["R"] = (g.square().mean().sqrt() * torch.eye(side, dtype=g.dtype) for side in (m, n))
            own["A"], own["B"] = root(own["L"], damping), root(own["R"], damping)
        gb, ag = g @ own["B"], own["A"] @ g
        own["L"] = beta2 * own["L"] + (1 - beta2) * gb @ gb.T / n
        own["R"] = beta2 * own["R"] + (1 - beta2) * ag.T @ ag / m
        if step <= 30 or step % root_every == 0:
            own["A"], own["B"] = root(own["L"], damping), root(own["R"], damping)
        own["M"] = momentum * own["M"] + (1 - momentum) * g
        direction = momentum * own["M"] + (1 - momentum) * g
        variance = (1 - momentum) * (1 + 2 * momentum - 2 * momentum**3) / (1 + momentum)
        p -= 0.2 * lr * own["A"] @ direction @ own["B"] / math.sqrt(variance)


def _noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _rank_one(shape, seed):
    return (_noise(shape[0], seed)[:, None] * _noise(math.prod(shape[1:]), seed + 1000)).view(shape)


def _correlated(shape, step):
    """Its covariances' eigenvalues fall as 1/i², and its mean is not zero."""
    rows, columns = shape[0], math.prod(shape[1:])
    left, right = (_noise((side, side), -side) / torch.arange(1, side + 1) for side in (rows, columns))
    return (left @ (_noise((rows, columns), step) + _noise((rows, columns), -1)) @ right.T).view(shape)


GRADIENTS = {
    "noise": _noise,
    "1e-7": lambda shape, step: 1e-7 * _noise(shape, step),
    "1e4": lambda shape, step: 1e4 * _noise(shape, step),
    "1e-22": lambda shape, step: 1e-22 * _noise(shape, step),
    "1e22": lambda shape, step: 1e22 * _noise(shape, step),
    "correlated": _correlated,
    "rank one": _rank_one,
    "always the same of rank one": lambda shape, step: _rank_one(shape, 0),
    "zeros at first and later": lambda shape, step: _noise(shape, step) * (step > 2 and step % 7 != 0),
    "zeros on most steps": lambda shape, step: _noise(shape, step) * (step < 3 or step % 16 == 0),
    "zeros in some rows": lambda shape, step: _noise(shape, step).index_fill(0, torch.arange(shape[0] // 2), 0),
    "zeros until after the first roots": lambda shape, step: _noise(shape, step) * (step > 30),
}


def train_on(gradients, *optimizers, steps, start=0):
    for step in range(start, start + steps):
        for optimizer in optimizers:
            params = (param for group in optimizer.param_groups for param in group["params"])
            for index, param in enumerate(params):
                grad = gradients(param.shape, step) * (1 + index % 3)
                param.grad = grad.to(param.device, param.dtype)
            optimizer.step()
