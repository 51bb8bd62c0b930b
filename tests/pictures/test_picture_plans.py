"""The memory plan with pictures, at real models' shapes and without their weights."""

import json
import os
import re

import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from data.probed_model import chat
from pictures.seeing_models import MODELS, noise, seeing_model
from runs import Run, ftune, write_rows

MIB = 2**20


def decoder(layers, width, inner, heads, kv_heads, head_size, vocabulary):
    names = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
    names += ["num_key_value_heads", "head_dim", "vocab_size"]
    sizes = [layers, width, inner, heads, kv_heads, head_size, vocabulary]
    return dict(zip(names, sizes, strict=True))


QWEN_PICTURES = {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
SIGLIP |= {"num_hidden_layers": 27, "patch_size": 14}
# Qwen3.5-4B, Qwen3-VL-8B, Gemma 3 4B, Gemma 4 E2B and SmolVLM 2.2B, where they aren't the defaults.
SHAPES = {
    "qwen3_5": {
        "text": decoder(32, 2560, 9216, 16, 4, 256, 248_320),
        "vision": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
        | {"out_hidden_size": 2560},
        "config": {"tie_word_embeddings": True},
        "images": QWEN_PICTURES,
    },
    "qwen3_vl": {
        "text": decoder(36, 4096, 12_288, 32, 8, 128, 151_936),
        "vision": {"out_hidden_size": 4096},
        "images": QWEN_PICTURES,
    },
    "gemma3": {
        "text": decoder(34, 2560, 10_240, 8, 4, 256, 262_208),
        "vision": SIGLIP | {"image_size": 896, "vision_use_head": False},
        "images": {"size": {"height": 896, "width": 896}},
        "processor": {"image_seq_length": 256},
    },
    "gemma4": {"text": {}, "vision": {}, "images": {"patch_size": 16, "max_soft_tokens": 1120}},
    "idefics3": {
        "text": decoder(24, 2048, 8192, 32, 32, 64, 49_280) | {"model_type": "llama"},
        "vision": SIGLIP | {"image_size": 384},
        "config": {"scale_factor": 3},
        "images": {"size": {"longest_edge": 1536}, "max_image_size": {"longest_edge": 384}},
        "processor": {"image_seq_len": 81},
    },
}
TEXT = {"messages": chat("What?", "no")}


def showing(name):
    return {"messages": chat("<image>What?", "yes"), "images": [name]}


def shaped(folder, family, side=896, text=None, **sections):
    """LoRA on one large picture, one small one and some text. The model has no weights."""
    shape, model = SHAPES[family], folder / "model"
    folder.mkdir(exist_ok=True)
    seeing_model(model, family)
    (model / "model.safetensors").unlink()
    small = json.loads((model / "config.json").read_text())
    AutoConfig.for_model(
        family,
        text_config=shape["text"] | (text or {}),
        vision_config=shape["vision"],
        **{key: small[key] for key in MODELS[family]["ids"] if key} | shape.get("config", {}),
    ).save_pretrained(model)
    processor = json.loads((model / "processor_config.json").read_text())
    processor["image_processor"] |= shape["images"]
    (model / "processor_config.json").write_text(json.dumps(processor | shape.get("processor", {})))
    Image.new("1", (side, side)).save(folder / "large.png")
    noise(256, 320).save(folder / "small.png")
    defaults = {
        "device": "cuda",
        "model": {"max_seq_length": 32_768},
        "lora": {},
        "step_scheduler": {"global_batch_size": 3, "max_steps": 1},
        "memory": {"budget": "80GiB", "host_budget": "120GiB"},
    }
    rows = [showing("large.png"), showing("small.png"), TEXT]
    return Run(folder, model, rows, **defaults | sections)


def plan(run, *words):
    return json.loads(ftune("plan", run.recipe, "--json", *words).stdout)


def weights_outside_the_decoder(folder):
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    return sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if not re.search("language_model|text_model|lm_head", name)
    )


