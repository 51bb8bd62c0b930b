"""Which text is a turn, and what becomes of text that a template doesn't write."""

import json

import pytest

from data.probed_model import chat
from data.small_model import TEMPLATE, make_model
from harness import ROOT

SYSTEM = {"role": "system", "content": "In French."}
FLY, LAND = ({"name": name, "arguments": {"to": "Oslo"}} for name in ["fly", "land"])
RESULT = {"role": "tool", "content": "ok"}


def reply(content, *calls, **more):
    return {"role": "assistant", "content": content, "tool_calls": calls} | more


def test_a_system_prompt_stands_where_generation_would_have_it(model):
    template = str(ROOT / "tests/text/templates/late_system.jinja")
    rows = [{"messages": chat("a", "b", "c", "d")}]
    assert model.inspect(rows, chat_template=template, system_prompt="In French.") == [
        "[Q]In French.\n\na[/Q]⟦ b</s>⟧",
        "[Q]a[/Q] b</s>[Q]In French.\n\nc[/Q]⟦ d</s>⟧",
    ]
    assert "earlier replies are examples of their own" in model.log
    assert model.inspect(rows, chat_template=template) == ["[Q]a[/Q]⟦ b</s>⟧[Q]c[/Q]⟦ d</s>⟧"]


@pytest.mark.parametrize(
    ("old", "new", "row", "lost"),
    [
        (
            "{{ message.content }}",
            "{{ message.content if not message.tool_calls }}",
            {"messages": [*chat("One moment."), reply("One moment.", FLY)]},
            'the assistant\'s text "One moment."',
        ),
        (
            "message.tool_calls or []",
            "(message.tool_calls or [])[:1]",
            {"messages": [*chat("a"), reply("", FLY, FLY)]},
            'the call of "fly"',
        ),
        (
            "{{ message.content }}",
            "{{ message.content if message.role != 'tool' }}",
            {"messages": [*chat("Look."), reply("", FLY), RESULT, reply("ok")]},
            'the tool\'s text "ok"',
        ),
        (
            "{{ message.content }}",
            "{{ message.content.split('|')[-1] }}",
            {"messages": chat("a|b", "c")},
            'the user\'s text "a|b"',
        ),
        (
            "{{ tools | tojson }}",
            "",
            {"messages": [*chat("a"), reply("", FLY)], "tools": [{"name": "fly"}]},
            'the tool "fly"',
        ),
        (
            "",
            "",
            {"messages": [*chat("a"), reply("b", reasoning="c")]},
            'the assistant\'s reasoning "c"',
        ),
        (
            "",
            "",
            {"messages": [*chat("a"), reply("b", tool_plan="c")]},
            'the assistant\'s text "c"',
        ),
    ],
)
def test_text_that_cannot_be_written_is_refused_unless_it_is_given_up(model, old, new, row, lost):
    template = TEMPLATE.replace(old, new)
    message = model.refusal([row], chat_template=template)
    assert f"train.jsonl:1: the chat template leaves out {lost}" in message
    assert "unwritten_text to drop" in message
    assert len(model.examples([row], chat_template=template, unwritten_text="drop")) == 1
    assert f"(train.jsonl:1: {lost}), text that the chat template can't write" in model.log


def test_a_reply_whose_text_is_all_given_up_teaches_no_silence(model):
    template = TEMPLATE.replace("{{ call.function | tojson }}", "")
    rows = [{"messages": [*chat("a"), reply("", FLY), RESULT, reply("b")]}]
    (text,) = model.inspect(rows, chat_template=template, unwritten_text="drop")
    assert text.count("⟦") == 1
    assert text.endswith("⟦b<|end|>⟧\n")


def test_escaped_text_counts_as_written(model):
    template = TEMPLATE.replace("message.content", "message.content | tojson(ensure_ascii=true)")
    messages = chat('"é"\n', "\\")
    (example,) = model.lines("inspect", [{"messages": messages}], chat_template=template)
    assert example["input_ids"] == model.chat_ids(messages, chat_template=template)


