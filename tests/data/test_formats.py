"""Each format, and each spelling of a conversation, comes down to the chat that it means."""

import json

import pytest

from data.probed_model import chat
from data.small_model import TEMPLATE, tool_chat

SYSTEM = {"role": "system", "content": "Be brief."}
FLY = {"name": "fly", "parameters": {"z": {}, "a": {}}}
CALL = {"name": "fly", "arguments": {"z": 1, "a": "é"}}
QUESTION = {"question": "Who?", "answers": [{"text": "Al "}, {"text": "Bo"}]}
SQUAD_CHAT = chat("Context: C. Question: Who? Answer: ", "Al")

# Like Qwen3's, it keeps reasoning only after the last question; unlike it, it never looks for
# tags in the content. Its prompt opens the block.
THINKING = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.role == 'assistant' and loop.last %}"
    "<think>\n{{ message.FIELD }}\n</think>\n\n{% endif %}{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n<think>\n{% endif %}"
)
IN_FIELD = THINKING.replace("FIELD", "reasoning_content")
OPENS_BLOCK = THINKING.replace("{{ message.FIELD }}\n</think>\n\n", "")
VERBATIM = THINKING.replace("<think>\n{{ message.FIELD }}\n</think>\n\n", "")


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"instruction": "Add.", "input": "", "output": 3}, chat("Add.", "3")),
        (
            {"instruction": "Add.", "input": "1 2", "output": "3", "text": "unused"},
            chat("Add.\n\n1 2", "3"),
        ),
        (
            {"instruction": "c", "output": "d", "system": "Be brief.", "history": [["a", "b"]]},
            [SYSTEM, *chat("a", "b", "c", "d")],
        ),
        ({"instruction": "a", "instances": [{"input": "b", "output": "c"}]}, chat("a\n\nb", "c")),
        ({"context": "C.", "question": "Who?", "answers": {"text": ["Al", "Bo"]}}, SQUAD_CHAT),
        ({"paragraphs": [{"context": "C.", "qas": [QUESTION]}]}, SQUAD_CHAT),
        ({"ctx": "He", "endings": ["sat", "ran"], "label": "1"}, chat("He", "ran")),
        ({"id": 1, "Question": "a", "Answer": 1.5}, chat("a", "1.5")),
        (
            {
                "system": "Be brief.",
                "conversations": [{"from": "user", "value": "a"}, {"from": "GPT", "value": "b"}],
            },
            [SYSTEM, *chat("a", "b")],
        ),
        (
            {"messages": [{"Role": "Human", "Content": 7}, {"role": "model", "content": "b"}]},
            chat("7", "b"),
        ),
        ({"messages": chat([{"type": "text", "text": t} for t in "ab"], "c")}, chat("ab", "c")),
        ({"messages": json.dumps(chat("a", "b"))}, chat("a", "b")),
    ],
)
def test_a_row_gets_the_ids_of_the_chat_that_it_means(model, row, messages):
    example = model.example(row)
    assert example["input_ids"] == model.chat_ids(messages)
    replies = [message["content"] for message in messages if message["role"] == "assistant"]
    assert model.targets(example) == [f"{reply}<|end|>" for reply in replies]


def test_a_prompt_is_worded_as_in_training(model):
    rows = [{"instruction": "a", "input": "b"}, {"context": "C.", "question": "Who?"}]
    rows += [{"question": "a"}, {"conversations": [{"from": "human", "value": "a"}]}]
    for prompt, text in zip(
        model.prompts(rows), ["a\n\nb", SQUAD_CHAT[0]["content"], "a", "a"], strict=True
    ):
        assert prompt["ids"] == model.chat_ids(chat(text), add_generation_prompt=True)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (
            {"instruction": "a", "input": "b", "output": "c"},
            "### Instruction:\na\n\n### Input:\nb\n\n### Response:\n⟦c</s>⟧",
        ),
        ({"context": "C.", **QUESTION}, "Context: C. Question: Who? Answer:⟦ Al</s>⟧"),
        ({"ctx": "He", "endings": ["sat", "ran"], "label": 0}, "He⟦ sat</s>⟧"),
    ],
)
def test_without_a_template_a_format_has_its_own_wording(model, row, text):
    assert model.texts([row], chat_template="none") == [f"<s>{text}"]


