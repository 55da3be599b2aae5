"""What `explain()` reports."""

import os
import re

import pytest
import torch

import fusestep
from tests.support.table import make_params


def test_explain_names_the_back_end_the_bytes_and_the_kernel(target):
    ours = fusestep.AdamW(make_params(device=target.device), max_grad_norm=1, backend=target.backend)
    text = ours.explain()
    assert f"{target.backend} back end" in text and "16 held" in text and "32 moved" in text and "1 bucket(s)" in text
    paths = re.findall(r"kernel: (.*)", text)
    assert len(paths) == (0 if target.backend == "torch" else 2) and all(map(os.path.isfile, paths))
    assert not ours.state


@pytest.mark.parametrize(
    ("name", "options", "moved"),
    [
        ("Adafactor", {}, 24),
        ("AdafactorHF", {}, 24),
        ("AdafactorHF", {"scale_parameter": False}, 20),
        ("Lamb", {}, 44),
        ("Prodigy", {}, 52),
        ("CAME", {"lr": 1e-3}, 32),
        ("StableAdamW", {"lr": 1e-3}, 36),
    ],
)
def test_the_bytes_that_a_step_moves(name, options, moved):
    assert f" {moved} moved" in getattr(fusestep, name)(make_params([(64, 64)]), **options).explain()


@pytest.mark.parametrize("make", [fusestep.AdafactorHF, fusestep.Adafactor, fusestep.Muon])
def test_matrices_on_the_meta_device_are_explained(make):
    texts = [make([torch.nn.Parameter(torch.zeros(64, 64, device=device))]).explain() for device in ("meta", "cpu")]
    assert len({text.splitlines()[1].split(" held")[0] for text in texts}) == 1


def test_a_model_on_the_meta_device_is_explained_as_it_will_be_once_it_has_memory():
    def held(device):
        params = [torch.nn.Parameter(torch.zeros(64, 64, dtype=torch.bfloat16, device=device))]
        text = fusestep.AdamW(params, weight_format="master24", state_format="int8").explain()
        assert "keep bf16" not in text
        return text.splitlines()[1]

    assert held("meta") == held("cpu") and "7.12 held" in held("meta")
