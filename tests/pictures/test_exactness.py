"""Neither resuming, which starts with no tokens kept, nor a neighbour's picture changes a bit."""

import pytest

from pictures.seeing_models import FAMILIES
from pictures.seeing_runs import QUESTIONS, reference_scores, rows_for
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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["dpo", "kto"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_neighbours_picture_changes_no_bit(seeing, family, method, device, tmp_path):
    """A checkpoint has the reference policy's score of each example, as its batch gave it."""

    def scores(name):
        rows = rows_for(method)
        rows[1]["images"] = [name]
        steps = {"local_batch_size": len(rows), "max_steps": 1}
        sections = {"device": device, "model": {"precision": "auto"}, "step_scheduler": steps}
        return reference_scores(
            seeing(family).run(method, tmp_path / name, rows, **sections).train()
        )

    each = 2 if method == "dpo" else 1
    same = [one == other for one, other in zip(scores("a.png"), scores("b.png"), strict=True)]
    assert same == [row != 1 for row in range(len(QUESTIONS)) for _ in range(each)]
