"""step_scheduler.global_batch_tokens: a step takes the next rows while they fit."""

import pytest

import peer
from ranks import layout
from runs import Run, ftune, outcome, token_rows

ROWS = token_rows(14, peer.VOCABULARY)
STEPS = {"global_batch_tokens": 70, "num_epochs": 2}


def in_budgets(rows, budget):
    batches = [[]]
    for row in rows:
        if batches[-1] and sum(len(one["input_ids"]) for one in [*batches[-1], row]) > budget:
            batches.append([])
        batches[-1].append(row)
    return batches


@pytest.mark.parametrize("budget", [70, 25], ids=["several-rows", "less-than-some-rows"])
def test_the_steps_are_those_of_transformers_on_the_same_rows(model, budget, tmp_path):
    batches = 2 * in_budgets(ROWS, budget)
    assert len({len(batch) for batch in batches}) > 1
    losses, norms = peer.train(peer.load(model, trainable=True), batches, 2e-3)
    steps = STEPS | {"global_batch_tokens": budget}
    sections = {"dataset": {"shuffle": False}, "optimizer": {"lr": 2e-3}}
    run = Run(tmp_path, model, ROWS, step_scheduler=steps, **sections).train()
    assert f"{len(batches)} steps of up to {budget} tokens" in run.log
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)
    assert run.metrics("grad_norm") == pytest.approx(norms, rel=1e-4)


def test_a_shuffled_run_resumes_exactly_and_is_the_same_on_two_ranks(model, tmp_path):
    steps = STEPS | {"ckpt_every_steps": 1}
    run = Run(tmp_path, model, ROWS, step_scheduler=steps, checkpoint={"keep_last": "all"}).train()
    expected, losses = outcome(run.path), run.metrics("loss")
    for step in (2, len(losses) - 2):
        ftune("resume", "--ckpt", run.checkpoint(step), "--overwrite")
        assert outcome(run.path) == expected
    run.train("--overwrite", *layout(2, "replicate"))
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)


def test_a_resume_may_change_how_a_batch_is_counted(model, tmp_path):
    steps = {"global_batch_size": 3, "ckpt_every_steps": 1}
    sections = {"dataset": {"shuffle": False}, "checkpoint": {"keep_last": "all"}}
    run = Run(tmp_path, model, ROWS, step_scheduler=steps, **sections).train()
    tokens = "--step_scheduler.global_batch_tokens=70"
    ftune("resume", "--ckpt", run.checkpoint(1), "--overwrite", tokens)
    assert len(run.metrics()) == 1 + len(in_budgets(ROWS[3:], 70))


def test_a_batch_has_one_size(model, tmp_path):
    run = Run(tmp_path, model, ROWS, step_scheduler=STEPS | {"global_batch_size": 4})
    assert "can't be used with step_scheduler.global_batch_tokens" in run.train(status=2).log