def test_nested_rows_are_named_and_counted_one_by_one(model):
    article = {"paragraphs": [{"context": "C.", "qas": [QUESTION, {}, QUESTION, QUESTION]}]}
    examples = model.examples([article], limit=3, bad_rows="skip")
    assert [example["source"] for example in examples] == ["train.jsonl:1#1", "train.jsonl:1#3"]
    assert 'train.jsonl:1#2: the row has no "question"' in model.log


def test_a_prompt_pattern_covers_a_classification_set(model):
    row = {"text": "Win!", "options": ["spam", "ham"], "label": 0}
    settings = {"prompt_pattern": "{{{text}}} {options}?", "columns": {"completion": "label"}}
    messages = [SYSTEM, *chat('{Win!} ["spam", "ham"]?', "0")]
    example = model.example(row, system_prompt="Be brief.", **settings)
    assert example["input_ids"] == model.chat_ids(messages)
    (prompt,) = model.prompts([row], system_prompt="Be brief.", **settings)
    assert prompt["ids"] == model.chat_ids(messages[:2], add_generation_prompt=True)

    assert "completion: label" in model.refusal([row], prompt_pattern="{text}")
    for pattern, problem in [("{txt}", 'no "txt"'), ("{text", "partner"), ("a", "no column")]:
        assert problem in model.refusal([row], **settings | {"prompt_pattern": pattern})


def test_columns_are_not_guessed_beside_others_that_may_belong_in_the_prompt(model):
    assert "Say which is which" in model.refusal([{"passage": "a", "question": "b", "answer": "c"}])
    model.example({"text": "hello", "url": "a"})
    assert "columns not used: url" in model.log


@pytest.mark.parametrize(
    ("first", "more"),
    [
        ({"input": "a", "output": "b"}, {"instruction": "c"}),
        ({"question": "a", "answer": "b"}, {"passage": "c"}),
        ({"text": "a", "messages": None}, {"messages": chat("b", "c")}),
    ],
)
def test_a_gap_in_the_first_row_does_not_cost_the_others_a_column(model, first, more):
    assert f"train.jsonl:2: the row also has {next(iter(more))}," in model.refusal(
        [first, first | more]
    )


def test_later_rows_may_have_more_columns_where_those_change_nothing(model):
    assert len(model.examples([{"text": "a"}, {"text": "b", "url": "c"}])) == 2
    rows = [{"input": "a", "output": "b"}, {"input": "a", "output": "b", "instruction": "c"}]
    assert len(model.examples(rows, columns={"prompt": "input", "completion": "output"})) == 2


def test_an_integer_never_loses_digits(model):
    assert f"⟦{2**64 - 1}<|end|>⟧" in model.texts([{"prompt": "a", "completion": 2**64 - 1}])[0]
    message = model.refusal([{"prompt": "a", "completion": 2**64}])
    assert f"train.jsonl:1: the integer {2**64} needs more than 64 bits" in message


def test_the_keys_of_a_message_match_in_any_letter_case(model):
    messages = [*chat("a", "b", "c"), {"role": "assistant", "tool_calls": [CALL], "reasoning": "d"}]
    messages[1]["weight"] = 0
    shouted = [{key.upper(): value for key, value in message.items()} for message in messages]
    template = TEMPLATE.replace("{{ message.content", "{{ message.reasoning }}{{ message.content")
    rows = [{"messages": messages}, {"messages": shouted}]
    plain, other = model.texts(rows, chat_template=template)
    assert other == plain
    assert plain.count("⟦") == 1
    assert '⟦d{"name": "fly"' in plain


def test_train_false_is_a_weight_of_0(model):
    messages = chat("a", "no", "b", "yes")
    messages[1]["train"] = False
    assert model.targets(model.example({"messages": messages})) == ["yes<|end|>"]


def test_a_call_needs_a_name(model):
    reply = {"role": "assistant", "tool_calls": [CALL | {"name": ""}]}
    assert 'tool_calls[0].name is ""' in model.refusal([{"messages": [*chat("a"), reply]}])


def test_an_answer_that_is_an_object_is_named_with_its_type(model):
    message = model.refusal([{"instruction": "a", "output": {"k": 1}}])
    assert "train.jsonl:1: output is an object; expected a string" in message


