"""Blocks that aren't Llama's work with four bits, placements, shards, resuming and GRPO."""

import json
import shutil

import pytest

import letters
import peer
from ranks import assert_same_steps, layout
from runs import DEVICES, Run, ftune, outcome, token_rows

FAMILIES = ["gemma3", "mistral3", "qwen3_moe", "nemotron_h"]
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


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe", "nemotron_h"])
def test_grpo_samples_the_policy_that_it_trains(family, tmp_path):
    """The sampler carries state token by token, and the trainer shares a prompt in one pass."""
    model = peer.save_random_model(tmp_path / "model", family, vocab_size=len(letters.TOKENS))
    for file in letters.save_model(tmp_path / "letters").glob("tokenizer*"):
        shutil.copy(file, model)
    run = letters.run(tmp_path, model, lora={}, step_scheduler={"max_steps": 3})
    shared = run.train().metrics()
    assert max(run.metrics("logprob_gap")) < 1e-5
    run.train("--overwrite", "--step_scheduler.local_batch_size=1")
    assert_same_steps(run, shared, ["grad_norm"])


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Nemotron-3-Nano-30B-A3B"])
def test_thirty_billion_weights_are_planned_within_22_gib(samples, name, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(samples / f"configs/{name}.config.json", tmp_path / "model/config.json")
    sections = QLORA | {"model": QLORA["model"] | {"random_weights": True}}
    rows = [{"input_ids": [1] * 2048}] * 4
    run = Run(tmp_path, tmp_path / "model", rows, device="auto", **sections)
    plan = json.loads(ftune("plan", run.recipe, "--memory.budget=22GiB", "--json").stdout)
    assert 14 * 2**30 < plan["parts"]["weights"] < plan["peak_bytes"] <= 22 * 2**30
