"""Adapters and configs that other tools wrote load, train and merge as they do in PEFT."""

import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig

import peer
from data.small_model import PLAIN_TEMPLATE, make_model
from ranks import layout
from runs import Run, ftune, logits, read_rows, token_rows

ROWS = token_rows(6, peer.VOCABULARY)
IDS = ROWS[0]["input_ids"]
TABLES = ["embed_tokens", "lm_head"]
UNTIED = {"tie_word_embeddings": False}
# The family and its settings, the adapter's config, and how many tokens it adds.
NORMS = ["input_layernorm", "post_attention_layernorm"]
ADAPTERS = {
    "patterns": (
        "llama",
        {},
        {
            "target_modules": "all-linear",
            "rank_pattern": {".*1.self_attn.k_proj": 7, "[kv]_proj": 2, "up_proj": 3},
            "alpha_pattern": {r"^model\.layers\.0\..*_proj": 5},
            "use_rslora": True,
        },
        0,
    ),
    "experts": ("qwen3_moe", {}, {"target_modules": ["gate_proj", "up_proj", "down_proj"]}, 0),
    "head": ("llama", UNTIED, {"target_modules": ["q_proj", "lm_head"]}, 0),
    "tied-head-alone": ("llama", {}, {"target_modules": ["lm_head"]}, 0),
    "resized": ("llama", UNTIED, {}, 5),
    "resized-and-tied": ("llama", {}, {"target_modules": ["q_proj", "lm_head"]}, 5),
    "resized-and-trained": ("llama", {}, {"modules_to_save": TABLES}, 5),
    "resized-and-half-trained": ("llama", {}, {"modules_to_save": TABLES[:1]}, 5),
    "norms": ("llama", {}, {"modules_to_save": NORMS, "bias": "all"}, 0),
    "vision": ("gemma3", {}, {"target_modules": ["q_proj", "fc1"], "rank_pattern": {"fc1": 2}}, 0),
    "projector": (
        "mistral3",
        {},
        {"target_modules": ["v_proj"], "modules_to_save": ["multi_modal_projector"]},
        0,
    ),
}


def load_base(model, added=0):
    base = peer.load(model)
    if added:
        base.resize_token_embeddings(peer.VOCABULARY + added, mean_resizing=False)
    return base


def save_adapter(base, folder, **settings):
    adapted = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
    adapted.save_pretrained(folder)
    return adapted


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_same_logits(folder, expected, scratch):
    actual = logits(folder, IDS, scratch)
    torch.testing.assert_close(actual, peer.logits(expected, IDS), atol=1e-4, rtol=0)


def two_steps(folder, adapter):
    sections = {"step_scheduler": {"global_batch_size": 3}, "optimizer": {"lr": 2e-3}}
    return Run(folder, adapter, ROWS, dataset={"shuffle": False}, **sections)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_loads_trains_and_merges_as_in_peft(name, tmp_path):
    family, settings, config, added = ADAPTERS[name]
    model = peer.save_random_model(tmp_path / "model", family, **settings)
    expected = save_adapter(load_base(model, added), tmp_path / "adapter", **config)
    assert_same_logits(tmp_path / "adapter", expected, tmp_path)

    losses, norms = peer.train(expected, peer.in_batches(ROWS, 3), 2e-3)
    run = two_steps(tmp_path, tmp_path / "adapter").train()
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)
    assert run.metrics("grad_norm") == pytest.approx(norms, rel=1e-4)
    exported = PeftModel.from_pretrained(load_base(model, added), run.final)
    assert_same_logits(run.final, exported, tmp_path)

    ftune("export", "--ckpt", run.path, "--merge", "--to", tmp_path / "merged")
    merged = peer.load(tmp_path / "merged")
    assert_same_logits(run.final, merged, tmp_path)
    for key, weight in expected.merge_and_unload().state_dict().items():
        if "vision_tower" in key or "projector" in key:
            torch.testing.assert_close(merged.state_dict()[key], weight)


def test_peft_before_0_22_saved_modules_by_the_tail_of_a_word(tmp_path):
    model = peer.save_random_model(tmp_path / "model")
    expected = save_adapter(load_base(model), tmp_path / "adapter", modules_to_save=NORMS)
    edit_json(tmp_path / "adapter/adapter_config.json", modules_to_save=["layernorm"])
    assert_same_logits(tmp_path / "adapter", expected, tmp_path)


def test_an_adapter_on_a_resized_head_verifies_shards_and_decodes(tmp_path):
    model = peer.save_random_model(tmp_path / "model")
    adapter = tmp_path / "adapter"
    tokenizer = make_model(adapter, template=None).peer
    (adapter / "config.json").unlink()
    base = load_base(model, len(tokenizer) - peer.VOCABULARY)
    expected = save_adapter(base, adapter, target_modules=["q_proj", "lm_head"])
    prompt = tokenizer("hello", return_tensors="pt")["input_ids"]
    ids = expected.generate(input_ids=prompt, max_new_tokens=6, do_sample=False)
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"prompt": "hello"}\n')
    answer = ftune("generate", "--model", adapter, "--input", rows, "--max_new_tokens=6").stdout
    assert json.loads(answer)["reply"] == tokenizer.decode(ids[0, prompt.shape[1] :])

    run = two_steps(tmp_path, adapter).train("--verify.kl_threshold=0")
    assert {check["result"] for check in run.checks().values()} == {"passed"}
    alone = run.metrics("grad_norm")
    run.train("--overwrite", *layout(2, "shard"))
    assert run.metrics("grad_norm") == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("beside", ["config", "merged", "base"])
