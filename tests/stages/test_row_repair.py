"""`embedding_row_repair`."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import peer
from ranks import layout
from runs import Run, outcome, token_rows

ROWS = token_rows(6, peer.VOCABULARY)
DAMAGED = [3, 70, 130]
TABLE = "model.embed_tokens.weight"


def damaged_model(folder, tied=False):
    file = peer.save_random_model(folder, tie_word_embeddings=tied) / "model.safetensors"
    weights = load_file(file)
    weights[TABLE][DAMAGED] *= torch.tensor([[0], [1e-6], [torch.nan]])
    save_file(weights, file, {"format": "pt"})
    return folder


def run_on(model, **sections):
    steps = {"global_batch_size": 6, "max_steps": 3, "ckpt_every_steps": 1}
    settings = {"step_scheduler": steps, "optimizer": {"lr": 1e-2}} | sections
    return Run(model.parent, model, ROWS, embedding_row_repair={"min_norm": 1e-4}, **settings)


@pytest.mark.parametrize("words", [[], layout(2, "shard")], ids=["one-rank", "sharded"])
def test_training_starts_from_the_heads_rows_at_the_usual_norm(words, tmp_path):
    model = damaged_model(tmp_path / "model")
    expected = peer.load(model)
    table, head = expected.get_input_embeddings().weight.data, expected.lm_head.weight.data
    sound = [row for row in range(peer.VOCABULARY) if row not in DAMAGED]
    usual = table[sound].square().sum(1).mean().sqrt()
    table[DAMAGED] = torch.nn.functional.normalize(head[DAMAGED]) * usual
    losses, _ = peer.train(expected, [ROWS] * 3, 1e-2)

    run = run_on(model).train(*words)
    assert "for the ids 3, 70, 130" in run.log
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(run.weights()[TABLE][DAMAGED], table[DAMAGED], atol=1e-4, rtol=0)


def test_a_resume_keeps_the_rows_as_they_were_trained(tmp_path):
    run = run_on(damaged_model(tmp_path / "model"), lora={"also_train": ["embed_tokens"]})
    unbroken = outcome(run.train().path)
    for folder in [run.final, run.checkpoint(3), run.checkpoint(2)]:
        shutil.rmtree(folder)
    assert outcome(run.resume().path) == unbroken


def test_what_cannot_be_repaired_is_refused(tmp_path):
    run = run_on(damaged_model(tmp_path / "model"))
    assert "has 3 rows to repair" in run.train("--embedding_row_repair.max_rows=2", status=2).log
    assert "to lora.also_train" in run.train("--lora={}", "--overwrite", status=2).log
    tied = run_on(damaged_model(tmp_path / "tied/model", tied=True))
    assert "nothing to repair it from" in tied.train(status=2).log
