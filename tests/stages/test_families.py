"""Every family computes and trains as transformers, PEFT and torch's AdamW do."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import peer
from runs import DEVICES, Run, ftune, logits, token_rows

IDS = token_rows(1, peer.VOCABULARY, seed=5, longest=60)[0]["input_ids"]
ROWS = token_rows(15, peer.VOCABULARY)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def assert_same_logits(folder, expected, scratch, device="cpu"):
    actual = logits(folder, IDS, scratch, device)
    torch.testing.assert_close(actual, peer.logits(expected, IDS), atol=1e-4, rtol=0)


def five_steps(folder, model, device="cpu", **sections):
    return Run(
        folder,
        model,
        ROWS,
        device=device,
        model={"precision": "fp32"},
        dataset={"shuffle": False},
        step_scheduler={"global_batch_size": 3},
        optimizer={"lr": 2e-3, "weight_decay": 0.5},
        **sections,
    )


def assert_trains_like_peer(run, model):
    """Trains both, and returns the peer's model."""
    adapter = None
    if "\nlora:" in run.recipe.read_text():
        # A warm-up's first update has a rate of 0, so this gives the initial adapter.
        adapter = run.path.with_name("untrained") / "final"
        warm_up = ["--step_scheduler.max_steps=1", "--lr_scheduler.warmup_steps=1"]
        run.train(*warm_up, f"--output_dir={adapter.parent}")
    expected = peer.load(model, adapter, trainable=True)
    losses, norms = peer.train(expected, peer.in_batches(ROWS, 3), 2e-3, weight_decay=0.5)
    run.train()
    assert run.metrics("loss") == pytest.approx(losses, rel=1e-4)
    assert run.metrics("grad_norm") == pytest.approx(norms, rel=1e-4)
    return expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", peer.FAMILIES)
