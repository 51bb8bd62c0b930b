"""`ftune generate` with pictures, against transformers' greedy replies."""

import re

import pytest
import torch

import peer
from data.probed_model import chat
from pictures.seeing_models import FAMILIES
from pictures.seeing_runs import QUESTIONS, rows_for, save_pictures
from preferences import save_model
from runs import DEVICES, ftune, read_rows, write_rows

TOKENS = 12


def generate(model, folder, *words, **options):
    save_pictures(folder)
    limits = ["--max_new_tokens", TOKENS, "--precision", "fp32"]
    return ftune("generate", "--model", model.folder, *limits, *words, cwd=folder, **options)


@torch.no_grad()
def their_reply(model, messages, names):
    loaded, prompt = peer.load(model.folder), model.prompt(messages, names)
    ids = loaded.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
    reply = ids[0, prompt["input_ids"].shape[1] :].tolist()
    stops = loaded.generation_config.eos_token_id
    return model.processor.tokenizer.decode([id for id in reply if id not in stops])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [*FAMILIES, "gemma4_small"])
def test_rows_get_the_replies_of_transformers(seeing, family, device, tmp_path):
    model, rows = seeing(family), write_rows(tmp_path / "rows.jsonl", rows_for("grpo"))
    printed = generate(model, tmp_path, "--input", rows, "--device", device).stdout
    expected = [their_reply(model, chat(text), names) for text, names in QUESTIONS]
    assert [row["reply"] for row in read_rows(printed)] == expected
    assert expected[0] != expected[1]


def test_a_prompt_takes_pictures_as_a_row_does(seeing, tmp_path):
    model, images = seeing("qwen3_vl"), ["--image", "c.png", "--image", tmp_path / "d.png"]
    rows = [
        {"prompt": chat(text), "images": ["c.png", "d.png"]} for text in ["Hi", QUESTIONS[3][0]]
    ]
    given = write_rows(tmp_path / "rows.jsonl", rows)
    printed = read_rows(generate(model, tmp_path, "--input", given, "--device=cpu").stdout)
    for row in printed:
        text = row["prompt"][0]["content"]
        reply = generate(model, tmp_path, *images, "--prompt", text, "--device=cpu").stdout
        unescaped = re.sub(r"\\x(..)", lambda code: chr(int(code[1], 16)), reply)
        assert unescaped == row["reply"] + "\n"


def test_a_chat_has_its_pictures_in_its_first_message(seeing, tmp_path):
    model = seeing("qwen3_vl")

    def said(*words, **options):
        return generate(model, tmp_path, "--device=cpu", *words, **options).stdout

    one, other = (said("--image", name, input="What?\nAnd now?\n") for name in ["a.png", "b.png"])
    first = said("--image", "a.png", "--prompt", "What?")
    assert one.startswith(first) and one != first
    assert one.splitlines()[-1] != other.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--image", "gone.png", "--prompt", "Hi"], "--image: there is no file gone.png"),
        (["--image", "notes.txt", "--prompt", "Hi"], "--image: the picture notes.txt"),
        (["--image", "a.png", "--prompt", "<image><image>"], "2 places"),
        (["--image", "a.png", "--input", "notes.txt"], "excludes"),
    ],
)
def test_a_wrong_picture_is_named(seeing, words, message, tmp_path):
    (tmp_path / "notes.txt").write_text("No picture")
    assert message in generate(seeing("gemma3"), tmp_path, *words, status=2).stderr


def test_a_model_of_text_alone_refuses_a_picture(tmp_path):
    words = ["--model", save_model(tmp_path), "--image", "a.png", "--prompt", "Hi"]
    assert "has no vision tower" in ftune("generate", *words, status=2).stderr
