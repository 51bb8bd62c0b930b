"""A resumed run is the same run."""

import json
import shutil
import time
from hashlib import sha256

import pytest
from safetensors.torch import load_file, save_file

import letters
import peer
from harness import ROOT
from runs import DEVICES, Run, ftune, outcome, read_rows, token_rows, write_rows

ROWS = token_rows(10, peer.VOCABULARY)
LORA = {"lora": {"rank": 4, "dropout": 0.2}}
METHODS = {
    "full": {},
    "lora": LORA,
    "qlora-8bit-fp16": {
        "lora": {"rank": 64, "also_train": ["lm_head"]},
        "model": {"quantization": "nf4", "precision": "fp16"},
        "optimizer": {"name": "adamw_8bit"},
    },
}


def three_epochs(folder, model, /, **sections):
    """Three steps an epoch, the last of them short, and a checkpoint after every step."""
    return Run(
        folder,
        model,
        ROWS,
        validation_dataset={"path": str(folder / "train.jsonl"), "limit": 3},
        step_scheduler={
            "global_batch_size": 4,
            "num_epochs": 3,
            "ckpt_every_steps": 1,
            "val_every_steps": 2,
        },
        lr_scheduler={"type": "cosine", "warmup_steps": 2},
        checkpoint={"keep_last": "all"},
        **sections,
    )


@pytest.fixture
def stopped(model, tmp_path):
    """A run that was stopped after step 4 of 9."""
    run = three_epochs(tmp_path, shutil.copytree(model, tmp_path / "model"), **LORA).train()
    run.unbroken = outcome(run.path)
    shutil.rmtree(run.final)
    for step in range(5, 10):
        shutil.rmtree(run.checkpoint(step))
    return run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_resuming_inside_an_epoch_or_at_its_end(model, method, device, tmp_path):
    run = three_epochs(tmp_path, model, device=device, **METHODS[method]).train()
    for step in [1, 4, 6, 9]:
        again = tmp_path / f"from_{step}"
        log = ftune("resume", "--ckpt", run.checkpoint(step), "--output_dir", again).stderr
        assert f"Resuming after step {step}" in log
        assert outcome(again) == outcome(run.path)
        if device == "cuda":
            peak = read_rows((again / "metrics.jsonl").read_text())[-1]["peak_memory_bytes"]
            assert peak <= run.metrics("peak_memory_bytes")[-1]


def test_a_moved_run_goes_on_in_its_new_place(stopped, tmp_path):
    moved = stopped.path.rename(tmp_path / "moved")
    ftune("resume", "--ckpt", moved)
    assert outcome(moved) == stopped.unbroken
    assert not stopped.path.exists()


def test_a_checkpoint_alone_is_enough_and_is_only_read(stopped, tmp_path):
    alone = stopped.checkpoint(4).rename(tmp_path / "alone")
    shutil.rmtree(stopped.path)
    before = {file: file.stat().st_mtime_ns for file in [alone, *alone.iterdir()]}
    assert "--output_dir" in ftune("resume", "--ckpt", alone, status=2).stderr
    ftune("resume", "--ckpt", alone, "--output_dir", tmp_path / "new")
    assert outcome(tmp_path / "new") == stopped.unbroken
    assert before == {file: file.stat().st_mtime_ns for file in [alone, *alone.iterdir()]}


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(stopped):
    file = stopped.checkpoint(4) / "optimizer.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    refusal = ftune("resume", "--ckpt", stopped.checkpoint(4), status=2).stderr
    assert "optimizer.safetensors has changed" in refusal
    assert "step_000004 is damaged" in stopped.resume().log
    assert "Resuming after step 3" in stopped.log
    assert outcome(stopped.path) == stopped.unbroken


def test_a_finished_run_says_so_and_can_be_made_longer(stopped):
    stopped.train("--resume")
    for finished in [stopped.resume, lambda: stopped.train("--resume")]:
        assert "finished at step 9" in finished().log
    assert outcome(stopped.path) == stopped.unbroken

    log = stopped.resume("--step_scheduler.num_epochs=4", "--optimizer.lr=1e-3").log
    assert "optimizer.lr was 0.0002 and is now 0.001, so the run goes another way" in log
    assert stopped.metrics("step") == list(range(1, 13))


def test_later_checkpoints_are_not_dropped_unasked(stopped):
    command = ["resume", "--ckpt", stopped.checkpoint(2)]
    assert "later checkpoints" in ftune(*command, status=2).stderr
    ftune(*command, "--overwrite")
    assert outcome(stopped.path) == stopped.unbroken


@pytest.mark.parametrize("override", ["lora.rank=8", "lora=false", "optimizer.name=adamw_8bit"])
def test_an_override_that_the_state_cannot_follow(stopped, override):
    assert f"{override.split('=')[0]} was" in stopped.resume(f"--{override}", status=2).log


def test_changed_data_and_weights_are_refused_by_name(stopped, tmp_path):
    write_rows(stopped.data, ROWS[::-1])
    assert "the training examples changed" in stopped.resume(status=2).log
    write_rows(stopped.data, ROWS)

    file = tmp_path / "model/model.safetensors"
    weights = load_file(file)
    weights["model.norm.weight"][0] += 1e-3
    save_file(weights, file)
    assert "the base weights changed" in stopped.resume(status=2).log
    assert stopped.saved_steps() == [1, 2, 3, 4]


