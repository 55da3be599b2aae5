"""The table of optimizers that we may take over from: how to tell each, and how its keys and state translate.

A live optimizer is told by its class. A state dict does not name that, so its keys must tell. No package is imported.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from fusestep.checkpoints.origin import NARROW, Origin, decoupled, renamed
from fusestep.checkpoints.packages import bitsandbytes, flashoptim, keller_jordan, optimi, pytorch_optimizer, torchao
from fusestep.language.rule import Group

RULES = {
    "Adam": ("adam", "cycled_adamw"),
    "AdamW": ("adam", "cycled_adamw"),
    "AdafactorHF": ("adafactor_hf",),
    "AdamWScheduleFree": ("adamw_schedule_free",),
    "AdamWTF": ("adamw_tf",),
    "KLShampoo": ("kl_shampoo",),
    "SparseAdam": ("sparse_adam",),
    "StableAdamW": ("stable_adamw",),
}
"""The names of a class's rules, unless it is the class's own in lower case."""

SWITCHES = {
    **dict.fromkeys(("bias_correction", "correct_bias", "adam_w_mode"), True),
    **dict.fromkeys(("caution", "cautious", "adam_debias", "adanorm", "ams_bound", "use_gc"), False),
    **dict.fromkeys(("decouple_lr", "decay_at_z", "decoupling_c", "use_palm"), False),
}
"""As `Origin.needs`, for those that mean the same in any package."""
ABOUT_DECAY = {"corrected_weight_decay", "decay_at_z", "decouple_lr", "decoupled_weight_decay", "fixed_decay"}
ABOUT_DECAY |= {"adam_w_mode", "decouple_wd", "weight_decouple"}
"""The switches that make no difference without weight decay."""


def _bitsandbytes(ours: tuple[str, ...], marks: str, *states: str, **fields: Any) -> Origin:
    entry = partial(fields.pop("entry", bitsandbytes.entry), names=tuple(tuple(names.split()) for names in states))
    classes = " ".join(f"bitsandbytes.{paged}{name}{bits}" for name in ours for paged, bits in _BITSANDBYTES_FORMS)
    fields |= dict(keeps="state1", entry=entry, settings=fields.get("settings", bitsandbytes.settings))
    return Origin(f"bitsandbytes' {ours[0]}", marks, ours, classes, **fields)


def _optimi(name: str, marks: str, ours: tuple[str, ...], classes: str, **fields: Any) -> Origin:
    fields = dict(group=optimi.group, entry=optimi.entry, settings=optimi.settings) | fields
    return Origin(f"optimi's {name}", f"kahan_sum {marks}", ours, classes, **fields)


def _flashoptim(ours: tuple[str, ...], marks: str, classes: str) -> Origin:
    fields: dict[str, Any] = dict(group=flashoptim.group, entry=flashoptim.entry, settings=flashoptim.settings)
    return Origin(f"flashoptim's {ours[0]}", f"master_bytewidth {marks}", ours, classes, **fields)


def _keller_jordan(marks: str, classes: str, **fields: Any) -> Origin:
    fields |= dict(when=keller_jordan.has_no_other_keys, group=keller_jordan.muon_group, divides_state=True)
    return Origin("Keller Jordan's Muon", marks, ("Muon",), classes, settings=keller_jordan.muon_settings, **fields)


def _saves_memory(optimizer: Any, group: Group) -> Group:
    return NARROW


def _adafactor_settings(optimizer: Any, group: Group) -> Group:
    """Drops the rate that AdafactorSchedule writes into the groups, which `relative_step` ignores."""
    return {**NARROW, "lr": None} if group["relative_step"] else NARROW


def _corrects_the_rate(group: Group) -> bool:
    """Tells whether the last step's rate had the second moment's bias correction in it."""
    correction = math.sqrt(1 - group["betas"][1] ** group["k"])
    rate = group["lr"] * min(1, group["k"] / max(1, group["warmup_steps"]))
    return 0 < correction < 0.999 and rate > 0 and math.isclose(group["scheduled_lr"], rate * correction)


def _cannot_maximize(group: Group) -> bool:
    """Tells a package's own key from a user's key of that name in a group of ours or torch's."""
    return "maximize" not in group


