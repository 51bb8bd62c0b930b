"""Real tokenizers, templates and data give the ids that transformers gives."""

import json
import shutil
from functools import cache

import pytest

from data.probed_model import Model, chat
from harness import ROOT


def copy_model(source, folder):
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(source / name, folder / name)
    return Model(folder)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


@pytest.fixture(scope="module")
def smol(smollm, tmp_path_factory):
    return copy_model(smollm, tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="module")
def sample_model(samples, tmp_path_factory):
    @cache
    def load(name):
        return copy_model(samples / "tokenizers" / name, tmp_path_factory.mktemp(name))

    return load


def check_chats(model, rows, examples, closing, **options):
    assert len(examples) == len(rows)
    for row, example in zip(rows, examples, strict=True):
        assert example["input_ids"] == model.chat_ids(row["messages"], **options)
        replies = [turn["content"] for turn in row["messages"] if turn["role"] == "assistant"]
        assert model.targets(example) == [reply + closing for reply in replies]


def test_smollm_gets_the_ids_of_transformers(smol):
    rows = [
        *read_rows(ROOT / "recipes/data/quickstart_train.jsonl"),
        *read_rows(ROOT / "recipes/data/quickstart_validation.jsonl"),
        {"messages": chat("a\u2028b", "日本語 🦜", " spaces  ", " 1234\n\n", "", "")},
    ]
    check_chats(smol, rows, smol.examples(rows), "<|im_end|>")
    for row, prompt in zip(rows, smol.prompts(rows), strict=True):
        assert prompt["ids"] == smol.chat_ids(row["messages"][:-1], add_generation_prompt=True)


def test_gsm8k_gets_the_ids_of_transformers(smol, samples):
    rows = read_rows(samples / "data/gsm8k_test.jsonl")
    examples = smol.examples(rows, columns={"prompt": "question", "completion": "answer"})
    chats = [{"messages": chat(row["question"], row["answer"])} for row in rows]
    check_chats(smol, chats, examples, "<|im_end|>")


@pytest.mark.parametrize("name", ["granite", "phi-2", "phi-3"])
def test_sample_tokenizers_mask_a_marked_text(sample_model, name):
    model = sample_model(name)
    text = "### Human: Hi\n### Assistant: Hello there"
    example = model.example({"text": text}, response_marker="### Assistant:")
    assert example["input_ids"] == [*model.peer.encode(text), model.peer.eos_token_id]
    assert [run.strip() for run in model.targets(example)] == [f"Hello there{model.peer.eos_token}"]


@pytest.mark.parametrize("name", ["granite", "phi-3"])
def test_sample_templates_get_the_ids_of_transformers(sample_model, samples, name):
    model = sample_model(name)
    rows = [{"messages": chat("Who?", "Alpha.", "Where?", "Omega.")}, {"messages": chat("?", "Z.")}]
    templates = sorted((samples / "templates").glob("*.jinja"))
    assert templates
    for template in templates:
        options = {"chat_template": template.read_text(), "enable_thinking": False}
        examples = model.examples(rows, chat_template=str(template))
        due = [
            (row["messages"][:i], turn) for row in rows for i, turn in enumerate(row["messages"])
        ]
        due = [(earlier, turn) for earlier, turn in due if turn["role"] == "assistant"]
        for (before, target), (earlier, reply) in zip(model.replies(examples), due, strict=True):
            prompt = model.chat_ids(earlier, add_generation_prompt=True, **options)
            assert model.follows(before, prompt), template.name
            assert reply["content"] in target, template.name
            assert "?" not in target, template.name
            assert "assistant" not in target.lower(), template.name


def test_qwen3s_stock_template_trains_on_replies_and_their_stop_tokens(smol, samples):
    messages = chat("Who?", "Alpha.", "Where?", "Omega.")
    template = samples / "templates/qwen3.jinja"
    for arguments in [{}, {"enable_thinking": False}, {"enable_thinking": True}]:
        rows = [{"messages": messages}]
        first, last = smol.examples(rows, template_args=arguments, chat_template=str(template))
        for example, turns in [(first, messages[:2]), (last, messages)]:
            text = smol.chat_ids(turns, chat_template=template.read_text(), tokenize=False)
            assert smol.peer.decode(example["input_ids"]) == text
        assert smol.targets(first) + smol.targets(last) == ["Alpha.<|im_end|>", "Omega.<|im_end|>"]


def test_phi3s_own_template_trains_through_the_token_that_ends_the_turn(samples, tmp_path):
    model = Model(copy_model(samples / "tokenizers/phi-3", tmp_path).folder, ["<|end|>"])
    rows = [{"messages": chat("Who?", "Alpha.", "Where?", "Omega.")}]
    check_chats(model, rows, model.examples(rows), "<|end|>")