def test_a_changed_tokenizer_and_template_are_refused_by_name(smollm, tmp_path):
    model = peer.save_random_model(tmp_path / "model", vocab_size=49152)
    shutil.copy(smollm / "tokenizer.json", model)
    shutil.copy(smollm / "tokenizer_config.json", model)
    rows = read_rows((ROOT / "recipes/data/quickstart_validation.jsonl").read_text())
    run = Run(tmp_path, model, rows, **LORA).train()
    longer = "--step_scheduler.num_epochs=2"

    template = (run.final / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").write_text(template.replace("helpful", "terse"))
    assert "the chat template changed" in run.resume(longer, status=2).log
    with (model / "tokenizer.json").open("a") as file:
        file.write("\n")
    assert "the tokenizer changed" in run.resume(longer, status=2).log


def test_retention_and_another_runs_folder(model, tmp_path):
    steps = {"max_steps": 10, "ckpt_every_steps": 1}
    run = Run(tmp_path, model, ROWS, step_scheduler=steps, checkpoint={"keep_last": 2}).train()
    assert run.saved_steps() == [9, 10]
    assert "--resume" in run.train("--step_scheduler.max_steps=3", status=2).log
    assert run.train("--step_scheduler.max_steps=3", "--overwrite").saved_steps() == [2, 3]


def test_a_checkpoint_is_a_model_for_peft_and_for_a_new_run(model, stopped, tmp_path):
    expected = peer.mean_loss(peer.load(model, stopped.checkpoint(4)), ROWS[:3])
    assert stopped.metrics()[3]["val_loss"] == pytest.approx(expected, rel=1e-5)
    new = Run(tmp_path / "new", stopped.checkpoint(4), ROWS).train()
    assert new.weights().keys() == load_file(stopped.checkpoint(4) / new.weights_file().name).keys()


def test_a_later_format_is_refused(stopped):
    file = stopped.checkpoint(4) / "manifest.json"
    manifest = json.loads(file.read_text()) | {"format_version": 3}
    del manifest["sha256"]
    manifest["sha256"] = sha256(json.dumps(manifest, indent=2).encode()).hexdigest()
    file.write_text(json.dumps(manifest, indent=2) + "\n")
    assert "version 3" in stopped.resume(status=2).log


@pytest.mark.parametrize("sizes", [(4, 3), (3, 4, 2), (1, 10)])
def test_another_batch_size_goes_on_from_the_first_example_not_yet_seen(model, sizes, tmp_path):
    """Each row's length is a power of two, so a step's tokens tell which rows it had."""
    rows = [{"input_ids": [3] * 2**power} for power in range(1, 8)]

    def stopping_at_each_step(folder, sizes):
        run = Run(folder, model, rows, lora={}, step_scheduler={"num_epochs": 2})
        for size in sizes[:-1]:
            batch = f"--step_scheduler.global_batch_size={size}"
            run.train("--resume", batch, "--step_scheduler.max_minutes=1e-6")
        run.train("--resume", f"--step_scheduler.global_batch_size={sizes[-1]}")
        return run.metrics("tokens")

    order = stopping_at_each_step(tmp_path / "one_by_one", [1])
    for step, tokens in enumerate(stopping_at_each_step(tmp_path, sizes)):
        count = min(sizes[min(step, len(sizes) - 1)], len(order) % len(rows) or len(rows))
        assert tokens == sum(order[:count])
        del order[:count]
    assert not order


@pytest.mark.parametrize(
    ("change", "lines"),
    [
        ("step_scheduler.global_batch_size=8", [1, 2, 3, 4, 5, 6, 7]),
        ("grpo.num_iterations=1", [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]),
    ],
)
def test_a_round_of_another_shape_takes_the_next_prompts(change, lines, tmp_path):
    run = letters.run(
        tmp_path,
        letters.save_model(tmp_path / "model"),
        dataset={"shuffle": False},
        step_scheduler={"max_steps": 4},
        grpo={"num_iterations": 2},
    ).train("--step_scheduler.max_minutes=1e-6")
    run.train("--resume", f"--{change}")
    sources = [line["source"] for line in letters.completions(run)[::4]]
    assert sources == [f"train.jsonl:{line}" for line in lines]


def test_changed_examples_say_why_and_can_be_allowed(stopped):
    assert (
        "the recipe has another dataset.limit" in stopped.resume("--dataset.limit=9", status=2).log
    )
    time.sleep(1)  # A run's start is recorded to the second.
    write_rows(stopped.data, ROWS[::-1])
    assert "the data's files have other rows" in stopped.resume(status=2).log
    assert "--allow_changed_data" in stopped.train("--resume", status=2).log
    assert len(stopped.train("--resume", "--allow_changed_data").metrics()) == 9
    assert "finished at step 9" in stopped.resume().log


@pytest.mark.parametrize("override", ["seed=7", "dataset.shuffle=false"])
def test_another_order_waits_for_the_end_of_an_epoch(stopped, override, tmp_path):
    refusal = stopped.resume(f"--{override}", status=2).log
    assert f"{override.split('=')[0]} changed within an epoch" in refusal
    ftune(
        "resume", "--ckpt", stopped.checkpoint(3), f"--{override}", "--output_dir", tmp_path / "b"
    )
    assert len(stopped.resume(f"--{override}", "--allow_changed_data").metrics()) == 9
