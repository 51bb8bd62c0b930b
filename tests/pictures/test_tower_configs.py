"""Which towers ftune takes, under which names, and what it says of the others."""

import json
import re
from math import prod
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from data.probed_model import chat
from pictures.seeing_models import MODELS, noise, seeing_model
from runs import Run, ftune
from stages.published import RELEASES, qwen_tower

PICTURE = {"messages": chat("<image>What?", "yes"), "images": ["a.png"]}
TEXT = {"messages": chat("What?", "no")}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FTUNE_CACHE", str(tmp_path / "cache"))


def one_step(folder, row=PICTURE, /, **sections):
    noise(40, 56).save(folder / "a.png")
    return Run(folder, folder / "model", [row], step_scheduler={"max_steps": 1}, **sections)


def change_config(model, vision, **whole):
    config = json.loads((model.folder / "config.json").read_text()) | whole
    config["vision_config"] |= vision
    (model.folder / "config.json").write_text(json.dumps(config))


def with_real_patches(folder, family, monkeypatch, **vision):
    settings = MODELS[family]["settings"] | {"patch_size": 16}
    monkeypatch.setitem(MODELS, family, MODELS[family] | {"settings": settings})
    return seeing_model(folder, family, vision={"patch_size": 16} | vision)


@pytest.mark.parametrize(("family", "taps"), [("qwen3_5", 0), ("qwen3_vl", 2)])
def test_qwens_tower_has_the_published_tensors(family, taps, tmp_path, monkeypatch):
    model = with_real_patches(tmp_path / "model", family, monkeypatch, num_position_embeddings=2304)
    weights = load_file(model.folder / "model.safetensors")
    weights = {name: weight for name, weight in weights.items() if ".visual." not in name}
    published = qwen_tower(SimpleNamespace(hidden_size=64), 3, 32, 48, taps)
    weights |= {name: torch.randn(shape) / 10 for name, shape in published.items()}
    save_file(weights, model.folder / "model.safetensors")
    trained = one_step(tmp_path, model={"unfreeze": ["visual"]}).train().weights()
    assert {name: list(trained[name].shape) for name in trained if ".visual." in name} == published


@pytest.mark.parametrize(
    ("name", "vision"),
    [
        ("Qwen3.5-4B", {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}),
        ("Qwen3.6-27B", {}),
        ("Qwen3-VL-8B", {}),
    ],
)
def test_a_releases_tower_has_its_published_count_of_weights(name, vision, tmp_path, monkeypatch):
    release = RELEASES[name]
    model = with_real_patches(tmp_path / "model", release.model_type, monkeypatch)
    (model.folder / "model.safetensors").unlink()
    config = {"model_type": release.model_type, "vision_config": vision}
    text = release.config | {"num_hidden_layers": 4, "vocab_size": 512, "intermediate_size": 64}
    text["layer_types"] = text.get("layer_types", ["full_attention"] * 4)[:4]
    config["text_config"] = text | {"model_type": release.text_type, "eos_token_id": 3}
    config["tie_word_embeddings"] = release.config["tie_word_embeddings"]
    (model.folder / "config.json").write_text(json.dumps(config))
    shapes = release.shapes(text)
    count = sum(prod(shape) for name, shape in shapes.items() if not name.startswith("mtp."))
    run = one_step(tmp_path, model={"precision": "bf16", "random_weights": True}, lora={})
    plan = ftune("plan", run.recipe).stdout.replace(",", "")
    adapters, whole = map(int, re.search(r"(\d+) of (\d+) weights", plan).groups())
    assert whole - adapters == count


