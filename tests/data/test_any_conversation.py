"""Seeded random conversations under every template. Each text is in an example, or its row is
refused for a cause that transformers shows too. Only replies are targets, and each follows the ids
that transformers gives the model to generate it."""

import random
import re
from itertools import count, groupby

import pytest
from jinja2 import TemplateError

from data.small_model import make_model
from harness import ROOT

CONVERSATIONS = 60
OWN = sorted(path.name for path in (ROOT / "tests/text/templates").glob("*.jinja"))
SAMPLES = {
    "templates": "gemma3 granite3_3 llama3_1 llama3_2 ministral3_reasoning nemotron_3_nano "
    "nemotron_nano_v2 qwen2_5 qwen3 qwen3_training",
    "newer-templates": "gemma4_v5 gptoss lfm2_2_5_v4 muse_glimmer_v2 olmo3_instruct_v3 phi4 "
    "qwen3_5_nothink qwen3_5_think qwen3_8",
}
TEMPLATES = OWN + [f"{at}/{name}.jinja" for at, all in SAMPLES.items() for name in all.split()]
STOPS = [
    *("<|stop|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end_of_text|>", "<SPECIAL_12>"),
    *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|eot|>"),
]
# Each text holds a label that tells whose it is: a system's, user's or tool's, or an answer, a
# thought, a function or a call's argument.
LABEL = r"[SUTARFC]\d+x"
WORDINGS = ["{}", "yes {}", "no {}.", '{} said "é"\n🦜', "\n{} ", "{{a: 1}} {} assistant"]


def make_conversation(draw):
    numbers = count()
    uses_tools, thinking = draw.random() < 0.5, draw.choice([0, 0, 0.5, 1])

    def label(kind):
        return f"{kind}{next(numbers)}x"

    def say(role, kind, **more):
        return {"role": role, "content": draw.choice(WORDINGS).format(label(kind))} | more

    def reply(**more):
        if draw.random() < thinking:
            more["reasoning_content"] = f"Well, {label('R')}."
        if draw.random() < 0.15:
            more["weight"] = 0
        return say("assistant", "A") | more

    def call():
        function = {"name": "look", "arguments": {"city": label("C"), "days": 2}}
        return {"id": f"call_{next(numbers):04}", "type": "function", "function": function}

    messages = [say("system", "S")] if draw.random() < 0.5 else []
    for _ in range(draw.randint(1, 3)):
        messages.append(say("user", "U"))
        for _ in range(draw.randint(0, 2) * uses_tools):
            calls = [call() for _ in range(draw.choice([1, 1, 1, 2]))]
            messages.append(reply(tool_calls=calls, **draw.choice([{}, *[{"content": ""}] * 3])))
            messages += [say("tool", "T", tool_call_id=one["id"]) for one in calls]
        messages.append(reply())
    messages[-1].pop("weight", None)
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": label("F"), "description": "Looks.", "parameters": parameters}
    listed = uses_tools and draw.random() < 0.5
    return {"messages": messages, "tools": [{"type": "function", "function": function}] * listed}


def labels(value):
    return set(re.findall(LABEL, str(value)))


class Reference:
    """What transformers makes of a row's turns."""

    def __init__(self, model, template, row):
        self.model, self.template, self.row = model, template, row
        self.messages = row["messages"]
        self.due = [
            i
            for i, message in enumerate(self.messages)
            if message["role"] == "assistant" and "weight" not in message
        ]

    def spelled(self, message):
        """With its reasoning wherever the template looks for it."""
        if not (reasoning := message.get("reasoning_content")):
            return message
        if "<response>" in self.template:  # Granite 3.3 has no key for it.
            return message | {"content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}
        if "[THINK]" not in self.template:
            return message | {"thinking": reasoning}
        parts = [{"type": "thinking", "thinking": reasoning}]
        return message | {"content": [*parts, {"type": "text", "text": message["content"]}]}

    def render(self, reply, is_prompt, **options):
        return self.model.chat_ids(
            [self.spelled(message) for message in self.messages[: reply + 1 - is_prompt]],
            tools=self.row["tools"] or None,
            chat_template=self.template,
            add_generation_prompt=is_prompt,
            enable_thinking="reasoning_content" in self.messages[reply],
            **options,
        )

    def needed(self):
        """The reasoning of a reply that isn't learnt may go, as when the model generates."""
        spare = [one.get("reasoning_content") for one in self.messages if "weight" in one]
        return labels(self.row) - labels(spare)

    def loses_text(self):
        try:
            texts = [self.render(i, mode, tokenize=False) for i in self.due for mode in (0, 1)]
        except TemplateError:
            return True
        return not self.needed() <= labels(texts)


def model_for(template, folder):
    marks = sorted(set(re.findall(r"<\|\w+\|>|</?think>|\[/?[A-Z_]{4,}\]", template)) - {*STOPS})
    model = make_model(folder, template=template, marks=marks, stops=STOPS)
    # In Harmony <|end|> closes a message, and the turn goes on.
    return type(model)(folder, STOPS) if "<|return|>" in template else model


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_part_of_a_conversation_is_accounted_for(name, tmp_path, request):
    folder = request.getfixturevalue("samples") if "/" in name else ROOT / "tests/text/templates"
    template = (folder / name).read_text()
    model = model_for(template, tmp_path)
    draw = random.Random(name)
    rows = [make_conversation(draw) for _ in range(CONVERSATIONS)]
    examples = model.examples(rows, bad_rows="skip")
    by_source = {key: list(group) for key, group in groupby(examples, lambda one: one["source"])}

    for line, row in enumerate(rows, 1):
        reference = Reference(model, template, row)
        own = by_source.get(f"train.jsonl:{line}")
        if own is None:
            assert reference.loses_text(), model.refusal([row])
            continue
        texts = [model.text(example) for example in own]
        assert reference.needed() <= labels(texts), texts
        replies = model.replies(own)
        assert len(replies) == len(reference.due), texts
        for i in reference.due:
            learnt = labels(row["messages"][i])
            (before,) = (before for before, target in replies if labels(target) == learnt)
            assert model.follows(before, reference.render(i, True)), texts
        for _, target in replies:
            assert not re.match(r"\s*(<think>)?\s*</think>", target), texts
            assert sum(target.count(stop) for stop in [*STOPS, "</s>"]) == 1, texts
    print(f"{name}: {len(by_source)} of {len(rows)} rows give {len(examples)} examples")
    assert len(by_source) >= 5
