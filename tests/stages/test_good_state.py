"""The best validated step, and the last checkpoint from before the guard gave up."""

import json
import shlex
import shutil

import pytest

import letters
import peer
from ranks import layout
from runs import DEVICES, Run, ftune, token_rows, write_rows

ROWS = token_rows(16, peer.VOCABULARY, seed=1)


def overfitting(folder, model, **sections):
    """It validates best at a step that no save is due at, and worse from then on."""
    folder.mkdir(exist_ok=True)
    held_out = [{"input_ids": row["input_ids"][:12]} for row in ROWS[:4]] + ROWS[4:8]
    steps = {"global_batch_size": 4, "max_steps": 40, "val_every_steps": 3, "ckpt_every_steps": 20}
    return Run(
        folder,
        model,
        [{"input_ids": row["input_ids"]} for row in ROWS[:4]],
        validation_dataset={"path": str(write_rows(folder / "held_out.jsonl", held_out))},
        step_scheduler=steps,
        optimizer={"lr": 1e-2},
        lr_scheduler={"type": "constant"},
        **sections,
    )


def best_of(run):
    loss, step = min(
        (line["val_loss"], line["step"]) for line in run.metrics() if "val_loss" in line
    )
    assert step % 20 != 0
    return step, loss


def val_loss(run, folder):
    return json.loads(ftune("eval", run.recipe, "--ckpt", folder, "--json").stdout)["val_loss"]


def weights_in(folder):
    (file,) = folder.glob("*.safetensors")
    return file.read_bytes()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sections", [{}, {"lora": {}}], ids=["full", "lora"])
def test_the_best_step_is_a_result_that_every_command_takes(model, sections, device, tmp_path):
    run = overfitting(tmp_path, model, device=device, **sections).train()
    step, loss = best_of(run)
    best = run.path / "best"
    for log in [run.log, run.resume().log]:
        assert log.splitlines()[-1] == (
            f"The best validated step is {step}, with a val_loss of {loss:.4g}: {best}"
        )
    assert run.saved_steps() == sorted([step, 20, 40])
    assert val_loss(run, best) == pytest.approx(loss, rel=1e-5)
    assert f"Steps: {step} of the run's 40" in (best / "README.md").read_text()

    ftune("export", "--ckpt", best, "--to", tmp_path / "exported")
    assert weights_in(tmp_path / "exported") == weights_in(best)
    assert "later checkpoints" in ftune("resume", "--ckpt", best, status=2).stderr
    ftune("resume", "--ckpt", best, "--output_dir", tmp_path / "branch")
    assert weights_in(tmp_path / "branch/final") == weights_in(run.final)


def test_the_best_step_outlasts_a_kill_and_a_branch(model, tmp_path):
    run = overfitting(tmp_path, model).train()
    best = weights_in(run.path / "best")
    ftune("resume", "--ckpt", run.checkpoint(20), "--output_dir", tmp_path / "branch")
    assert weights_in(tmp_path / "branch/best") == best

    shutil.rmtree(run.path / "best")
    shutil.rmtree(run.checkpoint(40))
    assert weights_in(run.resume().path / "best") == best


def test_shards_make_one_best(model, tmp_path):
    run = overfitting(tmp_path, model).train(*layout(2, "shard"))
    assert val_loss(run, run.path / "best") == pytest.approx(best_of(run)[1], rel=1e-5)


def test_other_validation_rows_start_the_contest_anew(model, tmp_path):
    run = overfitting(tmp_path, model, lora={}).train()
    write_rows(tmp_path / "held_out.jsonl", ROWS[8:])
    run.resume("--step_scheduler.max_steps=41")
    assert "The best validated step is 41" in run.log


def test_an_earlier_runs_best_goes_with_that_run(model, tmp_path):
    run = overfitting(tmp_path, model, lora={}).train()
    run.train("--overwrite", "--validation_dataset=false")
    assert not (run.path / "best").exists() and "best" not in run.log.replace(str(tmp_path), "")


def test_in_grpo_the_highest_reward_is_best(tmp_path):
    run = letters.run(
        tmp_path,
        letters.save_model(tmp_path / "model"),
        step_scheduler={"val_every_steps": 1},
        validation_dataset={"fraction": 0.25},
    ).train()
    rewards = run.metrics("val_reward")
    assert len(set(rewards)) > 1
    assert f"step is {rewards.index(max(rewards)) + 1}, with a val_reward" in run.log
    scored = ftune("eval", run.recipe, "--ckpt", run.path / "best", "--json").stdout
    assert json.loads(scored)["val_reward"] == max(rewards)


def follow_advice(log):
    program, *words = shlex.split(log.splitlines()[-1].rpartition(": ")[2])
    assert program == "ftune"
    ftune(*words)


def in_fp16(folder, model, every=100):
    """A folder whose name needs quotes, and a rate at which the first update ruins the weights."""
    steps = {"global_batch_size": 2, "max_steps": 4, "ckpt_every_steps": every}
    sections = {"step_scheduler": steps, "checkpoint": {"keep_last": 1}, "optimizer": {"lr": 1e-3}}
    run = Run(folder / "it's here", model, ROWS, model={"precision": "fp16"}, **sections)
    return run, ["--optimizer.lr=1e4", "--step_scheduler.max_steps=40"]


@pytest.mark.parametrize("every", [1, 100])
def test_weights_that_a_finite_update_ruined_give_way_to_the_checkpoint_before(
    model, every, tmp_path
):
    run, ruinous = in_fp16(tmp_path, model, every)
    run.train().resume(*ruinous, status=1)
    assert run.saved_steps() == [4] and "step_000004" in run.log.splitlines()[-1]
    follow_advice(run.log)
    assert run.metrics("skipped")[4:].count(False) > 30
    assert run.saved_steps() == [40]


def test_a_branch_that_is_ruined_goes_back_to_where_it_began(model, tmp_path):
    run, ruinous = in_fp16(tmp_path, model)
    run.train().resume(*ruinous, "--output_dir", tmp_path / "branch", status=1)
    follow_advice(run.log)
    assert (tmp_path / "branch/checkpoints/step_000040").exists()


def test_a_run_that_is_ruined_before_its_first_checkpoint_starts_again(model, tmp_path):
    run, ruinous = in_fp16(tmp_path, model)
    assert run.train(*ruinous, status=1).saved_steps() == []
    follow_advice(run.log)
    assert run.saved_steps() == [40]


@pytest.mark.parametrize("last", [5, 6], ids=["by the last step", "too late for the guard"])
def test_weights_that_are_ruined_at_the_end_are_no_result(model, last, tmp_path):
    run, (rate, _) = in_fp16(tmp_path, model)
    earlier = run.train().weights_file().read_bytes()
    run.resume(rate, f"--step_scheduler.max_steps={last}", status=1)
    assert "weights that give no finite step" in run.log
    assert run.weights_file().read_bytes() == earlier
    follow_advice(run.log)
    assert run.metrics("skipped")[4:] == [False] * (last - 4)
