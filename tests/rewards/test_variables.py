"""A variable in a reward's command reaches the program and nothing else, and a recipe that comes
with a checkpoint reads no other."""

import hashlib
import json
import os
import sys

import pytest
import yaml

import letters
from rewards.real_runs import JUDGE, command, short_run, starts, write_judge
from runs import ftune

SECRET = "sk-made-up-0123"
MORE = "--step_scheduler.max_steps=2"


def given(**variables):
    return {"env": os.environ | {name: str(value) for name, value in variables.items()}}


def files_with(text, folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return [file for file in files if text.encode() in file.read_bytes()]


def test_a_secret_is_in_no_file_and_is_read_again_by_a_resume(tmp_path):
    words = ["--key=${KEY}", "$${KEY}", "${LEVEL:-low}", "${{ x }}"]
    run = short_run(tmp_path, command(write_judge(tmp_path), *words))
    run.train("--logging.report_to=tensorboard", **given(KEY=SECRET))
    assert SECRET not in run.log and files_with(SECRET, run.path) == []
    assert "--key=${KEY}" in (run.checkpoint(1) / "recipe.yaml").read_text()
    run.resume(MORE, **given(KEY="another", LEVEL="high"))
    assert "grpo.rewards" not in run.log
    assert starts(tmp_path) == [
        [f"--key={SECRET}", "${KEY}", "low", "${{ x }}"],
        ["--key=another", "${KEY}", "high", "${{ x }}"],
    ]


def test_an_unset_variable_is_refused_only_where_the_program_would_start(tmp_path):
    run = short_run(tmp_path, command(write_judge(tmp_path), "${UNSET_KEY}"))
    assert "the variable UNSET_KEY is not set" in run.train(status=2).log
    assert not run.path.exists()
    run.train(**given(UNSET_KEY=SECRET))
    assert "the variable UNSET_KEY is not set" in run.resume(MORE, status=2).log
    assert len(starts(tmp_path)) == 1
    ftune("export", "--ckpt", run.path, "--to", tmp_path / "export")


def test_a_program_that_repeats_its_secret_does_not_give_it_away(tmp_path):
    source = """
        import json, sys
        for line in sys.stdin:
            print("calling with", sys.argv[1], file=sys.stderr, flush=True)
            extra = {"note": [f"denied for {sys.argv[1]}"] * 2}
            print(json.dumps({"rewards": [0, 1], "extra": extra}), flush=True)
    """
    run = short_run(tmp_path, command(write_judge(tmp_path, source), "${KEY}"))
    run.train(**given(KEY=SECRET))
    assert "calling with ${KEY}" in run.log and files_with(SECRET, run.path) == []
    assert letters.completions(run)[0]["extras"] == {"note": "denied for ${KEY}"}


def test_a_secret_is_concealed_as_a_key_and_with_escapes(tmp_path):
    source = """
        import json, sys
        for line in sys.stdin:
            print(json.dumps(sys.argv[1]), file=sys.stderr, flush=True)
            extra = {"note": [{sys.argv[1]: 1}] * 2}
            print(json.dumps({"rewards": [0, 1], "extra": extra}), flush=True)
    """
    run = short_run(tmp_path, command(write_judge(tmp_path, source), "${KEY}"))
    run.train(**given(KEY=f'{SECRET}"'))
    assert SECRET not in run.log and files_with(SECRET, run.path) == []


@pytest.mark.parametrize(
    "words",
    [
        "./judge --key=${KEY}",
        ["./missing/${KEY}"],
        ["${KEY}"],
        ["sh", ["${KEY}"]],
        ["echo", "${KEY}"],
        ["echo", '{"error": "${KEY}"}'],
        [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", "${KEY}"],
    ],
    ids=["no list", "no file", "no program", "no word", "no JSON", "error", "exit"],
)
def test_a_refusal_shows_the_variable_by_its_name(tmp_path, words):
    run = short_run(tmp_path, {"type": "command", "run": words})
    run.train(status=2, **given(KEY=SECRET))
    assert "${KEY}" in run.log and SECRET not in run.log


@pytest.mark.parametrize(
    ("word", "value"),
    [("${PLACE}/judge.py", "{}"), ("${PLACE}/judge.py", "tools"), ("~/${PLACE}", "tools/judge.py")],
    ids=["absolute", "beside the recipe", "at home"],
)
def test_a_file_that_a_variable_names_is_found_from_anywhere_and_hashed(tmp_path, word, value):
    judge = write_judge(tmp_path / "tools")
    environment = given(PLACE=value.format(judge.parent), HOME=tmp_path)
    run = short_run(tmp_path, command(word)).train(cwd="/", **environment)
    assert "changed" not in run.resume(MORE, cwd="/usr", **environment).log
    write_judge(judge.parent, JUDGE + "    # Edited.")
    run.train("--resume", "--step_scheduler.max_steps=3", **environment)
    assert "reward file" in run.log and "changed" in run.log
    assert len(starts(judge.parent)) == 3


def rewrite_recipe(checkpoint, section, key, value):
    """As its author could, with a manifest to match."""
    recipe = yaml.safe_load((checkpoint / "recipe.yaml").read_text())
    recipe[section][key] = value
    text = yaml.safe_dump(recipe).encode()
    (checkpoint / "recipe.yaml").write_bytes(text)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"]["recipe.yaml"].update(
        bytes=len(text), sha256=hashlib.sha256(text).hexdigest()
    )
    del manifest["sha256"]
    manifest["sha256"] = hashlib.sha256(json.dumps(manifest, indent=2).encode()).hexdigest()
    (checkpoint / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")


def test_a_checkpoints_recipe_reads_no_variable_but_its_overrides_do(tmp_path):
    run = short_run(tmp_path, {"type": "length"}).train()
    rewrite_recipe(run.checkpoint(1), "grpo", "stop", ["${KEY}", "${", "$${a}", "${NOT_SET}"])
    ftune("export", "--ckpt", run.checkpoint(1), "--to", tmp_path / "export", **given(KEY=SECRET))
    run.resume("--step_scheduler.max_steps=${STEPS}", **given(KEY=SECRET, STEPS=2))
    assert SECRET not in run.log and files_with(SECRET, tmp_path) == []
    recorded = yaml.safe_load((run.checkpoint(2) / "recipe.yaml").read_text())
    assert recorded["grpo"]["stop"] == ["$${KEY}", "$${", "$${a}", "$${NOT_SET}"]


def test_a_checkpoints_recipe_has_no_home_folder_but_its_overrides_do(tmp_path):
    run = short_run(tmp_path, {"type": "length"}).train()
    rewrite_recipe(run.checkpoint(1), "dataset", "path", "~/train.jsonl")
    assert "there is no such file" in run.resume(MORE, status=2, **given(HOME=tmp_path)).log
    run.resume(MORE, "--dataset.path=~/train.jsonl", **given(HOME=tmp_path))
    assert run.metrics("step") == [1, 2]
