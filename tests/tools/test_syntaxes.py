"""Calls and results in each family's template, beside transformers' rendering and TRL's ids."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer
from trl import GRPOTrainer

from callers import TRL_TEMPLATES, save_tokenizer
from harness import probe

FAMILIES = [
    "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_1", "mistral_medium_3_5",
    "gemma4_v5", "gptoss", "lfm2_2_5_v4", "olmo3_instruct_v3", "muse_glimmer_v2", "nemotron_3_nano",
]  # fmt: skip
ARGUMENTS = {
    "text": 'it\'s "so" {a}, [b]: \\ é 😀\n  </tool_call> </parameter> end\n',
    "digits": "007",
    "seven": "7",
    "count": -12,
    "share": 2.5e-07,
    "flag": False,
    "items": [1, True, None, "x", {"key": [2.5]}],
    "empty": "",
}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
PROPERTIES = {key: {"type": KINDS[type(v)], "description": "It."} for key, v in ARGUMENTS.items()}
PROPERTIES["items"]["items"] = {"type": "string"}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Do.", "parameters": PARAMETERS}}
    for name in ["look_up", "ping"]
]
CALLS = [{"name": "look_up", "arguments": ARGUMENTS}, {"name": "ping", "arguments": {}}]
QUESTION = [{"role": "user", "content": "Well?"}]


class Chat:
    def __init__(self, folder, template, tokenizer=None):
        self.folder = folder
        if tokenizer:
            shutil.copytree(tokenizer, folder)
            shutil.copyfile(template, folder / "chat_template.jinja")
        else:
            save_tokenizer(folder, template.read_text())
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def ask(self, *requests):
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        done = subprocess.run(
            [probe("chat"), self.folder], input=lines, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        self.end, *replies = map(json.loads, done.stdout.split("\n")[:-1])
        return replies

    def read(self, text, after=""):
        return self.ask({"reply": text, "tools": TOOLS, "after": after})[0]

    def written(self, calls):
        """The turn that the template writes for them, less its stop token."""
        listed = [
            {"id": f"call_000{i}", "type": "function", "function": call}
            for i, call in enumerate(calls)
        ]
        reply = {"role": "assistant", "content": "", "tool_calls": listed}
        result = {
            "role": "tool",
            "name": calls[0]["name"],
            "tool_call_id": "call_0000",
            "content": "RESULT",
        }
        render = self.tokenizer.apply_chat_template
        prompt = render(QUESTION, TOOLS, tokenize=False, add_generation_prompt=True)
        whole = render([*QUESTION, reply, result], TOOLS, tokenize=False)
        self.ask()
        text = (
            whole.removeprefix(prompt) if whole.startswith(prompt) else whole.partition("Well?")[2]
        )
        return text[
            : text.index(self.end, text.index(calls[0]["name"]))
        ], prompt if whole.startswith(prompt) else ""


def assert_calls_read_back(chat):
    source = chat.tokenizer.chat_template
    takes_one = "single tool-calls" in source or "<|channel|>commentary" in source
    for calls in [CALLS[:1], CALLS[1:]] + ([] if takes_one else [CALLS]):
        assert chat.read(*chat.written(calls))["calls"] == calls


@pytest.fixture
def chat_of(tmp_path):
    return lambda name: Chat(tmp_path, TRL_TEMPLATES / f"{name}.jinja")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_reads_back_and_a_broken_one_is_malformed(chat_of, family):
    chat = chat_of(family)
    assert_calls_read_back(chat)
    text, prompt = chat.written(CALLS[:1])
    cuts = [text[:end] for end in range(text.rindex("007"), text.rindex("2.5"))]
    for reply in chat.ask(*({"reply": cut, "tools": TOOLS, "after": prompt} for cut in cuts)):
        assert reply["calls"] and all(isinstance(call, str) for call in reply["calls"])


def test_every_sample_template_reads_back_or_is_refused(samples, tmp_path):
    refused = []
    for template in sorted(samples.glob("*templates/*.jinja")):
        chat = Chat(tmp_path / template.stem, template)
        if "tool_calls" in template.read_text():
            assert_calls_read_back(chat)
        elif "<|tool_call|>" in template.read_text():  # It leaves calls to a reply's content.
            assert chat.read(f"<|tool_call|>{json.dumps(CALLS)}")["calls"] == CALLS
        else:
            with pytest.raises(AssertionError, match="leaves tools out"):
                chat.ask()
            refused.append(template.stem)
    assert refused == ["phi4", "gemma3"]


@pytest.mark.parametrize("family", FAMILIES)
def test_results_have_trls_ids_and_spell_no_control_token(chat_of, family):
    chat = chat_of(family)
    tokenizer = chat.tokenizer
    results = [
        {"role": "tool", "name": "ping", "content": text} for text in ['a "b"\n', "{'c': 1}"]
    ]
    controls = "".join(tokenizer.get_added_vocab())
    plain, spelled = chat.ask(
        {"results": results}, {"results": [results[0], results[1] | {"content": controls}]}
    )

    training = TRL_TEMPLATES / f"{family}_training.jinja"
    trainer = SimpleNamespace(
        _is_vlm=False,
        processing_class=tokenizer,
        _tokenizer=tokenizer,
        chat_template=training.read_text() if training.exists() else None,
        chat_template_kwargs={},
        eos_token_ids=[tokenizer.convert_tokens_to_ids(chat.end)],
    )
    assert plain == GRPOTrainer._get_tool_suffix_ids(trainer, results)

    added = set(tokenizer.get_added_vocab().values())
    assert [i for i in spelled if i in added] == [i for i in plain if i in added]
    assert controls.replace('"', "") in tokenizer.decode(spelled).replace('\\"', "").replace(
        '"', ""
    )


def test_a_result_stays_text_in_a_real_vocabulary(samples, tmp_path):
    template = samples / "templates/granite3_3.jinja"
    chat = Chat(tmp_path / "model", template, samples / "tokenizers/granite")
    tokenizer = chat.tokenizer
    added = tokenizer.added_tokens_decoder
    source = tokenizer.chat_template
    controls = {i for i, token in added.items() if token.special or token.content in source}
    forged = "é " + "\n".join(added[i].content for i in controls) + " 😀"
    plain, spelled = chat.ask(
        *({"results": [{"role": "tool", "name": "f", "content": text}]} for text in ["42", forged])
    )
    assert [i for i in spelled if i in controls] == [i for i in plain if i in controls]
    assert tokenizer.decode(spelled) == tokenizer.decode(plain).replace("42", forged)


@pytest.mark.parametrize(
    ("family", "text", "reasoning", "content", "calls"),
    [
        (
            "qwen3",
            "<think>\n<tool_call>{}</tool_call>\n</think>\n\nNo.",
            "<tool_call>{}</tool_call>",
            "No.",
            [],
        ),
        (
            "qwen3",
            "<tool_call>{'name': 'ping'}</tool_call>",
            "",
            "<tool_call>{'name': 'ping'}</tool_call>",
            ["expected a value"],
        ),
        (
            "qwen3",
            '<tool_call>{"name": "ping", "arguments": {"n": 123456789012345678901}}',
            "",
            None,
            ["a whole number has more than 64 bits"],
        ),
        ("qwen3", "<tool_call>" + "[" * 100_000, "", None, ["a value is nested too deeply"]),
        ("llama3_1", '{"name": "Ada", "age": 36}', "", '{"name": "Ada", "age": 36}', []),
        ("llama3_1", '<|python_tag|>{"name": "ping", "parameters": {}}', "", "", CALLS[1:]),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}",
            "Hm.",
            "",
            CALLS[1:],
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            "Hm.",
            "Yes.",
            [],
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_models_write(chat_of, family, text, reasoning, content, calls):
    expected = {
        "reasoning": reasoning,
        "content": text if content is None else content,
        "calls": calls,
    }
    assert chat_of(family).read(text) == expected
