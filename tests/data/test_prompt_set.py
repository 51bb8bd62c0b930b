"""A GRPO recipe's prompts against transformers, and the rows that its rewards see."""

import json
import subprocess

import pytest

from data.probed_model import chat
from harness import BUILD, probe

SYSTEM = {"role": "system", "content": "Be brief."}


def run(model, rows, longest=1000, validation=None, is_refused=False, **dataset):
    """`rows` is a list, or the path of data that is already written."""
    data = rows
    if isinstance(rows, list):
        data = model.folder / "train.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": {"name": str(model.folder)},
        "dataset": {"path": str(data), **dataset},
        "validation_dataset": validation,
        "grpo": {"max_prompt_length": longest, "rewards": [{"type": "json"}]},
    }
    (model.folder / "recipe.yaml").write_text(json.dumps(recipe))
    words = [probe("data"), "grpo", model.folder / "recipe.yaml"]
    if is_refused:
        words = [BUILD / "ftune", "inspect", model.folder / "recipe.yaml"]
    result = subprocess.run(words, capture_output=True, text=True)
    model.log = result.stderr
    return result


def prompts(*arguments, **settings):
    result = run(*arguments, **settings)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def refusal(*arguments, **settings):
    result = run(*arguments, is_refused=True, **settings)
    assert result.returncode == 2
    return result.stderr


@pytest.mark.parametrize(
    ("row", "settings", "passed"),
    [
        ({"prompt": "Hi", "answer": 4, "tests": [{"in": None}]}, {}, "Hi"),
        ({"prompt": "Hi"}, {"format": "prompt"}, "Hi"),
        ({"prompt": chat("Hi")}, {}, chat("Hi")),
        ({"prompt": chat("Hi", "")}, {}, chat("Hi")),
        ({"prompt": "Hi", "completion": "Yes"}, {}, "Hi"),
        ({"prompt": "Hi", "messages": chat("Other", "Yes")}, {}, "Hi"),
        ({"prompt": "Hi"}, {"system_prompt": "Be brief."}, [SYSTEM, *chat("Hi")]),
        ({"messages": chat("Hi", "Yes", "Why", "So")}, {}, chat("Hi", "Yes", "Why")),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, {}, chat("Hi")),
        ({"question": "Hi", "answer": "4"}, {}, "Hi"),
        ({"task": "Hi", "level": 2}, {"columns": {"prompt": "task"}}, "Hi"),
        ({"a": 1, "b": "two"}, {"prompt_pattern": "Add {a}, {b}"}, "Add 1, two"),
        ({"instruction": "Add", "input": "1, 2", "output": "3"}, {}, "Add\n\n1, 2"),
    ],
)
def test_a_row_gives_transformers_ids_and_keeps_its_columns(model, row, settings, passed):
    (prompt,) = prompts(model, [row], **settings)
    messages = passed if isinstance(passed, list) else chat(passed)
    assert prompt["ids"] == model.chat_ids(messages, add_generation_prompt=True)
    assert prompt["targets"] == 0
    assert prompt["row"] == {**row, "prompt": passed}
    assert "warning" not in model.log
    assert model.prompts([row], **settings | {"format": "completion"})[0]["ids"] == prompt["ids"]


@pytest.mark.parametrize("begun", ["It is", "It is "])
def test_a_begun_reply_is_continued(model, begun):
    row = {"prompt": chat("Sky?", begun)}
    (prompt,) = prompts(model, [row])
    assert prompt["ids"] == model.chat_ids(row["prompt"], continue_final_message=True)
    assert prompt["row"] == row
    assert model.prompts([row])[0]["ids"] == prompt["ids"]


def test_a_prompt_loses_neither_text_nor_pictures_nor_template_arguments(model):
    rows = [{"prompt": [SYSTEM, *chat("Hi")], "chat_template_kwargs": {"opening": "Well,"}}]
    (prompt,) = prompts(model, rows)
    expected = model.chat_ids(rows[0]["prompt"], add_generation_prompt=True, opening="Well,")
    assert prompt["ids"] == expected

    last_only = "{{ messages[-1].content }}"
    assert 'leaves out the system\'s text "Be brief."' in refusal(
        model, rows, chat_template=last_only
    )
    assert prompts(model, rows, chat_template=last_only, unwritten_text="drop")
    rows = [{"prompt": "What is this?", "image": "a.png"}]
    assert "this model takes none" in refusal(model, rows)
    assert prompts(model, rows, columns={"unused": "image"})[0]["row"] == rows[0]