_ADAM = ("AdamW", "Adam")
_TIMM = {"corrected_weight_decay": False, "clipping_threshold": None}
_BARE = "betas eps weight_decay"
_BITSANDBYTES_FORMS = [(paged, bits) for paged in ("", "Paged") for bits in ("", "8bit", "32bit")]
_NO_8_BIT_DECAY = dict(entry=bitsandbytes.rmsprop_or_adagrad_entry, settings=bitsandbytes.rmsprop_or_adagrad_settings)
_WITH_AUX_ADAM = "*.MuonWithAuxAdam *.SingleDeviceMuonWithAuxAdam"  # its one file is often copied into a project

# The first that fits is taken, so a row comes before those whose marks it has too.
ORIGINS = (
    # torch.optim and fusestep, where no other package has these keys.
    Origin("Adam or AdamW", "betas amsgrad decoupled_weight_decay", _ADAM, "torch.AdamW torch.Adam"),
    Origin("SGD", "momentum dampening nesterov fused", ("SGD",), "torch.SGD"),
    Origin("RMSprop", "alpha centered maximize", ("RMSprop",), "torch.RMSprop"),
    # Before its relatives, which have some of its keys.
    Origin(
        "SOAP (pytorch_optimizer's)",
        "precondition_frequency max_precondition_dim precondition_1d normalize_gradient",
        ("SOAP",),
        "pytorch_optimizer.SOAP",
        entry=pytorch_optimizer.soap_entry,
        values_in_state=pytorch_optimizer.soap_values_in_state,
        settings=pytorch_optimizer.soap_settings,
    ),
    # Algorithms that we lack, and whose keys could pass for those of one that we have.
    Origin("timm's Muon", "ns_steps safety_factor"),
    Origin("timm's RMSpropTF", "alpha lr_in_momentum"),
    Origin("timm's AdaBelief", "amsgrad rectify"),
    Origin("timm's NvNovoGrad", "amsgrad grad_averaging"),
    Origin("timm's Adafactor", "relative_step eps_scale"),
    Origin("AdamP or SGDP", "delta wd_ratio"),
    Origin("optimi's Ranger", "kahan_sum k alpha"),
    Origin("schedulefree's RAdamScheduleFree", "weight_lr_power silent_sgd_phase"),
    Origin("schedulefree's SGDScheduleFree", "weight_lr_power momentum", when=lambda group: "betas" not in group),
    Origin("schedulefree's AdamWScheduleFreePaper", "betas k warmup_steps scheduled_lr", when=_corrects_the_rate),
    Origin("bitsandbytes' LAMB or LARS", "state1 unorm_vec"),
    Origin("bitsandbytes' PytorchLARS", "momentum max_unorm"),
    Origin("apex's FusedNovoGrad", "grad_averaging init_zero"),
    Origin("DeepSpeed's FusedLamb", "max_coeff min_coeff"),
    Origin("another package's LARS", "momentum trust_coefficient"),
    Origin("the SOAP of its authors or of heavyball", "betas max_precond_dim"),
    Origin("another package's SOAP or Shampoo", "betas shampoo_beta"),
    Origin("another package's SOAP or Shampoo", "betas precondition_frequency"),
    Origin("Shampoo", "betas decoupled_learning_rate"),
    Origin("GaLore or a relative", "betas projector"),
    Origin("D-Adaptation", "lr numerator_weighted"),
    Origin("pytorch_optimizer's FlashAdamW", "betas master_byte_width"),
    Origin("pytorch_optimizer's AdaShift", "betas keep_num"),
    Origin("pytorch_optimizer's FOCUS", "exp_avg pbar"),
    Origin("pytorch_optimizer's LoRARite", "betas lora_l_dim"),
    Origin("pytorch_optimizer's StableSPAM", "exp_avg m_norm_t"),
    Origin("pytorch_optimizer's AdaFactor or Adalite", "weight_decouple eps1"),
    # Other packages' forms of our algorithms.
    Origin("pytorch_optimizer's AdaDelta", "weight_decouple rho", ("Adadelta",), needs={"weight_decouple": False}),
    Origin("pytorch_optimizer's AdaMax", "weight_decouple exp_inf", ("Adamax",), needs={"weight_decouple": False}),
    Origin("pytorch_optimizer's SGDW", "weight_decouple dampening", ("SGD",), needs={"weight_decouple": False}),
    Origin("one of pytorch_optimizer's", "weight_decouple eps"),
    Origin(
        "pytorch_optimizer's Lion",
        "weight_decouple betas",
        ("Lion",),
        needs={"weight_decouple": True, "fixed_decay": False},
    ),
    _optimi("Adan", "beta3", ("Adan",), "optimi.Adan", group=optimi.adan_group, entry=optimi.adan_entry),
    _optimi(
        "SGD",
        "torch_init",
        ("SGD",),
        "optimi.SGD",
        needs={"decouple_wd": False},
        group=optimi.sgd_group,
        entry=optimi.sgd_entry,
    ),
    _optimi(
        "Adam, AdamW or RAdam",
        "decouple_wd",
        (*_ADAM, "RAdam"),
        "optimi.AdamW optimi.Adam optimi.RAdam",
        becomes={"optimi.RAdam": "RAdam"},
        group=optimi.adam_group,
        entry=optimi.adam_entry,
    ),
    _optimi("StableAdamW", "beta1 eps", ("StableAdamW",), "optimi.StableAdamW", group=optimi.stable_adamw_group),
    _optimi("Lion", "beta1", ("Lion",), "optimi.Lion"),
    _flashoptim(_ADAM, "eps", "flashoptim.FlashAdamW flashoptim.FlashAdam"),
    _flashoptim(("SGD",), "momentum", "flashoptim.FlashSGD flashoptim.FlashSGDW"),
    _flashoptim(("Lion",), "betas", "flashoptim.FlashLion"),
    Origin("timm's AdamW", "amsgrad caution", _ADAM, "timm*.AdamWLegacy", needs=_TIMM, group=decoupled),
    Origin("timm's SGDW", "dampening caution", ("SGD",), "timm*.SGDW", needs={"weight_decay": 0}),
    Origin(
        "timm's NAdamLegacy",
        "betas schedule_decay",
        ("NAdam",),
        "timm*.NAdamLegacy",
        group=lambda group: renamed(group, schedule_decay="momentum_decay") | {"decoupled_weight_decay": False},
        entry=lambda entry, group: renamed(entry, m_schedule="mu_product"),
    ),
    Origin("AdEMAMix", "t_alpha t_beta3 maximize", ("AdEMAMix",)),
    _bitsandbytes(
        ("AdEMAMix",),
        "betas t_alpha t_beta3",
        "exp_avg_fast exp_avg_slow",
        "exp_avg_sq",
        when=lambda group: len(group["betas"]) == 3,
        group=bitsandbytes.ademamix_group,
    ),
    # Its Adam has decoupled decay too. Before version 0.44, only the state tells it.
    _bitsandbytes(_ADAM, "betas t_alpha t_beta3", "exp_avg", "exp_avg_sq", group=bitsandbytes.adam_group),
    _bitsandbytes(_ADAM, "betas state2", "exp_avg", "exp_avg_sq", group=bitsandbytes.adam_group),
    # The rest have the same keys. Where Lion has its second beta, SGD has its dampening.
    _bitsandbytes(
        ("Lion",),
        _BARE,
        "exp_avg",
        when=lambda group: not group["eps"] and group["betas"][1] > 0.5,
        group=bitsandbytes.lion_group,
    ),
    _bitsandbytes(
        ("SGD",), _BARE, "momentum_buffer", when=lambda group: not group["eps"], group=bitsandbytes.sgd_group
    ),
    _bitsandbytes(
        ("Adagrad",),
        _BARE,
        "sum",
        when=lambda group: not any(group["betas"]),
        group=bitsandbytes.adagrad_group,
        **_NO_8_BIT_DECAY,
    ),
    _bitsandbytes(("RMSprop",), f"{_BARE} state1", "square_avg", group=bitsandbytes.rmsprop_group, **_NO_8_BIT_DECAY),
    Origin(
        "the AdamW of Keller Jordan's Muon",
        "use_muon betas",
        _ADAM,
        _WITH_AUX_ADAM,
        when=keller_jordan.has_no_other_keys,
        becomes={"*": "Muon"},
        group=keller_jordan.adamw_group,
        settings=keller_jordan.adamw_settings,
    ),
    _keller_jordan("use_muon momentum", _WITH_AUX_ADAM),
    # Ours, and the packages that they follow.
    Origin("Adafactor", "beta2_decay eps", ("Adafactor",), "torch.Adafactor", settings=_saves_memory),
    Origin(
        "AdafactorHF (transformers' Adafactor)",
        "relative_step decay_rate",
        ("AdafactorHF",),
        "transformers.Adafactor",
        settings=_adafactor_settings,
    ),
    Origin("Adagrad", "lr_decay eps", ("Adagrad",), "torch.Adagrad", keeps="sum"),
    Origin("AdamWScheduleFree", "betas weight_lr_power", ("AdamWScheduleFree",), "schedulefree.AdamWScheduleFree"),
    Origin("AdamWTF", "betas use_nesterov", ("AdamWTF",)),
    Origin("Adan", "no_prox max_grad_norm", ("Adan",), when=lambda group: bool(group["max_grad_norm"]), clips=True),
    Origin("Adan", "betas no_prox", ("Adan",), "timm*.Adan"),
    Origin("ASGD", "lambd t0", ("ASGD",), "torch.ASGD"),
    Origin("CAME", "betas clip_threshold", ("CAME",), "came_pytorch.CAME", settings=_saves_memory),
    Origin("KLShampoo", "block_size root_every", ("KLShampoo",)),
    Origin("Lamb", "bias_correction grad_averaging", ("Lamb",), "timm*.Lamb", clips=True),
    Origin("Lars", "momentum trust_coeff", ("Lars",), "timm*.Lars"),
    Origin("NorMuon", "ns_steps ns_coefficients beta2", ("NorMuon",)),
    Origin("Muon", "ns_steps ns_coefficients", ("Muon",), "torch.Muon"),
    Origin("Muon's AdamW", "amsgrad algorithm", _ADAM, group=decoupled),
    Origin("NAdam", "betas momentum_decay", ("NAdam",), "torch.NAdam"),
    Origin("Prodigy", "d0 d_coef", ("Prodigy",), "prodigyopt.Prodigy"),
    Origin("Rprop", "etas step_sizes", ("Rprop",), "torch.Rprop"),
    Origin("StableAdamW", "betas eps decouple_lr", ("StableAdamW",)),
    # Those with few keys of their own, as old versions of torch have.
    Origin(
        "apex's or DeepSpeed's Adam",
        "betas bias_correction",
        _ADAM,
        when=_cannot_maximize,
        unsaid="decoupled_weight_decay",
    ),
    Origin("transformers' AdamW", "betas correct_bias", _ADAM, group=decoupled),
    Origin(
        "Adam or AdamW",
        "betas amsgrad",
        _ADAM,
        "torchao.Adam*8bit torchao.Adam*4bit torchao.Adam*Fp8 torchao._AdamW",
        entry=torchao.entry,
        settings=torchao.settings,
    ),
    Origin("RAdam", "betas eps decoupled_weight_decay", ("RAdam",), "torch.RAdam"),
    Origin("timm's NAdamW, Adopt, LaProp or Mars", "betas eps caution"),
    Origin("a relative of Keller Jordan's Muon", "use_muon", when=_cannot_maximize),
    Origin("SGD", "momentum dampening", ("SGD",)),
    _keller_jordan("momentum weight_decay", "*.SingleDeviceMuon muon.Muon", keeps="momentum_buffer"),
    Origin("RMSprop", "alpha centered", ("RMSprop",)),
    Origin("Adamax", "betas exp_inf", ("Adamax",), "torch.Adamax"),
    Origin("Adamax", f"{_BARE} maximize foreach", ("Adamax",), keeps="exp_inf"),
    Origin("pytorch_optimizer's GaLore or Fira", f"{_BARE} foreach step", _ADAM, keeps="exp_avg_sq", group=decoupled),
    Origin("RAdam", f"{_BARE} foreach", ("RAdam",), keeps="exp_avg_sq"),
    Origin("SparseAdam", "betas eps maximize", ("SparseAdam",), "torch.SparseAdam", keeps="exp_avg_sq"),
    Origin(
        "Adam or a relative",
        _BARE,
        (*_ADAM, "RAdam", "Adamax"),
        "timm*.RAdamLegacy",
        becomes={"*": "RAdam"},
        keeps="exp_avg_sq",
        settings=lambda optimizer, group: {"decoupled_weight_decay": True},
    ),
    Origin("SparseAdam", "betas eps", ("SparseAdam",), keeps="exp_avg_sq"),
    Origin("Lion", "betas weight_decay", ("Lion",), "timm*.Lion", keeps="exp_avg", needs=_TIMM),
    Origin("Adadelta", "rho eps", ("Adadelta",), "torch.Adadelta", keeps="acc_delta"),  # last, as SAM adds rho
)