def test_words_and_the_calls_after_them_are_one_turn(model):
    turns = [("human", "a"), ("gpt", "Wait.")]
    turns += [("function_call", json.dumps(call)) for call in [FLY, LAND]]
    turns += [("observation", "ok"), ("observation", "ok"), ("gpt", "b")]
    shared = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    whole = {"messages": [*chat("a"), reply("Wait.", FLY, LAND), RESULT, RESULT, reply("b")]}
    (text,) = model.inspect([shared])
    assert [text] == model.inspect([whole])
    assert f"⟦Wait.{json.dumps(FLY)}{json.dumps(LAND)}<|end|>⟧" in text


def test_a_result_is_no_target_where_the_template_writes_it_inside_the_turn(model):
    template = (
        "{% for m in messages %}{% if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}"
        "{{ m.tool_calls[0].function | tojson if m.tool_calls }}<|end|>"
        "{% if loop.nextitem and loop.nextitem.role == 'tool' %}{{ loop.nextitem.content }}</s>"
        "{% endif %}{% endif %}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    apart = [*chat("a"), reply("", FLY), RESULT, reply("b")]
    inside = [*chat("a"), reply("b", FLY, tool_responses=[{"name": "fly", "response": "ok"}])]
    texts = model.inspect([{"messages": apart}, {"messages": inside}], chat_template=template)
    call = json.dumps(FLY)
    assert texts == [f"[user]a<|end|>[assistant]⟦{call}<|end|>⟧ok</s>[assistant]⟦b<|end|>⟧"] * 2


def test_a_begun_reply_is_continued(model):
    rows = [
        {"prompt": chat("Sky?", "It is"), "completion": rest} for rest in [" no.", [reply(" no.")]]
    ]
    rows.append({"prompt": chat("Sky?", "hel"), "completion": "lo"})
    examples = model.lines("inspect", rows)
    assert examples[0]["input_ids"] == model.chat_ids(chat("Sky?", "It is no."))
    for row, (before, target) in zip(rows, model.replies(examples), strict=True):
        assert before == model.chat_ids(row["prompt"], continue_final_message=True)
        assert target == ("lo<|end|>" if row is rows[2] else " no.<|end|>")


def test_a_rows_template_arguments_overrule_the_recipes(model):
    template = "{{ tone }} {{ mood }}" + TEMPLATE
    given = [{"tone": "dry"}, '{"tone": "dry", "mood": null}', None]
    rows = [{"messages": chat("a", "b"), "chat_template_kwargs": one} for one in given]
    texts = model.inspect(rows, chat_template=template, template_args={"tone": "wet", "mood": "ok"})
    assert [text.split("<s>")[0] for text in texts] == ["dry ok", "dry ok", "wet ok"]


def test_a_system_column_never_loses_to_a_system_message(model):
    row = {"system": "In Greek.", "messages": [SYSTEM, *chat("a", "b")]}
    assert "another system message" in model.refusal([row])
    assert len(model.examples([row | {"system": SYSTEM["content"]}])) == 1


def test_the_tokens_that_end_turns_are_known_by_frequency(tmp_path):
    template = TEMPLATE.replace("<|end|>", "{{ '<|call|>' if message.tool_calls else '<|done|>' }}")
    model = make_model(tmp_path, template=template, marks=["<|call|>", "<|done|>"])
    rows = [{"messages": [*chat("a", "b", "c"), reply("", FLY), RESULT, reply("d")]}]
    (totals,) = model.lines("totals", rows, "0")
    assert totals["turn_end_ids"] == model.peer.convert_tokens_to_ids(["<|done|>", "<|call|>"])
    assert model.lines("totals", [{"input_ids": [5, 6]}], "0")[0]["turn_end_ids"] == []


def test_a_very_long_conversation_is_cut(model):
    rows = [{"messages": chat("a", "b") * 10_000}]
    (example,) = model.lines("inspect", rows, max_seq_length=64)
    assert example["input_ids"] == model.chat_ids(chat("a", "b") * 20)[:64]
    assert "cut 1 row" in model.log
