"""Other people's data files, under other people's templates, against transformers."""

import json
import re
import shutil

import pytest
from jinja2 import TemplateError

from data.probed_model import Model, chat

ROWS = 60
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
# What ends a reply, where that isn't the EOS, and what starts a message, in the sample templates.
STOPS = ["<|eot_id|>", "<end_of_turn>", "<|end_of_text|>", "<SPECIAL_12>"]
HEADER = re.compile(
    r"<\|im_start|<\|start_header|<start_of_turn|<\|start_of_role|<SPECIAL_11|\[INST|"
    r"<tool_response|<TOOL_RESPONSE|\[TOOL_RESULTS"
)


def openai_chats(rows):
    for row in rows:
        for message in row["messages"]:
            message.setdefault("content", "")
            for call in message.get("tool_calls", []):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        yield row["messages"], row.get("tools")


def sharegpt_chats(rows):
    for row in rows:
        messages = []
        for turn in row["conversations"]:
            if turn["from"] == "function_call":
                calls = [{"type": "function", "function": json.loads(turn["value"])}]
                messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            else:
                messages.append({"role": ROLES[turn["from"]], "content": turn["value"]})
        tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"])]
        yield messages, tools or None


def alpaca_chats(rows):
    for row in rows:
        for case in row.get("instances", [row]):
            prompt = "\n\n".join(filter(None, [row["instruction"], case["input"]]))
            yield chat(prompt, case["output"]), None


def gsm8k_chats(rows):
    return ((chat(row["question"], row["answer"]), None) for row in rows)


def squad_chats(file):
    for paragraph in (part for article in file["data"] for part in article["paragraphs"]):
        for qa in paragraph["qas"]:
            prompt = f"Context: {paragraph['context']} Question: {qa['question']} Answer: "
            yield chat(prompt, qa["answers"][0]["text"].strip()), None


FILES = {
    "chat/alpaca_identity.json": alpaca_chats,
    "chat/foundry_stock_toolcall.jsonl": openai_chats,
    "chat/openai_drone_training.jsonl": openai_chats,
    "chat/openai_toy_chat.jsonl": openai_chats,
    "chat/sharegpt_glaive_toolcall.json": sharegpt_chats,
    "data/gsm8k_test.jsonl": gsm8k_chats,
    "data/gsm8k_train.jsonl": gsm8k_chats,
    "data/self_instruct_seed_tasks.jsonl": alpaca_chats,
    "data/squad_xquad_en.json": squad_chats,
}


@pytest.fixture(scope="module")
def smol(smollm, tmp_path_factory):
    """SmolLM2's tokenizer, with every template's stop token added."""
    folder = tmp_path_factory.mktemp("smol")
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(smollm / name, folder / name)
    tokenizer = Model(folder).peer
    tokenizer.add_tokens(STOPS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return Model(folder, STOPS)


def function_names(message):
    return [call["function"]["name"] for call in message.get("tool_calls", [])]


def expected_ids(model, messages, tools, template):
    """None if the template refuses the conversation, or leaves out a call."""
    try:
        ids = model.chat_ids(messages, tools=tools, chat_template=template)
    except TemplateError:
        return None
    has_calls = any(map(function_names, messages))
    return None if has_calls and "tool_calls" not in template else ids


@pytest.mark.parametrize("name", FILES)
def test_a_sample_gets_the_ids_of_transformers_and_trains_on_its_replies(smol, samples, name):
    text = (samples / name).read_text()
    lines = filter(None, text.split("\n"))
    chats = [*FILES[name](map(json.loads, lines) if name.endswith("l") else json.loads(text))][
        :ROWS
    ]
    for template in sorted((samples / "templates").glob("*.jinja")):
        expected = [
            (turns, expected_ids(smol, turns, tools, template.read_text()))
            for turns, tools in chats
        ]
        expected = [(turns, ids) for turns, ids in expected if ids]
        settings = {"chat_template": str(template), "limit": ROWS, "bad_rows": "skip"}
        if not expected:
            assert "leaves out the call" in smol.refusal(samples / name, **settings)
            continue
        examples = smol.examples(samples / name, **settings)
        assert len(examples) == len(expected), (template.name, smol.log)
        for example, (turns, ids) in zip(examples, expected, strict=True):
            where = (template.name, example["source"])
            assert example["input_ids"] == ids, where
            replies = [turn for turn in turns if turn["role"] == "assistant"]
            for target, reply in zip(smol.targets(example), replies, strict=True):
                assert all(
                    part in target for part in [reply["content"].strip(), *function_names(reply)]
                ), where
                assert target.endswith((smol.peer.eos_token, *STOPS)), (where, target)
                assert not HEADER.search(target), (where, target)


@pytest.mark.parametrize("name", ["qwen3", "nemotron_3_nano", "nemotron_nano_v2"])
def test_a_reasoning_template_writes_one_block_after_its_own_prompt(smol, samples, name):
    replies = [{"content": "So.", "reasoning": "Hm."}]
    replies += [{"content": text} for text in ["Hm.</think>So.", "<think>\nHm.\n</think>\nSo."]]
    rows = [{"messages": [*chat("a"), {"role": "assistant", **reply}]} for reply in replies]
    settings = {"chat_template": str(samples / f"templates/{name}.jinja")}
    prompt = smol.peer.decode(smol.prompts(rows, **settings)[0]["ids"])
    for text in smol.texts(rows, **settings):
        assert text.startswith(prompt + "⟦")
        assert re.findall(r"</?think>|Hm\.|So\.", text) == ["<think>", "Hm.", "</think>", "So."]