def test_without_a_template_a_prompt_is_plain_text(model):
    (prompt,) = prompts(model, [{"prompt": "One, two,"}], chat_template="none")
    assert prompt["ids"] == model.peer.encode("One, two,")
    assert prompt["row"] == {"prompt": "One, two,"}
    message = refusal(model, [{"prompt": "Hi"}], chat_template="none", system_prompt="Be brief.")
    assert "needs a chat template" in message


def test_a_table_and_nested_questions_are_read_as_for_sft(model):
    table = model.folder / "rows.csv"
    table.write_text('prompt,answer\n"Hi, you",4\n')
    assert prompts(model, table)[0]["row"] == {"prompt": "Hi, you", "answer": "4"}
    questions = [{"question": text, "answers": [{"text": "A"}]} for text in ["Who", "Why"]]
    found = prompts(model, [{"paragraphs": [{"context": "C", "qas": questions}]}])
    assert [prompt["row"]["question"] for prompt in found] == ["Who", "Why"]


def test_a_column_that_only_some_rows_have_is_null_in_the_others(model):
    found = prompts(model, [{"prompt": "a"}, {"prompt": "b", "answer": 2}])
    assert [prompt["row"]["answer"] for prompt in found] == [None, 2]


def test_long_prompts_are_dropped_and_counted(model):
    rows = [{"prompt": "Hi " * 50, "id": 0}, {"prompt": "Hi", "id": 1}]
    fits = len(model.chat_ids(chat("Hi"), add_generation_prompt=True))
    assert [prompt["row"]["id"] for prompt in prompts(model, rows, fits)] == [1]
    assert "dropped 1 row longer than grpo.max_prompt_length" in model.log
    assert "train.jsonl:1" in refusal(model, rows, fits, too_long="error")
    assert "Raise it" in refusal(model, rows, fits - 1)


def test_bad_rows_are_listed_or_skipped(model):
    rows = [{"prompt": "a"}, {"task": "b"}, {"prompt": chat("", "c")[1:]}, {"prompt": "d"}]
    message = refusal(model, rows)
    assert 'train.jsonl:2: the row has "task"' in message
    assert "train.jsonl:3: there is nothing before the reply" in message
    assert [p["row"]["prompt"] for p in prompts(model, rows, bad_rows="skip")] == ["a", "d"]
    assert "skipped 2 rows" in model.log
    assert len(prompts(model, rows, limit=1)) == 1
    assert 'no "topic"' in refusal(model, rows[:1], prompt_pattern="About {topic}")
    assert "has no rows" in refusal(model, [])


def test_many_prompts_keep_their_order_and_get_a_summary(model):
    rows = [{"prompt": f"Say {i % 19_999}", "id": i} for i in range(20_000)]
    assert [prompt["row"] for prompt in prompts(model, rows)] == rows
    assert "dataset: 20,000 prompts from prompt rows;" in model.log
    assert "1 duplicate of earlier prompts, all kept (train.jsonl:20000 repeats" in model.log


def test_held_out_prompts_keep_their_rows(model):
    rows = [{"prompt": f"Say {i % 20}", "id": i} for i in range(40)]
    found = prompts(model, rows, validation={"fraction": 0.25})
    assert sum(prompt["set"] == "validation" for prompt in found) == 10
    assert sorted(prompt["row"]["id"] for prompt in found) == list(range(40))
    for prompt in found:
        assert prompt["source"] == f"train.jsonl:{prompt['row']['id'] + 1}"


def test_a_validation_set_of_its_own_is_checked_for_overlap(model):
    held = model.folder / "held.jsonl"
    held.write_text('{"task": "b"}\n{"task": "c"}\n')
    rows = [{"task": "a"}, {"task": "b"}]
    found = prompts(model, rows, validation={"path": str(held)}, columns={"prompt": "task"})
    assert [p["row"]["prompt"] for p in found if p["set"] == "validation"] == ["b", "c"]
    assert "1 row also in the training set (held.jsonl:1)" in model.log


def test_large_prompt_sets_are_cached_with_their_rows_and_warnings(model):
    rows = [{"prompt": "hello " * i + "<|end|>", "id": str(i) * 2**20} for i in range(9)]
    held_out = {"fraction": 0.25}
    first = run(model, rows, validation=held_out).stdout
    assert "cached" not in model.log and "spells out a special token" in model.log
    assert sorted(json.loads(line)["row"]["id"][0] for line in first.splitlines()) == [*"012345678"]
    assert run(model, rows, validation=held_out).stdout == first
    assert "cached" in model.log and "spells out a special token" in model.log
    run(model, rows, longest=999, validation=held_out)
    assert "cached" not in model.log