def test_logits(family, device, tmp_path):
    assert len(IDS) > 32  # Past every window, and past the length that RoPE is scaled from.
    model = peer.save_random_model(tmp_path / "model", family, shard_size="100KB")
    assert (model / "model.safetensors.index.json").exists()
    assert_same_logits(model, peer.load(model), tmp_path, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("family", peer.FAMILIES)
def test_five_steps_and_the_export(family, method, device, tmp_path):
    model = peer.save_random_model(tmp_path / "model", family)
    run = five_steps(tmp_path, model, device, **({"lora": {"rank": 4}} if method == "lora" else {}))
    expected = assert_trains_like_peer(run, model)

    exported = peer.load(model, run.final) if method == "lora" else peer.load(run.final)
    assert peer.mean_loss(exported, ROWS) == pytest.approx(peer.mean_loss(expected, ROWS), rel=1e-4)
    assert_same_logits(run.final, exported, tmp_path, device)
    assert run.checks()["reload"] == {"result": "passed", "value": 0, "threshold": 0}
    if method == "lora":
        ftune("export", "--ckpt", run.path, "--merge", "--to", tmp_path / "merged")
        assert_same_logits(run.final, peer.load(tmp_path / "merged"), tmp_path, device)


@pytest.mark.parametrize(("family", "rank"), [("qwen3_moe", 3), ("nemotron_h", 2)])
def test_moe_rank_scaling_divides_the_rank_by_a_tokens_experts(family, rank, tmp_path):
    model = peer.save_random_model(tmp_path / "model", family)
    run = five_steps(tmp_path, model, lora={"rank": 7, "alpha": 5, "moe_rank_scaling": True})
    expected = assert_trains_like_peer(run, model)
    assert f"rank 7 ({rank} for routed experts)" in run.log
    sizes = {
        (hasattr(layer, "parameter_name"), layer.r["default"], layer.lora_alpha["default"])
        for layer in expected.modules()
        if hasattr(layer, "lora_A")
    }
    assert sizes == {(False, 7, 5), (True, rank, 5)}
    ftune("export", "--ckpt", run.path, "--merge", "--to", tmp_path / "merged")
    assert_same_logits(tmp_path / "merged", peer.load(model, run.final), tmp_path)
    assert "Raise it" in run.train("--lora.rank=1", "--overwrite", status=2).log


@pytest.mark.parametrize(
    "lora",
    [
        {"rank": 5, "alpha": 3.5, "rslora": True, "targets": ["v_proj", "layers.1.mlp.up_proj"]},
        {"also_train": ["embed_tokens", "lm_head", "norm", "k_proj"]},
    ],
    ids=["some-targets", "also-train"],
)
def test_lora_settings(lora, tmp_path):
    model = peer.save_random_model(tmp_path / "model", "qwen2")
    run = five_steps(tmp_path, model, lora=lora)
    assert_trains_like_peer(run, model)
    assert_same_logits(run.final, peer.load(model, run.final), tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_wildcards_reach_the_head_and_exclusions_are_left_out(tied, tmp_path):
    model = peer.save_random_model(tmp_path / "model", tie_word_embeddings=tied)
    lora = {"targets": ["*"], "exclude": ["o_proj", "layers.[1-9].mlp.*", "*vision*"]}
    run = five_steps(tmp_path, model, lora=lora)
    assert_trains_like_peer(run, model)
    theirs = LoraConfig(
        target_modules=r".*(_proj|lm_head)", exclude_modules=r".*(o_proj|[1-9]\.mlp\..*)"
    )
    expected = get_peft_model(peer.load(model), theirs).state_dict()
    assert run.weights().keys() == {k.replace(".default", "") for k in expected if "lora_" in k}
    assert_same_logits(run.final, peer.load(model, run.final), tmp_path)
    ftune("export", "--ckpt", run.path, "--merge", "--to", tmp_path / "merged")
    assert_same_logits(run.final, peer.load(tmp_path / "merged"), tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_act": "gelu_pytorch_tanh"},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 77.0}},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | {"attention_factor": 0.7, "truncate": False}},
    ],
    ids=["gelu", "biases", "linear-rope", "theta-only-in-rope-parameters", "yarn", "yarn-2"],
)
def test_config_settings(settings, tmp_path):
    model = peer.save_random_model(tmp_path / "model", **settings)
    assert_same_logits(model, peer.load(model), tmp_path)


def test_the_older_config_layout_is_read_and_kept(tmp_path):
    model = peer.save_random_model(tmp_path / "model")
    expected = peer.load(model)
    config = json.loads((model / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    (model / "config.json").write_text(json.dumps(config))

    assert_same_logits(model, expected, tmp_path)
    assert (
        json.loads((five_steps(tmp_path, model).train().final / "config.json").read_text())
        == config
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_stored_in_16_bits(dtype, tmp_path):
    peer.load(peer.save_random_model(tmp_path / "model")).to(dtype).save_pretrained(tmp_path / "16")
    assert_same_logits(tmp_path / "16", peer.load(tmp_path / "16"), tmp_path)


def edit_config(model, change):
    config = json.loads((model / "config.json").read_text())
    change(config)
    (model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("method", ["full", "lora"])
def test_the_balance_loss_and_dense_layers_among_experts(method, tmp_path):
    settings = {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False}
    balance = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = peer.save_random_model(tmp_path / "model", "qwen3_moe", **settings, **balance)
    run = five_steps(tmp_path, model, **({"lora": {"rank": 4}} if method == "lora" else {}))
    assert_trains_like_peer(run, model)


@pytest.mark.parametrize(
    ("family", "targets", "coverage"),
    [
        ("qwen3_moe", ["gate_proj", "up_proj"], "gate_up_proj ×2: "),
        (
            "qwen3_moe",
            ["q_proj", "down_proj"],
            "no adapter on k_proj, v_proj, o_proj, gate_up_proj",
        ),
        ("qwen3_5_moe", ["gate_proj", "up_proj"], "gate_up_proj ×3, gate_proj ×3, up_proj ×3: "),
        ("nemotron_h", ["q_proj", "up_proj"], "no adapter on in_proj, "),
    ],
)
def test_some_targets_among_experts(family, targets, coverage, tmp_path):
    model = peer.save_random_model(tmp_path / "model", family)
    run = five_steps(tmp_path, model, lora={"rank": 3, "targets": targets})
    assert_trains_like_peer(run, model)
    assert coverage in run.log
    assert_same_logits(run.final, peer.load(model, run.final), tmp_path)


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        ("nemotron_h", ["--lora.targets=[q_proj,gate_proj]"], '"gate_proj", which matches nothing'),
        ("nemotron_h", ["--lora.targets=[out_proj]"], '"out_proj", which takes no adapter'),
        ("qwen3_moe", ["--lora.targets=[up_proj]"], "gate_up_proj"),
        ("qwen3_moe", ["--lora.dropout=0.1"], "PEFT can't load"),
        (
            "gemma3_text",
            ["--model.precision=fp16", "--model.quantization=fp8", "--lora.rank=4"],
            "outgrow fp16",
        ),
    ],
)
def test_what_a_family_cannot_do_is_refused(family, words, message, tmp_path):
    run = five_steps(tmp_path, peer.save_random_model(tmp_path / "model", family))
    assert message in run.train(*words, status=2).log


def test_what_takes_no_adapter_may_be_excluded(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "nemotron_h")
    run = five_steps(tmp_path, model, lora={"exclude": ["out_proj", "in_proj"]})
    assert "no adapter on in_proj" in run.train("--step_scheduler.max_steps=1").log


def test_small_time_steps_follow_the_config_and_verify_compares_like_with_like(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "nemotron_h", time_step_min=0.9)
    edit_config(model, lambda config: config.update(time_step_limit=[0.0, float("inf")]))
    assert "Infinity]" in (model / "config.json").read_text()
    run = five_steps(tmp_path, model, lora={}, verify={}).train()
    assert {check["result"] for check in run.checks().values()} == {"passed"}
    edit_config(model, lambda config: config.update(time_step_limit=[0.6, 0.8]))
    assert_same_logits(model, peer.load(model), tmp_path)


def test_gemmas_older_config_layout(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "gemma3")
    expected = peer.load(model)
    older = peer.SIZES | peer.GEMMA3 | {"model_type": "gemma3_text"}
    edit_config(model, lambda config: config.update(text_config=older))
    assert_same_logits(model, expected, tmp_path)


@pytest.mark.parametrize("block", [None, [32, 16]], ids=["one-scale", "a-grid"])
def test_fp8_weights_are_scaled_and_the_vision_tower_is_kept(block, tmp_path):
    model = peer.save_random_model(tmp_path / "model", "mistral3")
    stored = load_file(model / "model.safetensors")
    plain = dict(stored)
    for name, weight in plain.items():
        if "language_model" not in name or not name.endswith("proj.weight"):
            continue
        sides = block or weight.shape
        scales = torch.rand([size // side for size, side in zip(weight.shape, sides, strict=True)])
        scales = (scales + 1) / 400
        spread = torch.kron(scales, torch.ones(tuple(sides)))
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[name + "_scale_inv"] = scales if block else scales.squeeze()
        stored[name.replace(".weight", ".activation_scale")] = torch.tensor(7.0)
        plain[name] = stored[name].float() * spread
    save_file(plain, model / "model.safetensors", {"format": "pt"})
    expected = peer.load(model)
    fp8 = tmp_path / "fp8"
    fp8.mkdir()
    save_file(stored, fp8 / "model.safetensors")
    (fp8 / "config.json").write_text((model / "config.json").read_text())
    quantization = {"quant_method": "fp8", "weight_block_size": block}
    edit_config(fp8, lambda config: config.update(quantization_config=quantization))
    assert_same_logits(fp8, expected, tmp_path)

    exported = five_steps(tmp_path, fp8).train().weights()
    assert exported.keys() == plain.keys()
    kept = [name for name in plain if "language_model" not in name]
    assert kept and all(exported[name].equal(plain[name]) for name in kept)


def as_released(model):
    """With each projection of all experts in one tensor, and with layers for drafting tokens."""
    weights = {name: tensor.clone() for name, tensor in peer.load(model).state_dict().items()}
    assert weights["model.language_model.layers.0.mlp.experts.gate_up_proj"].dim() == 3
    weights["mtp.layers.0.mlp.experts.down_proj"] = torch.rand(6, 64, 32)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return weights


def test_stacked_experts_are_read_and_what_is_not_trained_is_kept(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "qwen3_5_moe")
    stored = as_released(model)
    assert_same_logits(model, peer.load(model), tmp_path)
    exported = five_steps(tmp_path, model).train().weights()
    kept = [name for name in stored if name.startswith(("mtp.", "model.visual."))]
    assert len(kept) > 1 and all(exported[name].equal(stored[name]) for name in kept)

    name = "model.language_model.layers.0.mlp.experts.down_proj"
    save_file(stored | {name: stored[name].mT.contiguous()}, model / "model.safetensors")
    log = five_steps(tmp_path, model).train("--overwrite", status=2).log
    assert f"{name} has the shape [6, 32, 64]" in log


def test_qwen3_vls_experts_are_read_and_written_transposed_as_released(tmp_path):
    text = peer.FAMILIES["qwen3_vl_moe"]["text_config"] | {"moe_intermediate_size": 48}
    model = peer.save_random_model(tmp_path / "model", "qwen3_vl_moe", text_config=text)
    expected = peer.load(model)
    stored = {
        name: (weight.mT if ".experts." in name else weight).contiguous()
        for name, weight in expected.state_dict().items()
    }
    save_file(stored, model / "model.safetensors", {"format": "pt"})
    assert_same_logits(model, expected, tmp_path)
    exported = five_steps(tmp_path, model).train().weights()
    assert all(exported[name].shape == weight.shape for name, weight in stored.items())


def test_an_adapter_of_the_text_half_alone(tmp_path):
    """As TRL trains one, through AutoModelForCausalLM."""
    model = peer.save_random_model(tmp_path / "model", "qwen3_5_moe")
    lora = LoraConfig(
        target_modules=r"model\.layers\..*\.(in_proj_a|q_proj)", init_lora_weights=False
    )
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora)
    tuned.save_pretrained(tmp_path / "adapter")
    assert_same_logits(tmp_path / "adapter", tuned, tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral3", {"text_config": peer.SIZES | {"model_type": "mistral", "sliding_window": 7}}),
        ("granitemoehybrid", {"position_embedding_type": "rope", "rope_parameters": YARN}),
        ("granitemoehybrid", {"num_local_experts": 0}),
        ("smollm3", {"rope_parameters": YARN}),
    ],
)
def test_a_familys_other_settings(family, settings, tmp_path):
    model = peer.save_random_model(tmp_path / "model", family, **settings)
    assert_same_logits(model, peer.load(model), tmp_path)


def test_gemma_4_as_released_has_global_keys_and_unused_weights(tmp_path):
    text = peer.SIZES | peer.GEMMA4_SMALL | peer.GEMMA4_PADDING
    model = peer.save_random_model(tmp_path / "model", "gemma4", text_config=text)
    expected = peer.load(model)
    edit_config(model, lambda config: config.update(text_config=text))
    unused = "model.language_model.layers.3.self_attn.k_proj.weight"
    stored = load_file(model / "model.safetensors") | {unused: torch.rand(64, 64)}
    save_file(stored, model / "model.safetensors", {"format": "pt"})
    assert_same_logits(model, expected, tmp_path)
    exported = five_steps(tmp_path, model).train().weights()
    assert exported.keys() == stored.keys() and exported[unused].equal(stored[unused])


def save_in_mxfp4(folder):
    model = peer.save_random_model(folder, "gpt_oss")
    stored = load_file(model / "model.safetensors")
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        stored[name + "_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        stored[name + "_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    save_file(stored, model / "model.safetensors", {"format": "pt"})
    edit_config(model, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["full", "lora"])
def test_mxfp4_experts_stay_packed_unless_they_are_trained(method, device, tmp_path):
    model = save_in_mxfp4(tmp_path / "model")
    assert_same_logits(model, peer.load(model), tmp_path, device)
    lora = {"lora": {"rank": 4}} if method == "lora" else {}
    run = five_steps(tmp_path, model, device, verify={}, **lora)
    assert_trains_like_peer(run, model)
    assert ("on a 4-bit base" in run.log) == bool(lora)
    assert {check["result"] for check in run.checks().values()} == {"passed"}
    if lora:
        assert "Mxfp4Config(dequantize=True)" in (run.final / "README.md").read_text()
        ftune("export", "--ckpt", run.path, "--merge", "--to", tmp_path / "merged")
    whole = tmp_path / "merged" if lora else run.final
    assert_same_logits(run.final, peer.load(whole), tmp_path, device)


def test_what_mxfp4_cannot_do_is_refused(tmp_path):
    model = save_in_mxfp4(tmp_path / "model")
    run = five_steps(tmp_path, model)
    assert "Add a lora section" in run.train("--model.quantization=nf4", status=2).log
    edit_config(model, lambda config: config.update(intermediate_size=128))
    assert "which is not MXFP4 for" in run.train(status=2).log
    apart = {"model.layers.0.mlp.experts.gate_up_projs.0.weight": torch.zeros(1)}
    save_file(apart, model / "model.safetensors")
    assert "Unsloth's own layout" in run.train(status=2).log


def test_an_export_names_no_code_that_it_lacks(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "phi3")
    edit_config(model, lambda config: config.update(auto_map={"AutoConfig": "phi3.Config"}))
    assert "auto_map" not in (five_steps(tmp_path, model).train().final / "config.json").read_text()


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "qwen3_5_moe"])
def test_experts_on_two_ranks_are_exported_stacked(family, tmp_path):
    model = peer.save_random_model(tmp_path / "model", family)
    run = five_steps(tmp_path, model, verify={}, distributed={"ranks": 2, "ep_size": 2})
    assert_trains_like_peer(run, model)
    assert_same_logits(run.final, peer.load(run.final), tmp_path)
    ftune("verify", "--ckpt", run.checkpoint(5))


def test_longrope_is_refused_beyond_the_original_context(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "phi3")
    run = Run(tmp_path, model, [{"input_ids": [3] * 129}])
    assert "only up to 128. Lower model.max_seq_length" in run.train(status=2).log
    run.train("--model.max_seq_length=128", "--dataset.too_long=truncate")


def test_indexed_attention_is_dense_within_its_budget_and_refused_beyond(tmp_path):
    model = peer.save_random_model(
        tmp_path / "model", "qwen4_text", indexer_budget=len(IDS) // 4 * 4
    )
    ids = IDS[: len(IDS) // 4 * 4]
    expected = peer.logits(peer.load(model), ids)
    torch.testing.assert_close(logits(model, ids, tmp_path, "cpu"), expected, atol=1e-4, rtol=0)
    run = Run(tmp_path, model, [{"input_ids": [*ids, 3]}])
    assert f"indexed attention only up to {len(ids)}. Lower" in run.train(status=2).log


def test_n_gram_tables_are_refused(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "qwen4_moe")
    edit_config(model, lambda config: config["text_config"].update(ple_layer_ids=[1]))
    assert "no n-gram embedding tables" in five_steps(tmp_path, model).train(status=2).log


def test_yarn_scales_only_the_rotated_part_of_a_head(tmp_path):
    rope = peer.QWEN3_5["rope_parameters"] | YARN
    model = peer.save_random_model(tmp_path / "model", "qwen3_5_text", rope_parameters=rope)
    assert_same_logits(model, peer.load(model), tmp_path)


def test_an_adapter_with_the_older_names_of_modules(tmp_path):
    model = peer.save_random_model(tmp_path / "model", "nemotron_h")
    run = five_steps(tmp_path, model, lora={"targets": ["in_proj"]}).train()
    expected = peer.load(model, run.final)
    weights = run.weights()
    older = {name.replace(".model.layers", ".backbone.layers"): weights[name] for name in weights}
    assert older.keys().isdisjoint(weights)
    save_file({name: tensor.clone() for name, tensor in older.items()}, run.weights_file())
    config = json.loads((run.final / "adapter_config.json").read_text())
    config["target_modules"] = r"backbone\.layers\.\d+\.mixer\.in_proj"
    (run.final / "adapter_config.json").write_text(json.dumps(config))
    assert_same_logits(run.final, expected, tmp_path)
