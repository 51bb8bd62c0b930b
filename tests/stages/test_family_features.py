"""Blocks that aren't Llama's work with four bits, placements, shards, resuming and GRPO."""

import json
import shutil

import pytest

import letters
import peer
from ranks import assert_same_steps, layout
from runs import DEVICES, Run, ftune, outcome, token_rows

OWN_DECODING = ["nemotron_h", "qwen3_5_text", "gemma4_text", "gpt_oss", "lfm2"]
FAMILIES = [
    *OWN_DECODING,
    "gemma3",
    "mistral3",
    "qwen3_moe",
    "qwen3_5_moe",
    "qwen4_text",
    "qwen4_moe",
    "gemma4",
    "phi3",
    "olmo3",
    "muse_glimmer",
    "granitemoehybrid",
    "qwen3_vl_moe",
]
ROWS = token_rows(12, peer.VOCABULARY, longest=70)
QLORA = {
    "lora": {"rank": 8},
    "model": {"quantization": "nf4", "precision": "bf16"},
    "optimizer": {"name": "adamw_8bit"},
}
STEPS = {"global_batch_size": 4, "ckpt_every_steps": 1}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "sections", [{"model": {"precision": "bf16"}}, QLORA], ids=["full", "qlora"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_reload_and_resume_are_exact(family, sections, device, tmp_path):
    model = peer.save_random_model(tmp_path / "model", family)
    run = Run(tmp_path, model, ROWS, device=device, step_scheduler=STEPS, **sections).train()
    assert run.checks()["reload"]["value"] == 0 and not any(run.metrics("skipped"))
    ftune("resume", "--ckpt", run.checkpoint(1), "--output_dir", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(run.path)


@pytest.mark.parametrize("sections", [{}, {"lora": {}, "model": {"quantization": "nf4"}}])
@pytest.mark.parametrize("family", FAMILIES)
def test_shards_and_single_examples_take_the_same_steps(family, sections, tmp_path):
    """So nothing crosses from one packed sequence to the next."""
    balance = {"output_router_logits": True} if family == "qwen3_moe" else {}
    model = peer.save_random_model(tmp_path / "model", family, **balance)
    run = Run(tmp_path, model, ROWS, step_scheduler=STEPS, **sections)
    packed = run.train().metrics()
    run.train("--overwrite", "--step_scheduler.local_batch_size=1", *layout(2, "shard"))
    assert_same_steps(run, packed)
    assert run.checks()["reload"]["value"] == 0


@pytest.mark.parametrize(
    "family", [*OWN_DECODING, "gemma3_text", "qwen3_moe", "gemma4_unified_text", "qwen4_text"]
)
def test_grpo_samples_the_policy_that_it_trains(family, tmp_path):
    """The sampler carries state token by token, and the trainer shares a prompt in one pass."""
    keys = ["vocab_size", *({"vocab_size_per_layer_input"} & peer.FAMILIES[family].keys())]
    sizes = dict.fromkeys(keys, len(letters.TOKENS))
    model = peer.save_random_model(tmp_path / "model", family, **sizes)
    for file in letters.save_model(tmp_path / "letters").glob("tokenizer*"):
        shutil.copy(file, model)
    run = letters.run(tmp_path, model, lora={}, step_scheduler={"max_steps": 3})
    shared = run.train().metrics()
    assert max(run.metrics("logprob_gap")) < 1e-5
    run.train("--overwrite", "--step_scheduler.local_batch_size=1")
    assert_same_steps(run, shared, ["grad_norm"])


def qlora_plan(config, budget, folder):
    (folder / "model").mkdir(parents=True)
    shutil.copy(config, folder / "model/config.json")
    sections = QLORA | {"model": QLORA["model"] | {"random_weights": True}}
    rows = [{"input_ids": [1] * 2048}] * 4
    run = Run(folder, folder / "model", rows, device="auto", **sections)
    return json.loads(ftune("plan", run.recipe, f"--memory.budget={budget}GiB", "--json").stdout)


@pytest.mark.parametrize(
    ("name", "weights", "budget"),
    [
        ("Qwen3-30B-A3B.config", 14, 22),
        ("Nemotron-3-Nano-30B-A3B.config", 14, 22),
        ("Qwen3.5-27B.config", 14, 22),
        ("gemma-4-26B-A4B.config", 12, 22),
        ("gpt-oss-20b.config", 12, 16),
        ("derived/gemma-4-E4B-it.text_config", 3, 8),  # Its per-layer table is on the host.
    ],
)
def test_published_sizes_are_planned_within_small_cards(
    samples, name, weights, budget, tmp_path, monkeypatch
):
    monkeypatch.setenv("FTUNE_ON_HOST", "nothing")
    plan = qlora_plan(samples / f"configs/{name}.json", budget, tmp_path)
    assert weights * 2**30 < plan["parts"]["weights"] < plan["peak_bytes"] <= budget * 2**30


def test_every_sample_config_plans(samples, tmp_path):
    configs = sorted((samples / "configs").glob("**/*[.-]config.json"))
    assert configs
    for config in configs:
        assert qlora_plan(config, 80, tmp_path / config.stem)["peak_bytes"] <= 80 * 2**30