@pytest.mark.without_gpu
@pytest.mark.parametrize("family", SHAPES)
def test_the_tower_is_in_the_plan_only_with_pictures(family, tmp_path):
    run = shaped(tmp_path, family)
    seeing = plan(run)
    tower = seeing["pictures"]["tower_bytes"]
    assert tower == pytest.approx(2 * weights_outside_the_decoder(tmp_path / "model"), rel=0.01)
    assert seeing["host"]["decoded_pictures"] > 0
    assert seeing["host_peak_bytes"] == sum(seeing["host"].values())

    write_rows(run.data, [TEXT] * 3)
    blind = plan(run)
    assert "pictures" not in blind
    assert seeing["parts"]["weights"] - blind["parts"]["weights"] == tower
    assert seeing["parts"]["training_state"] == blind["parts"]["training_state"]


@pytest.mark.without_gpu
def test_a_trained_tower_takes_more_memory_and_more_of_the_work(tmp_path):
    run = shaped(tmp_path, "qwen3_5")
    line = "Pictures: views of up to 802,816 pixels; the frozen tower has "
    assert line in ftune("plan", run.recipe).stdout
    frozen = plan(run, "--lora.targets=[up_proj]")
    trained = plan(run, "--lora.targets=[up_proj]", "--lora.also_train=[visual]")
    assert trained["pictures"]["tower_is_trained"]
    # In fp32: a master, a gradient and two moments for each weight of two bytes.
    more = trained["parts"]["training_state"] - frozen["parts"]["training_state"]
    assert more == pytest.approx(8 * frozen["pictures"]["tower_bytes"], rel=0.01)
    assert 0.1 < frozen["pictures"]["tower_share"] < 0.2 < trained["pictures"]["tower_share"]


@pytest.mark.without_gpu
def test_a_picture_that_is_only_validated_has_its_room(tmp_path):
    held_out = write_rows(tmp_path / "validation.jsonl", [showing("large.png")])
    run = shaped(tmp_path, "qwen3_5", validation_dataset={"path": str(held_out)})
    write_rows(run.data, [TEXT] * 3)
    pictures = plan(run)["pictures"]
    assert (pictures["largest_view_pixels"], pictures["tower_share"]) == (896**2, 0)
    refusal = ftune("plan", run.recipe, "--lora.targets=[up_proj,visual]", status=2).stderr
    assert "no training row has a picture" in refusal


@pytest.mark.without_gpu
@pytest.mark.parametrize(
    ("family", "key"),
    [("qwen3_vl", "max_pixels"), ("gemma4", "max_soft_tokens"), ("idefics3", "longest_edge")],
)
def test_the_pictures_that_are_said_to_fit_do(family, key, tmp_path, monkeypatch):
    monkeypatch.setenv("FTUNE_ON_HOST", "nothing")
    run = shaped(tmp_path, family, side=4096)
    hopeless = ftune("plan", run.recipe, "--memory.budget=2GiB", status=2).stderr
    need = float(re.search(r"needs at least ([\d.]+) GiB", hopeless)[1])
    near = int(need * 1024) - 100
    refusal = ftune("plan", run.recipe, f"--memory.budget={near}MiB", status=2).stderr
    least = near + float(re.search(r"which is ([\d.]+) MiB too little", refusal)[1])
    budget = f"--memory.budget={int(least) - 16}MiB"
    refusal = ftune("plan", run.recipe, budget, status=2).stderr
    assert "max_seq_length" not in refusal
    (settings,) = re.findall(rf"model\.processor_args: (\{{[^;]*{key}[^;]*\}})", refusal)
    assert plan(run, budget, f"--model.processor_args={settings}")["peak_bytes"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("trains_tower", [False, True])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4"])
def test_a_run_stays_within_its_plan(family, trains_tower, tmp_path):
    """The tower has its real size, and so takes far more than the decoder."""
    small = {"num_hidden_layers": 6, "intermediate_size": 512, "vocab_size": 1024}
    small |= {"vocab_size_per_layer_input": 1024}
    run = shaped(
        tmp_path,
        family,
        side=1536,
        text=small,
        model={"random_weights": True},
        lora={"targets": ["up_proj", *[MODELS[family]["tower"]] * trains_tower]},
        memory={"budget": "6GiB"},
    )
    planned = plan(run)
    process = run.start()
    log = process.stderr.read()
    _, status, resources = os.wait4(process.pid, 0)
    assert status == 0, log
    for_tensors = planned["peak_bytes"] - planned["parts"]["runtime"]
    assert 0.9 * for_tensors <= max(run.metrics("peak_memory_bytes")) <= for_tensors + 128 * MIB
    assert 1024 * resources.ru_maxrss <= planned["host_peak_bytes"]
