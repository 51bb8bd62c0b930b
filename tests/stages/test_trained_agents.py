"""The other commands, and task metrics, on a model that was trained with tools."""

import json
import runpy
import sys

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import callers
from callers import DOUBLE, PLAIN_WALK, STEP, TOOLS, exchanges
from runs import ftune, read_rows, write_rows

METRIC = """
def called(completions, start, **rest):
    return [sum(message["role"] == "tool" for message in each) for each in completions]
"""
AS_SFT = ["--grpo=false", "--validation_dataset=null", "--evaluation.metrics=[]"]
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
        episode = line["reply_episode"]
        assert (episode["turns"], episode["ending"]) == (3, "max_turns")
        assert line["finish_reason"] == "length"
    shown = ftune("inspect", run.recipe, *AS_SFT, "--dataset.path", replies).stdout
    assert "Doubles" in shown and "Go" in shown and "⟦<tool_call>" in shown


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
    shown = ftune("inspect", run.recipe, *AS_SFT, "--dataset.path", rows, "--json")
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    tools = [runpy.run_path(str(run.data.with_name("tools.py")))["double"]]
    for example, episode in zip(read_rows(shown.stdout), episodes, strict=True):
        messages = [{"role": "user", "content": "Go"}, *episode["messages"]]
        whole = tokenizer.apply_chat_template(messages, tools, tokenize=False)
        assert whole.startswith(tokenizer.decode(example["input_ids"]))
        targets = tokenizer.decode([each for each in example["labels"] if each >= 0])
        assert targets.count("<tool_call>") >= episode["tool_calls"]
        assert episode["messages"][-1]["content"] in targets and "tool_response" not in targets


def test_inspect_starts_no_strangers_tools_and_trusts_none(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path))
    assert "Doubles" in ftune("inspect", run.recipe, "--trust_code").stdout
    assert not (tmp_path / "trusted").exists()
    bare = ftune("inspect", run.recipe)
    assert "Go" in bare.stdout and "Doubles" not in bare.stdout and "--trust_code" in bare.stderr


def test_an_environments_text_stays_text_in_a_chat_and_is_trained_with(tmp_path, monkeypatch):
    """The token is past the model's vocabulary, so a prompt that had it would be refused."""
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FTUNE_PYTHON", sys.executable)
    grpo = {
        "tools": [],
        "rewards": [],
        "environment": {"file": "tools.py", "factory": "Walk"},
        "derived_columns": [{"name": "digit", "from": "start", "pattern": r"\d"}],
    }
    source = PLAIN_WALK.replace("pass  # Reset.", "return row.get('say', ' <|zzz|>')")
    model = callers.save_model(tmp_path / "model", {STEP: 1})
    run = callers.run(tmp_path, model, source, grpo=grpo, step_scheduler={"max_steps": 1}).train()
    tokenizer = Tokenizer.from_file(str(run.final / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|zzz|>"])
    tokenizer.save(str(run.final / "tokenizer.json"))
    generate = ["generate", "--ckpt", run.path, *SAMPLING]
    assert ftune(*generate, input="Go\n" * 3).stdout.count("\n") == 3

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "say": " west"}])
    rows.write_text(ftune(*generate, "--input", rows).stdout)
    assert "Go west" in ftune("inspect", run.recipe, "--grpo=false", "--dataset.path", rows).stdout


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
