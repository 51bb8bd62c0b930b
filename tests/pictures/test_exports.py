"""What a run on pictures leaves, in transformers and PEFT, and as ftune's next input."""

import functools
import json
import os
import re
import shutil
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig

import cards
import peer
from data.probed_model import chat
from pictures.seeing_models import FAMILIES, MODELS, noise, processed, seeing_model
from runs import DEVICES, Run, ftune, read_rows, reseal, write_rows

WITH_PEERS = os.environ | {"FTUNE_PYTHON": sys.executable}
MESSAGES = chat("<image>What?", "yes")
PICTURE = noise(40, 56)
PROJECTORS = {
    "qwen3_5": "visual.merger",
    "qwen3_vl": "visual.merger",
    "gemma3": "multi_modal_projector",
    "gemma4": "embed_vision",
    "gemma4_small": "embed_vision",
    "idefics3": "connector",
}
SIZES = {
    "qwen3_5": {"max_pixels": 1536},
    "qwen3_vl": {"size": {"longest_edge": 1536}},
    "gemma4": {"max_soft_tokens": 140},
    "idefics3": {"size": {"longest_edge": 64}},
}


@functools.cache
def examples_of(recipe):
    return read_rows(ftune("inspect", recipe, "--json").stdout)


class Case:
    """A random model, and runs of it on one row, whose loss each program can tell."""

    def __init__(self, folder, family, **settings):
        self.family, self.tower, self.projector = (
            family,
            MODELS[family]["tower"],
            PROJECTORS[family],
        )
        self.model = folder / "model"
        self.model.mkdir()
        if family == "gemma4":  # With room for its SIZES.
            settings.setdefault("vision", {"position_embedding_size": 512})
        seeing_model(self.model, family, **settings)

    def run(self, folder, start=None, pictures=True, **sections):
        messages = MESSAGES if pictures else chat("What?", "yes")
        rows = [{"messages": messages} | ({"images": ["a.png"]} if pictures else {})]
        sizes = {} if start else {"processor_args": SIZES.get(self.family, {})}
        sections["model"] = {"precision": "fp32"} | sizes | sections.get("model", {})
        steps = {"global_batch_size": 1, "max_steps": 2}
        own = {"optimizer": {"lr": 3e-3}, "step_scheduler": steps}
        own["validation_dataset"] = {"path": str(folder / "train.jsonl")}
        run = Run(folder, start or self.model, rows, **own | sections)
        PICTURE.save(folder / "a.png")
        return run

    def loss_in_ftune(self, result, scratch):
        """As a later stage finds it before its first step."""
        run = self.run(scratch / "next", result)
        return run.train("--overwrite", "--step_scheduler.max_steps=1").metrics("loss")[0]

    def loss_in_peer(self, result, run, model=None):
        (example,) = examples_of(run.recipe)
        inputs = processed(AutoProcessor.from_pretrained(result), MESSAGES, [PICTURE])
        labels = torch.full_like(inputs["input_ids"], -100)
        labels[0, : len(example["labels"])] = torch.tensor(example["labels"])
        assert inputs["input_ids"][0].tolist()[: len(example["labels"])] == example["input_ids"]
        is_adapter = (result / "adapter_config.json").exists()
        model = model or (peer.load(self.model, result) if is_adapter else peer.load(result))
        with torch.no_grad():
            return model.eval()(**inputs, labels=labels).loss.item()


def trained_loss(run):
    loss = run.metrics("val_loss")[-1]
    assert loss != pytest.approx(run.metrics("loss")[0], rel=1e-3)
    return pytest.approx(loss, rel=2e-5)


def merged(result, to):
    ftune("export", "--ckpt", result, "--merge", "--to", to)
    return to


@pytest.fixture(scope="module", params=PROJECTORS)
def case(request, tmp_path_factory):
    return Case(tmp_path_factory.mktemp("case"), request.param)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


