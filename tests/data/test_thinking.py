"""Reasoning takes the template's own form, and an empty thought is never taught."""

import json

import pytest

from data.probed_model import chat

TURNS = "{% for m in messages %}[{{ m.role }}]REPLY<|end|>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}[assistant]OPENING{% endif %}"
THOUGHT = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"


def template(reply, opening=""):
    return TURNS.replace("REPLY", reply) + PROMPT.replace("OPENING", opening)


def switched(default):
    closing = f"{{{{ '' if enable_thinking | default({default}) else '</think>' }}}}"
    return template(THOUGHT + "{{ m.content }}", "<think>" + closing)


IN_PARTS = template(
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.text is defined else '[THINK]' + part.thinking + '[/THINK]' }}"
    "{% endfor %}{% endif %}"
)
PLAIN = {"messages": chat("a", "b")}
REASONED = {"messages": chat("a", "<think>\nhm\n</think>\n\nb")}
OFF = "[user]a<|end|>[assistant]<think></think>⟦b<|end|>⟧"
ON = "[user]a<|end|>[assistant]<think>⟦hm</think>b<|end|>⟧"


def decided(model, rows, **settings):
    return json.loads(model.lines("totals", rows, "0", **settings)[0]["template_args"])


def test_thinking_is_turned_off_where_no_reply_has_reasoning(model):
    rows = [PLAIN, {"messages": chat("a", "<think>\n\n</think>\n\nb")}]
    settings = {"chat_template": switched("true")}
    assert model.inspect(rows, **settings) == [OFF, OFF]
    assert "no reply has reasoning, so thinking is turned off" in model.log
    arguments = decided(model, rows, template_args={"tone": "dry"}, **settings)
    assert arguments == {"tone": "dry", "enable_thinking": False}


@pytest.mark.parametrize(
    ("default", "arguments"), [("true", {}), ("false", {"enable_thinking": True})]
)
def test_among_replies_with_reasoning_each_gets_the_prompt_that_suits_it(model, default, arguments):
    settings = {"chat_template": switched(default)}
    assert model.texts([PLAIN, REASONED], **settings) == [OFF, ON]
    assert decided(model, [PLAIN, REASONED], **settings) == arguments


def test_validation_rows_follow_the_training_rows(model):
    held = model.folder / "held.jsonl"
    held.write_text(json.dumps(REASONED))
    sections = {"validation_dataset": {"path": str(held)}}
    message = model.refusal([PLAIN], chat_template=switched("true"), sections=sections)
    assert 'held.jsonl:1: the chat template leaves out the assistant\'s reasoning "hm"' in message


def test_thinking_that_the_user_has_set_stays_and_still_teaches_no_empty_thought(model):
    settings = {"chat_template": switched("true"), "template_args": {"enable_thinking": True}}
    assert model.inspect([PLAIN], **settings) == [OFF]
    assert decided(model, [PLAIN], **settings) == {"enable_thinking": True}

    settings["template_args"] = {"enable_thinking": False}
    assert "check that template_args leave thinking on" in model.refusal([REASONED], **settings)
    assert model.inspect([REASONED], unwritten_text="drop", **settings) == [OFF]


def test_a_thought_that_only_the_prompt_opens_is_filled_and_closed(model):
    """As DeepSeek-R1's does, this template removes the reasoning of even the last reply."""
    source = template("{{ m.content.split('</think>')[-1] }}", "<think>\n")
    prompt = "[user]a<|end|>[assistant]<think>\n"
    assert model.inspect([REASONED, PLAIN], chat_template=source) == [
        prompt + "⟦hm\n</think>\n\nb<|end|>⟧",
        prompt + "\n</think>\n\n⟦b<|end|>⟧",
    ]


def test_tags_become_the_templates_own(model):
    rows = [REASONED, {"messages": chat("a", "[THINK]hm[/THINK]b")}]
    own = "[user]a<|end|>[assistant]⟦[THINK]hm[/THINK]b<|end|>⟧"
    assert model.inspect(rows, chat_template=IN_PARTS) == [own, own]
    assert model.inspect(rows, chat_template=switched("true")) == [ON, ON]


@pytest.mark.parametrize(
    ("begun", "rest", "text"),
    [
        ("<think>\nSo", " hm</think>b", "<think>So⟦ hm</think>b<|end|>⟧"),
        ("<think>hm</think>So", " b", "<think>hm</think>So⟦ b<|end|>⟧"),
        ("So", " b", "<think></think>So⟦ b<|end|>⟧"),
    ],
)
def test_a_reply_may_be_begun_inside_its_thought_or_after_it(model, begun, rest, text):
    rows, settings = (
        [{"prompt": chat("a", begun), "completion": rest}],
        {"chat_template": switched("true")},
    )
    examples = model.lines("inspect", rows, **settings)
    assert model.text(examples[0]) == f"[user]a<|end|>[assistant]{text}"
    assert model.prompts(rows, **settings)[0]["ids"] == model.replies(examples)[0][0]


def test_masked_reasoning_is_context(model):
    parts = [{"type": "thinking", "thinking": "hm", "train": False}, {"type": "text", "text": "b"}]
    (text,) = model.inspect([{"messages": chat("a", parts)}], chat_template=switched("true"))
    assert text == "[user]a<|end|>[assistant]<think>hm⟦</think>b<|end|>⟧"


def test_a_reply_that_only_mentions_a_tag_has_no_thought(model):
    rows = [{"messages": chat("a", "Write </think> to close it.")}]
    assert model.inspect(rows, chat_template=switched("true")) == [
        "[user]a<|end|>[assistant]<think></think>⟦Write </think> to close it.<|end|>⟧"
    ]
