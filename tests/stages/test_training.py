"""What the recipe's settings do to a run, and what a run leaves behind."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

import peer
from runs import Run, ftune, logits, token_rows

ROWS = token_rows(10, peer.VOCABULARY)


def test_accumulating_equals_the_large_batch(model, tmp_path):
    ids = list(range(101))
    rows = [{"input_ids": ids[:2]}, {"input_ids": ids}]  # One target, and a hundred.
    steps = {"max_steps": 3}
    whole = Run(tmp_path / "a", model, rows, step_scheduler=steps | {"global_batch_size": 2})
    parts = Run(
        tmp_path / "b",
        model,
        rows,
        step_scheduler=steps | {"local_batch_size": 1, "gradient_accumulation_steps": 2},
    )
    assert whole.train().metrics("target_tokens") == [101] * 3
    for field in ["loss", "grad_norm"]:
        assert parts.train("--overwrite").metrics(field) == pytest.approx(
            whole.metrics(field), 1e-6
        )


@pytest.mark.parametrize("max_norm", [1e-6, None])
def test_clipping_takes_effect(model, max_norm, tmp_path):
    optimizer = {"lr": 1e-2, "max_grad_norm": max_norm}
    run = Run(tmp_path, model, ROWS, optimizer=optimizer, step_scheduler={"max_steps": 4}).train()
    losses, _ = peer.train(peer.load(model), [ROWS] * 4, 1e-2, max_norm=max_norm or torch.inf)
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)


def test_a_rate_in_exponent_form_is_a_number(model, tmp_path):
    run = Run(tmp_path, model, ROWS)
    run.recipe.write_text(run.recipe.read_text() + "optimizer:\n  lr: 3e-5\n")
    assert run.train().metrics("lr") == [3e-5]


def test_the_run_folder(model, tmp_path):
    run = Run(
        tmp_path,
        model,
        ROWS,
        lora={"dropout": 0.1},
        validation_dataset={"path": str(tmp_path / "train.jsonl")},
        step_scheduler={"global_batch_size": 4, "num_epochs": 2, "val_every_steps": 4},
    ).train()
    metrics = run.metrics()
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in metrics if "val_loss" in line] == [4, 6]
    assert sum(run.metrics("tokens")) == 2 * sum(len(row["input_ids"]) for row in ROWS)
    assert all(line["tokens_per_s"] > 0 and line["peak_memory_bytes"] > 0 for line in metrics)
    assert not any(run.metrics("skipped"))
    assert "q_proj ×2, k_proj ×2" in run.log

    expected = peer.mean_loss(peer.load(model, run.final), ROWS)
    assert metrics[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)
    evaluated = json.loads(ftune("eval", run.recipe, "--ckpt", run.path, "--json").stdout)
    assert evaluated == {"val_loss": metrics[-1]["val_loss"]}

    # The resolved recipe runs as it is, to the same bytes; another seed gives others.
    for seed, same in [(42, True), (43, False)]:
        again = tmp_path / str(seed)
        ftune("sft", run.path / "recipe.yaml", "--output_dir", again, "--seed", seed)
        weights = again / "final" / run.weights_file().name
        assert (weights.read_bytes() == run.weights_file().read_bytes()) == same


def test_a_used_folder_is_refused_and_overwriting_spares_other_files(model, tmp_path):
    run = Run(tmp_path, model, ROWS).train()
    (run.path / "notes.txt").write_text("mine")
    assert "--overwrite" in run.train(status=2).log
    assert "would replace" in run.train("--overwrite", "--model.name", run.final, status=2).log
    assert len(run.train("--overwrite").metrics()) == 1
    assert (run.path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("key", ["name", "adapter"])
def test_training_goes_on_from_a_peft_adapter(model, key, tmp_path):
    config = LoraConfig(
        r=3,
        lora_alpha=7,
        target_modules=r".*\.(q|down)_proj",
        exclude_modules=["layers.0.mlp.down_proj"],
        init_lora_weights=False,
    )
    expected = get_peft_model(peer.load(model), config)
    expected.save_pretrained(tmp_path / "adapter")
    steps = {"max_steps": 3}
    run = Run(tmp_path, model, ROWS, model={key: str(tmp_path / "adapter")}, step_scheduler=steps)
    losses, _ = peer.train(expected, [ROWS] * 3, 2e-4)
    assert run.train().metrics("loss") == pytest.approx(losses, rel=1e-4)
    reloaded = peer.load(model, run.final)
    assert peer.mean_loss(reloaded, ROWS) == pytest.approx(peer.mean_loss(expected, ROWS), rel=1e-4)


def test_a_tied_head_that_is_trained_stays_tied(model, tmp_path):
    lora = {"also_train": ["lm_head"]}
    run = Run(tmp_path, model, ROWS, lora=lora, optimizer={"lr": 1e-2}).train()
    weights = run.weights()
    head = weights["base_model.model.lm_head.weight"]
    assert torch.equal(head, weights["base_model.model.model.embed_tokens.weight"])
    assert not torch.equal(head, peer.load(model).lm_head.weight)
    ids = ROWS[0]["input_ids"]
    expected = peer.logits(peer.load(model, run.final), ids)
    torch.testing.assert_close(logits(run.final, ids, tmp_path), expected, atol=1e-4, rtol=0)


def test_a_head_that_peft_untied_stays_apart(model, tmp_path):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    expected = get_peft_model(peer.load(model), config)
    peer.train(expected, [ROWS], 1e-2)
    expected.save_pretrained(tmp_path / "adapter")
    ids = ROWS[0]["input_ids"]
    actual = logits(tmp_path / "adapter", ids, tmp_path)
    torch.testing.assert_close(actual, peer.logits(expected, ids), atol=1e-4, rtol=0)


def test_random_weights_need_only_a_config(model, tmp_path):
    (tmp_path / "shape").mkdir()
    (tmp_path / "shape/config.json").write_text((model / "config.json").read_text())
    run = Run(tmp_path, tmp_path / "shape", ROWS, model={"random_weights": True}).train()
    uniform = torch.tensor(peer.VOCABULARY).log().item()
    assert run.metrics("loss") == pytest.approx([uniform], rel=0.02)
