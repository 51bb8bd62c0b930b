"""Status 0 means that the result is there and good, on a rerun too."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import letters
import peer
from harness import BUILD
from runs import Run, ftune, outcome, token_rows, write_rows

ROWS = token_rows(8, peer.VOCABULARY)


@pytest.fixture
def finished(model, tmp_path):
    own_model = shutil.copytree(model, tmp_path / "model")
    return Run(tmp_path, own_model, ROWS, lora={}, validation_dataset={"fraction": 0.25}).train()


def test_output_that_cannot_be_written_fails_every_command(finished, tmp_path):
    speaker = peer.save_random_model(tmp_path / "speaker", vocab_size=len(letters.TOKENS))
    for file in letters.save_model(tmp_path / "letters").glob("tokenizer*"):
        shutil.copy(file, speaker)
    prompts = write_rows(tmp_path / "prompts.jsonl", letters.prompts(2))
    for words in [
        ["keys"],
        ["--help"],
        ["init"],
        ["plan", finished.recipe],
        ["inspect", finished.recipe, "--json"],
        ["eval", finished.recipe],
        ["sft", finished.recipe, "--resume"],
        ["verify", "--ckpt", finished.path, "--verify.no_check_resume"],
        ["report", finished.path],
        ["export", "--ckpt", finished.path, "--to", tmp_path / "exported"],
        ["generate", "--model", speaker, "--max_new_tokens=2", "--input", prompts],
        ["generate", "--model", speaker, "--max_new_tokens=2", "--prompt", "ab"],
    ]:
        with Path("/dev/full").open("w") as full:
            done = subprocess.run(
                [BUILD / "ftune", *words],
                stdout=full,
                stderr=subprocess.PIPE,
                text=True,
                check=False,
                env=os.environ | {"FTUNE_PYTHON": "false"},
            )
        assert done.returncode == 1, (words, done.stderr)
        assert "can't be written to standard output" in done.stderr


def test_a_missed_check_is_missed_until_it_passes(model, tmp_path):
    run = Run(tmp_path, model, ROWS, lora={}, verify={"no_check_resume": True})
    without_peers = os.environ | {"FTUNE_PYTHON": "false"}
    for _ in range(2):
        run.train("--resume", status=3, env=without_peers)
    run.resume(status=3, env=without_peers)
    run.resume(env=os.environ | {"FTUNE_PYTHON": sys.executable})
    assert "finished at step 1" in run.resume(env=without_peers).log


def test_a_check_that_is_added_to_a_finished_run_is_run(finished):
    finished.resume("--verify", status=3, env=os.environ | {"FTUNE_PYTHON": "false"})
    assert finished.checks()["transformers"]["result"] == "not run"


def test_a_kill_just_before_the_end_leaves_no_report_that_says_training(finished):
    summary = finished.path / "summary.json"
    summary.write_text(summary.read_text().replace('"finished"', '"training"', 1))
    finished.resume()
    assert '"state": "finished"' in summary.read_text()


def test_a_run_whose_every_step_was_skipped_fails_again(model, tmp_path):
    run = Run(tmp_path, model, ROWS[:2], optimizer={"lr": 1e39})
    for _ in range(2):
        assert "every step was skipped" in run.train("--resume", status=1).log
    assert not run.final.exists()


def test_a_run_that_moved_no_weight_says_so(model, tmp_path):
    run = Run(tmp_path, model, ROWS, lr_scheduler={"warmup_steps": 1})
    assert "has learnt nothing" in run.train().log


def test_a_run_that_no_reward_ever_scored_fails_again(tmp_path):
    silent = "def share_of_a(completions, **rest): return [None] * len(completions)"
    model = letters.save_model(tmp_path / "model")
    run = letters.run(tmp_path, model, silent, step_scheduler={"max_steps": 2})
    for _ in range(2):
        assert "no reward gave any completion a score" in run.train("--resume", status=1).log
    assert not run.final.exists()


@pytest.mark.parametrize(
    "override", ["optimizer.lr=0.5", "seed=1", "lora.alpha=3", "step_scheduler.global_batch_size=7"]
)
def test_a_finished_run_is_not_the_result_of_another_recipe(finished, override):
    for rerun in [lambda *words, **how: finished.train("--resume", *words, **how), finished.resume]:
        assert f"{override.split('=')[0]} was" in rerun(f"--{override}", status=2).log


def test_a_finished_run_is_not_the_result_of_other_data_or_another_model(finished, tmp_path):
    write_rows(finished.data, ROWS[::-1])
    log = finished.train("--resume", "--allow_changed_data", status=2).log
    assert "the training examples changed, but the run has no step left" in log
    write_rows(finished.data, ROWS)

    file = tmp_path / "model/model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, file)
    assert "the base weights changed" in finished.train("--resume", status=2).log


def test_a_finished_run_is_not_the_result_of_another_starting_adapter(finished, tmp_path):
    later = Run(tmp_path / "later", finished.final, ROWS).train()
    doubled = {name: 2 * weight for name, weight in finished.weights().items()}
    save_file(doubled, finished.weights_file())
    assert "the adapter that the run began with changed" in later.train("--resume", status=2).log


def test_what_changes_no_step_leaves_a_run_finished(finished, tmp_path):
    moved = shutil.move(finished.data, tmp_path / "moved.jsonl")
    words = [f"--dataset.path={moved}", "--step_scheduler.log_every_steps=3"]
    assert "finished at step 1" in finished.resume(*words).log


@pytest.mark.parametrize("harm", ["removed", "emptied", "changed"])
def test_a_result_that_is_no_longer_whole_is_written_again(finished, harm):
    whole = outcome(finished.path)
    if harm == "removed":
        (finished.final / "adapter_config.json").unlink()
    elif harm == "emptied":
        (finished.final / "adapter_config.json").write_text("")
    else:
        spoilt = {name: torch.zeros_like(weight) for name, weight in finished.weights().items()}
        save_file(spoilt, finished.weights_file())
    finished.train("--resume")
    assert (finished.final / "adapter_config.json").read_text()
    assert outcome(finished.path) == whole


@pytest.mark.parametrize("command", ["inspect", "plan", "sft"])
@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("open.csv", 'prompt,completion\nab,cd\nab,"cd\n', []),
        ("short.json", '[{"text": "ab"}, {"te', []),
        ("plain.jsonl", '{"text": "ab"}\n', ["--dataset.system_prompt=cd"]),
        ("chat.jsonl", '{"messages": [{"role": "user", "content": "ab"}]}\n', []),
    ],
)
def test_bad_data_is_a_message_in_the_whole_program(command, name, text, words, tmp_path):
    """These unwind through types whose names other layers once had too."""
    run = letters.run(tmp_path, letters.save_model(tmp_path / "model"))
    (tmp_path / name).write_text(text)
    words = [*words, "--grpo=false", f"--dataset.path={tmp_path / name}"]
    assert ftune(command, run.recipe, *words, status=2).stderr.count("error:") == 1