@pytest.mark.parametrize("root", ["vision_tower.vision_model.", "model.vision_tower.vision_model."])
def test_gemma_3_is_read_in_each_spelling_and_written_as_published(root, tmp_path):
    model = seeing_model(tmp_path / "model", "gemma3")
    run = one_step(tmp_path, model={"unfreeze": ["vision_tower"]})
    loss = run.train().metrics("loss")
    file = model.folder / "model.safetensors"
    spelling = r"^(model\.)?vision_tower\.(vision_model\.)?"
    weights = {re.sub(spelling, root, name): weight for name, weight in load_file(file).items()}
    save_file(weights | {root + "head.probe": torch.ones(1, 1, 32)}, file)
    assert run.train("--overwrite").metrics("loss") == loss
    written = {name for name in run.weights() if "language_model" not in name}
    assert {name for name in written if not name.startswith("vision_tower.vision_model.")} == {
        "multi_modal_projector.mm_input_projection_weight",
        "multi_modal_projector.mm_soft_emb_norm.weight",
    }
    assert "vision_tower.vision_model.head.probe" in written


@pytest.mark.parametrize(
    ("family", "vision", "whole", "message"),
    [
        ("qwen3_5", {"hidden_act": "relu"}, {}, 'hidden_act is "relu"'),
        ("qwen3_5", {"num_heads": 3}, {}, "expected a multiple of 12"),
        ("qwen3_5", {"spatial_merge_size": 0}, {}, "spatial_merge_size is 0"),
        ("qwen3_5", {"spatial_merge_size": 4}, {}, "tokens for a square"),
        ("qwen3_5", {"patch_size": 8}, {}, "gives 96 values for a patch"),
        ("qwen3_vl", {"deepstack_visual_indexes": [1, 3]}, {}, "numbers of the tower's blocks"),
        ("gemma3", {}, {"mm_tokens_per_image": 256}, "mm_tokens_per_image is 256"),
        ("gemma3", {"attention_dropout": 0.1}, {}, "no attention dropout"),
        ("gemma4", {"position_embedding_size": 16}, {}, "has room for 16"),
        ("idefics3", {}, {"scale_factor": 3}, "scale_factor is 3"),
    ],
)
def test_an_odd_tower_stops_only_a_run_with_pictures(family, vision, whole, message, tmp_path):
    change_config(seeing_model(tmp_path / "model", family), vision, **whole)
    assert message in one_step(tmp_path, lora={}).train(status=2).log
    one_step(tmp_path, TEXT, lora={}).train("--overwrite")


def test_gemma_4_without_an_encoder_is_refused_by_name(tmp_path):
    model = seeing_model(tmp_path / "model", "gemma4")
    text = json.loads((model.folder / "config.json").read_text())["text_config"]
    text["model_type"] = "gemma4_unified_text"
    change_config(model, {}, model_type="gemma4_unified", text_config=text)
    assert "gemma4_unified" in one_step(tmp_path, lora={}).train(status=2).log


@pytest.mark.parametrize(
    ("row", "sections", "message"),
    [
        (PICTURE, {"lora": {"targets": ["qkv"]}}, "lm_head, visual."),
        (PICTURE, {"lora": {"targets": ["visual.qkv"]}}, "visual.*.qkv"),
        (PICTURE, {"lora": {"targets": ["visual.pos_embed"]}}, "which takes no adapter"),
        (PICTURE, {"model": {"unfreeze": ["merger"]}}, "expected any of visual."),
        (PICTURE, {"model": {"unfreeze": ["visual"]}, "lora": {}}, "or lora.also_train"),
        (TEXT, {"model": {"unfreeze": ["visual"]}}, "no training row has a picture"),
    ],
)
def test_a_name_that_trains_nothing_is_refused(row, sections, message, tmp_path):
    seeing_model(tmp_path / "model", "qwen3_5")
    assert message in one_step(tmp_path, row, **sections).train(status=2).log


@pytest.mark.parametrize("targets", [["*"], ["*_proj"], ["q_proj"]])
def test_names_of_the_text_model_leave_the_tower_alone(targets, tmp_path):
    seeing_model(tmp_path / "model", "idefics3")
    run = one_step(tmp_path, lora={"targets": targets}).train()
    assert not [name for name in run.weights() if "vision_model" in name or "connector" in name]
    assert re.search("no adapter on .*the vision tower", run.log)
