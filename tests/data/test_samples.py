"""Other people's data files, under other people's templates, against transformers. It takes the
first FTUNE_SAMPLE_ROWS of each file."""

import json
import os
import re
import shutil
from itertools import groupby

import pytest
from jinja2 import TemplateError

from data.probed_model import Model, chat
from data.test_any_conversation import SAMPLES, model_for
from data.test_any_conversation import STOPS as ALL_STOPS

ROWS = int(os.environ.get("FTUNE_SAMPLE_ROWS", "60"))
ROLES = {"human": "user", "gpt": "assistant"}
# What ends a reply, where that isn't the EOS, in the sample templates.
STOPS = ["<|eot_id|>", "<end_of_turn>", "<|end_of_text|>", "<SPECIAL_12>"]
MARKS = ["<think>", "</think>", "[/INST]", "[/TOOL_RESULTS]", "<|end_of_role|>"]
# For each family of templates: its generation prompt, as far as a finished turn has it, and its
# stop token. The targets are what follows the first, through the second.
TURNS = {
    "gemma3": (r"<start_of_turn>model\n", "<end_of_turn>"),
    "granite3": (r"<\|start_of_role\|>assistant<\|end_of_role\|>", "<|end_of_text|>"),
    "llama3": (r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n", "<|eot_id|>"),
    "ministral3": (r"\[/INST\]|\[/TOOL_RESULTS\]", "<|im_end|>"),
    "nemotron_3_nano": (r"<\|im_start\|>assistant\n<think>", "<|im_end|>"),
    "nemotron_nano_v2": (r"<SPECIAL_11>Assistant\n(?:<think>\n)?", "<SPECIAL_12>"),
    "qwen": (r"<\|im_start\|>assistant\n", "<|im_end|>"),
}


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
            elif turn["from"] == "observation":
                name = calls[0]["function"]["name"]
                messages.append({"role": "tool", "name": name, "content": turn["value"]})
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


def chats_in(samples, name):
    text = (samples / name).read_text()
    lines = filter(None, text.split("\n"))
    return [*FILES[name](map(json.loads, lines) if name.endswith("l") else json.loads(text))]


@pytest.fixture(scope="module")
def smol(smollm, tmp_path_factory):
    """SmolLM2's tokenizer, with the tokens added that start and end the templates' replies."""
    folder = tmp_path_factory.mktemp("smol")
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(smollm / name, folder / name)
    tokenizer = Model(folder).peer
    tokenizer.add_tokens(STOPS, special_tokens=True)
    tokenizer.add_tokens(MARKS)
    tokenizer.save_pretrained(folder)
    return Model(folder, STOPS)


def expected_row(model, messages, tools, template, turn):
    """The ids before each reply with its text, and the conversation's ids if they start with all
    those prompts. None if the template refuses the conversation, or leaves out a part of it."""
    needs = ["tools"] * bool(tools) + ["tool_calls" for one in messages if "tool_calls" in one]
    if not all(word in template for word in needs):
        return None
    options = {"tools": tools, "chat_template": template, "enable_thinking": False}
    header, stop = turn
    replies = []
    try:
        whole = model.chat_ids(messages, **options)
        for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            text = model.chat_ids(messages[: i + 1], tokenize=False, **options)
            reply = re.findall(f"(?s)(?:{header})(.*?{re.escape(stop)})", text)[-1]
            prompt = []
            if messages[i - 1]["role"] != "system":  # Or else no question prompts it.
                prompt = model.chat_ids(messages[:i], add_generation_prompt=True, **options)
            replies.append((prompt, re.sub(r"^(<think>\n\n)?</think>(\n\n)?", "", reply)))
    except TemplateError:
        return None
    return replies, whole if all(whole[: len(ids)] == ids for ids, _ in replies) else None


@pytest.mark.parametrize("name", FILES)
def test_a_sample_gets_the_ids_of_transformers_and_trains_on_its_replies(smol, samples, name):
    chats = chats_in(samples, name)[:ROWS]
    for template in sorted((samples / "templates").glob("*.jinja")):
        (turn,) = (turn for family, turn in TURNS.items() if template.name.startswith(family))
        source = template.read_text()
        expected = [*filter(None, (expected_row(smol, *one, source, turn) for one in chats))]
        print(f"{name}, {template.stem}: {len(expected)} of {len(chats)} rows")
        settings = {"chat_template": str(template), "limit": ROWS, "bad_rows": "skip"}
        if not expected:
            assert "leaves out the call" in smol.refusal(samples / name, **settings)
            continue
        rows = groupby(smol.examples(samples / name, **settings), lambda one: one["source"])
        for (place, group), (replies, whole) in zip(rows, expected, strict=True):
            examples, where = list(group), (template.name, place)
            if whole and template.stem != "nemotron_nano_v2":  # Its open thought gets an end.
                assert [example["input_ids"] for example in examples] == [whole], where
            found = sorted(smol.replies(examples), key=lambda reply: len(reply[0]))
            for (before, target), (prompt, reply) in zip(found, replies, strict=True):
                assert not prompt or smol.follows(before, prompt), where
                assert target == reply, where


def said(message):
    """The texts of a message that no template respells."""
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    return [text for text in [message["content"].strip(), *names] if text]


def is_written(model, template, messages, tools):
    """Whether transformers renders the chat, with its calls and tools."""
    try:
        text = model.chat_ids(messages, tools=tools, chat_template=template, tokenize=False)
    except (TemplateError, TypeError):
        return False
    names = [tool["function"]["name"] for tool in tools or []]
    replies = [part for one in messages if one["role"] == "assistant" for part in said(one)]
    return all(part in text for part in names + replies)


@pytest.mark.parametrize("name", SAMPLES["newer-templates"].split())
def test_a_newer_template_trains_on_the_replies_of_the_sample_chats(samples, name, tmp_path):
    template = (samples / f"newer-templates/{name}.jinja").read_text()
    model, stops = model_for(template, tmp_path), (*ALL_STOPS, "</s>")
    for file in (file for file in FILES if file.startswith("chat/")):
        chats = [one for one in chats_in(samples, file)[:12] if is_written(model, template, *one)]
        print(f"{name}, {file}: {len(chats)} rows")
        settings = {"limit": 12, "bad_rows": "skip"}
        if not chats:
            assert "no example is left" in model.refusal(samples / file, **settings)
            continue
        rows = groupby(model.examples(samples / file, **settings), lambda one: one["source"])
        for (place, group), (messages, tools) in zip(rows, chats, strict=True):
            found = sorted(model.replies(list(group)), key=lambda reply: len(reply[0]))
            due = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
            options = {"tools": tools, "chat_template": template, "enable_thinking": False}
            for (before, target), i in zip(found, due, strict=True):
                if i > 0 and messages[i - 1]["role"] != "system":  # Or else nothing prompts it.
                    prompt = model.chat_ids(messages[:i], add_generation_prompt=True, **options)
                    assert model.follows(before, prompt), place
                assert all(text in target for text in said(messages[i])), place
                assert sum(target.count(stop) for stop in stops) == 1, place
                assert target.endswith(stops), place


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
