"""Pictures in bf16 on a GPU, with heads as wide as real models', so that kernels run."""

import json

import pytest

import peer
from pictures.seeing_models import FAMILIES, noise
from pictures.seeing_runs import Seeing, gradient_norm, rows_for
from runs import ftune

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "model": {"precision": "bf16"}}


def wide(folder, family):
    vision = {"hidden_size": 128, "intermediate_size": 256}
    text = {"head_dim": 64, "intermediate_size": 128}
    if family == "gemma4":
        vision["head_dim"], text["global_head_dim"], text["enable_moe_block"] = 64, 128, False
    if family == "qwen3_vl":
        text["rope_parameters"] = {"rope_theta": 90.0, "mrope_section": [12, 10, 10]}
    folder.mkdir()
    return Seeing(folder, family, text=text, vision=vision)


@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_near_that_of_transformers_in_fp32(family, trains_tower, tmp_path):
    model = wide(tmp_path / "model", family)
    sections = ON_GPU | {"step_scheduler": {"max_steps": 2}}
    run = model.run("sft", tmp_path, trains_tower=trains_tower, **sections).train()
    policy, scores = peer.load(model.folder, run.checkpoint(1), trainable=True), []
    for row in rows_for("sft"):
        ids = model.reply_ids(row["completion"][0]["content"])
        scores += model.log_probabilities(policy, model.prompt(row["prompt"], row["images"]), ids)
    loss = -sum(scores) / len(scores)
    assert run.metrics("loss")[1] == pytest.approx(loss.item(), rel=0.01)
    assert run.metrics("grad_norm")[1] == pytest.approx(gradient_norm(policy, loss), rel=0.05)
    assert "reference" not in run.log


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_after_pictures_agrees_with_training(family, tmp_path):
    run = wide(tmp_path / "model", family).run("grpo", tmp_path, **ON_GPU).train()
    assert run.metrics("kl")[0] == 0
    assert max(run.metrics("logprob_gap")) < 0.02


@pytest.mark.parametrize(("method", "trains_tower"), [("sft", True), ("grpo", False)])
def test_large_pictures_stay_within_the_plan(method, trains_tower, tmp_path):
    """A view of 65,536 patches takes more than all else that the run has."""
    large = {"precision": "bf16", "max_seq_length": 20_000}
    large["processor_args"] = {"max_pixels": 1024 * 1024}
    sections = {"device": "cuda", "model": large, "step_scheduler": {"max_steps": 2}}
    if method == "grpo":
        sections["grpo"] = {"max_prompt_length": 19_000}
    model = wide(tmp_path / "model", "qwen3_vl")
    run = model.run(method, tmp_path, trains_tower=trains_tower, **sections)
    noise(1024, 1024).save(tmp_path / "a.png")
    planned = json.loads(ftune("plan", run.recipe, "--json").stdout)
    assert not any(run.train().metrics("skipped"))
    for_tensors = planned["peak_bytes"] - planned["parts"]["runtime"] + 128 * 2**20
    assert max(run.metrics("peak_memory_bytes")) <= for_tensors
