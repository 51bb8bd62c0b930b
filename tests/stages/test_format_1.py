"""Run folders of format 1, as release dad4cbe wrote them, less report.html.

The fixture is never written again: every later release must pass these with it as it stands. Each
run has 5 steps, and a checkpoint after the third, which for GRPO is in the middle of a round.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from harness import ROOT
from runs import ftune, read_rows, reseal, write_rows

FIXTURE = ROOT / "tests/stages/format_1"


class Released:
    def __init__(self, name, folder):
        self.original = FIXTURE / name
        self.path = shutil.copytree(self.original, folder / name)
        self.data = shutil.copy(
            FIXTURE / ("prompts.jsonl" if name == "grpo" else "rows.jsonl"), folder
        )
        self.inputs = ["--model.name", FIXTURE / "model", "--dataset.path", self.data]

    def resume(self, *words, **options):
        return ftune("resume", "--ckpt", self.path, *self.inputs, *words, **options).stderr

    def stop_after_step_3(self):
        shutil.rmtree(self.path / "final")
        shutil.rmtree(self.path / "checkpoints/step_000005")
        (self.path / "verify.json").unlink()
        return self


def column(folder, field):
    lines = read_rows((folder / "metrics.jsonl").read_text())
    return [line[field] for line in lines if field in line]


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


@pytest.fixture(params=["lora", "sharded", "grpo"])
def released(request, tmp_path):
    return Released(request.param, tmp_path)


def test_a_stopped_run_ends_as_it_did_in_the_release(released):
    released.stop_after_step_3().resume()
    for field in ["loss", "tokens", "val_loss", "val_reward"]:
        expected = column(released.original, field)
        assert column(released.path, field) == pytest.approx(expected, rel=1e-5), field
    torch.testing.assert_close(
        weights(released.path / "final"), weights(released.original / "final")
    )
    assert not list(released.path.rglob("*.kept"))


def test_a_finished_run_is_left_as_it_is_and_can_be_used(released, tmp_path):
    assert "finished at step 5" in released.resume()
    assert sorted(path.name for path in released.path.iterdir()) == sorted(
        path.name for path in released.original.iterdir()
    )
    ftune("export", "--ckpt", released.path, "--to", tmp_path / "exported", *released.inputs)
    torch.testing.assert_close(
        weights(tmp_path / "exported"), weights(released.original / "final"), atol=0, rtol=0
    )
    ftune("report", released.path)


def test_eval_scores_the_rows_that_the_release_held_out(tmp_path):
    released = Released("lora", tmp_path)
    command = ["eval", released.original / "recipe.yaml", "--json", *released.inputs]

    def val_loss(folder):
        return json.loads(ftune(*command, "--ckpt", folder).stdout)["val_loss"]

    expected = pytest.approx(column(released.original, "val_loss")[-1], rel=1e-5)
    ftune("export", "--ckpt", released.path, "--to", tmp_path / "exported", *released.inputs)
    assert val_loss(released.path) == val_loss(tmp_path / "exported") == expected
    assert "not the rows" in ftune(*command, "--ckpt", released.path, "--seed=7", status=2).stderr

    # The checkpoints that it goes on to save keep the split.
    released.stop_after_step_3().resume("--step_scheduler.max_steps=5")
    assert val_loss(released.path) == expected
    assert "changed" not in released.resume("--step_scheduler.max_steps=6")


def test_training_on_replaces_the_result_and_keeps_what_the_user_added(released):
    (released.path / "final/notes.txt").write_text("mine")
    released.resume("--step_scheduler.max_steps=7")
    assert column(released.path, "step") == list(range(1, 8))
    assert (released.path / "final/notes.txt").read_text() == "mine"
    assert [path.name for path in released.path.rglob("*.kept")] == ["README.md.kept"]


def test_the_best_reward_so_far_stays_the_best(tmp_path):
    """Steps 3 and 5 validate alike, and format 1 holds a reward negated."""
    released = Released("grpo", tmp_path).stop_after_step_3()
    first = column(released.original, "val_reward")[0]
    assert f"best validated step is 3, with a val_reward of {first:.4g}" in released.resume()
    saved = load_file(released.original / "checkpoints/step_000003/adapter_model.safetensors")
    torch.testing.assert_close(weights(released.path / "best"), saved, atol=0, rtol=0)


def test_another_batch_size_goes_on_from_the_first_unseen_row(tmp_path):
    """The 6 rows that are left of 12 make a step of 4 and a step of 2."""
    same, other = (Released("lora", tmp_path / name).stop_after_step_3() for name in "ab")
    same.resume("--step_scheduler.max_steps=6")
    other.resume("--step_scheduler.global_batch_size=4")
    tokens = column(same.path, "tokens")
    assert column(other.path, "tokens")[3:] == [tokens[3] + tokens[4], tokens[5]]
    record = json.loads((other.path / "checkpoints/step_000005/run.json").read_text())
    assert (record["position"]["epoch"], record["position"]["seen"]) == (0, 12)


def test_examples_that_differ_may_have_been_misread(tmp_path):
    released = Released("lora", tmp_path).stop_after_step_3()
    write_rows(tmp_path / "rows.jsonl", read_rows((FIXTURE / "rows.jsonl").read_text())[::-1])
    assert "an earlier one misread" in released.resume(status=2)
    released.resume("--allow_changed_data")


def test_dropout_keeps_its_masks_through_checkpoints_of_a_later_format(tmp_path):
    released = Released("lora", tmp_path).stop_after_step_3()
    released.resume("--step_scheduler.ckpt_every_steps=1", "--checkpoint.keep_last=5")
    assert "Resuming after step 4" in released.stop_after_step_3().resume()
    assert column(released.path, "loss") == pytest.approx(
        column(released.original, "loss"), rel=1e-5
    )


@pytest.mark.parametrize(
    ("command", "words", "kind"),
    [
        ("resume", [], torch.float32),
        ("sft", [], torch.float32),
        ("resume", ["--optimizer.state_precision=auto"], torch.bfloat16),
    ],
)
def test_all_weights_keep_their_fp32_moments_unless_told(command, words, kind, tmp_path):
    """The release's checkpoints held the same tensors in every precision."""
    released = Released("sharded", tmp_path).stop_after_step_3()
    saved = released.path / "checkpoints/step_000003"
    for file in [released.path / "recipe.yaml", saved / "recipe.yaml"]:
        file.write_text(file.read_text().replace("precision: fp32", "precision: bf16"))
    reseal(saved)
    recipe = shutil.copy(saved / "recipe.yaml", tmp_path)
    start = {
        "resume": ["--ckpt", released.path],
        "sft": [recipe, "--resume", "--output_dir", released.path],
    }[command]

    log = ftune(command, *start, *released.inputs, *words).stderr
    assert "ftune was 0.1.0 and is now" in log
    assert ("moments are rounded" in log) == (kind == torch.bfloat16)
    state = load_file(released.path / "checkpoints/step_000005/optimizer.part-00000.safetensors")
    assert state["mean/model.embed_tokens.weight"].dtype == kind
    assert "finished at step 5" in ftune(command, *start, *released.inputs).stderr
