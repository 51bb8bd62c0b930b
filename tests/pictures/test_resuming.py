"""A resumed run on pictures is the same run, although it starts with no tokens kept."""

import pytest

from runs import DEVICES, ftune, outcome

CASES = [
    ("sft", "gemma4", False),
    ("sft", "qwen3_vl", True),
    ("sft", "idefics3", True),
    ("dpo", "idefics3", False),
    ("dpo", "gemma3", True),
    ("kto", "qwen3_5", False),
    ("grpo", "qwen3_vl", False),
    ("grpo", "qwen3_5", True),
    ("grpo", "gemma4", True),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "family", "trains_tower"), CASES)
def test_a_resumed_run_has_the_same_bytes(seeing, method, family, trains_tower, device, tmp_path):
    sections = {"device": device, "model": {"precision": "auto"}}
    if method == "grpo":
        sections["grpo"] = {"num_iterations": 2}  # It resumes in the middle of a round.
    run = seeing(family).run(method, tmp_path, trains_tower=trains_tower, **sections).train()
    ftune("resume", "--ckpt", run.checkpoint(1), "--output_dir", tmp_path / "branch")
    assert not any(run.metrics("skipped"))
    assert outcome(tmp_path / "branch") == outcome(run.path)
