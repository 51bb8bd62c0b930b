"""Greedy decoding gives transformers' tokens, and replies end where they should."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from transformers import AutoTokenizer

import peer
from harness import probe
from runs import DEVICES, ftune, read_rows, token_rows, write_rows

COUNTING = "Count from one to ten, in words."


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", peer.FAMILIES)
def test_greedy_tokens(family, device, tmp_path):
    folder = peer.save_random_model(tmp_path, family, eos_token_id=None)
    prompts = [[5], *(row["input_ids"] for row in token_rows(4, peer.VOCABULARY))]
    words = [probe("greedy"), folder, device, "24", *(" ".join(map(str, ids)) for ids in prompts)]
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()

    model = peer.load(folder)
    model.generation_config.eos_token_id = None
    for prompt, line in zip(prompts, lines, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        assert prompt + [int(word) for word in line.split()] == expected[0].tolist()


def generate(model, *words):
    return ftune("generate", "--model", model, "--device=cpu", "--max_new_tokens=12", *words).stdout


def answers(model, folder, prompts, *words):
    rows = write_rows(folder / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
    lines = read_rows(generate(model, "--input", rows, *words))
    return [(line["reply"], line["finish_reason"]) for line in lines]


@pytest.fixture(scope="module")
def counting(smollm):
    return generate(smollm, "--prompt", COUNTING).removesuffix("\n")


def test_a_stop_string_may_start_and_end_inside_tokens(smollm, counting, tmp_path):
    stop = counting[13:22]
    expected = counting[: counting.index(stop)]
    # The second nearly matches, so what it holds back has to be let go again.
    words = ["--stop", stop, counting[2:9] + "§"]
    assert generate(smollm, "--prompt", COUNTING, *words) == expected + "\n"
    assert answers(smollm, tmp_path, ["Hi", COUNTING], *words)[1] == (expected, "stop")
    assert generate(smollm, "--prompt", COUNTING, "--stop", counting[-4:] + "§") == counting + "\n"


def test_the_generation_config_adds_stop_ids(smollm, counting, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    ids = tokenizer.encode(counting)
    model = tmp_path / "model"
    shutil.copytree(smollm, model, copy_function=os.symlink)
    (model / "generation_config.json").unlink()
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, ids[4]]}))
    expected = tokenizer.decode(ids[: ids.index(ids[4])])
    assert answers(model, tmp_path, [COUNTING]) == [(expected, "stop")]


@pytest.mark.parametrize("only_the_likeliest", ["--top_k=1", "--top_p=0", "--min_p=1"])
def test_each_filter_reaches_the_sampler(smollm, counting, only_the_likeliest):
    words = ["--temperature=5", only_the_likeliest, "--stop", counting[7:12]]
    expected = counting[: counting.index(counting[7:12])]
    assert generate(smollm, "--prompt", COUNTING, *words) == expected + "\n"
