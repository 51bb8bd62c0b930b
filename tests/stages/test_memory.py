"""The memory plan, four-bit bases and fp16."""

import json
import re

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import peer
from peer_bitsandbytes import save_four_bit
from runs import DEVICES, Run, ftune, logits, outcome, token_rows

GIB = 2**30
ROWS = token_rows(8, peer.VOCABULARY, seed=3)
IDS = ROWS[0]["input_ids"]
LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def plan(run, *words):
    return json.loads(ftune("plan", run.recipe, "--json", *words).stdout)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A recipe for an 8B model, of which there is only the config. It stays on the card."""
    monkeypatch.setenv("FTUNE_ON_HOST", "nothing")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    rows = [{"input_ids": [row] * 4096} for row in range(4)]
    return Run(tmp_path, tmp_path, rows, device="cuda", lora={})


@pytest.mark.without_gpu
def test_a_smaller_budget_trades_speed_for_memory(large):
    assert "--memory.budget" in ftune("plan", large.recipe, status=2).stderr
    plans = {gib: plan(large, f"--memory.budget={gib}GiB") for gib in [80, 24, 18]}
    for gib, planned in plans.items():
        assert max(planned["phases"].values()) == planned["peak_bytes"] <= gib * GIB
        assert planned["parts"]["arena_alive"] > 0.95 * planned["parts"]["arena"]
        assert planned["parts"]["weights"] == pytest.approx(2 * 8.03e9, rel=0.02)
    assert plans[80]["layers"] == {"all": 32, "trimmed": 0, "rerun": 0, "offloaded": 0}
    assert 0 < plans[24]["layers"]["trimmed"] <= plans[18]["layers"]["trimmed"]
    assert "Peak: " in ftune("plan", large.recipe, "--memory.budget=24GiB").stdout
    assert not large.path.exists()


@pytest.mark.without_gpu
@pytest.mark.parametrize(
    ("words", "advice", "change"),
    [
        (["--memory.budget=12GiB"], "model.quantization: nf4", "--model.quantization=nf4"),
        (["--memory.budget=24GiB", "--lora=false"], "a lora section", "--lora={}"),
    ],
)
def test_the_changes_that_are_said_to_fit_do(large, words, advice, change):
    message = ftune("plan", large.recipe, *words, status=2).stderr
    assert "needs at least" in message
    assert advice in message
    assert plan(large, *words, change)["peak_bytes"] > 0


@pytest.mark.without_gpu
def test_a_near_miss_says_by_how_much_and_which_length_fits(large):
    def refusal(mib):
        return ftune("plan", large.recipe, f"--memory.budget={mib}MiB", status=2).stderr

    too_small = 17_000
    lacking = re.search(r"which is (\d+) MiB too little", refusal(too_small))[1]
    least = too_small + int(lacking)
    assert plan(large, f"--memory.budget={least + 1}MiB")["peak_bytes"] > (least - 1) * 2**20

    length = re.search(r"model.max_seq_length: (\d+)", refusal(least - 32))[1]
    shorter = plan(large, f"--memory.budget={least - 32}MiB", f"--model.max_seq_length={length}")
    assert shorter["tokens_per_micro_batch"] == int(length) < 4096


@pytest.mark.without_gpu
@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({}, ["--model.precision=fp32"]),
        ({"head_dim": 100}, []),
        ({"head_dim": 120}, []),
        ({"intermediate_size": 14335}, []),
    ],
    ids=["fp32", "attention", "rope", "activation"],
)
def test_ops_without_a_kernel_get_room_beside_the_arena(large, config, words):
    assert "references" not in plan(large, "--memory.budget=40GiB")["parts"]
    (large.recipe.parent / "config.json").write_text(json.dumps(LLAMA_8B | config))
    planned = plan(large, "--memory.budget=40GiB", *words)
    parts = planned["parts"]
    assert parts["references"] > 4 * 4096 * 4096  # One activation of one example, in fp32.
    assert sum(parts.values()) - parts["arena_alive"] == planned["peak_bytes"] <= 40 * GIB
    assert planned["phases"]["training"] == planned["peak_bytes"]


def test_a_long_validation_row_is_planned_for(model, tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps({"input_ids": [5] * 3000}))
    run = Run(tmp_path, model, ROWS, validation_dataset={"path": str(tmp_path / "long.jsonl")})
    planned = plan(run)
    assert planned["tokens_per_micro_batch"] == 3000
    assert planned["phases"]["validation"] <= planned["peak_bytes"]
    assert len(run.train().metrics("val_loss")) == 1


def test_a_resume_under_a_tighter_budget_gives_the_same_bytes(model, tmp_path):
    schedule = {"max_steps": 4, "ckpt_every_steps": 2}
    run = Run(tmp_path, model, ROWS, lora={"dropout": 0.1}, step_scheduler=schedule).train()
    budget = f"--memory.budget={plan(run)['peak_bytes'] - 1}B"
    command = ["resume", "--ckpt", run.checkpoint(2), "--output_dir", tmp_path / "tight", budget]
    assert "recompute" in ftune(*command).stderr
    assert outcome(tmp_path / "tight") == outcome(run.path)


def load_in_bitsandbytes(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")
    return model.dequantize(dtype=torch.float32)


@pytest.mark.parametrize(
    "layout",
    [
        {"kind": "nf4"},
        {"kind": "fp4", "nested": False},
        {
            "kind": "nf4",
            "skip": ["lm_head", "model.layers.1.mlp", "model.layers.0.self_attn.k_proj"],
        },
    ],
    ids=["nf4", "fp4", "some-in-16-bits"],
)
def test_a_checkpoint_from_bitsandbytes_gives_its_logits_and_trains(layout, tmp_path):
    # On the CPU, bitsandbytes unpacks a matrix wrongly unless its rows are whole blocks of 64.
    model = peer.save_random_model(tmp_path / "model", intermediate_size=128)
    save_four_bit(model, tmp_path / "packed", **layout)
    expected = load_in_bitsandbytes(tmp_path / "packed")
    actual = logits(tmp_path / "packed", IDS, tmp_path)
    torch.testing.assert_close(actual, peer.logits(expected, IDS), atol=1e-4, rtol=0)

    run = Run(tmp_path, tmp_path / "packed", ROWS, step_scheduler={"max_steps": 3})
    assert "Add a lora section" in run.train(status=2).log
    run.train("--lora={}", "--step_scheduler.max_steps=1", "--lr_scheduler.warmup_steps=1")
    adapted = PeftModel.from_pretrained(expected, run.final, is_trainable=True)
    losses, norms = peer.train(adapted, [ROWS] * 3, 2e-4)
    assert run.train("--lora={}", "--overwrite").metrics("loss") == pytest.approx(losses, rel=1e-4)
    assert run.metrics("grad_norm") == pytest.approx(norms, rel=1e-4)


def test_merging_an_adapter_trained_on_nf4(model, tmp_path):
    sections = {"model": {"quantization": "nf4"}, "optimizer": {"lr": 1e-2}}
    validation = {"path": str(tmp_path / "train.jsonl")}
    run = Run(tmp_path, model, ROWS, lora={}, validation_dataset=validation, **sections).train()
    assert run.checks()["reload"]["value"] == 0
    log = ftune("export", "--ckpt", run.path, "--to", tmp_path / "merged", "--merge").stderr
    assert "the dequantized 4-bit weights" in log
    assert float(log.split("the merged one is ")[1]) < 1e-3

    weights = load_file(tmp_path / "merged/model.safetensors")
    assert {weights[name].dtype for name in weights if "_proj" in name} == {torch.bfloat16}
    (trained,) = run.metrics("val_loss")
    merged = peer.mean_loss(peer.load(tmp_path / "merged"), ROWS)
    on_original_base = peer.mean_loss(peer.load(model, run.final), ROWS)
    assert abs(merged - trained) < 0.1 * abs(on_original_base - trained)


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_lowers_its_scale_until_gradients_fit(device, tmp_path):
    model = peer.save_random_model(tmp_path / "model", "granite", logits_scaling=0.25)
    rows = [{"input_ids": [5, 6]}]  # With one target, gradients are as large as they get.
    sections = {"step_scheduler": {"max_steps": 12}, "guard": {"max_consecutive_skips": 1}}
    run = Run(tmp_path, model, rows, device=device, model={"precision": "fp16"}, **sections).train()
    skipped = run.metrics("skipped")
    assert skipped[0]
    assert not skipped[-1]
    assert "the loss scale is now 8192" in run.log
    _, (norm,) = peer.train(peer.load(model), [[{"input_ids": [5, 6], "labels": [5, 6]}]], 0.0)
    assert run.metrics("grad_norm")[skipped.index(False)] == pytest.approx(norm, rel=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_activations_beyond_fp16_never_reach_the_weights(device, tmp_path):
    model = peer.save_random_model(tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    for name in ["up_proj", "down_proj"]:
        weights[f"model.layers.1.mlp.{name}.weight"] *= 1000
    save_file(weights, model / "model.safetensors")
    run = Run(tmp_path, model, ROWS, device=device, lora={}, step_scheduler={"max_steps": 9})

    log = run.train("--model.precision=fp16", status=1).log
    assert "model.layers.1.mlp, down projection (forward)" in log
    assert "bf16 or fp32" in log
    saved = load_file(run.checkpoint(5) / "adapter_model.safetensors")
    assert all(weight.isfinite().all() for weight in saved.values())
    assert not any(weight.any() for name, weight in saved.items() if "lora_B" in name)
    assert not any(run.train("--model.precision=bf16", "--overwrite").metrics("skipped"))
