"""What people try who come from other programs gets a message with the way on."""

import json
import shlex

import pytest
from peft import LoraConfig, get_peft_model

import peer
from runs import Run, ftune, token_rows


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("exprot", 'Did you mean "export"?'),
        ("SFT", 'Did you mean "sft"?'),
        ("train", "ftune sft RECIPE"),
        ("my run.yaml", "ftune sft 'my run.yaml'"),
        ("upload", "hf upload"),
        ("serve", "vllm serve"),
        ("frobnicate", "Expected one of init, sft"),
    ],
)
def test_an_unknown_command(word, advice):
    log = ftune(word, "--ckpt", "run", status=2).stderr
    assert f'unknown command "{word}"' in log
    assert advice in log


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--temperature", "-1", "a number from 0 up"),
        ("--temperature", "nan", "a number from 0 up"),
        ("--top_k", "-1", "a number from 0 up"),
        ("--top_p", "1.5", "a number from 0 to 1"),
    ],
)
def test_a_range_is_in_words(flag, value, expected):
    log = ftune("generate", "--model", "a/b", f"{flag}={value}", status=2).stderr
    assert f'{flag}: it is "{value}"; expected {expected}' in log


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Axolotl", "base_model: a/b\ndatasets: [{path: c/d, type: alpaca}]\nlora_r: 8"),
        ("LLaMA-Factory", "model_name_or_path: a/b\nfinetuning_type: lora\ndataset: identity"),
        ("LLaMA-Factory", "model: a/b\nmodel_class: llm\ntrain_dataset: d.yaml"),
        ("TRL", "model_name_or_path: a/b\ndataset_name: c/d"),
    ],
)
def test_another_trainers_config(name, text, tmp_path):
    (tmp_path / "theirs.yaml").write_text(text)
    log = ftune("sft", tmp_path / "theirs.yaml", status=2).stderr
    assert f"a config for {name}" in log
    assert "ftune init --model a/b" in log


@pytest.mark.parametrize("key", ["model.adapter", "model.name"])
def test_a_trl_checkpoint_gives_the_words_that_train_on_from_it(model, key, tmp_path):
    trained = peer.load(model)
    if key == "model.adapter":
        trained = get_peft_model(trained, LoraConfig())
    theirs = tmp_path / "trl output"
    for step in (9, 10):
        trained.save_pretrained(theirs / f"checkpoint-{step}")
        (theirs / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps({}))
    run = Run(tmp_path, model, token_rows(2, peer.VOCABULARY), lora={})

    logs = {
        ftune("resume", "--ckpt", theirs, status=2).stderr,
        ftune("resume", "--ckpt", theirs / "checkpoint-10", status=2).stderr,
        run.train("--resume", "--output_dir", theirs, status=2).log,
    }
    (log,) = logs
    words = shlex.split(log.split("start a new run with")[1])
    assert words[:2] == [f"--{key}", str(theirs / "checkpoint-10")]
    assert run.train(*words).final.exists()