ADAPTERS = {
    "decoder": lambda case: {},
    "tower": lambda case: {"targets": [case.tower]},
    "both-and-projector": lambda case: {
        "targets": ["up_proj", case.tower],
        "also_train": [case.projector],
    },
    "whole-tower": lambda case: {"also_train": [case.tower, case.projector]},
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_and_its_merges_are_the_trained_model_everywhere(case, kind, tmp_path):
    run = case.run(tmp_path / "first", lora=ADAPTERS[kind](case)).train()
    alone = shutil.copytree(run.final, tmp_path / "alone")  # Without the run, it has no probe.
    for result in (alone, merged(run.path, tmp_path / "a"), merged(alone, tmp_path / "b")):
        assert case.loss_in_peer(result, run) == trained_loss(run)
    for result in (alone, tmp_path / "a"):
        assert case.loss_in_ftune(result, tmp_path) == trained_loss(run)


@pytest.mark.parametrize("unfreezes", [False, True])
def test_so_is_a_model_whose_weights_were_all_trained(case, unfreezes, tmp_path):
    model = {"unfreeze": [case.projector]} if unfreezes else {}
    run = case.run(tmp_path / "first", model=model).train()
    ftune("export", "--ckpt", run.checkpoint(2), "--to", tmp_path / "export")
    for result in (run.final, tmp_path / "export"):
        assert case.loss_in_peer(result, run) == trained_loss(run)
    assert case.loss_in_ftune(run.final, tmp_path) == trained_loss(run)


def test_a_frozen_tower_is_not_rounded_to_the_runs_precision(qwen, tmp_path):
    exported = qwen.run(tmp_path, model={"precision": "bf16"}).train().weights()
    base = load_file(qwen.model / "model.safetensors")
    assert exported.keys() == base.keys()
    assert all(exported[name].equal(base[name]) for name in base if "visual" in name)


def test_a_stage_without_pictures_keeps_what_the_tower_has_learnt(case, tmp_path):
    first = case.run(tmp_path / "first", lora=ADAPTERS["both-and-projector"](case)).train()
    second = case.run(tmp_path / "second", first.final, pictures=False).train()
    before, after = first.weights(), second.weights()
    assert before.keys() == after.keys()
    assert all(
        after[name].equal(before[name]) != ("language" in name or "text" in name) for name in before
    )
    expected = case.loss_in_peer(second.final, first)
    assert case.loss_in_ftune(second.final, tmp_path) == pytest.approx(expected, rel=2e-5)
    assert json.loads((second.final / "ftune_settings.json").read_text())["trained_tower"]


def test_an_adapter_that_peft_made_runs_with_its_tower(case, tmp_path):
    model = peer.load(case.model)
    saved = [case.tower] if case.family == "gemma4_small" else [case.projector.split(".")[-1]]
    config = LoraConfig(
        target_modules="all-linear",
        exclude_modules=["router.proj"],
        modules_to_save=saved,
        init_lora_weights=False,
    )
    adapted = get_peft_model(model, config)
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name:
            weight.data *= 1.1
    adapted.save_pretrained(tmp_path / "adapter")
    run = case.run(tmp_path / "next", tmp_path / "adapter").train()
    expected = case.loss_in_peer(case.model, run, adapted)
    assert run.metrics("loss")[0] == pytest.approx(expected, rel=2e-5)
    assert case.loss_in_peer(run.final, run) == trained_loss(run)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cards_code_replies_as_generate_does(family, tmp_path):
    case = Case(tmp_path, family)
    lora = ADAPTERS["both-and-projector"](case)
    run = case.run(tmp_path / "first", lora=lora, dataset={"system_prompt": "Look."}).train()
    assert "pipeline_tag: image-text-to-text" in (run.final / "README.md").read_text()
    picture = tmp_path / "first/a.png"
    asking = ["--input", run.data, "--max_new_tokens=6", "--device=cpu"]
    card = run.final / "README.md"
    card.write_text(card.read_text().replace("max_new_tokens=256", "max_new_tokens=6"))
    reply = cards.run_code(run.final)[1]["reply"]
    (expected,) = read_rows(ftune("generate", "--ckpt", run.final, *asking).stdout)
    assert reply("What?", [str(picture)]) == expected["reply"]


@pytest.mark.parametrize("column", ["image", "shot"])
def test_a_pattern_places_the_pictures_of_generate_and_of_the_card(column, tmp_path):
    model = Case(tmp_path, "qwen3_vl").model
    picture = tmp_path / "a.png"
    PICTURE.save(picture)
    row = {column: str(picture), "question": "What?", "completion": "yes"}
    dataset = {
        "prompt_pattern": f"Look: {{{column}}} Q: {{question}}",
        "columns": {"images": column},
    }
    steps = {"global_batch_size": 1, "max_steps": 1}
    run = Run(tmp_path / "run", model, [row], dataset=dataset, step_scheduler=steps).train()
    words = ["generate", "--ckpt", run.final, "--max_new_tokens=12", "--device=cpu"]
    (expected,) = read_rows(
        ftune(*words, "--input", write_rows(tmp_path / "in.jsonl", [row])).stdout
    )

    printed = ftune(*words, "--image", picture, "--prompt", "What?").stdout
    unescaped = re.sub(r"\\x(..)", lambda code: chr(int(code[1], 16)), printed)
    assert unescaped == expected["reply"] + "\n"
    card = run.final / "README.md"
    card.write_text(card.read_text().replace("max_new_tokens=256", "max_new_tokens=12"))
    assert cards.run_code(run.final)[1]["reply"]("What?", [str(picture)]) == expected["reply"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_verify_passes_a_run_that_trained_only_the_tower(family, device, tmp_path):
    case = Case(tmp_path, family)
    lora = {"targets": [case.tower], "also_train": [case.projector]}
    run = case.run(tmp_path / "first", lora=lora, verify={}, device=device, optimizer={"lr": 2e-2})
    checks = run.train(env=WITH_PEERS).checks()
    assert [check["result"] for check in checks.values()] == ["passed"] * 3, checks


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora", [{}, False], ids=["lora", "full"])
def test_a_run_in_bf16_on_random_weights_reloads_to_the_bit(case, lora, device, tmp_path):
    model = {"precision": "bf16", "random_weights": True}
    run = case.run(tmp_path, model=model, lora=lora, device=device).train()
    assert run.checks()["reload"]["value"] == 0


def test_verify_finds_a_tower_that_is_not_the_runs(qwen, tmp_path):
    run = qwen.run(tmp_path, lora={"targets": ["up_proj", "visual"]}).train()
    file = run.checkpoint(2) / "adapter_model.safetensors"
    weights = load_file(file)
    lost = {name: 0 * weights[name] for name in weights if "visual" in name}
    save_file(weights | lost, file)
    reseal(run.checkpoint(2))
    words = ["--ckpt", run.checkpoint(2), "--json", "--verify.no_check_resume=true"]
    checks = json.loads(ftune("verify", *words, status=3, env=WITH_PEERS).stdout)
    assert checks["reload"]["result"] == "failed"


def in_whole_blocks(folder, family):
    """With AVX-512, bitsandbytes misreads rows that are not whole blocks of 64."""
    vision = {"hidden_size": 64, "intermediate_size": 64}
    return Case(folder, family, text={"intermediate_size": 128}, vision=vision)


def test_qlora_leaves_the_tower_unquantized(tmp_path):
    case = in_whole_blocks(tmp_path, "gemma3")
    run = case.run(tmp_path / "first", lora={}, model={"quantization": "nf4"}, verify={})
    assert run.train(env=WITH_PEERS).checks()["transformers"]["untrained_kl"] < 1e-6
    base = peer.load(case.model).state_dict()
    for name, weight in peer.load(merged(run.path, tmp_path / "merged")).state_dict().items():
        assert weight.equal(base[name]) or "language_model" in name or name == "lm_head.weight"
    card = (run.final / "README.md").read_text()
    assert 'llm_int8_skip_modules=["model.vision_tower", "model.multi_modal_projector"' in card


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_tower_that_is_stored_in_four_bits_is_run_and_trained(family, tmp_path):
    case = in_whole_blocks(tmp_path, family)
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = AutoModelForImageTextToText.from_pretrained(
        case.model, quantization_config=bits, device_map="cpu"
    )
    packed.save_pretrained(case.model)
    assert any(case.tower in name and "absmax" in name for name in packed.state_dict())
    run = case.run(tmp_path / "first", lora=ADAPTERS["both-and-projector"](case)).train()
    expected = case.loss_in_peer(run.final, run, packed.dequantize(torch.float32))
    assert run.metrics("loss")[0] == pytest.approx(expected, rel=2e-5)
    in_bf16 = case.loss_in_peer(merged(run.path, tmp_path / "merged"), run)
    assert in_bf16 == pytest.approx(run.metrics("val_loss")[-1], rel=1e-2)


def test_gguf_says_that_it_has_no_tower_and_refuses_a_trained_one(qwen, tmp_path):
    frozen = qwen.run(tmp_path / "frozen", lora={}).train()
    assert "--mmproj" in ftune("export", "--ckpt", frozen.path, "--to", tmp_path / "a.gguf").stderr

    run = qwen.run(tmp_path / "trained", lora={"also_train": [qwen.projector]}).train()
    assert "can't be exported as a GGUF file" in run.log
    for result in (run.path, merged(run.path, tmp_path / "merged")):
        refusal = ftune("export", "--ckpt", result, "--to", tmp_path / "b.gguf", status=2).stderr
        assert "tower or projector was trained" in refusal
    assert not (tmp_path / "b.gguf").exists()
