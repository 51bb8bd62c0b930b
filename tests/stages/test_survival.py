"""Signals, kills, a full disk, a lost terminal, and steps that aren't finite."""

import os
import random
import resource
import signal
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

import peer
from runs import DEVICES, Run, outcome, token_rows

ROWS = token_rows(20, peer.VOCABULARY - 1)
LITTER = {".damaged", ".kept", ".partial", ".new", ".earlier", ".removed"}
RARE = peer.VOCABULARY - 1  # In none of those rows.


def long_run(folder, model, steps=150, every=1000):
    schedule = {"global_batch_size": 3, "max_steps": steps, "ckpt_every_steps": every}
    return Run(folder, model, ROWS, lora={"dropout": 0.1}, step_scheduler=schedule)


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    return outcome(long_run(tmp_path_factory.mktemp("unbroken"), model).train().path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(model, unbroken, number, tmp_path):
    run = long_run(tmp_path, model)
    process = run.start()
    run.wait_for_step(process, 3)
    process.send_signal(number)
    assert "ftune resume --ckpt" in process.communicate()[1]
    assert process.returncode == 128 + number
    assert run.saved_steps() == [len(run.metrics())]
    assert outcome(run.resume().path) == unbroken


def test_sigusr1_saves_and_goes_on_and_a_second_process_is_kept_out(model, unbroken, tmp_path):
    run = long_run(tmp_path, model)
    process = run.start()
    run.wait_for_step(process, 3)
    process.send_signal(signal.SIGSTOP)
    try:
        assert "another ftune is running" in run.train("--overwrite", status=2).log
    finally:
        process.send_signal(signal.SIGUSR1)
        process.send_signal(signal.SIGCONT)
    process.communicate()
    assert process.returncode == 0
    assert len(run.saved_steps()) == 2
    assert outcome(run.path) == unbroken


def test_a_job_under_a_time_limit_is_rerun_until_it_is_done(model, unbroken, tmp_path):
    run = long_run(tmp_path, model)
    for step in [1, 2]:
        assert "max_minutes" in run.train("--resume", "--step_scheduler.max_minutes=1e-6").log
        assert run.saved_steps()[-1] == step
    assert outcome(run.train("--resume").path) == unbroken


def test_kills_at_random_moments(model, tmp_path):
    """With a save after every step, most land in one. FTUNE_KILLS sets how many there are."""
    expected = outcome(long_run(tmp_path / "unbroken", model, steps=40).train().path)
    draw = random.Random(0)
    run = long_run(tmp_path, model, steps=40, every=1)
    kills = during_saves = 0
    while kills < int(os.environ.get("FTUNE_KILLS", "8")):
        words = ["--overwrite"]
        while True:
            process = run.start(*words, stdout=subprocess.DEVNULL)
            while (line := process.stderr.readline()) and not line.startswith("step "):
                pass
            time.sleep(draw.uniform(0, 0.15))
            process.kill()
            log = process.communicate()[1]
            if process.returncode == 0:
                break
            assert process.returncode == -signal.SIGKILL, log
            kills += 1
            during_saves += any(run.path.glob("checkpoints/.step_*"))
            words = ["--resume"]
        assert outcome(run.path) == expected
        left = {path.name for path in run.path.rglob("*") if path.suffix in LITTER}
        assert not left and not (run.path / "checkpoints/replaced").exists()
    print(f"{kills} kills, {during_saves} of them during a save")


def test_a_save_that_cannot_be_written_loses_nothing(model, unbroken, tmp_path):
    run = long_run(tmp_path, model, every=2).train("--step_scheduler.max_minutes=1e-6")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    log = run.resume("--step_scheduler.max_minutes=null", status=1, preexec_fn=limit_files).log
    assert "step_000002 could not be saved" in log
    assert "File too large" in log
    assert [path.name for path in run.path.glob("checkpoints/*")] == ["step_000001"]
    assert outcome(run.train("--resume", "--step_scheduler.ckpt_every_steps=1000").path) == unbroken


def test_a_terminal_that_closes(model, unbroken, tmp_path):
    run = long_run(tmp_path, model)
    ours, theirs = os.openpty()
    process = run.start(stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    run.wait_for_step(process, 3)
    assert b"\r\x1b[K" in os.read(ours, 1 << 16)
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 0
    assert outcome(run.path) == unbroken


def test_streams_that_are_closed_from_the_start(model, unbroken, tmp_path):
    run = long_run(tmp_path, model)
    assert run.start(stderr=None, preexec_fn=lambda: os.closerange(0, 3)).wait() == 0
    assert outcome(run.path) == unbroken


def model_with_rare_token(folder, embedding, **settings):
    peer.save_random_model(folder, tie_word_embeddings=False, **settings)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][RARE] = embedding
    save_file(weights, folder / "model.safetensors")
    return folder


def one_row_a_step(folder, model, bad_lines, **sections):
    rows = [
        {"input_ids": [RARE, 3, 4]} if line in bad_lines else row
        for line, row in enumerate(ROWS[:8], start=1)
    ]
    schedule = {"global_batch_size": 1, "ckpt_every_steps": 1}
    return Run(
        folder,
        model,
        rows,
        lora={},
        dataset={"shuffle": False},
        step_scheduler=schedule,
        checkpoint={"keep_last": "all"},
        **sections,
    )


def state_at(run, step):
    names = ["adapter_model.safetensors", "optimizer.safetensors"]
    return [(run.checkpoint(step) / name).read_bytes() for name in names]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("embedding", "place"),
    [
        (torch.nan, "model.embed_tokens, embedding (forward)"),
        (torch.inf, "model.embed_tokens, embedding (forward)"),
        # Each norm multiplies the gradient of a row of zeros by 1 / sqrt(epsilon).
        (0.0, "norm (backward)"),
    ],
)
def test_a_step_that_is_not_finite_is_skipped_and_located(embedding, place, device, tmp_path):
    settings = {"rms_norm_eps": 1e-36, "num_hidden_layers": 4}
    model = model_with_rare_token(tmp_path / "model", embedding, **settings)
    run = one_row_a_step(tmp_path, model, {3}, device=device).train()
    assert run.metrics("skipped") == [step == 3 for step in range(1, 9)]
    assert f"{place}, for train.jsonl:3\n" in run.log
    assert run.metrics("grad_norm")[2] is None
    assert state_at(run, 2) == state_at(run, 3) != state_at(run, 4)


