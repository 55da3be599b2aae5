"""The large example's loss and its offloading, and that its last good checkpoint survives a later run."""

import math

import pytest
import torch

import fusestep
from fusestep.offload.weights import host_weight
from tests.support.delayed_link import offloading
from tests.support.offloaded import DEVICE
from tests.support.trainers import save_tiny_model

pytestmark = pytest.mark.xdist_group("trainers")
SIZES = dict(vocab_size=5, hidden_size=32, intermediate_size=32, num_hidden_layers=3)
SIZES |= dict(num_attention_heads=2, num_key_value_heads=2)


def test_a_nan_or_a_kill_leaves_the_last_good_checkpoint(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    from examples import finetune_large

    (text := tmp_path / "text").write_text("a b c d " * 20)
    out, backward, save = tmp_path / "out", torch.Tensor.backward, torch.save
    monkeypatch.setattr("sys.argv", ["", str(tmp_path), str(text), "--steps", "1", "--tokens", "16", "--out", str(out)])

    def files():
        return {path.name: path.read_bytes() for path in finetune_large.last_checkpoint(out).iterdir()}

    def killed(_, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    finetune_large.main()
    good = files()
    monkeypatch.setattr(torch, "save", killed)
    with pytest.raises(KeyboardInterrupt):
        finetune_large.main()
    monkeypatch.setattr(torch, "save", save)
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: backward(loss * math.nan))
    with pytest.raises(SystemExit, match="no longer finite"):
        finetune_large.main()
    assert files() == good
    monkeypatch.setattr(torch.Tensor, "backward", backward)
    finetune_large.main()
    assert [path.name for path in out.iterdir()] == ["step-000000002"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the example on a model of several blocks, and returns the folder that it saved."""
    save_tiny_model(tmp_path)
    import transformers

    from examples import finetune_large

    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text("a b c d " * 20)

    def run(out, steps, *options):
        options = ["--steps", str(steps), "--tokens", "16", "--out", str(tmp_path / out), *options]
        monkeypatch.setattr("sys.argv", ["", str(tmp_path), str(text), *options])
        finetune_large.main()
        return finetune_large.last_checkpoint(tmp_path / out)

    return run


@pytest.mark.parametrize("name", ["adamw", "adafactor"])
def test_offloaded_and_resumed_it_saves_the_same_weights(name, run, tmp_path, monkeypatch):
    options = "--optimizer", name, "--sequences", "2", "--lr", "0.01"
    straight = (run("straight", 3, *options) / "model.safetensors").read_bytes()
    assert straight != (tmp_path / "model.safetensors").read_bytes()
    models, offload_weights = [], fusestep.offload_weights
    monkeypatch.setattr(fusestep, "offload_weights", lambda *args: models.append(offload_weights(*args)))
    with offloading(DEVICE):
        run("resumed", 1, *options)
        assert (run("resumed", 2, *options) / "model.safetensors").read_bytes() == straight
    assert any(map(host_weight, models[-1].parameters()))


def test_weights_that_are_not_finite_are_not_saved(run, tmp_path):
    with pytest.raises(SystemExit, match="weights are no longer finite"):
        run("out", 1, "--lr", "1e39")
    assert not (tmp_path / "out").exists()


def test_it_resumes_a_checkpoint_with_hidden_bits_and_no_guards(run, tmp_path):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    formats = dict(weight_format="master24", state_format="int8")
    optimizer = fusestep.AdamW(model.parameters(), 1e-5, **formats, offload="state", max_tensor_grad_norm=1.0)
    model(input_ids=(tokens := torch.arange(4)[None]), labels=tokens).loss.backward()
    optimizer.step()
    optimizer.param_groups[0]["steps_done"] = 1
    model.save_pretrained(earlier := tmp_path / "out" / "step-000000001")
    torch.save(optimizer.state_dict(), earlier / "optimizer.pt")
    with offloading(DEVICE):
        saved = run("out", 2)
    assert saved.name == "step-000000003"
    assert {int(state["step"]) for state in torch.load(saved / "optimizer.pt")["state"].values()} == {3}


@pytest.mark.parametrize(
    ("kind", "options", "is_plain"),
    [
        ("Llama", {}, True),
        ("Granite", {"logits_scaling": 8.0}, False),
        ("Mixtral", {"output_router_logits": True}, False),
    ],
)
def test_the_loss_is_taken_in_chunks_only_if_it_is_the_models(kind, options, is_plain, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from examples import finetune_large

    monkeypatch.setattr(finetune_large, "CHUNK", 5)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{kind}Config")(**SIZES, **options))
    tokens = torch.arange(18).view(2, 9) % 5
    assert finetune_large.has_a_plain_head(model, tokens) == is_plain
    losses = finetune_large.loss_in_chunks(model, tokens), model(input_ids=tokens, labels=tokens).loss
    assert torch.allclose(*losses) == is_plain
    if is_plain:
        torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
