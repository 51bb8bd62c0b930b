"""SmolVLM-256M-Instruct, with its own processor and chat template."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers import AutoProcessor

import cards
import peer
from data.probed_model import chat
from harness import CACHE, ROOT, SMOLVLM
from pictures.seeing_models import processed
from runs import Run, ftune, read_rows

RECIPE = ROOT / "recipes/pictures_quickstart.yaml"


@pytest.fixture(scope="module")
def smolvlm():
    # By name, since a mirror of the Hub may serve a repository's files but not list them.
    for name in (
        "chat_template.json",
        "generation_config.json",
        "model.safetensors",
        "preprocessor_config.json",
        "processor_config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        hf_hub_download(SMOLVLM, name)
    return Path(hf_hub_download(SMOLVLM, "config.json")).parent


def test_the_first_loss_on_a_photograph_in_tiles_is_that_of_transformers(smolvlm, tmp_path):
    # A rose, which comes with a library that scripts/setup installs.
    photograph = max(CACHE.glob("conda-forge/pkgs/libjpeg-turbo-*/info/test/testorig.jpg"))
    shutil.copy(photograph, tmp_path / "rose.jpg")
    messages = chat("<image>What is this?", "A red rose beside a path.")
    size = {"longest_edge": 640}  # Two tiles and the whole.
    run = Run(
        tmp_path,
        smolvlm,
        [{"messages": messages, "images": ["rose.jpg"]}],
        model={"precision": "fp32", "processor_args": {"size": size}},
        lora={},
        step_scheduler={"global_batch_size": 1, "max_steps": 1},
    )
    (example,) = read_rows(ftune("inspect", run.recipe, "--json").stdout)
    processor = AutoProcessor.from_pretrained(smolvlm, size=size)
    inputs = processed(processor, messages, [Image.open(photograph)])
    assert example["input_ids"] == inputs["input_ids"][0].tolist()[: len(example["input_ids"])]
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[0, : len(example["labels"])] = torch.tensor(example["labels"])
    with torch.no_grad():
        expected = peer.load(smolvlm)(**inputs, labels=labels).loss.item()
    print(f"first loss {run.train().metrics('loss')[0]}, in transformers {expected}")
    assert run.metrics("loss")[0] == pytest.approx(expected, rel=1e-4)


def test_the_shipped_recipe_learns_the_signals_and_peft_replies_alike(smolvlm, tmp_path):
    ftune("sft", RECIPE, "--model.name", smolvlm, "--output_dir", tmp_path, "--device=cpu")
    metrics = read_rows((tmp_path / "metrics.jsonl").read_text())
    accuracy = [metrics[0]["initial_val_exact_match"]]
    accuracy += [line["val_exact_match"] for line in metrics if "val_exact_match" in line]
    print(f"held-out accuracy {accuracy}")
    assert accuracy[0] <= 0.25 and accuracy[-1] >= 0.75

    rows = read_rows((RECIPE.parent / "data/pictures_quickstart_validation.jsonl").read_text())
    replies = read_rows((tmp_path / "val_replies.jsonl").read_text())[-len(rows) :]
    one_of_each = {row["completion"]: (row, own) for row, own in zip(rows, replies, strict=True)}
    reply = cards.run_code(tmp_path / "final")[1]["reply"]
    for row, own in one_of_each.values():
        pictures = [str(RECIPE.parent / "data" / name) for name in row["images"]]
        assert reply(row["prompt"].removeprefix("<image>"), pictures) == own["reply"]
