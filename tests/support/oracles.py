"""The algorithms that torch lacks: their authors' packages, or transcriptions. Tests run them on float64 parameters."""

import importlib.util
import math
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch


def _from_package(module, name, **fixed):
    def build(params, **options):
        if (
            module.startswith("timm_optim")
            and "timm_optim" not in sys.modules
            and (timm := importlib.util.find_spec("timm"))
        ):
            # Importing timm itself needs torchvision.
            sys.modules["timm_optim"] = ModuleType("timm_optim")
            sys.modules["timm_optim"].__path__ = [str(Path(timm.origin).parent / "optim")]
        optimizer = getattr(pytest.importorskip(module), name)(params, **options, **fixed)
        getattr(optimizer, "train", lambda: None)()
        optimizer.register_step_pre_hook(_leave_out_empty_tensors)
        return optimizer

    return build


def _leave_out_empty_tensors(optimizer, *_):
    """The packages divide by a tensor's size."""
    for param in (param for group in optimizer.param_groups for param in group["params"] if not param.numel()):
        param.grad = None


Adafactor = _from_package("torch.optim", "Adafactor")
AdafactorHF = _from_package("transformers.optimization", "Adafactor")
AdamWScheduleFree = _from_package("schedulefree", "AdamWScheduleFree", foreach=False)
CAME = _from_package("came_pytorch", "CAME")
Lamb = _from_package("timm_optim.lamb", "Lamb")
Lars = _from_package("timm_optim.lars", "Lars")
Prodigy = _from_package("prodigyopt", "Prodigy")
StableAdamW = _from_package("optimi", "StableAdamW", triton=False, foreach=False)


class Transcription(torch.optim.Optimizer):
    def __init__(self, params, maximize=False, **options):
        super().__init__(params, self.DEFAULTS | options | {"maximize": maximize})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["t"] = state.get("t", 0) + 1

                def average(name, beta, x, state=state):
                    state[name] = beta * state.get(name, 0) + (1 - beta) * x
                    return state[name]

                p.copy_(self.update(p, -p.grad if group["maximize"] else p.grad.clone(), state, average, **group))


class AdamWTF(Transcription):
    DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "use_nesterov": False}  # noqa: RUF012

    def update(self, p, g, state, average, lr, betas, eps, weight_decay, use_nesterov, **_):
        m, v = average("exp_avg", betas[0], g), average("exp_avg_sq", betas[1], g**2)
        c1, c2 = (1 - beta ** state["t"] for beta in betas)
        u = betas[0] * m + (1 - betas[0]) * g if use_nesterov else m
        return p * (1 - weight_decay) - lr * (c2**0.5 / c1) * u / (v.sqrt() + eps)


class Adan(Transcription):
    DEFAULTS = {"betas": (0.98, 0.92, 0.99), "eps": 1e-8, "no_prox": False}  # noqa: RUF012

    def update(self, p, g, state, average, lr, betas, eps, weight_decay, no_prox, **_):
        d = g + state.get("neg_pre_grad", -g)
        state["neg_pre_grad"] = -g
        m, v = average("exp_avg", betas[0], g), average("exp_avg_diff", betas[1], d)
        n = average("exp_avg_sq", betas[2], (g + betas[1] * d) ** 2)
        c1, c2, c3 = (1 - beta ** state["t"] for beta in betas)
        u = (m / c1 + betas[1] * v / c2) / (n.sqrt() / c3**0.5 + eps)
        return p * (1 - lr * weight_decay) - lr * u if no_prox else (p - lr * u) / (1 + lr * weight_decay)


class AdEMAMix(Transcription):
    DEFAULTS = {"betas": (0.9, 0.999, 0.9999), "alpha": 5.0, "t_alpha": None, "t_beta3": None, "eps": 1e-8}  # noqa: RUF012

    def update(self, p, g, state, average, lr, betas, alpha, t_alpha, t_beta3, eps, weight_decay, **_):
        t, (beta1, beta2, beta3) = state["t"], betas
        if t_alpha:
            alpha = min(t * alpha / t_alpha, alpha)
        if t_beta3 and t < t_beta3:
            start, end = math.log(beta1), math.log(beta3)
            beta3 = min(math.exp(start * end / ((1 - t / t_beta3) * end + t / t_beta3 * start)), beta3)
        mix = average("exp_avg_fast", beta1, g) / (1 - beta1**t) + alpha * average("exp_avg_slow", beta3, g)
        return p - lr * (mix / ((average("exp_avg_sq", beta2, g**2) / (1 - beta2**t)).sqrt() + eps) + weight_decay * p)


class Lion(Transcription):
    DEFAULTS = {"betas": (0.9, 0.99)}  # noqa: RUF012

    def update(self, p, g, state, average, lr, betas, weight_decay, **_):
        direction = torch.sign(betas[0] * state.get("exp_avg", 0) + (1 - betas[0]) * g)
        average("exp_avg", betas[1], g)
        return p * (1 - lr * weight_decay) - lr * direction


def newton_schulz(matrix, coefficients=((3.4445, -4.7750, 2.0315),) * 5, eps=1e-7):
    x = matrix.double() / matrix.double().norm().clamp(min=eps)
    u, s, vt = torch.linalg.svd(x, full_matrices=False)
    for a, b, c in coefficients:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vt


class Muon(Transcription):
    DEFAULTS = {"momentum": 0.95, "nesterov": True, "adjust_lr_fn": None, "weight_decay": 0.1}  # noqa: RUF012

    def update(self, p, g, state, average, lr, weight_decay, momentum, nesterov, adjust_lr_fn, **_):
        buffer = average("momentum_buffer", momentum, g)
        direction = momentum * buffer + (1 - momentum) * g if nesterov else buffer
        rows, columns = p.shape
        gain = 0.2 * max(p.shape) ** 0.5 if adjust_lr_fn == "match_rms_adamw" else max(1, rows / columns) ** 0.5
        gain = (rows / columns) ** 0.5 if adjust_lr_fn == "spectral_unclamped" else gain
        update = self.evened_out(newton_schulz(direction), average, **_)
        decays = p * update >= 0 if _.get("cautious_weight_decay") else 1
        return p - lr * (weight_decay * decays * p + gain * update)

    def evened_out(self, update, average, **_):
        return update


class NorMuon(Muon):
    def evened_out(self, update, average, beta2=0.95, **_):
        v = average("second_momentum_buffer", beta2, update.square().mean(1, keepdim=True))
        even = update / (v.sqrt() + 1e-10)
        return even * update.norm() / even.norm()


def clip(params, max_grad_value=None, max_tensor_grad_norm=None, max_grad_norm=None):
    """With torch's own functions, in the documented order."""
    if max_grad_value:
        torch.nn.utils.clip_grad_value_(params, max_grad_value)
    if max_tensor_grad_norm:
        for param in params:
            torch.nn.utils.clip_grad_norm_([param], max_tensor_grad_norm)
    if max_grad_norm:
        torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
