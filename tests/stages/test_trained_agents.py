"""The other commands, and task metrics, on a model that was trained with tools."""

import json
import runpy
import sys

import pytest
from transformers import AutoTokenizer

import callers
from callers import DOUBLE, TOOLS, exchanges
from runs import ftune, read_rows, write_rows

METRIC = """
def called(completions, start, **rest):
    return [sum(message["role"] == "tool" for message in each) for each in completions]
"""
SAMPLING = ["--temperature", 1, "--device", "cpu"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FTUNE_CACHE", str(folder / "cache"))
        patch.setenv("FTUNE_PYTHON", sys.executable)
        yield callers.run(
            folder,
            callers.save_model(folder / "model", {DOUBLE: 1}),
            TOOLS + METRIC,
            grpo={"max_completion_length": 400},
            validation_dataset={"fraction": 0.25},
            evaluation={"metrics": [{"type": "python", "file": "tools.py", "function": "called"}]},
        ).train()


def test_task_metrics_and_eval_play_episodes(run, tmp_path):
    """The likeliest reply is always a call."""
    assert run.metrics("initial_val_called") == run.metrics("val_called") == [2]
    replies = tmp_path / "replies.jsonl"
    done = ftune("eval", run.recipe, "--ckpt", run.path, "--json", "--to", replies)
    scores = json.loads(done.stdout)
    assert scores == {field: run.metrics(field)[-1] for field in scores}
    assert {"val_reward", "val_turns", "val_tool_calls", "val_called"} < scores.keys()
    for line in read_rows(replies.read_text()):
        assert (line["turns"], line["ending"], line["finish_reason"]) == (3, "max_turns", "length")


def test_inspect_shows_prompts_with_their_schemas(run):
    shown = read_rows(ftune("inspect", run.recipe, "--json").stdout)[0]
    row = read_rows(run.data.read_text())[int(shown["source"].rpartition(":")[2]) - 1]
    tools = [runpy.run_path(str(run.data.with_name("tools.py")))["double"]]
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    expected = tokenizer.apply_chat_template(row["prompt"], tools, add_generation_prompt=True)
    assert shown["input_ids"] == expected["input_ids"]


def test_generate_answers_rows_with_tools_and_training_reads_them(run, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "id": i} for i in range(24)])
    done = ftune("generate", "--ckpt", run.path, "--input", rows, *SAMPLING)
    lines = read_rows(done.stdout)
    episodes = [line["reply_episode"] for line in lines]
    assert {text for _, n, text in exchanges(episodes) if n == 2} == {"4"}
    assert {line["finish_reason"] for line in lines} == {"stop", "length"}
    for line, episode in zip(lines, episodes, strict=True):
        assert line["reply"] == episode["messages"][-1]["content"]
        assert line["reply"].startswith("It is ") == (episode["ending"] == "reply")

    rows.write_text(done.stdout)
    ftune("inspect", run.recipe, "--grpo=false", "--dataset.path", rows)


def test_a_chat_prints_replies_and_logs_calls(run):
    done = ftune("generate", "--ckpt", run.path, *SAMPLING, input="Go\n" * 6)
    assert done.stdout.count("\n") == 6 and "It is " in done.stdout
    assert 'Calling double with {"n": 1}\ndouble gave: 2\n' in done.stderr
    assert "<tool_call>" not in done.stdout


def test_generate_runs_only_trusted_tools(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path))
    ask = ["generate", "--ckpt", run.path, "--prompt", "Go", "--device", "cpu"]
    refusal = ftune(*ask, status=2).stderr
    assert "--trust_code" in refusal and "--tools=false" in refusal
    without = ftune(*ask, "--tools=false")
    assert without.stdout.startswith("<tool_call>") and "gave" not in without.stderr
    assert "double gave" in ftune(*ask, "--trust_code").stderr
