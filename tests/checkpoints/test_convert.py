"""Converting a saved file to plain fp32 state."""

import copy

import pytest
import torch
from torch import nn

import fusestep
from fusestep.__main__ import main
from tests.support.table import BY_NAME, assert_close, make_params, params_of, train, twins

NARROW = {"weight_format": "master24", "state_format": "int8"}


@pytest.mark.parametrize("name", ["adam", "sgd", "rmsprop", "adafactor"])
def test_a_converted_file_has_what_torch_state_dict_gives(name, tmp_path, capsys):
    params = make_params([(133,), (7, 37)], dtype=torch.bfloat16)
    groups = [{"params": params[:1], "state_format": "bf16"}, {"params": params[1:]}]
    train(ours := BY_NAME[name].build(groups, ema_decay=0.9, **NARROW))
    torch.save({"epoch": 3, "optimizer_states": [ours.state_dict()]}, tmp_path / "in")
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    assert "without ema, weight_master24_v1" in capsys.readouterr().out
    saved = torch.load(tmp_path / "out")
    (converted,) = saved["optimizer_states"]
    for index, entry in ours.torch_state_dict()["state"].items():
        assert all(torch.equal(converted["state"][index][key], value.float()) for key, value in entry.items())
        assert {value.dtype for value in converted["state"][index].values()} == {torch.float32}
    theirs = BY_NAME[name].build_oracle([{"params": [param]} for param in twins(params, torch.float32)])
    theirs.load_state_dict(converted)
    assert saved["epoch"] == 3 and "state_format" not in theirs.param_groups[0]


def test_convert_keeps_its_input_and_says_what_is_wrong(tmp_path, capsys):
    train(ours := fusestep.AdamW(make_params([(7, 37)]), state_format="int8"))
    newer = copy.deepcopy(ours.state_dict())
    newer["state"][0]["exp_avg_int4_v2"] = newer["state"][0].pop("exp_avg_int8_v1")
    for name, value in {"in": ours.state_dict(), "model": nn.Linear(1, 1).state_dict(), "newer": newer}.items():
        torch.save(value, tmp_path / name)
    (tmp_path / "link").symlink_to(tmp_path / "in")
    (tmp_path / "text").write_text("hello")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    cases = [
        ("in", "link", "never overwritten"),
        ("model", "out", "no optimizer's"),
        ("newer", "out", "newer fusestep"),
    ]
    for source, target, words in [*cases, ("text", "out", "cannot read"), ("absent", "out", "No such file")]:
        assert main(["convert", str(tmp_path / source), str(tmp_path / target)]) == 1
        assert words in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def converted(saved, folder):
    torch.save(saved, folder / "in")
    assert main(["convert", str(folder / "in"), str(folder / "out")]) == 0
    return torch.load(folder / "out")


def assert_refused(folder, capsys, words=""):
    assert main(["convert", str(folder / "in"), str(folder / "out")]) == 1
    out, error = capsys.readouterr()
    assert not out and error.count("\n") == 1 and words in error
    assert [path.name for path in folder.iterdir()] == ["in"]


@pytest.mark.parametrize("zipped", [True, False])
def test_a_damaged_file_gets_one_line(zipped, tmp_path, capsys):
    train(theirs := torch.optim.AdamW(make_params([(70, 37)])))
    torch.save(theirs.state_dict(), tmp_path / "in", _use_new_zipfile_serialization=zipped)
    whole = (tmp_path / "in").read_bytes()
    damaged = [whole[:size] for size in (*range(0, 700, 23), *range(700, len(whole), 997), len(whole) - 1)]
    if zipped:  # the old format has no checksums
        damaged += [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in (100, 300, len(whole) // 4)]
    for data in damaged:
        (tmp_path / "in").write_bytes(data)
        assert_refused(tmp_path, capsys)


@pytest.mark.parametrize("block", [256, 2048])
def test_8_bit_state_is_decoded_by_its_own_tables(block, tmp_path):
    codes, table = (torch.arange(4100) % 256).byte().view(41, 100), torch.linspace(0, 1, 256) ** 2
    scales = torch.arange(1.0, 2 + 4100 // block)
    entry = {f"{key}{n}": value for n in (1, 2) for key, value in dict(state=codes, qmap=table, absmax=scales).items()}
    group = {"params": [0], "lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
    saved = {"state": {0: entry | {"step": 3}}, "param_groups": [group]}
    wanted = torch.tensor([table[i % 256] * (i // block + 1) for i in range(4100)]).view(41, 100)
    theirs, ours = torch.optim.Adam(make_params([(41, 100)])), fusestep.Adam(make_params([(41, 100)]))
    theirs.load_state_dict(converted(saved, tmp_path))
    ours.load_state_dict(saved)
    for each in (theirs, ours):
        found = each.state_dict()
        torch.testing.assert_close(found["state"][0], dict(step=torch.tensor(3.0), exp_avg=wanted, exp_avg_sq=wanted))
        assert found["param_groups"][0]["decoupled_weight_decay"]


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "Adagrad"])
def test_torch_goes_on_from_bitsandbytes(name, tmp_path):
    package = pytest.importorskip("bitsandbytes")
    options = {"momentum": 0.9} if name == "SGD" else {}
    train(source := getattr(package.optim, f"{name}8bit")(make_params([(67, 64), (5,)]), lr=0.01, **options))
    saved = converted(source.state_dict(), tmp_path)
    entry = source.state[params_of(source)[0]]
    wanted = package.functional.dequantize_blockwise(
        entry["state1"], absmax=entry["absmax1"], code=entry["qmap1"], blocksize=256
    )
    first = next(value for key, value in saved["state"][0].items() if key != "step")
    torch.testing.assert_close(first, wanted, rtol=1e-6, atol=0)
    theirs = getattr(torch.optim, name)(twins(params_of(source)))
    theirs.load_state_dict(saved)
    train(source, theirs, steps=1, start=3)
    assert_close(params_of(theirs), params_of(source), 1e-5)


@pytest.mark.parametrize(
    ("state", "keys", "words"),
    [
        ({"kahan_comp": torch.ones(4)}, {}, "kahan_comp"),
        ({"error_bits": torch.ones(4)}, {}, "error_bits"),
        ({"exp_avg::quantized": torch.ones(4, dtype=torch.int8)}, {}, "::quantized"),
        ({"codes": torch.ones(4, dtype=torch.uint8)}, {}, "'codes' is torch.uint8"),
        ({"state1": torch.ones(4, dtype=torch.uint8), "state2": torch.ones(4)}, {}, "no 'qmap'"),
        ({"exp_avg": torch.ones(4)}, {"amsgrad": False, "caution": True}, "caution=True"),
        ({"exp_avg": torch.ones(4)}, {"kahan_sum": None, "k": 6, "alpha": 0.5}, "optimi's Ranger"),
        ({"exp_avg": nn.Identity()}, {}, "torch.nn.modules.linear.Identity"),
    ],
)
def test_state_that_torch_cannot_use_is_refused(state, keys, words, tmp_path, capsys):
    group = {"params": [0], "lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
    torch.save({"state": {0: state}, "param_groups": [group | keys]}, tmp_path / "in")
    assert_refused(tmp_path, capsys, words)
