"""Experts that are spread over ranks train the same model as experts that aren't."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import letters
import peer
from harness import ROOT
from ranks import DEVICES, assert_same_steps, layout
from runs import Run, ftune, outcome, token_rows, write_rows

# Long enough for rows to travel in several waves.
ROWS = token_rows(9, peer.VOCABULARY, longest=150)
METHODS = {
    "full": {"optimizer": {"lr": 1e-3, "weight_decay": 0.1}},
    "qlora": {"lora": {"rank": 4}, "model": {"quantization": "nf4"}},
}


def spread(ranks, over):
    return [f"--distributed.ranks={ranks}", f"--distributed.ep_size={over}"]


def three_steps(folder, family, method="full", device="cpu", **config):
    """Ranks get unequal numbers of micro-batches, and of four ranks one gets none."""
    sections = METHODS[method]
    return Run(
        folder,
        peer.save_random_model(folder / "model", family, **config),
        ROWS,
        device=device,
        validation_dataset={"path": str(folder / "train.jsonl"), "limit": 3},
        step_scheduler={"global_batch_size": 3, "local_batch_size": 1, "ckpt_every_steps": 1},
        **sections | {"model": {"precision": "fp32"} | sections.get("model", {})},
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_h"])
def test_the_steps_are_those_of_one_rank(family, method, device, tmp_path):
    balance = {"output_router_logits": True} if family == "qwen3_moe" else {}
    run = three_steps(tmp_path, family, method, device, **balance).train()
    alone, weights = run.metrics(), run.weights()
    for ranks in [2, 4]:
        run.train("--overwrite", *spread(ranks, 2))
        assert f"Strategy: shard over {ranks} ranks, experts over 2" in run.log
        assert_same_steps(run, alone)
        assert run.checks()["reload"]["value"] == 0
        assert run.weights().keys() == weights.keys()
        for name, tensor in run.weights().items():
            assert (tensor - weights[name]).norm() <= 1e-2 * weights[name].norm(), name


@pytest.mark.parametrize("device", DEVICES)
def test_a_rank_whose_experts_get_no_token(device, tmp_path):
    run = three_steps(tmp_path, "nemotron_h", device=device, n_group=1, topk_group=1)
    file = tmp_path / "model/model.safetensors"
    before = load_file(file)
    before["backbone.layers.1.mixer.gate.e_score_correction_bias"][6:] = -100
    save_file(before, file, metadata={"format": "pt"})
    words = ["--overwrite", "--optimizer.weight_decay=0"]
    alone = run.train(*words).metrics()
    assert_same_steps(run.train(*words, *spread(2, 2)), alone)
    names = [f"backbone.layers.1.mixer.experts.{expert}.up_proj.weight" for expert in range(12)]
    changed = [not run.weights()[name].equal(before[name]) for name in names]
    assert any(changed[:6]) and not any(changed[6:])


@pytest.mark.parametrize("method", METHODS)
def test_a_checkpoint_moves_between_layouts(method, tmp_path):
    run = three_steps(tmp_path, "qwen3_moe", method).train(*spread(4, 2))
    unbroken, lines = outcome(run.path), run.metrics()
    kept = shutil.copytree(run.checkpoint(1), tmp_path / "kept")
    ftune("resume", "--ckpt", run.checkpoint(1), "--overwrite")
    assert outcome(run.path) == unbroken
    for words in [spread(3, 3), spread(2, 1), layout(1, "auto")]:
        ftune("resume", "--ckpt", kept, "--output_dir", run.path, "--overwrite", *words)
        assert_same_steps(run, lines)


def test_grpo_draws_and_learns_as_one_rank(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "qwen3_moe", vocab_size=len(letters.TOKENS))
    for file in letters.save_model(tmp_path / "letters").glob("tokenizer*"):
        shutil.copy(file, model)
    run = letters.run(tmp_path, model, grpo={"beta": 0.1}, step_scheduler={"max_steps": 2}).train()
    alone, completions = run.metrics(), letters.completions(run)
    run.train("--overwrite", *spread(2, 2))
    assert letters.completions(run) == completions
    assert_same_steps(run, alone, ["grad_norm", "reward"])


def test_the_shipped_recipe_fits_and_sends_tokens_in_place_of_experts(samples, tmp_path):
    (tmp_path / "model").mkdir()
    config = samples / "configs/Nemotron-3-Nano-30B-A3B.config.json"
    shutil.copy(config, tmp_path / "model/config.json")
    rows = [{"input_ids": [row] * 4096} for row in range(50)]
    words = [
        ROOT / "recipes/nemotron3_nano_tools.yaml",
        f"--model.name={tmp_path / 'model'}",
        "--model.random_weights=true",
        f"--dataset.path={write_rows(tmp_path / 'rows.jsonl', rows)}",
        "--dataset.format=tokens",
        "--memory.budget=79GiB",
        "--json",
    ]
    apart = json.loads(ftune("plan", *words).stdout)
    gathered = json.loads(ftune("plan", *words, "--memory.budget=139GiB", *spread(8, 1)).stdout)
    assert apart["parts"]["weights"] == pytest.approx(gathered["parts"]["weights"], rel=0.01)
    assert apart["traffic"]["each_micro_batch"] < gathered["traffic"]["each_micro_batch"] / 4


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        ("llama", spread(2, 2), "this model has none"),
        ("qwen3_moe", spread(4, 4), "6 experts can't be shared out evenly over 4 ranks"),
        ("qwen3_moe", spread(3, 2), "expected a divisor of the 3 ranks"),
        ("qwen3_moe", [*spread(2, 2), "--distributed.strategy=replicate"], "use shard"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(family, words, message, tmp_path):
    run = three_steps(tmp_path, family)
    assert message in ftune("sft", run.recipe, *words, status=2).stderr
