"""Chat templates render as in transformers, and the assistant's turns are found in them."""

import itertools
import json
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
from transformers.utils import chat_template_utils

from data.small_model import make_model
from harness import probe
from text import template_cases as cases
from text.template_cases import ASK, REPLY

HERE = Path(__file__).parent
NOW = datetime(2031, 3, 9, 23, 59, tzinfo=UTC)
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

OWN = sorted(path.stem for path in (HERE / "templates").glob("*.jinja"))
SAMPLE_FILES = [
    *("gemma3", "granite3_3", "llama3_1", "llama3_2", "ministral3_reasoning", "nemotron_3_nano"),
    *("nemotron_nano_v2", "qwen2_5", "qwen3", "qwen3_training"),
]
SAMPLE_CONFIGS = ["granite", "phi-3", "qwen3"]
TEMPLATES = [
    *(f"own/{name}" for name in OWN),
    *(f"file/{name}" for name in SAMPLE_FILES),
    *(f"config/{name}" for name in SAMPLE_CONFIGS),
    "hub/smollm",
]


@pytest.fixture(autouse=True)
def pinned_clock(monkeypatch):
    class Clock:
        now = staticmethod(lambda: NOW)

    monkeypatch.setattr(chat_template_utils, "datetime", Clock)


@pytest.fixture(params=TEMPLATES)
def template(request):
    """A template's name and source."""
    place, name = request.param.split("/")
    if place == "own":
        return name, (HERE / "templates" / f"{name}.jinja").read_text()
    folder = request.getfixturevalue("smollm" if place == "hub" else "samples")
    if place == "file":
        return name, (folder / "templates" / f"{name}.jinja").read_text()
    if place == "config":
        folder = folder / "tokenizers" / name
    return name, json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]


def case(source, messages=(ASK,), tools=None, arguments=None, mode="plain"):
    return {
        "source": source,
        "messages": list(messages),
        "tools": tools,
        "arguments": arguments or {},
        "mode": mode,
        "special_tokens": TOKENS,
        "now": int(NOW.timestamp()),
    }


