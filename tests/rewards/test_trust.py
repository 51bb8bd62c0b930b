"""A checkpoint's recipe starts only programs that this account has run, or with --trust_code."""

import os
import shutil
import sys

import pytest

from rewards.real_runs import JUDGE, command, short_run, starts, write_judge
from runs import ftune

MORE = "--step_scheduler.max_steps=2"
FUNCTIONS = """
import pathlib
pathlib.Path(__file__).with_name("starts.jsonl").open("a").write("[]\\n")
def first(completions, **_): return list(range(len(completions)))
second = first
"""


def as_stranger(tmp_path):
    return {"env": os.environ | {"FTUNE_CACHE": str(tmp_path / "their-cache")}}


def function(tmp_path, name="first", **keys):
    file = write_judge(tmp_path, FUNCTIONS)
    return {"type": "python", "file": str(file), "function": name, **keys}


def test_a_strangers_programs_are_named_and_start_only_when_trusted(tmp_path):
    judge = write_judge(tmp_path / "tools")
    rewards = [function(tmp_path), command(judge, "${KEY:-none}"), {"type": "length"}]
    run = short_run(tmp_path, *rewards).train(**as_stranger(tmp_path))
    for words in [["resume", MORE], ["verify"]]:
        log = ftune(words[0], "--ckpt", run.path, *words[1:], status=2).stderr
        names = [str(tmp_path / "judge.py"), '"first"', str(judge), "${KEY:-none}", "--trust_code"]
        assert all(name in log for name in names) and "length" not in log
    assert len(starts(tmp_path)) == len(starts(judge.parent)) == 1
    run.resume("--trust_code", MORE)
    run.resume("--step_scheduler.max_steps=3")
    assert run.metrics("step") == [1, 2, 3]


def test_a_strangers_file_at_a_path_that_ran_here_is_not_trusted(tmp_path):
    run = short_run(tmp_path, command(write_judge(tmp_path))).train()
    write_judge(tmp_path, JUDGE + "    # Theirs.")
    assert "its files differ" in run.resume(MORE, status=2).log
    assert len(starts(tmp_path)) == 1
    run.train("--resume", MORE)  # A recipe that the user names needs no flag.


def test_a_file_that_only_the_program_finds_counts_too(tmp_path):
    run = short_run(tmp_path, command("grade"))
    for name, remark in [("ours", ""), ("theirs", "    # Theirs.")]:
        write_judge(tmp_path / name, JUDGE + remark).rename(tmp_path / name / "grade")
    run.train(cwd=tmp_path / "ours")
    assert "--trust_code" in run.resume(MORE, status=2, cwd=tmp_path / "theirs").log
    assert starts(tmp_path / "theirs") == []


@pytest.mark.parametrize("change", ["function", "interpreter", "argument", "math_match's Python"])
def test_any_other_way_to_start_a_file_is_another_program(tmp_path, change):
    judge = write_judge(tmp_path / "tools")
    short_run(tmp_path, function(tmp_path), command(judge, "a")).train()
    shutil.rmtree(tmp_path / "run")
    theirs = {
        "function": function(tmp_path, "second"),
        "interpreter": function(tmp_path, python=sys.executable),
        "argument": command(judge, "b"),
        "math_match's Python": {"type": "math_match", "column": "prompt", "python": sys.executable},
    }
    run = short_run(tmp_path, theirs[change]).train(**as_stranger(tmp_path))
    assert "this account has never run it" in run.resume(MORE, status=2).log


def test_ftunes_own_rewards_need_no_trust(tmp_path):
    run = short_run(tmp_path, {"type": "math_match", "column": "prompt"}, {"type": "length"})
    assert run.train(**as_stranger(tmp_path)).resume(MORE).metrics("step") == [1, 2]


def test_a_record_that_cant_be_written_stops_no_run(tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/trusted").touch()
    run = short_run(tmp_path, function(tmp_path)).train()
    assert run.log.count("will need --trust_code") == 1
    assert run.resume("--trust_code", MORE).metrics("step") == [1, 2]