def test_what_lies_beside_an_adapter_does_not_hide_it(beside, model, tmp_path):
    adapter = tmp_path / "adapter"
    expected = save_adapter(peer.load(model), adapter)
    edit_json(adapter / "adapter_config.json", trained_with="a tool", init_lora_weights="eva")
    if beside == "merged":
        copy.deepcopy(expected).merge_and_unload().save_pretrained(adapter)
    else:
        shutil.copy(model / "config.json", adapter)
    if beside == "base":
        shutil.copy(model / "model.safetensors", adapter)
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    assert_same_logits(adapter, expected, tmp_path)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_own_template_needs_no_tokenizer_beside_it(file, tmp_path):
    vocabulary = len(make_model(tmp_path / "model").peer)
    model = peer.save_random_model(tmp_path / "model", vocab_size=vocabulary)
    adapter = tmp_path / "adapter"
    save_adapter(peer.load(model), adapter)
    template = PLAIN_TEMPLATE.replace("{{ message.content }}", "{{ message.content }}</s>")
    as_config = json.dumps({"chat_template": template})
    (adapter / file).write_text(template if file.endswith(".jinja") else as_config)
    run = Run(tmp_path, adapter, [{"prompt": "a", "completion": "b"}])
    (example,) = read_rows(ftune("inspect", run.recipe, "--json").stdout)
    assert AutoTokenizer.from_pretrained(model).decode(example["input_ids"]).startswith("user:\na")
    ftune("export", "--ckpt", adapter, "--merge", "--to", tmp_path / "merged")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == template


def test_an_adapter_without_a_tokenizer_is_exported_with_its_bases(tmp_path):
    tokenizer = make_model(tmp_path / "model").peer
    model = peer.save_random_model(tmp_path / "model", vocab_size=len(tokenizer))
    save_adapter(peer.load(model), tmp_path / "adapter")
    ftune("export", "--ckpt", tmp_path / "adapter", "--to", tmp_path / "exported")
    exported = AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert exported.chat_template == tokenizer.chat_template
    assert exported.encode("one two") == tokenizer.encode("one two")


@pytest.mark.parametrize(
    ("settings", "changes", "words"),
    [
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, "no LoRA on the embedding"),
        ({"bias": "all"}, {}, 'bias is "all"'),
        ({}, {"use_newest_variant": True}, "use_newest_variant is true"),
        ({}, {"newest_config": {"a": 1}, "peft_version": "1.0.0"}, "newest_config is"),
        ({}, {"rank_pattern": {"q_proj": 2}}, "has the shape [4, 64]"),
        ({}, {"alpha_pattern": {"(": 2}}, "can't read this pattern"),
    ],
)
def test_what_would_give_other_results_is_refused(settings, changes, words, tmp_path):
    model = peer.save_random_model(tmp_path / "model", "qwen2")
    save_adapter(peer.load(model), tmp_path / "adapter", **settings)
    edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    assert words in two_steps(tmp_path, tmp_path / "adapter").train(status=2).log


def test_an_adapter_on_a_router_is_refused_by_that_name(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "gemma4")
    save_adapter(peer.load(model), tmp_path / "adapter", target_modules="all-linear")
    log = two_steps(tmp_path, tmp_path / "adapter").train(status=2).log
    assert "layers.0.router.proj, which ftune doesn't run. Merge this adapter with PEFT" in log


def test_a_vision_tower_in_four_bits_is_merged(tmp_path):
    # With AVX-512, bitsandbytes misreads rows that are not whole blocks of 64.
    vision = peer.VISION | {"hidden_size": 64, "intermediate_size": 64}
    model = peer.save_random_model(tmp_path / "model", "gemma3", vision_config=vision)
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = AutoModelForImageTextToText.from_pretrained(
        model, quantization_config=bits, device_map="cpu"
    )
    packed.save_pretrained(tmp_path / "packed")
    stored = load_file(tmp_path / "packed/model.safetensors")
    assert any("vision_tower" in name and "absmax" in name for name in stored)

    run = Run(tmp_path, tmp_path / "packed", ROWS, lora={}).train()
    ftune("export", "--ckpt", run.path, "--merge", "--to", tmp_path / "merged")
    merged = peer.load(tmp_path / "merged").state_dict()
    for key, weight in packed.dequantize(torch.float32).state_dict().items():
        if "vision_tower" in key:
            torch.testing.assert_close(merged[key].bfloat16(), weight.bfloat16())


def test_a_config_may_hold_infinity_beside_a_tokenizer(tmp_path):
    vocabulary = len(make_model(tmp_path / "model").peer)
    model = peer.save_random_model(tmp_path / "model", "nemotron_h", vocab_size=vocabulary)
    edit_json(model / "config.json", time_step_limit=[0.0, float("inf")], note='"Infinity"')
    run = Run(tmp_path, model, [{"prompt": "a", "completion": "b"}]).train()
    config = peer.load(run.final).config
    assert config.time_step_limit[1] > 1e38 and config.note == '"Infinity"'
