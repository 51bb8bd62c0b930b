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
        for row, example in zip(
            rows, model.examples(rows, chat_template=str(template)), strict=True
        ):
            messages = row["messages"]
            expected = model.chat_ids(messages, chat_template=template.read_text())
            assert example["input_ids"] == expected, template.name
            for target, reply in zip(model.targets(example), messages[1::2], strict=True):
                assert reply["content"] in target, template.name
                assert "?" not in target, template.name
                assert "assistant" not in target.lower(), template.name


def test_qwen3s_stock_template_trains_on_replies_and_their_stop_tokens(smol, samples):
    row = {"messages": chat("Who?", "Alpha.", "Where?", "Omega.")}
    settings = {"chat_template": str(samples / "templates/qwen3.jinja")}
    thinking = smol.example(row, **settings)
    assert smol.targets(thinking) == [
        "Alpha.<|im_end|>",
        "<think>\n\n</think>\n\nOmega.<|im_end|>",
    ]
    direct = smol.example(row, template_args={"enable_thinking": False}, **settings)
    assert smol.targets(direct) == ["Alpha.<|im_end|>", "Omega.<|im_end|>"]


def test_phi3s_own_template_trains_through_the_token_that_ends_the_turn(samples, tmp_path):
    model = Model(copy_model(samples / "tokenizers/phi-3", tmp_path).folder, ["<|end|>"])
    rows = [{"messages": chat("Who?", "Alpha.", "Where?", "Omega.")}]
    check_chats(model, rows, model.examples(rows), "<|end|>")
