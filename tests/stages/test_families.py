"""Every family computes and trains as transformers, PEFT and torch's AdamW do."""

import json

import pytest
import torch

import peer
from runs import DEVICES, Run, logits, token_rows

IDS = token_rows(1, peer.VOCABULARY, seed=5, longest=60)[0]["input_ids"]
ROWS = token_rows(15, peer.VOCABULARY)


def assert_same_logits(folder, expected, scratch, device="cpu"):
    actual = logits(folder, IDS, scratch, device)
    torch.testing.assert_close(actual, peer.logits(expected, IDS), atol=1e-4, rtol=0)


def five_steps(folder, model, device="cpu", **sections):
    return Run(
        folder,
        model,
        ROWS,
        device=device,
        model={"precision": "fp32"},
        dataset={"shuffle": False},
        step_scheduler={"global_batch_size": 3},
        optimizer={"lr": 2e-3, "weight_decay": 0.5},
        **sections,
    )


def assert_trains_like_peer(run, model):
    """Trains both, and returns the peer's model."""
    adapter = None
    if "\nlora:" in run.recipe.read_text():
        # A warm-up's first update has a rate of 0, so this gives the initial adapter.
        adapter = run.path.with_name("untrained") / "final"
        warm_up = ["--step_scheduler.max_steps=1", "--lr_scheduler.warmup_steps=1"]
        run.train(*warm_up, f"--output_dir={adapter.parent}")
    expected = peer.load(model, adapter, trainable=True)
    losses, norms = peer.train(expected, peer.in_batches(ROWS, 3), 2e-3, weight_decay=0.5)
    run.train()
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)
    assert run.metrics("grad_norm") == pytest.approx(norms, rel=1e-4)
    return expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", peer.FAMILIES)
def test_logits(family, device, tmp_path):
    assert len(IDS) > 32  # Past every window, and past the length that RoPE is scaled from.
    model = peer.save_random_model(tmp_path / "model", family, shard_size="100KB")
    assert (model / "model.safetensors.index.json").exists()
    assert_same_logits(model, peer.load(model), tmp_path, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("family", peer.FAMILIES)
def test_five_steps_and_the_export(family, method, device, tmp_path):
    model = peer.save_random_model(tmp_path / "model", family)
    run = five_steps(tmp_path, model, device, **({"lora": {"rank": 4}} if method == "lora" else {}))
    expected = assert_trains_like_peer(run, model)

    exported = peer.load(model, run.final) if method == "lora" else peer.load(run.final)
    assert peer.mean_loss(exported, ROWS) == pytest.approx(peer.mean_loss(expected, ROWS), rel=1e-4)
    assert_same_logits(run.final, exported, tmp_path, device)
    assert run.checks()["reload"] == {"result": "passed", "value": 0, "threshold": 0}


@pytest.mark.parametrize(
    "lora",
    [
        {"rank": 5, "alpha": 3.5, "rslora": True, "targets": ["v_proj", "layers.1.mlp.up_proj"]},
        {"also_train": ["embed_tokens", "lm_head", "norm", "k_proj"]},
    ],
    ids=["some-targets", "also-train"],
)
def test_lora_settings(lora, tmp_path):
    model = peer.save_random_model(tmp_path / "model", "qwen2")
    run = five_steps(tmp_path, model, lora=lora)
    assert_trains_like_peer(run, model)
    assert_same_logits(run.final, peer.load(model, run.final), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_act": "gelu_pytorch_tanh"},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 77.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
    ],
    ids=["gelu", "biases", "linear-rope", "theta-only-in-rope-parameters"],
)
def test_config_settings(settings, tmp_path):
    model = peer.save_random_model(tmp_path / "model", **settings)
    assert_same_logits(model, peer.load(model), tmp_path)


def test_the_older_config_layout_is_read_and_kept(tmp_path):
    model = peer.save_random_model(tmp_path / "model")
    expected = peer.load(model)
    config = json.loads((model / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    (model / "config.json").write_text(json.dumps(config))

    assert_same_logits(model, expected, tmp_path)
    assert (
        json.loads((five_steps(tmp_path, model).train().final / "config.json").read_text())
        == config
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_stored_in_16_bits(dtype, tmp_path):
    peer.load(peer.save_random_model(tmp_path / "model")).to(dtype).save_pretrained(tmp_path / "16")
    assert_same_logits(tmp_path / "16", peer.load(tmp_path / "16"), tmp_path)
