"""NEFTune's noise is that of transformers' Trainer, which TRL uses, and follows the seed alone."""

import pytest
import torch
from transformers.integrations.neftune import neftune_post_forward_hook

import peer
from ranks import assert_same_steps, layout
from runs import DEVICES, Run, ftune, outcome, token_rows

ALPHA = 8.0


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granite"])
def test_the_noise_moves_the_loss_as_the_trainers_does(family, tmp_path):
    """Many draws of one row: the two losses have the same mean and the same spread."""
    model = peer.save_random_model(tmp_path / "model", family)
    ids, draws = [7, 50, 9, 100], 200
    run = Run(
        tmp_path,
        model,
        [{"input_ids": ids}] * draws,
        neftune={"noise_alpha": 1},
        step_scheduler={"global_batch_size": 1, "ckpt_every_steps": draws},
        optimizer={"lr": 1e-12},
    )
    ours = torch.tensor(run.train().metrics("loss"))

    expected = peer.load(model).train()
    embedding = expected.get_input_embeddings()
    embedding.neftune_noise_alpha = 1
    embedding.register_forward_hook(neftune_post_forward_hook)
    torch.manual_seed(0)
    batch = torch.tensor([ids] * 2000)
    with torch.no_grad():
        logits = expected(input_ids=batch).logits[:, :-1].transpose(1, 2)
    theirs = torch.nn.functional.cross_entropy(logits, batch[:, 1:], reduction="none").mean(1)
    assert 0.85 < ours.std() / theirs.std() < 1.15
    assert abs(ours.mean() - theirs.mean()) < 0.25 * theirs.std()


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_in_training_alone_however_a_step_is_cut(device, tmp_path):
    model = peer.save_random_model(tmp_path / "model")
    rows = token_rows(16, peer.VOCABULARY)
    run = Run(
        tmp_path,
        model,
        rows,
        device=device,
        model={"precision": "fp32"},
        neftune={"noise_alpha": ALPHA},
        validation_dataset={"path": str(tmp_path / "train.jsonl")},
        step_scheduler={"global_batch_size": 4, "ckpt_every_steps": 1},
    ).train()
    packed = run.metrics()
    plain = peer.mean_loss(peer.load(model), rows)
    assert packed[0]["initial_val_loss"] == pytest.approx(plain, rel=1e-4)
    ftune("resume", "--ckpt", run.checkpoint(2), "--output_dir", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(run.path)
    ranks = layout(2, "shard") if device == "cpu" else []
    assert_same_steps(
        run.train("--overwrite", "--step_scheduler.local_batch_size=1", *ranks), packed
    )
    without = run.train("--overwrite", "--neftune=false").metrics("loss")
    assert without[0] != pytest.approx(packed[0]["loss"], rel=1e-3)


@pytest.mark.gpu
def test_replayed_graphs_take_each_steps_noise(tmp_path):
    """A resumed run starts without graphs."""
    run = Run(
        tmp_path,
        peer.save_random_model(tmp_path / "model", head_dim=64),
        token_rows(8, peer.VOCABULARY),
        device="cuda",
        neftune={"noise_alpha": ALPHA},
        step_scheduler={"global_batch_size": 1, "ckpt_every_steps": 6},
    ).train()
    ftune("resume", "--ckpt", run.checkpoint(6), "--output_dir", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(run.path)
