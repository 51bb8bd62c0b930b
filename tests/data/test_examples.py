"""What each kind of row trains on, with a small tokenizer and templates made here."""

import json
import os

import pytest

from data.probed_model import chat
from data.small_model import PLAIN_TEMPLATE, TEMPLATE, make_model, tool_chat


def test_a_chat_has_exactly_one_bos_in_training_and_in_generation(model):
    row = {"messages": chat("hello", "yes")}
    example = model.example(row)
    assert example["input_ids"] == model.chat_ids(row["messages"])
    assert example["input_ids"].count(model.peer.bos_token_id) == 1

    prefix = example["input_ids"][: [label != -100 for label in example["labels"]].index(True)]
    assert model.prompts([row])[0]["ids"] == prefix
    assert model.lines("prompt", [row], "hello") == [prefix]


@pytest.mark.parametrize("adds", ["$A", "<s> $A", "<s> $A </s>"])
def test_plain_text_has_one_bos_at_most_and_one_eos(tmp_path, adds):
    model = make_model(tmp_path, adds=adds)
    start = "<s>" if "<s>" in adds else ""
    cases = {
        "no no": f"{start}no no</s>",
        "no no</s>": f"{start}no no</s>",
        "no no<|end|>\n": f"{start}no no<|end|>\n",
        "no</s>no": f"{start}no</s>no</s>",
        "<s>no no": "<s>no no</s>",
    }
    examples = model.examples([{"text": text} for text in cases])
    assert [model.peer.decode(example["input_ids"]) for example in examples] == [*cases.values()]
    for example in examples:
        assert example["labels"] == [-100, *example["input_ids"][1:]]


def test_a_stop_token_that_is_also_the_pad_token_is_a_target(model):
    assert model.peer.pad_token_id == model.peer.eos_token_id
    rows = [{"messages": chat("hello", reply)} for reply in ["no", "yes yes yes"]]
    examples = model.examples(rows, chat_template=TEMPLATE.replace("<|end|>", "</s>"))
    assert [model.targets(example) for example in examples] == [["no</s>"], ["yes yes yes</s>"]]


def test_replies_are_found_in_a_template_without_generation_tags(model):
    row = {"messages": chat("yes", "yes", "assistant\nno", "no 🦜", "hello")}
    assert model.targets(model.example(row)) == ["yes<|end|>", "no 🦜<|end|>"]
    assert model.targets(model.example(row, train_on="last_turn")) == ["no 🦜<|end|>"]
    everything = model.example(row, train_on="all")
    assert everything["labels"] == [-100, *everything["input_ids"][1:]]


def test_a_stop_token_inside_a_reply_does_not_end_its_targets(model):
    example = model.example({"messages": chat("hello", "no</s>yes")})
    assert model.targets(example) == ["no</s>yes<|end|>"]


def test_a_template_that_writes_no_stop_token_is_reported(model):
    example = model.example({"messages": chat("hello", "yes")}, chat_template=PLAIN_TEMPLATE)
    assert model.targets(example) == ["yes"]
    assert "1 row (train.jsonl:1), the chat template ends a reply with no stop token" in model.log


def test_a_marker_is_found_though_it_tokenizes_differently_in_context(model):
    example = model.example({"text": "hello ### Assistant: yes"}, response_marker="### Assistant:")
    alone = model.peer.encode("### Assistant:", add_special_tokens=False)
    assert alone[0] not in example["input_ids"]
    assert model.targets(example) == [" yes</s>"]


def test_a_marked_reply_runs_through_its_stop_token(model):
    rows = [{"text": "Q:a A:b</s>Q:c A:d"}, {"text": "Q:a A:b Q:c A:d"}, {"text": "Q:a"}]
    stopped, unstopped = model.examples(rows, response_marker="A:")
    assert model.targets(stopped) == ["b</s>", "d</s>"]
    assert model.targets(unstopped) == ["d</s>"]
    assert "(train.jsonl:2), no stop token comes between" in model.log
    assert "dropped 1 row with no response_marker (train.jsonl:3)" in model.log
    last = model.example(rows[0], response_marker="A:", train_on="last_turn")
    assert model.targets(last) == ["d</s>"]