def test_every_spelling_of_a_tool_call_renders_alike(model):
    as_text = CALL | {"arguments": json.dumps(CALL["arguments"])}
    tools = [{"type": "function", "function": FLY}]

    def turns(reply, role="tool"):
        result = {"role": role, "content": {"ok": [1, 2]}}
        return [*chat("Go up."), reply, result, {"role": "assistant", "content": "Done."}]

    rows = [
        {"messages": turns({"role": "assistant", "tool_calls": [call]}), "tools": json.dumps(tools)}
        for call in [CALL, {"function": as_text}, {"id": "", "type": None, "function": CALL}]
    ]
    older = turns({"role": "assistant", "content": None, "function_call": as_text}, "function")
    shared = turns({"from": "function_call", "value": json.dumps(CALL)}, "observation")
    rows.append({"messages": older, "functions": [FLY]})
    template = TEMPLATE.replace(
        "{{ call.function", "{{ call.type }} {{ call.id }} {{ call.function"
    )
    template = template.replace("<|end|>", "{{ message.tool_call_id }}<|end|>")
    texts = model.texts(rows, chat_template=template)
    texts += model.texts([{"conversations": shared, "tools": [FLY]}], chat_template=template)
    call = json.dumps(CALL, ensure_ascii=False)
    assert set(texts) == {
        f"<s>{json.dumps(tools)}\n<|turn|>user\nGo up.<|end|>\n"
        f"<|turn|>assistant\n⟦function call_0000 {call}<|end|>⟧\n"
        '<|turn|>tool\n{"ok": [1, 2]}call_0000<|end|>\n<|turn|>assistant\n⟦Done.<|end|>⟧\n'
    }


@pytest.mark.parametrize("written", ["'' + call.function.arguments", "call.function.arguments"])
def test_a_template_that_needs_arguments_as_text_gets_json(model, written):
    template = TEMPLATE.replace("call.function | tojson", "call.function.name }}{{ " + written)
    for arguments in [CALL["arguments"], json.dumps(CALL["arguments"], indent=1)]:
        example = model.example({"messages": tool_chat(arguments)}, chat_template=template)
        assert model.targets(example)[0] == 'fly{"z": 1, "a": "é"}<|end|>'


def test_each_row_keeps_its_own_tools_in_its_own_order(model):
    tools = [[FLY], [{"parameters": {"b": {}}, "name": "land"}]]
    texts = model.texts([{"messages": chat("a", "b"), "tools": own} for own in tools])
    assert [text.split("\n")[0] for text in texts] == [f"<s>{json.dumps(own)}" for own in tools]


@pytest.mark.parametrize("spell", [int, float, bool, str])
def test_a_reply_of_weight_0_is_read_but_not_trained_on(model, spell):
    messages = chat("a", "no", "b", "yes")
    messages[1]["weight"], messages[3]["weight"] = spell(0), spell(1)
    example = model.example({"messages": messages})
    assert example["input_ids"] == model.chat_ids(messages)
    assert model.targets(example) == ["yes<|end|>"]


@pytest.mark.parametrize(
    "template", [IN_FIELD, THINKING.replace("FIELD", "thinking"), OPENS_BLOCK, VERBATIM]
)
def test_reasoning_in_any_form_makes_one_block_that_the_prompt_opens(model, template):
    replies = [{"content": "y", field: "x"} for field in ["reasoning_content", "reasoning"]]
    replies += [{"content": text} for text in ["x</think>y", "<think>\nx\n</think>\n\ny"]]
    replies += [{"content": [{"type": "thinking", "thinking": "x"}, {"type": "text", "text": "y"}]}]
    rows = [{"messages": [*chat("a"), {"role": "assistant", **reply}]} for reply in replies]
    prompt = "<|turn|>user\na<|end|><|turn|>assistant\n<think>\n"
    texts = model.texts(rows, chat_template=template)
    assert set(texts) == {prompt + "⟦x\n</think>\n\ny<|end|>⟧"}
    assert model.peer.decode(model.prompts(rows, chat_template=template)[0]["ids"]) == prompt


@pytest.mark.parametrize("train_on", ["assistant", "each_turn"])
def test_a_reply_that_would_lose_its_reasoning_is_an_example_of_its_own(model, train_on):
    messages = chat("a", "b", "c", "d")
    messages[1]["reasoning"], messages[3]["reasoning"] = "first", "second"
    examples = model.examples([{"messages": messages}], chat_template=IN_FIELD, train_on=train_on)
    assert [model.targets(example) for example in examples] == [
        ["first\n</think>\n\nb<|end|>"],
        ["second\n</think>\n\nd<|end|>"],
    ]
    assert "warning" not in model.log