def ours(*requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests).encode()
    output = subprocess.run([probe("template")], input=lines, capture_output=True, check=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


def reference(request, **options):
    texts, blocks = chat_template_utils.render_jinja_template(
        [request["messages"]],
        tools=request["tools"],
        chat_template=request["source"],
        add_generation_prompt=request["mode"] == "prompt",
        **{**TOKENS, **request["arguments"], **options},
    )
    return texts[0], blocks


def theirs(request):
    """What transformers renders, or None if it raises."""
    try:
        return reference(request)[0]
    except Exception:
        return None


def assert_same_text(requests):
    for request, answer in zip(requests, ours(*requests), strict=True):
        assert answer.get("text") == theirs(request), (answer.get("error"), request["messages"])


def marked(answer):
    """The text, with «guillemets» around the assistant's last turn."""
    assert "error" not in answer, answer["error"]
    text = answer["text"].encode()
    begin, end = answer["turn"]
    return f"{text[:begin].decode()}«{text[begin:end].decode()}»{text[end:].decode()}"


def through_each_reply(requests):
    """Each of `requests` that has a reply, and each start of it that ends with an earlier one."""
    for request in requests:
        messages = request["messages"]
        ends = [i + 1 for i, message in enumerate(messages) if message["role"] == "assistant"]
        for end in [*ends[:-1], len(messages)] if ends else []:
            yield request | {"messages": messages[:end]}


def varied(source, modes):
    choices = cases.CONVERSATIONS.values(), (None, cases.TOOLS), cases.ARGUMENTS, modes
    return [case(source, *choice) for choice in itertools.product(*choices)]


def with_imitations(request):
    return json.loads(
        json.dumps(request, ensure_ascii=False).replace(
            cases.DECOY, json.dumps(cases.IMITATION)[1:-1]
        )
    )


def assert_turns_match_the_pattern(name, requests):
    """The pattern finds the replies while decoys still stand for the text that would fool it."""
    checked, requests = 0, list(through_each_reply(requests))
    for request, answer in zip(requests, ours(*map(with_imitations, requests)), strict=True):
        text = theirs(request)
        if text is None:
            assert "error" in answer
            continue
        messages = request["messages"]
        if cases.cannot_be_trained(name, request):
            assert "can't tell where the reply" in answer["error"]
            continue
        pattern = cases.reply_pattern(name, request["arguments"], messages)
        replies = list(re.finditer(pattern, text, re.DOTALL))
        count = sum(message["role"] == "assistant" for message in messages)
        if len(replies) < count:
            text += "«»"  # The template left the last reply out.
        else:
            # Nemotron Nano 2 writes a last reply's words and its calls as two turns.
            begin, end = replies[count - 1].start(1), replies[-1].end(1)
            text = f"{text[:begin]}«{text[begin:end]}»{text[end:]}"
        assert "error" not in answer, (messages, request["arguments"], answer)
        assert marked(answer) == text.replace(cases.DECOY, cases.IMITATION), messages
        checked += 1
    assert checked > 0


SNIPPETS = [
    line.replace("⏎", "\n").replace("␍", "\r")
    for line in (HERE / "template_snippets.txt").read_text().split("\n")
    if line and not line.startswith("#")
]
VARIABLES = {
    "text": " Héllo  wörld 😀 ",
    "numbers": [3, 1, 2],
    "data": {"items": 0.5, "a": None, "b": [True, "é"], "c": {}},
    "people": [{"name": "Ann", "age": 40, "pet": "cat"}, {"name": "Bo", "age": 30}],
}


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_the_language_behaves_as_in_jinja2(snippet):
    assert_same_text([case(snippet, arguments=VARIABLES)])


def test_a_template_renders_as_in_transformers(template):
    assert_same_text([with_imitations(one) for one in varied(template[1], ("plain", "prompt"))])


def test_assistant_turns_are_found(template):
    name, source = template
    assert_turns_match_the_pattern(name, varied(source, ["training"]))


def test_real_conversations_render_and_their_turns_are_found(template, samples):
    name, source = template
    rows = list(cases.sample_conversations(samples))
    assert_same_text([case(source, *row, mode="prompt") for row in rows])
    assert_turns_match_the_pattern(name, [case(source, *row, mode="training") for row in rows])


@pytest.mark.parametrize("template", ["own/marked", "file/qwen3_training"], indirect=True)
def test_generation_blocks_mark_what_they_mark_in_transformers(template):
    thinking = [one for one in varied(template[1], ["training"]) if not one["arguments"]]
    requests = [one for one in through_each_reply(thinking) if theirs(one) is not None]
    assert requests
    for request, answer in zip(requests, ours(*requests), strict=True):
        text, (blocks,) = reference(request, return_assistant_tokens_mask=True)
        first = blocks[-2 if template[0] == "marked" else -1]  # It has two blocks to a reply.
        assert answer["turn"] == [len(text[:at].encode()) for at in (first[0], blocks[-1][1])]


def test_a_header_may_close_the_message_before_it():
    source = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{{ '<stop>' if add_generation_prompt or not loop.last or m.role != 'user' }}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )
    (answer,) = ours(case(source, [ASK, REPLY] * 2, mode="training"))
    prompt = f"<user>{ASK['content']}<stop><assistant>"
    assert marked(answer) == f"{prompt}Zwölf.<stop>{prompt}«Zwölf.<stop>»"
    assert answer["prompt"] == f"{prompt}Zwölf.<stop>{prompt}"


def test_the_longest_row_is_within_the_limits():
    source = (HERE / "templates/reasoning.jinja").read_text()
    reply = {"role": "assistant", "content": "a" * 2**24}
    (answer,) = ours(case(source, [ASK, reply], mode="training"))
    assert reply["content"] in answer["text"]