def test_string_prompts_go_through_the_template_if_there_is_one(model, tmp_path):
    row = {"prompt": "hello", "completion": " yes"}
    assert model.example(row)["input_ids"] == model.chat_ids(chat("hello", " yes"))
    assert "completion rows in the chat template" in model.log

    base = make_model(tmp_path / "base", template=None)
    example = base.example(row)
    assert example == model.example(row, chat_template="none")
    assert example["input_ids"] == base.peer.encode("hello yes</s>")
    assert base.targets(example) == [" yes</s>"]
    assert base.prompts([row])[0]["ids"] == base.peer.encode("hello")
    assert "chat rows need a template" in base.refusal([{"messages": chat("a", "b")}])


def test_no_token_spans_a_prompt_and_its_completion(model):
    row = {"prompt": "hello: ", "completion": "yes"}
    ((before, reply),) = model.replies(model.examples([row], chat_template="none"))
    assert before == model.peer.encode("hello: ") != model.peer.encode("hello: yes")[: len(before)]
    assert reply == "yes</s>"


def test_a_token_that_spans_a_marker_and_its_reply_is_a_reported_target(model):
    example = model.example({"text": "hello: yes"}, response_marker=": ")
    assert model.targets(example) == [" yes</s>"]
    assert "one token spans response_marker's end and the reply's start" in model.log


def test_replies_in_a_prompt_are_not_targets(model):
    messages = chat("hello", "no", "there", "yes")
    row = {"prompt": messages[:3], "completion": messages[3:]}
    example = model.example(row, system_prompt="Be brief.")
    system = {"role": "system", "content": "Be brief."}
    assert example["input_ids"] == model.chat_ids([system, *messages])
    assert model.targets(example) == ["yes<|end|>"]


def test_a_rows_own_system_message_is_kept_and_reported(model):
    messages = [{"role": "system", "content": "Mine."}, *chat("hello", "yes")]
    example = model.example({"messages": messages}, system_prompt="The recipe's.")
    assert example["input_ids"] == model.chat_ids(messages)
    assert "own system message" in model.log


def test_prompts_use_the_recipes_columns_system_prompt_and_template_arguments(model):
    row = {"id": 7, "question": "hello"}
    (prompt,) = model.prompts(
        [row],
        columns={"prompt": "question"},
        system_prompt="Be brief.",
        template_args={"opening": "Well,"},
    )
    messages = [{"role": "system", "content": "Be brief."}, *chat("hello")]
    assert prompt["ids"] == model.chat_ids(messages, add_generation_prompt=True, opening="Well,")
    assert (prompt["source"], prompt["row"]) == ("train.jsonl:1", json.dumps(row))


def test_tool_arguments_render_alike_as_a_string_and_as_an_object(model):
    arguments = {"z": 1.5, "a": ["é", None]}
    tools = [{"name": "fly", "parameters": {"z": {}, "a": {}}}, {"name": "land"}]
    rows = [{"messages": tool_chat(a), "tools": tools} for a in (arguments, json.dumps(arguments))]
    as_object, as_string = model.examples(rows)
    messages = tool_chat(arguments)
    messages[1]["content"] = ""
    assert as_object["input_ids"] == as_string["input_ids"] == model.chat_ids(messages, tools=tools)
    call = json.dumps({"name": "fly", "arguments": arguments}, ensure_ascii=False)
    assert model.targets(as_string) == [f"{call}<|end|>", "Done.<|end|>"]


def test_a_tool_call_that_the_template_leaves_out_is_refused(model):
    message = model.refusal([{"messages": tool_chat({})}], chat_template=PLAIN_TEMPLATE)
    assert 'train.jsonl:1: the chat template leaves out the call of "fly"' in message