def test_too_many_skips_in_a_row_save_and_fail(tmp_path):
    model = model_with_rare_token(tmp_path / "model", torch.nan)
    run = one_row_a_step(tmp_path, model, {2, 4, 5}, guard={"max_consecutive_skips": 2})
    assert "2 steps in a row" in run.train(status=1).log
    assert state_at(run, 5) == state_at(run, 3)
    assert len(run.resume().metrics()) == 8


def test_an_update_that_would_overflow_is_skipped(model, tmp_path):
    run = Run(tmp_path, model, ROWS[:2], optimizer={"lr": 1e39}).train(status=1)
    assert run.metrics("skipped") == [True]
    assert "the update at a rate of 1e+39" in run.log
    saved = load_file(run.checkpoint(1) / "model.safetensors")
    torch.testing.assert_close(saved, load_file(model / "model.safetensors"), atol=0, rtol=0)


def test_a_hard_example_is_no_spike_once_the_loss_is_near_zero(tmp_path):
    easy = {"input_ids": [3] * 60}
    rows = [*[easy] * 50, {"input_ids": [*[3] * 59, 4]}, easy, {"input_ids": list(range(5, 40))}]
    run = Run(
        tmp_path,
        peer.save_random_model(tmp_path / "model"),
        rows,
        dataset={"shuffle": False},
        step_scheduler={"global_batch_size": 1},
        optimizer={"lr": 5e-3},
    ).train()
    losses, norms = run.metrics("loss"), run.metrics("grad_norm")
    assert losses[50] > 10 * losses[30] and norms[50] > 10 * norms[30]
    assert "step 51: the" not in run.log and "step 53: the loss is" in run.log


def test_a_finite_spike_is_reported_with_its_examples(tmp_path):
    model = model_with_rare_token(tmp_path / "model", 0.0)
    rows = [*ROWS[:10], {"input_ids": [RARE, 3]}]
    schedule = {"global_batch_size": 1}
    run = Run(tmp_path, model, rows, dataset={"shuffle": False}, step_scheduler=schedule).train()
    assert not any(run.metrics("skipped"))
    assert "step 11: the gradient norm is" in run.log
    assert "Its examples: train.jsonl:11" in run.log