def refusal(source, folder):
    template = folder / "test.jinja"
    template.write_text(source)
    return make_model(folder).refusal([{"messages": [ASK, REPLY]}], chat_template=str(template))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
            "{{ '<bot>' if add_generation_prompt }}",
            "test.jinja: can't tell where the reply in messages[1] starts and ends",
        ),
        (
            "{{ messages | length }}{{ messages | join(attribute='content') }}",
            "with {% generation %} and {% endgeneration %} around each reply",
        ),
        (
            "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
            "2 generation blocks don't match the 1 assistant messages",
        ),
    ],
)
def test_turns_are_never_guessed(source, message, tmp_path):
    assert message in refusal(source, tmp_path)


def repeating(expression):
    return (
        "{% set ns = namespace(x='a') %}"
        f"{{% for _ in range(9999) %}}{{% set ns.x = {expression} %}}{{% endfor %}}"
    )


MISTAKES = [
    ("a\n{{ 1 +\n }}", "test.jinja:2: expected an expression"),
    ("\n{% if true %}\n\n{{ 1 }}", "test.jinja:2: this block has no {% endif %}"),
    (
        "\n\n{{ raise_exception('No.') }}",
        "test.jinja:3: the template refuses this conversation: No.",
    ),
    ("\n{{ 'a' + messages[0].name }}", 'test.jinja:2: "name" is undefined'),
    ("{% macro f() %}\n{{ 1 + 'a' }}{% endmacro %}\n{{ f() }}", ":2: can't add an integer and a"),
    ("{{ 'a' | wordwrap }}", 'test.jinja:1: the filter "wordwrap" is not supported'),
    ("{% call f() %}{% endcall %}", 'the tag "call" is out of place, or not supported'),
    ("{{ messages.pop() }}", "a template may not change a list"),
    ("{{ 2 ** 64 }}", "needs more than 64 bits"),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recurses too deeply"),
    ("{{" + "(" * 9999 + "}}", "nested too deeply"),
    ("{% if true %}" * 9999, "nested too deeply"),
    ("{{ 1" + " + 1" * 9999 + " }}", "too long"),
    ("{{ 'ab' * 10 ** 12 }}", "grows past"),
    (repeating("ns.x + ns.x"), "grows past"),
    (repeating("[ns.x]"), "nested more than"),
    ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"),
    # Few steps, each of which copies, reads or compares much.
    (repeating("'a' * 10 ** 7"), "works through more than 1 GiB"),
    ("{% set s = 'a' * 10 ** 7 %}" + repeating("'b' in s"), "works through more than"),
    ("{{ range(99999) | unique | list }}", "works through more"),
    (
        "{% set ns = namespace(a=[], b=[]) %}{% for _ in range(99) %}{% set ns.a = [ns.a, ns.a] %}"
        "{% set ns.b = [ns.b, ns.b] %}{% endfor %}{{ ns.a == ns.b }}",
        "works through",
    ),
]


@pytest.mark.parametrize(("source", "message"), MISTAKES, ids=[one[1] for one in MISTAKES])
def test_a_mistake_is_named_with_its_line(source, message, tmp_path):
    assert message in refusal(source, tmp_path)


def test_a_models_template_is_found_where_transformers_looks(tmp_path):
    def load(config=None):
        if config is not None:
            (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return ours({**case(""), "folder": str(tmp_path)})[0]

    named = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "c"}]
    assert load() == {"text": None}
    assert load({}) == {"text": None}
    assert load({"chat_template": "a"}) == {"text": "a"}
    assert load({"chat_template": named}) == {"text": "c"}
    assert 'a template named "default"' in load({"chat_template": named[:1]})["error"]
    assert "tokenizer_config.json: chat_template:1: " in load({"chat_template": "{{"})["error"]
    (tmp_path / "chat_template.jinja").write_text("d")
    assert load() == {"text": "d"}