def test_rows_that_truncation_leaves_no_target_are_reported_and_dropped(model):
    long, short = ({"prompt": "hello " * count, "completion": "yes"} for count in (40, 1))
    examples = model.examples([long, short, long], max_seq_length=16)
    assert [example["source"] for example in examples] == ["train.jsonl:2"]
    assert "dropped 2 rows with no target within model.max_seq_length, 16 (" in model.log

    message = model.refusal([long], max_seq_length=16)
    assert "no example is left" in message
    assert "Raise model.max_seq_length" in message


def test_the_same_data_under_another_tokenizer_gets_that_tokenizers_ids(tmp_path):
    seen = []
    for size in (330, 260):
        model = make_model(tmp_path, size=size)
        seen.append(model.example({"text": "hello there"})["input_ids"])
        assert seen[-1] == model.peer.encode("hello there</s>")
    assert seen[0] != seen[1]


def test_bad_messages_are_listed_together(model):
    reply = {"role": "assistant", "content": "a"}
    cases = [
        ([*chat("a"), {**reply, "role": "bot2"}], '[1].role is "bot2"; expected system, user, '),
        ([{"content": "a"}], '[0] has no "role"'),
        (chat("a", None), "[1].content is null; expected a string"),
        (chat([{"type": "video_url"}]), '[0].content[0].type is "video_url"; expected text'),
        (["a"], '[0] is "a"; expected an object'),
        ([], " is an empty list; expected a list of messages"),
        (tool_chat("{oops"), "[1].tool_calls[0].function.arguments should hold JSON"),
        ([{**reply, "tool_calls": [3]}], "[0].tool_calls[0] is 3; expected an object"),
        ([{**reply, "weight": 0.5}], "[0].weight is 0.5; expected 0 or 1"),
        ([{**reply, "function_call": {"arguments": {}}}], '[0].function_call has no "name"'),
    ]
    rows = [{"messages": messages} for messages, _ in cases]
    message = model.refusal(rows)
    for line, (_, problem) in enumerate(cases, 1):
        assert f"train.jsonl:{line}: messages{problem}" in message

    assert len(model.examples([*rows, {"messages": chat("a", "b")}], bad_rows="skip")) == 1
    assert "skipped 10 rows as bad (the first is train.jsonl:1: messages[1].role" in model.log


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"text": "a"}, {"system_prompt": "Be brief."}),
        ({"text": "a"}, {"train_on": "last_turn"}),
        ({"text": "a"}, {"response_marker": "a", "train_on": "all"}),
        ({"prompt": "a", "completion": "b"}, {"system_prompt": "a", "chat_template": "none"}),
        ({"messages": chat("a", "b")}, {"response_marker": "a"}),
        ({"messages": chat("a", "b")}, {"chat_template": "none"}),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(model, row, settings):
    assert f"dataset.{next(iter(settings))}" in model.refusal([row], **settings)


def test_a_template_that_runs_away_is_refused_before_any_row(model):
    template = "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(99) }}"
    message = model.refusal([{"messages": chat("a", "b")}] * 3, chat_template=template)
    assert "chat_template:1: the template takes more than 20000000 steps" in message
    assert "train.jsonl" not in message


def test_an_idle_setting_gets_a_notice(model):
    model.example(
        {"text": "hello"}, chat_template=TEMPLATE, template_args={"a": 1}, columns={"tools": "t"}
    )
    for key in ["chat_template", "template_args", "columns.tools"]:
        assert f"dataset.{key} has no effect" in model.log


def test_the_result_does_not_depend_on_the_number_of_cores(model):
    rows = [{"messages": chat(f"hello {i}", "yes " * (i % 50))} for i in range(1000)]
    assert model.examples(rows, cores=str(min(os.sched_getaffinity(0)))) == model.examples(rows)


def test_examples_are_shown_with_targets_marked_and_control_characters_spelled_out(model):
    shown = model.run("show", [{"messages": chat("\x1b[2J", "yes 🦜")}] * 4).stdout
    assert "<s><|turn|>user\n\\x1b[2J<|end|>\n" in shown
    assert shown.count("assistant\n⟦yes 🦜<|end|>⟧\n") == 3
    assert "3 of 4 examples" in shown
