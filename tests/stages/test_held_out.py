"""`eval` scores a result on a validation fraction only if it is the run's own."""

import json
import shutil

import pytest

from runs import Run, ftune, read_rows, write_rows
from stages.test_results import save_chat_model

ROWS = [{"prompt": f"hello {n}", "completion": "yes"} for n in range(20)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(
        tmp_path_factory.mktemp("run"),
        save_chat_model(tmp_path_factory.mktemp("base")),
        ROWS,
        lora={},
        step_scheduler={"max_steps": 1},
        validation_dataset={"fraction": 0.25},
        evaluation={"metrics": [{"type": "exact_match"}], "max_new_tokens": 1},
    ).train()


def test_other_wording_scores_the_same_rows_also_with_an_export(run, tmp_path):
    held_out = {row["source"] for row in read_rows((run.path / "val_replies.jsonl").read_text())}
    ftune("export", "--ckpt", run.path, "--to", tmp_path / "exported")
    for folder in [run.path, tmp_path / "exported"]:
        words = ["--ckpt", folder, "--dataset.system_prompt=Hi", "--to", tmp_path / "out.jsonl"]
        ftune("eval", run.recipe, *words)
        scored = {row["source"] for row in read_rows((tmp_path / "out.jsonl").read_text())}
        assert scored == held_out and len(scored) == 5


def test_another_fraction_is_refused(run, tmp_path):
    more = write_rows(
        tmp_path / "more.jsonl", [*ROWS, *({**row, "completion": "no"} for row in ROWS)]
    )
    for change in ["--seed=7", "--validation_dataset.fraction=0.5", f"--dataset.path={more}"]:
        done = ftune("eval", run.recipe, "--ckpt", run.final, change, status=2)
        assert "not the rows that the run" in done.stderr
    ftune("eval", run.recipe, "--ckpt", run.final, "--validation_dataset.path", more)


def test_a_model_with_no_record_of_a_fraction_is_refused(run, tmp_path):
    bare = shutil.copytree(run.final, tmp_path / "bare")
    (bare / "ftune_settings.json").unlink()
    assert "has no record" in ftune("eval", run.recipe, "--ckpt", bare, status=2).stderr
    words = ["--model.name", bare, "--lora=false", "--json"]
    scores = json.loads(ftune("eval", run.recipe, *words).stdout)
    assert scores["val_loss"] == pytest.approx(run.metrics("val_loss")[-1], rel=1e-5)


def test_a_result_that_is_named_as_the_model_is_checked_too(run, tmp_path):
    for model in [["--model.name", run.final], ["--model.adapter", run.checkpoint(1)]]:
        words = ["eval", run.recipe, *model, "--lora=false"]
        assert "held out other rows" not in ftune(*words).stderr
        assert "not the rows that its run held out" in ftune(*words, "--seed=7", status=2).stderr
    other = write_rows(tmp_path / "other.jsonl", [row | {"completion": "no"} for row in ROWS])
    assert "held out other rows" in ftune(*words, "--dataset.path", other).stderr
